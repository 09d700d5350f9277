//! Steps that the formats with small groups share.
//!
//! A loop over one group of 16 or 32 does not vectorise well. So values are taken a tile at a time,
//! and each step is one flat loop over the whole tile, which stays in the L1 cache.

use crate::NotFinite;
use crate::float::{Element, Float, SIGN, with_element};

/// Values in a tile.
pub(crate) const TILE: usize = 2048;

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

    /// The largest absolute value of each `group` of `values`.
    #[inline(always)]
    pub fn maxima(&mut self, values: &[f32], group: usize) -> Result<&[f32], NotFinite> {
        // Without the sign, floats order as their bits do, and NaN comes last.
        let found =
            self.reduce(values, group, |a, b| f32::from_bits((a.to_bits() & !SIGN).max(b.to_bits() & !SIGN)));
        let largest = found.iter().fold(0, |largest, value| largest.max(value.to_bits()));
        if f32::from_bits(largest).is_finite() { Ok(found) } else { Err(NotFinite) }
    }

    /// The sum of each `group` of `values`, in one fixed order whatever the instruction set.
    #[inline(always)]
    pub fn sums(&mut self, values: &[f32], group: usize) -> &[f32] {
        self.reduce(values, group, |a, b| a + b)
    }

    /// Joins neighbours, again and again, until one value is left of each group.
    #[inline(always)]
    fn reduce(&mut self, values: &[f32], group: usize, join: impl Fn(f32, f32) -> f32 + Copy) -> &[f32] {
        let (mut found, mut rest) = self.0.split_at_mut(values.len() / 2);
        halve(values, found, join);
        for _ in 1..group.ilog2() {
            let next;
            (next, rest) = rest.split_at_mut(found.len() / 2);
            halve(found, next, join);
            found = next;
        }
        found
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

#[inline(always)]
fn halve(values: &[f32], joined: &mut [f32], join: impl Fn(f32, f32) -> f32) {
    for (joined, [a, b]) in joined.iter_mut().zip(values.as_chunks::<2>().0) {
        *joined = join(*a, *b);
    }
}
