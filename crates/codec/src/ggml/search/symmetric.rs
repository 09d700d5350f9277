//! The search for a scale with no offset, as in Q6_K.

use fearless_simd::prelude::*;

use crate::ggml::lanes::{TINY, nearest, nearest_small, outlined, peak, splat};
use crate::isa::Floats;

/// The best candidate so far.
struct Best<S: Simd> {
    factor: Floats<S>,
    scale: Floats<S>,
    /// How much the fit lowers the weighted squared error.
    gain: Floats<S>,
}

/// A group of at most 32 values.
struct Group<'a, S: Simd> {
    values: &'a [Floats<S>],
    weights: &'a [Floats<S>],
    /// Each weight times its value.
    products: &'a [Floats<S>],
    peak: Floats<S>,
    half: f32,
}

/// Returns the scale of a group of at most 32 `values`, and writes its `codes`, which are in `-half..half`.
#[inline(never)]
pub fn search<S: Simd>(
    simd: S,
    values: &[Floats<S>],
    weights: &[Floats<S>],
    half: f32,
    codes: &mut [Floats<S>],
) -> Floats<S> {
    outlined!(simd, {
        let zeros = splat(simd, 0.0);
        let peak = peak(simd, values);
        // The codes' place is free until the end.
        for ((product, value), weight) in codes.iter_mut().zip(values).zip(weights) {
            *product = *weight * *value;
        }
        let group = Group { values, weights, products: codes, peak, half };
        let mut best = Best { factor: zeros, scale: zeros, gain: zeros };
        // The peak scales to -(half + step / 10), so few steps can give a code under -half.
        group.try_steps::<3, false>(simd, [0, -9, -8], &mut best);
        for first in [-7, -4] {
            group.try_steps::<3, false>(simd, [first, first + 1, first + 2], &mut best);
        }
        group.try_steps::<4, false>(simd, [-1, 1, 2, 3], &mut best);
        for first in [4, 7] {
            group.try_steps::<3, true>(simd, [first, first + 1, first + 2], &mut best);
        }
        let tiny = peak.abs().simd_lt(TINY);
        for (code, value) in codes.iter_mut().zip(values) {
            *code = tiny
                .select(splat(simd, -half), nearest::<S>(best.factor * *value).max(-half).min(half - 1.0));
        }
        tiny.select(zeros, best.scale)
    })
}

impl<S: Simd> Group<'_, S> {
    /// Tries `N` candidates at once, so that their sums do not wait for each other.
    #[inline(always)]
    fn try_steps<const N: usize, const CLAMP_BELOW: bool>(
        &self,
        simd: S,
        steps: [i32; N],
        best: &mut Best<S>,
    ) {
        let zeros = splat(simd, 0.0);
        let mut factors = [zeros; N];
        for (factor, step) in factors.iter_mut().zip(steps) {
            *factor = splat(simd, -(self.half + 0.1 * step as f32)) / self.peak;
        }
        let mut crosses = [zeros; N];
        let mut squares = [zeros; N];
        for ((value, weight), product) in self.values.iter().zip(self.weights).zip(self.products) {
            for at in 0..N {
                let code = nearest_small::<S>(factors[at] * *value).min(self.half - 1.0);
                let code = if CLAMP_BELOW { code.max(-self.half) } else { code };
                crosses[at] += *product * code;
                squares[at] += *weight * code * code;
            }
        }
        for at in 0..N {
            let cross = crosses[at];
            let square = squares[at];
            if steps[at] == 0 {
                let scale = square.simd_eq(0.0).select(zeros, cross / square);
                *best = Best { factor: factors[at], scale, gain: scale * cross };
                continue;
            }
            let better = square.simd_gt(0.0) & (cross * cross).simd_gt(best.gain * square);
            best.factor = better.select(factors[at], best.factor);
            best.scale = better.select(cross / square, best.scale);
            best.gain = better.select(cross / square * cross, best.gain);
        }
    }
}
