//! One tensor that `torch.save` wrote into the middle of a larger file, as distributed checkpoints store a shard.

use std::ops::Range;
use std::sync::Arc;

use super::container::{self, Extent, ZIP_ENTRY};
use super::cursor::LEAST_WINDOW_BYTES;
use super::read::place;
use super::tensors;
use crate::error::{DcpFault, Error, Fault, Result, ShardFault};
use crate::file::{Derived, InputFile, StoredTensor};
use crate::limits;

/// All that describes a lone tensor lies within this many bytes of its archive's start and end.
const EDGE_BYTES: u64 = 4 << 10;

/// Finds the values of the tensor whose archive takes the bytes `range` of `file`. Errors call it `name`.
/// Its shape is PyTorch's, which counts FP4 values in pairs.
pub(crate) fn read_embedded(file: &Arc<InputFile>, range: Range<u64>, name: &str) -> Result<StoredTensor> {
    let refuse =
        |why: String| Fault::from(DcpFault::tensor(name, ShardFault::Unreadable(why))).at(file.path());
    let name_the_tensor = |error| match error {
        Error::Refused { fault: Fault::Torch(fault), .. } => refuse(fault.to_string()),
        Error::Refused { fault: Fault::Truncated { .. }, .. } => refuse("its archive ends too early".into()),
        other => other,
    };
    let excerpt = Excerpt::read(file, &range)?;
    if !excerpt.head.starts_with(ZIP_ENTRY) {
        return Err(refuse(format!("no archive of torch.save starts at byte {}", range.start)));
    }
    let archive = InputFile::derived(file.path(), vec![file.clone()], excerpt, range.end - range.start);
    let container = container::open(&archive, LEAST_WINDOW_BYTES).map_err(name_the_tensor)?;
    let view = tensors::lone(&container.pickle).map_err(|kind| refuse(format!("it {kind}")))?;
    let view = view.ok_or_else(|| refuse("it is not a tensor".into()))?;
    limits::check_tensor(name, &view.shape).map_err(|limit| refuse(format!("it has {limit}")))?;
    let storage = container.storages([view.storage.as_str()].into_iter()).map_err(name_the_tensor)?[0];
    let storage = Extent { start: range.start + storage.start, ..storage };
    place(file, view, storage).map_err(|problem| Fault::tensor(name, problem).at(file.path()))
}

/// A range of a file, with its two ends in memory. A checkpoint can have a million shards, and opening
/// one then takes two reads in place of a dozen.
struct Excerpt {
    file: Arc<InputFile>,
    start: u64,
    head: Vec<u8>,
    /// Counted from `start`.
    tail_start: u64,
    tail: Vec<u8>,
}

impl Excerpt {
    fn read(file: &Arc<InputFile>, range: &Range<u64>) -> Result<Excerpt> {
        let len = range.end - range.start;
        let mut head = vec![0; len.min(EDGE_BYTES) as usize];
        file.read_without_prefetch(range.start, &mut head)?;
        let tail_start = len - head.len() as u64;
        let mut tail = head.clone();
        if tail_start > 0 {
            file.read_without_prefetch(range.start + tail_start, &mut tail)?;
        }
        Ok(Excerpt { file: file.clone(), start: range.start, head, tail_start, tail })
    }
}

impl Derived for Excerpt {
    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        for (start, bytes) in [(0, &self.head), (self.tail_start, &self.tail)] {
            let held = offset.checked_sub(start).and_then(|at| bytes.get(at as usize..)?.get(..out.len()));
            if let Some(held) = held {
                out.copy_from_slice(held);
                return Ok(());
            }
        }
        self.file.read_without_prefetch(self.start + offset, out)
    }
}
