//! What can be wrong with one tensor of a file.

use crate::limits::Exceeded;

/// Each message continues a sentence that begins with the tensor's name.
#[derive(Debug, thiserror::Error)]
pub enum TensorFault {
    #[error("has {0}")]
    Limit(Exceeded),
    #[error("is listed twice")]
    ListedTwice,
    #[error("starts at byte {start} of the data, but the one before ends at {previous_end}")]
    Misplaced { start: u64, previous_end: u64 },
    #[error("needs {size} bytes for its shape, but has bytes {start} to {end}")]
    WrongSize { size: u64, start: u64, end: u64 },
    #[error("has the impossible shape {0:?}")]
    ImpossibleShape(Vec<usize>),
    #[error("has a name that safetensors reserves")]
    ReservedName,
    #[error("reaches beyond its storage, so the file is damaged")]
    BeyondStorage,
    #[error("is large and stored out of order, so it cannot be streamed; download the file")]
    NotStreamable,
}
