//! What can be wrong with a PyTorch distributed checkpoint.

use super::names::{clipped, some_of};

const RESAVE: &str = "load the checkpoint in PyTorch, and save it with the default writer";

/// Why a distributed checkpoint cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum DcpFault {
    #[error("is one process's part of a distributed checkpoint; name its folder")]
    OneFile,
    #[error(
        "holds .distcp files without their .metadata; the save did not finish, or a copy skipped hidden files"
    )]
    NoMetadata,
    #[error(
        "has a .metadata for each process, as `use_collectives=False` writes, which is not supported; {RESAVE}"
    )]
    MetadataByRank,
    #[error("not the .metadata of a distributed checkpoint, or a damaged one: {0}")]
    Damaged(String),
    #[error("is in version {0} of PyTorch's distributed format, and ckptforge reads version 1")]
    Version(String),
    #[error("names the file `{0}`, which lies outside its folder")]
    FileOutside(String),
    #[error("names files that are missing: {}; copy the files of every process into this folder", some_of(.0))]
    MissingFiles(Vec<String>),
    #[error("holds no model, only: {}; name the checkpoint that has the weights", some_of(.0))]
    NoModel(Vec<String>),
    #[error(
        "holds only one process's part of `{0}`; join the files with PyTorch's `consolidate_safetensors_files`, or name the joined model"
    )]
    Pieces(String),
    #[error("holds no tensors")]
    Empty,
    #[error("tensor `{tensor}` {problem}")]
    Tensor { tensor: Box<str>, problem: ShardFault },
}

/// Each message continues a sentence that begins with the tensor's name. A shard is named by its first index.
#[derive(Debug, thiserror::Error)]
pub enum ShardFault {
    #[error("is missing the shard at {0:?}, so the checkpoint is incomplete")]
    Missing(Vec<usize>),
    #[error("has overlapping shards, at {0:?} and {1:?}")]
    Overlap(Box<[usize]>, Box<[usize]>),
    #[error("has shards near {0:?} that overlap, or that interlock so that no straight cuts separate them")]
    Interlocked(Vec<usize>),
    #[error("has a shard at {0:?} that reaches beyond the tensor")]
    Outside(Vec<usize>),
    #[error("has a shard whose bytes overlap those of another")]
    SharedBytes,
    #[error(
        "has a shard that is {found}, where .metadata says {expected}; are the files from different saves?"
    )]
    Mismatch { found: Box<str>, expected: Box<str> },
    #[error("has a shard that cannot be read: {0}")]
    Unreadable(String),
    #[error("is stored through the transform `{0}`, which is not supported; {RESAVE}")]
    Transform(String),
    #[error("is stored with `SerializationFormat.SAFETENSORS`, which is not supported; {RESAVE}")]
    Safetensors,
    #[error("is stored in a way that ckptforge does not know (`{0}`); {RESAVE}")]
    UnknownStorage(String),
    #[error("has the type {0}; leave it out with `rename --drop`")]
    Dtype(String),
    #[error(
        "holds several parameters that FSDP flattened, whose names and shapes are not stored; save a sharded or full state dict"
    )]
    Flattened,
}

impl DcpFault {
    pub(crate) fn tensor(name: &str, problem: ShardFault) -> DcpFault {
        DcpFault::Tensor { tensor: clipped(name).into(), problem }
    }

    /// Whether the checkpoint is damaged or incomplete, rather than of a kind that is not supported.
    pub(crate) fn is_damage(&self) -> bool {
        use ShardFault::*;
        match self {
            DcpFault::NoMetadata | DcpFault::Damaged(_) | DcpFault::MissingFiles(_) => true,
            DcpFault::Tensor { problem, .. } => {
                matches!(
                    problem,
                    Missing(_) | Overlap(..) | Outside(_) | SharedBytes | Mismatch { .. } | Unreadable(_)
                )
            }
            _ => false,
        }
    }
}
