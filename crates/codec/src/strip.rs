//! Scratch space for loops that make several passes over the same values, and so must stay in the L1 cache.

use crate::float::{Float, FloatType, with_float_type};

/// The number of values in a strip.
pub(crate) const STRIP: usize = 2048;

/// Scratch space for one strip.
#[repr(align(64))]
pub(crate) struct Strip<T>(pub [T; STRIP]);

impl<T: Copy + Default> Strip<T> {
    #[inline(always)]
    pub fn new() -> Strip<T> {
        Strip([T::default(); STRIP])
    }
}

impl Strip<f32> {
    /// Widens the values in `bytes` to f32. `bytes` must hold at most [`STRIP`] values.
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
