//! Steps that the formats with small groups share.
//!
//! A loop over one group of 16 or 32 does not vectorise well. So values are taken a tile at a time,
//! and each step is one flat loop over the whole tile, which stays in the L1 cache.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u32x16};

use crate::NotFinite;
use crate::float::{Element, Float, SIGN, with_element};

/// Values in a tile.
pub(crate) const TILE: usize = 2048;

pub(crate) const LANES: usize = 16;

/// Scratch space for one tile.
#[repr(align(64))]
pub(crate) struct Tile<T>(pub [T; TILE]);

impl<T: Copy + Default> Tile<T> {
    #[inline(always)]
    pub fn new() -> Tile<T> {
        Tile([T::default(); TILE])
    }
}

impl Tile<f32> {
    /// Widens the values in `bytes`, a tile of them at most.
    #[inline(always)]
    pub fn load(&mut self, float: Float, bytes: &[u8]) -> &[f32] {
        with_element!(float, E => {
            for (value, raw) in self.0.iter_mut().zip(E::view(bytes)) {
                *value = E::widen(*raw);
            }
        });
        &self.0[..bytes.len() / float.size()]
    }

    /// The largest absolute value of each `group` of the first `count` values.
    #[inline(always)]
    pub fn maxima<S: Simd>(
        &mut self,
        simd: S,
        values: &Tile<f32>,
        count: usize,
        group: usize,
    ) -> Result<&[f32], NotFinite> {
        let found = self.reduce::<S, false>(simd, values, count, group);
        let largest = found.iter().fold(0, |largest, value| largest.max(value.to_bits()));
        if f32::from_bits(largest).is_finite() { Ok(found) } else { Err(NotFinite) }
    }

    /// The sum of each `group` of the first `count` values, in one fixed order whatever the instruction set.
    #[inline(always)]
    pub fn sums<S: Simd>(&mut self, simd: S, values: &Tile<f32>, count: usize, group: usize) -> &[f32] {
        self.reduce::<S, true>(simd, values, count, group)
    }

    /// Joins neighbours, again and again, until one value is left of each group.
    /// It works in whole vectors, and ignores what comes of the values past `count`.
    #[inline(always)]
    fn reduce<S: Simd, const IS_SUM: bool>(
        &mut self,
        simd: S,
        values: &Tile<f32>,
        count: usize,
        group: usize,
    ) -> &[f32] {
        let whole = count.next_multiple_of(LANES * group);
        let (mut found, mut rest) = self.0.split_at_mut(whole / 2);
        halve::<S, IS_SUM>(simd, &values.0, found);
        for _ in 1..group.ilog2() {
            let next;
            (next, rest) = rest.split_at_mut(found.len() / 2);
            halve::<S, IS_SUM>(simd, found, next);
            found = next;
        }
        &found[..count / group]
    }

    /// Repeats each of `values` `GROUP` times.
    #[inline(always)]
    pub fn spread<const GROUP: usize>(&mut self, values: &[f32]) -> &[f32] {
        for (group, value) in self.0.as_chunks_mut::<GROUP>().0.iter_mut().zip(values) {
            // Opaque, or the compiler vectorises across groups, with a scatter for every lane.
            *std::hint::black_box(group) = [*value; GROUP];
        }
        &self.0[..values.len() * GROUP]
    }
}

/// In explicit vectors: the compiler's own version of this loop leaves a long scalar tail.
#[inline(always)]
fn halve<S: Simd, const IS_SUM: bool>(simd: S, values: &[f32], joined: &mut [f32]) {
    for (joined, pairs) in
        joined.as_chunks_mut::<LANES>().0.iter_mut().zip(values.as_chunks::<{ 2 * LANES }>().0)
    {
        let (a, b) = (f32x16::from_slice(simd, &pairs[..LANES]), f32x16::from_slice(simd, &pairs[LANES..]));
        let (even, odd) = (a.unzip_low(b), a.unzip_high(b));
        // Without the sign, floats order as their bits do, and NaN comes last.
        let larger = (even.bitcast::<u32x16<S>>() & !SIGN).max(odd.bitcast::<u32x16<S>>() & !SIGN);
        if IS_SUM { even + odd } else { larger.bitcast() }.store_slice(joined);
    }
}
