//! The error of this crate: a path, and the reason why it cannot be used.

use std::io;
use std::path::{Path, PathBuf};

use super::dcp::DcpFault;
use super::hub::HubFault;
use super::names::{clipped, some_of};
use super::tensor::TensorFault;
use super::torch::TorchFault;
use crate::limits::Exceeded;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The operating system or the network failed.
    #[error("cannot {action} {}: {source}", path.display())]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    /// The input or the destination cannot be used.
    #[error("{}: {fault}", path.display())]
    Refused { path: PathBuf, fault: Fault },
    /// A wait for a server was cancelled.
    #[error("interrupted")]
    Interrupted,
}

/// Why a path cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("no such file or folder")]
    NotFound,
    #[error("is not a usable path")]
    UnusablePath,
    #[error("not a regular file")]
    NotAFile,
    #[error(
        "is a link that leads out of its folder, and not into a Hugging Face cache; if you trust the folder, pass --follow-links"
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
    #[error("damaged GGUF header: {0}")]
    Gguf(&'static str),
    #[error("tensor `{tensor}` has the GGUF type {id}, which ckptforge does not know")]
    GgufType { tensor: String, id: u32 },
    #[error(
        "is one of {count} splits, and the others cannot be found from its name; name them as in `model-00001-of-{count:05}.gguf`"
    )]
    RenamedSplit { count: u64 },
    #[error("holds its weights only as GGUF; name the file itself: {}", some_of(.0))]
    OnlyGguf(Vec<String>),
    #[error("tensor `{tensor}` {problem}")]
    Tensor { tensor: String, problem: TensorFault },
    #[error("its header would take {0} bytes, more than loaders accept; write a folder with smaller shards")]
    HeaderTooLarge(u64),
    #[error(transparent)]
    Limit(#[from] Exceeded),
    #[error(transparent)]
    Torch(TorchFault),
    #[error(transparent)]
    Dcp(#[from] DcpFault),
    #[error(transparent)]
    Hub(HubFault),
    #[error("{fault} (the Hub says: {reason})")]
    WithReason { fault: Box<Fault>, reason: String },
    #[error("expected s3://bucket/path or gs://bucket/path, with no empty, `.` or `..` segment")]
    BucketAddress,
    #[error("the object store's settings are wrong: {0}")]
    BucketSettings(String),
    #[error("is a whole bucket; name a folder in it, since unfinished output is kept next to DST")]
    WholeBucket,

    #[error("holds no .safetensors file, and no PyTorch file")]
    NoWeights,
    #[error(
        "pickles, such as DFloat11 0.1.0 wrote, are never opened; start from the original model, or a later release"
    )]
    Pickles,
    #[error("cannot tell which checkpoint is meant: {}; name the one to use", some_of(.0))]
    SeveralCandidates(Vec<String>),
    #[error("missing shard: {}; download the whole model", some_of(.0))]
    MissingShards(Vec<String>),
    #[error("holds PyTorch shards without their index; download it too")]
    NoTorchIndex,
    #[error("not a safetensors index: it needs a `weight_map` of tensor names to file names")]
    NotAnIndex,
    #[error("the shard `{0}` lies outside the index's folder")]
    ShardOutside(String),
    #[error(
        "tensor `{tensor}` is not in {shard}, where the index says it is; download both again, or if the entry is stale, skip it with `rename --drop`"
    )]
    NotInShard { tensor: String, shard: String },
    #[error("tensor `{tensor}` is also in {other}; remove the file that does not belong")]
    InTwoFiles { tensor: String, other: String },

    #[error("line {line}: {problem}")]
    Syntax { line: usize, problem: String },
    #[error("line {line}: this is not UTF-8, nor UTF-16 with a byte order mark; save the file as UTF-8")]
    Encoding { line: usize },
    #[error("the file is empty")]
    Empty,
    #[error("expected a JSON object")]
    NotAnObject,
    #[error("written for a later ckptforge, in format version {0}; upgrade ckptforge")]
    FromTheFuture(u64),

    #[error("already exists; choose another path, or replace it with --force")]
    Exists,
    #[error("holds files that ckptforge did not write, which --force never removes: {}", some_of(.0))]
    ForeignFiles(Vec<String>),
    #[error("writing here would replace or change the input {}; choose another path", .0.display())]
    OverlapsInput(PathBuf),
    #[error("already exists, and is not {0}; remove it, or choose another path")]
    OtherKind(&'static str),
    #[error("ckptforge only reads from the Hub; write to a local path, and upload that")]
    HubIsReadOnly,
    #[error("ckptforge does not write to {0}:// locations here; write to a local path, and copy it there")]
    UnwritableScheme(String),
    #[error(
        "ckptforge does not write {0} files; name a folder, or a file that ends in .safetensors or .gguf"
    )]
    UnwritableContainer(&'static str),
    #[error("is a folder, but a single file is to be written")]
    IsAFolder,
    #[error("is a file; a DST is a folder unless it ends in .safetensors or .gguf")]
    IsAFile,
    #[error(
        "a mount point or the current folder cannot be replaced in one step; name a new folder inside it"
    )]
    FixedFolder,
    #[error("is in the way, and ckptforge did not write it; move it")]
    ForeignPartial,
    #[error("is not a usable name for a file of the output")]
    UnusableOutputName,
    #[error("its file system has no locks, which --part needs; on Lustre, mount it with `flock`")]
    NoLocks,
    /// A reason that belongs to another crate.
    #[error("{0}")]
    Unsuitable(&'static str),
    #[error("another run is writing here; wait for it, or choose another DST")]
    Busy,
    #[error("no part has been written here; run the conversion with --part first")]
    NothingToFinish,
}

impl Fault {
    /// Whether the fault means a damaged or incomplete checkpoint, rather than a wrong path.
    pub fn is_damage(&self) -> bool {
        use Fault::*;
        let is_in_a_file = matches!(
            self,
            LfsPointer
                | Truncated { .. }
                | TooLong { .. }
                | Header(_)
                | Gguf(_)
                | Tensor { .. }
                | Syntax { .. }
                | Encoding { .. }
                | Empty
        );
        is_in_a_file
            || matches!(self, Dcp(fault) if fault.is_damage())
            || matches!(self, MissingShards(_) | NotInShard { .. } | InTwoFiles { .. })
    }

    pub(crate) fn tensor(name: &str, problem: TensorFault) -> Fault {
        Fault::Tensor { tensor: clipped(name), problem }
    }

    pub fn at(self, path: &Path) -> Error {
        Error::Refused { path: path.to_owned(), fault: self }
    }
}

/// Names the action and the path in an I/O error.
pub(crate) fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Io { action, path: path.to_owned(), source }
}

/// As [`failed`], for a path that the user named. A missing file is then bad input, and not an I/O failure.
pub(crate) fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| match source.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Fault::NotFound.at(path),
        io::ErrorKind::IsADirectory => Fault::NotAFile.at(path),
        io::ErrorKind::InvalidFilename | io::ErrorKind::InvalidInput => Fault::UnusablePath.at(path),
        _ => failed("read", path)(source),
    }
}

pub(crate) fn changed(path: &Path) -> Error {
    failed("read", path)(io::Error::other("it changed during the conversion"))
}
