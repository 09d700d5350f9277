//! Launches `kernels/compare.cuh`.

use bytemuck::{Pod, Zeroable};
use ckptforge_codec::compare::{Difference, Limit};
use ckptforge_engine::Result;

use crate::lane::{Buffer, Grid, Lane, pointer, value};
use crate::types::{Floats, float_id};

/// The number of values that one warp of 32 threads sums. The CPU sums as many at a time, so that the two
/// round alike.
const TALLY_VALUES: u64 = 2048;

/// The bytes in which two tensors differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mismatches {
    pub count: u64,
    pub first: Option<u64>,
}

impl Mismatches {
    /// Adds the mismatches of a later piece of the same tensors.
    pub(crate) fn merge(self, later: Mismatches) -> Mismatches {
        Mismatches { count: self.count + later.count, first: self.first.or(later.first) }
    }
}

/// The result of the kernel `compare_bytes`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ByteTally {
    count: u64,
    /// The bitwise complement of the first differing offset. A cleared buffer then means that none differs.
    not_first: u64,
}

/// The result of the kernel `compare_values` for one warp.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Tally {
    squared_error: f64,
    squared_original: f64,
    largest_error: f32,
    saturated: u16,
    strays: u16,
}

impl From<&Tally> for Difference {
    fn from(tally: &Tally) -> Difference {
        let Tally { squared_error, squared_original, largest_error, saturated, strays } = *tally;
        Difference {
            squared_error,
            squared_original,
            largest_error,
            saturated: saturated.into(),
            strays: strays.into(),
        }
    }
}

impl Lane {
    /// Compares two buffers that both begin at byte `offset` of their tensors.
    pub fn compare_bytes(&mut self, found: Buffer, original: Buffer, offset: u64) -> Result<Mismatches> {
        assert_eq!(found.len, original.len);
        let bytes = found.len as u64;
        let out = self.zeros(size_of::<ByteTally>())?;
        let arguments = [pointer(found), pointer(original), value(bytes), pointer(out)];
        // SAFETY: both inputs hold `bytes`, and the output two counters.
        unsafe { self.launch(c"compare_bytes", Grid::covering(bytes, 16), arguments) }?;
        let ByteTally { count, not_first } = self.download(out)?[0];
        Ok(Mismatches { count, first: (count > 0).then(|| offset.saturating_add(!not_first)) })
    }

    /// Returns one difference for every `block` values, summed in the same order as on the CPU. `ceilings`
    /// replaces `limit.ceilings`, which is in host memory.
    pub fn compare_values(
        &mut self,
        found: Floats,
        original: Floats,
        ceilings: Option<Buffer>,
        limit: Limit,
        block: u64,
    ) -> Result<Vec<Difference>> {
        let count = found.count();
        assert_eq!(original.count(), count);
        assert!(ceilings.is_none_or(|ceilings| ceilings.len as u64 == 4 * count));
        let out = self.scratch(count.div_ceil(TALLY_VALUES) as usize * size_of::<Tally>())?;
        let arguments = [
            pointer(found.buffer),
            value(float_id(found.float)),
            pointer(original.buffer),
            value(float_id(original.float)),
            pointer(ceilings),
            value([limit.step.to_bits(), limit.floor.to_bits(), limit.clips.into()]),
            value(count),
            pointer(out),
        ];
        // SAFETY: each input holds `count` values, and the output a tally for each warp that has any.
        unsafe { self.launch(c"compare_values", Grid::covering(count, TALLY_VALUES / 32), arguments) }?;
        let sum =
            |tallies: &[Tally]| tallies.iter().map(Into::into).fold(Difference::default(), Difference::merge);
        Ok(self.download(out)?.chunks(block.div_ceil(TALLY_VALUES) as usize).map(sum).collect())
    }
}
