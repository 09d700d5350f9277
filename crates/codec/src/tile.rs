//! Scratch space for loops that take several steps over the same values, and so must stay in the L1 cache.

use crate::float::{Element, Float, with_element};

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
}
