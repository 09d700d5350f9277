//! What two searches end with: they change one code at a time, for as long as the fit improves.

use fearless_simd::prelude::*;

use crate::ggml::lanes::splat;
use crate::isa::Floats;

/// The most times that each code is tried.
pub const SWEEPS: usize = 5;

/// The weighted sums that give the least-squares scale.
#[derive(Clone, Copy)]
pub struct Moments<S: Simd> {
    /// Of each value times its code.
    pub cross: Floats<S>,
    /// Of each code squared.
    pub square: Floats<S>,
}

impl<S: Simd> Moments<S> {
    #[inline(always)]
    pub fn none(simd: S) -> Self {
        Moments { cross: splat(simd, 0.0), square: splat(simd, 0.0) }
    }

    #[inline(always)]
    pub fn with(self, value: Floats<S>, weight: Floats<S>, code: Floats<S>) -> Self {
        Moments { cross: self.cross + weight * value * code, square: self.square + weight * code * code }
    }

    #[inline(always)]
    pub fn without(self, value: Floats<S>, weight: Floats<S>, code: Floats<S>) -> Self {
        Moments { cross: self.cross - weight * value * code, square: self.square - weight * code * code }
    }

    /// Returns the code of `value` under the scale that these moments give.
    #[inline(always)]
    pub fn unrounded_code(self, value: Floats<S>) -> Floats<S> {
        value * self.square / self.cross
    }

    /// Takes `new` in the `allowed` lanes where it fits better, and returns those lanes.
    #[inline(always)]
    pub fn improve(&mut self, new: Self, allowed: S::mask32s) -> S::mask32s {
        let better =
            allowed & (new.cross * new.cross * self.square).simd_gt(self.cross * self.cross * new.square);
        // After `select` the compiler would use masked stores, which are very slow on AMD's processors.
        let mask = std::hint::black_box(better.to_vector()).cast_unsigned();
        for (old, new) in [(&mut self.cross, new.cross), (&mut self.square, new.square)] {
            *old = Floats::<S>::from_bits(old.to_bits() & !mask | new.to_bits() & mask);
        }
        better
    }

    #[inline(always)]
    pub fn scale(self, simd: S) -> Floats<S> {
        self.square.simd_gt(0.0).select(self.cross / self.square, splat(simd, 0.0))
    }
}
