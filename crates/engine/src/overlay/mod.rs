//! An overlay: only what a conversion changed, with enough to recognise its base.
//!
//! It is a folder that no loader takes for a model: it has no config.json and no `.safetensors`.
//! New tensors are in `*.overlay` files, in the safetensors format, and all else is in [`FILE`].

mod apply;
mod description;
mod subtract;

use std::path::PathBuf;

use ckptforge_store::some_of;

pub use self::apply::Applied;
pub use self::subtract::Base;

pub const FILE: &str = "ckptforge-overlay.json";
const EXTENSION: &str = ".overlay";

#[derive(Debug, thiserror::Error)]
pub(crate) enum OverlayError {
    #[error("{}: this is an overlay, not a model; make the model with `ckptforge apply BASE OVERLAY DST`", .0.display())]
    NotAModel(PathBuf),
    #[error(
        "an overlay is a folder, so that nobody takes it for a model; give a DST that does not end in .safetensors"
    )]
    SingleFile,
    #[error("{}: damaged overlay: {problem}", path.display())]
    Damaged { path: PathBuf, problem: String },
    #[error("this is not the overlay's base: {what}: {}", some_of(names))]
    OtherBase { what: &'static str, names: Vec<String> },
}
