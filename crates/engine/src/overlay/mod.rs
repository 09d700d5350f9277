//! An overlay: only what a conversion changed, with enough to recognise its base.
//!
//! It is a folder that no loader takes for a model: it has no config.json and no `.safetensors`.
//! New tensors are in `*.overlay` files, in the safetensors format, and all else is in `ckptforge-overlay.json`.

mod apply;
mod description;
mod folder;
mod subtract;

pub use self::apply::{Applied, Unapplied, is_side_json};
pub(crate) use self::folder::{FILE, OverlayError};
pub use self::subtract::Base;
