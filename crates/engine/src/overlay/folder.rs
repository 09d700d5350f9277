//! The names in an overlay's folder, and what can be wrong with one.

use std::path::PathBuf;

use ckptforge_store::limits::Exceeded;
use ckptforge_store::{clipped, some_of};

pub const FILE: &str = ckptforge_store::OVERLAY_FILE;
pub(super) const EXTENSION: &str = ".overlay";

#[derive(Debug, thiserror::Error)]
pub(crate) enum OverlayError {
    #[error("{}: this is an overlay, not a model; make the model with `ckptforge apply BASE OVERLAY DST`", .0.display())]
    NotAModel(PathBuf),
    #[error(
        "an overlay is a folder, so that nobody takes it for a model; give a DST that does not end in .safetensors"
    )]
    SingleFile,
    #[error("the base lacks `{}` as the source has it, and an overlay can hold only JSON side files", clipped(.0))]
    SideFile(String),
    #[error("{}: damaged overlay: {problem}", path.display())]
    Damaged { path: PathBuf, problem: Damage },
    #[error("this is not the overlay's base: {what}: {}", some_of(names))]
    OtherBase { what: BaseMismatch, names: Vec<String> },
}

/// What is wrong with an overlay's own files.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Damage {
    #[error(transparent)]
    Description(serde_json::Error),
    #[error(transparent)]
    Config(ckptforge_store::Fault),
    #[error(transparent)]
    Limit(#[from] Exceeded),
    #[error("`{}` is not a plain file name", clipped(.0))]
    NotPlainName(String),
    #[error("it may not set `{0}`")]
    Reserved(String),
    #[error("its files do not hold the tensors that its manifest lists")]
    OtherTensors,
    #[error("`{}` does not fit the base", clipped(.0))]
    DoesNotFit(String),
    #[error("`{0}` comes from two places")]
    TwoSources(String),
}

/// How a checkpoint differs from the base that an overlay was made for.
#[derive(Debug, thiserror::Error)]
pub(crate) enum BaseMismatch {
    #[error("tensors are missing, extra or of another shape")]
    Specs,
    #[error("side files are missing or differ")]
    SideFiles,
    #[error("tensors have other values")]
    Values,
}
