//! Scratch space for loops that make several passes over the same values, and so must stay in the L1 cache.

use crate::float::{Float, FloatType, with_float_type};

/// The number of values in a tile.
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
    /// Widens the values in `bytes` to f32. `bytes` must hold at most [`TILE`] values.
    #[inline(always)]
    pub fn load(&mut self, float: Float, bytes: &[u8]) -> &[f32] {
        with_float_type!(float, F => {
            for (value, raw) in self.0.iter_mut().zip(F::view(bytes)) {
                *value = F::widen(*raw);
            }
        });
        &self.0[..bytes.len() / float.size()]
    }
}
