//! Shares a file's data with its source, where the two lie alike within the file system's blocks.

use std::collections::BTreeMap;
use std::ops::Range;

use ckptforge_store::{CLONE_BLOCK, InputFile, OutputFile};

use crate::sharding::Shard;
use crate::tensor::{Data, Tensor};

/// Bytes that are contiguous in a source file and in the output.
struct Extent<'a> {
    file: &'a InputFile,
    source_offset: u64,
    /// Counted from the start of the output's data section.
    offset: u64,
    len: u64,
}

impl Extent<'_> {
    /// Where within a block the data section must start for this extent to be cloned.
    fn phase(&self) -> u64 {
        self.source_offset.wrapping_sub(self.offset) % CLONE_BLOCK
    }

    /// The whole blocks of the source that the extent covers.
    fn blocks(&self) -> Range<u64> {
        let start = self.source_offset.next_multiple_of(CLONE_BLOCK);
        start..start.max((self.source_offset + self.len) / CLONE_BLOCK * CLONE_BLOCK)
    }
}

/// The extents of one output file that can be cloned. They all have one phase.
pub(super) struct Clones<'a>(Vec<Extent<'a>>);

impl<'a> Clones<'a> {
    /// The tensors lie end to end. A dropped tensor shifts those after it, so the phase that serves most bytes is taken.
    pub fn of(shard: &'a Shard) -> Clones<'a> {
        let mut extents = Vec::new();
        let mut offset = 0;
        for (_, tensor) in shard.tensors() {
            add_extents(tensor, offset, &mut extents);
            offset += tensor.spec.bytes();
        }
        extents.retain(|extent| !extent.blocks().is_empty());
        let mut bytes_by_phase: BTreeMap<u64, u64> = BTreeMap::new();
        for extent in &extents {
            *bytes_by_phase.entry(extent.phase()).or_default() += extent.len;
        }
        let best = bytes_by_phase.into_iter().max_by_key(|(_, bytes)| *bytes).map(|(phase, _)| phase);
        extents.retain(|extent| Some(extent.phase()) == best);
        Clones(extents)
    }

    /// Where the data section starts, after a header that needs `room` bytes.
    pub fn data_start(&self, room: u64) -> u64 {
        self.0.first().map_or(room, |extent| room + extent.phase().wrapping_sub(room) % CLONE_BLOCK)
    }

    /// The bytes that would take no room beside `scratch`, which is tried with one block.
    pub fn saving(&self, scratch: &OutputFile) -> u64 {
        let works = |extent: &Extent| scratch.clone_from(extent.file, extent.blocks().start, 0, CLONE_BLOCK);
        let sizes = self.0.iter().map(|extent| extent.blocks().end - extent.blocks().start);
        if self.0.first().is_some_and(works) { sizes.sum() } else { 0 }
    }

    /// Clones what the file system will, and returns those ranges of `target` in order.
    pub fn make(&self, target: &OutputFile, data_start: u64) -> Vec<Range<u64>> {
        let clone = |extent: &Extent| {
            let blocks = extent.blocks();
            let len = blocks.end - blocks.start;
            let start = data_start + extent.offset + (blocks.start - extent.source_offset);
            target.clone_from(extent.file, blocks.start, start, len).then_some(start..start + len)
        };
        self.0.iter().filter_map(clone).collect()
    }
}

fn add_extents<'a>(tensor: &'a Tensor, offset: u64, extents: &mut Vec<Extent<'a>>) {
    match &tensor.data {
        Data::Stored { file, offset: source_offset } => {
            let next = Extent { file, source_offset: *source_offset, offset, len: tensor.spec.bytes() };
            let is_before = |last: &&mut Extent| {
                std::ptr::eq(last.file, next.file)
                    && last.source_offset + last.len == next.source_offset
                    && last.offset + last.len == next.offset
            };
            match extents.last_mut().filter(is_before) {
                Some(last) => last.len += next.len,
                None => extents.push(next),
            }
        }
        Data::Joined(pieces) => {
            for (start, piece) in pieces.iter() {
                add_extents(piece, offset + start, extents);
            }
        }
        Data::Inline(_) | Data::Slice { .. } | Data::Computed { .. } => {}
    }
}
