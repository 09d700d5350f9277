//! diffusers pipelines as sources and outputs. Each component is a checkpoint in a subfolder.

mod adapters;
mod claim;
mod inspect;
mod plan;
mod single;

pub(crate) use self::inspect::inspect;
pub(crate) use self::plan::plan;
pub(crate) use self::single::{single_component, source_component};
