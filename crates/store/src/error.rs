//! What can go wrong with a file, and what to do about it.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use crate::hub::HubFault;
use crate::limits::Exceeded;
use crate::torch::TorchFault;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The system failed us.
    #[error("cannot {action} {}: {source}", path.display())]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    /// The user gave us something that cannot be used.
    #[error("{}: {fault}", path.display())]
    Refused { path: PathBuf, fault: Fault },
}

/// Why a path cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("no such file or folder")]
    NotFound,
    #[error("not a regular file")]
    NotAFile,
    #[error(
        "is a link that leads out of its folder, which only a Hugging Face cache's may; put the file itself, or a hard link, in its place"
    )]
    LinkOutside,
    #[error("this is a Git LFS pointer, not the file itself; run `git lfs pull`, or download the file")]
    LfsPointer,
    #[error("truncated: expected {expected} bytes, found {found}; download or copy it again")]
    Truncated { expected: u64, found: u64 },
    #[error("{extra} bytes follow the last tensor, so the file is damaged; download or copy it again")]
    TooLong { extra: u64 },
    #[error("not a safetensors file: {0}")]
    NotSafetensors(&'static str),
    #[error("damaged safetensors header: {0}")]
    Header(String),
    #[error("tensor `{tensor}` {problem}")]
    Tensor { tensor: String, problem: String },
    #[error("its header would take {0} bytes, more than loaders accept; write a folder with smaller shards")]
    HeaderTooLarge(u64),
    #[error(transparent)]
    Limit(#[from] Exceeded),
    #[error(transparent)]
    Torch(TorchFault),
    #[error(transparent)]
    Hub(HubFault),

    #[error("holds no .safetensors file, and no PyTorch file")]
    NoWeights,
    #[error(
        "pickles, such as DFloat11 0.1.0 wrote, are never opened; start from the original model, or a later release"
    )]
    Pickles,
    #[error("holds more than one checkpoint; name the one to use: {}", some_of(.0))]
    SeveralCandidates(Vec<String>),
    #[error("missing shard: {}; download the whole model", some_of(.0))]
    MissingShards(Vec<String>),
    #[error("not a safetensors index: it needs a `weight_map` of tensor names to file names")]
    NotAnIndex,
    #[error("the shard `{0}` lies outside the index's folder")]
    ShardOutside(String),
    #[error(
        "tensor `{tensor}` is not in {shard}, where the index says it is; the two are of different models"
    )]
    NotInShard { tensor: String, shard: String },
    #[error("tensor `{tensor}` is also in {other}; remove the file that does not belong")]
    InTwoFiles { tensor: String, other: String },

    #[error("line {line}: {problem}")]
    Syntax { line: usize, problem: String },
    #[error("the file is empty")]
    Empty,
    #[error("expected a JSON object")]
    NotAnObject,
    #[error("written for a later ckptforge, in format version {0}; upgrade ckptforge")]
    FromTheFuture(u64),

    #[error("already exists; choose another DST, or replace it with --force")]
    Exists,
    #[error("holds files that ckptforge did not write, which --force never removes: {}", some_of(.0))]
    ForeignFiles(Vec<String>),
    #[error("writing here would replace or change the input {}; choose another DST", .0.display())]
    OverlapsInput(PathBuf),
    #[error("{0}")]
    Unsuitable(&'static str),
    #[error("another run is writing here; wait for it, or choose another DST")]
    Busy,
    #[error("no part has been written here; run the conversion with --part first")]
    NothingToFinish,
}

impl Fault {
    /// Whether this is a checkpoint that has been harmed, or has lost a part.
    pub fn is_damage(&self) -> bool {
        use Fault::*;
        let is_in_a_file = matches!(
            self,
            LfsPointer
                | Truncated { .. }
                | TooLong { .. }
                | Header(_)
                | Tensor { .. }
                | Syntax { .. }
                | Empty
        );
        is_in_a_file || matches!(self, MissingShards(_) | NotInShard { .. } | InTwoFiles { .. })
    }

    /// For a tensor whose name or shape is beyond a limit.
    pub(crate) fn beyond(tensor: &str, limit: Exceeded) -> Fault {
        Fault::Tensor { tensor: clipped(tensor), problem: format!("has {limit}") }
    }

    pub fn at(self, path: &Path) -> Error {
        Error::Refused { path: path.to_owned(), fault: self }
    }
}

/// Names the action and the path in an I/O error.
pub(crate) fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Io { action, path: path.to_owned(), source }
}

/// As [`failed`], for a path that the user named: that it is absent is then bad input.
pub(crate) fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| match source.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Fault::NotFound.at(path),
        io::ErrorKind::IsADirectory => Fault::NotAFile.at(path),
        io::ErrorKind::InvalidFilename | io::ErrorKind::InvalidInput => {
            Fault::Unsuitable("is not a usable path").at(path)
        }
        _ => failed("read", path)(source),
    }
}

/// The start of a text that may be too long to show.
pub fn clipped(text: &str) -> String {
    const SHOWN: usize = 120;
    text.char_indices().nth(SHOWN).map_or_else(|| text.into(), |(end, _)| format!("{}...", &text[..end]))
}

/// The first few of `items`, and how many more there are.
pub fn some_of(items: &[impl Display]) -> String {
    const SHOWN: usize = 8;
    let shown = items.iter().take(SHOWN).map(ToString::to_string).collect::<Vec<_>>().join(", ");
    match items.len().saturating_sub(SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
