//! `--component`: which of the models in a source are converted.

pub(crate) mod all_in_one;
pub(crate) mod choose;
mod error;

pub(crate) use self::error::{ComponentError, in_component};
