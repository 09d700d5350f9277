//! Launches `kernels/compare.cuh`.

use bytemuck::{Pod, Zeroable};
use ckptforge_codec::compare::{Difference, Limit};
use ckptforge_engine::Result;

use crate::lane::{Buffer, Grid, Lane, pointer, value};
use crate::types::{Floats, float_id};

/// The values that a warp of 32 threads sums, as the CPU sums a tile.
const TALLY_VALUES: u64 = 2048;

/// The bytes in which two tensors differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mismatches {
    pub count: u64,
    pub first: Option<u64>,
}

impl Mismatches {
    pub(crate) fn then(self, later: Mismatches) -> Mismatches {
        Mismatches { count: self.count + later.count, first: self.first.or(later.first) }
    }
}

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
        let (saturated, strays) = (saturated.into(), strays.into());
        Difference { squared_error, squared_original, largest_error, saturated, strays }
    }
}

impl Lane {
    /// The two begin at `offset` in their tensors.
    pub fn compare_bytes(&mut self, found: Buffer, original: Buffer, offset: u64) -> Result<Mismatches> {
        assert_eq!(found.len, original.len);
        let (bytes, out) = (found.len as u64, self.zeros(16)?);
        let arguments = [pointer(found), pointer(original), value(bytes), pointer(out)];
        // SAFETY: both inputs hold `bytes`, and the output two counters.
        unsafe { self.launch(c"compare_bytes", Grid::covering(bytes, 16), arguments) }?;
        let [count, not_first] = self.download::<[u64; 2]>(out)?[0];
        Ok(Mismatches { count, first: (count > 0).then(|| offset.saturating_add(!not_first)) })
    }

    /// One difference for every `block` values, each summed in the order in which the CPU sums a block.
    /// `ceilings` stands in for those of `limit`.
    pub fn compare_values(
        &mut self,
        [found, original]: [Floats; 2],
        ceilings: Option<Buffer>,
        limit: Limit,
        block: u64,
    ) -> Result<Vec<Difference>> {
        let count = found.count();
        assert!(
            original.count() == count && ceilings.is_none_or(|ceilings| ceilings.len as u64 == 4 * count)
        );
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
