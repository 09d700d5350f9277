//! llama.cpp's scalar arithmetic, with another block in each lane.
//!
//! No operation crosses lanes and none is fused, so every sum is rounded as llama.cpp rounds it, at any
//! vector width. Codes stay floats until they are packed.

use fearless_simd::prelude::*;

use crate::isa::{Floats, Words};

/// A group with no magnitude of this or more counts as zeros.
pub const TINY: f32 = 1e-15;

/// Adding this to a number under 2^22 leaves the nearest integer in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// Compiles `$body` for the instruction set of `$simd`, for use in a function that is not inlined. The
/// searches are long and have many callers, so inlining them would multiply the time to compile.
macro_rules! outlined {
    ($simd:expr, $body:expr) => {
        $simd.vectorize(
            #[inline(always)]
            || $body,
        )
    };
}
pub(super) use outlined;

#[inline(always)]
pub fn splat<S: Simd>(simd: S, value: f32) -> Floats<S> {
    Floats::<S>::splat(simd, value)
}

/// Rounds to the nearest integer, ties to even. Beyond 2^22 it wraps, and NaN gives 0, as in llama.cpp.
#[inline(always)]
pub fn nearest<S: Simd>(values: Floats<S>) -> Floats<S> {
    Floats::<S>::from_bits((values + ROUNDER).to_bits() & 0x7f_ffff | 0x4b00_0000) - ROUNDER
}

/// A faster [`nearest`] for magnitudes under 2^22.
#[inline(always)]
pub fn nearest_small<S: Simd>(values: Floats<S>) -> Floats<S> {
    values.round_ties_even()
}

/// Returns the low byte of each integer's two's complement.
#[inline(always)]
pub fn low_byte<S: Simd>(integers: Floats<S>) -> Words<S> {
    (integers + ROUNDER).to_bits() & 255
}

#[inline(always)]
pub fn to_floats<S: Simd>(integers: Words<S>) -> Floats<S> {
    integers.cast_signed().to_float()
}

/// Returns the first value of the largest magnitude.
#[inline(always)]
pub fn peak<S: Simd>(simd: S, values: &[Floats<S>]) -> Floats<S> {
    let mut peak = splat(simd, 0.0);
    let mut amax = peak;
    for value in values {
        let larger = value.abs().simd_gt(amax);
        peak = larger.select(*value, peak);
        amax = larger.select(value.abs(), amax);
    }
    peak
}

/// Returns the least and the greatest value. Of +0 and -0 the first is kept.
#[inline(always)]
pub fn range<S: Simd>(values: &[Floats<S>]) -> (Floats<S>, Floats<S>) {
    let mut low = values[0];
    let mut high = values[0];
    for value in values {
        low = value.simd_lt(low).select(*value, low);
        high = value.simd_gt(high).select(*value, high);
    }
    (low, high)
}

#[inline(always)]
pub fn sum<S: Simd>(simd: S, terms: &[Floats<S>]) -> Floats<S> {
    let mut sum = splat(simd, 0.0);
    for term in terms {
        sum += *term;
    }
    sum
}

#[inline(always)]
pub fn sum_of_squares<S: Simd>(simd: S, values: &[Floats<S>]) -> Floats<S> {
    let mut sum = splat(simd, 0.0);
    for value in values {
        sum += *value * *value;
    }
    sum
}

/// Returns 1 over each scale, or 0 for a scale of 0.
#[inline(always)]
pub fn inverse<S: Simd>(simd: S, scales: Floats<S>) -> Floats<S> {
    scales.simd_eq(0.0).select(splat(simd, 0.0), scales.recip())
}
