//! The search for the unit of a block's scales or offsets, with importance.

use fearless_simd::prelude::*;

use super::polish::{Moments, SWEEPS};
use crate::ggml::lanes::{TINY, low_byte, nearest, outlined, splat, to_floats};
use crate::isa::Floats;

/// Codes the scales or the offsets of a block's groups in `0..=top`, and returns the unit of those `codes`.
/// llama.cpp keeps the codes in bytes, so that of a negative value wraps.
#[inline(never)]
pub fn search<S: Simd>(
    simd: S,
    values: &[Floats<S>],
    weights: &[Floats<S>],
    top: f32,
    codes: &mut [Floats<S>],
) -> Floats<S> {
    outlined!(simd, {
        let zeros = splat(simd, 0.0);
        let mut most = zeros;
        for value in values {
            most = most.simd_gt(*value).select(most, *value);
        }
        let factor = best_factor(simd, values, weights, top, most);
        let mut moments = Moments::none(simd);
        for ((code, value), weight) in codes.iter_mut().zip(values).zip(weights) {
            let wanted = nearest::<S>(factor * *value).min(top);
            moments = moments.with(*value, *weight, wanted);
            *code = wrapped::<S>(wanted);
        }
        for _ in 0..SWEEPS {
            let mut changed = false;
            for ((code, value), weight) in codes.iter_mut().zip(values).zip(weights) {
                let others = moments.without(*value, *weight, *code);
                let wanted = nearest::<S>(others.unrounded_code(*value)).min(top);
                let allowed = others.cross.simd_gt(0.0) & others.square.simd_gt(0.0) & wanted.simd_ne(*code);
                let better = moments.improve(others.with(*value, *weight, wanted), allowed);
                *code = better.select(wrapped::<S>(wanted), *code);
                changed |= better.any_true();
            }
            if !changed {
                break;
            }
        }
        let tiny = most.simd_lt(TINY);
        for code in codes.iter_mut() {
            *code = tiny.select(zeros, *code);
        }
        tiny.select(zeros, moments.scale(simd))
    })
}

#[inline(always)]
fn best_factor<S: Simd>(
    simd: S,
    values: &[Floats<S>],
    weights: &[Floats<S>],
    top: f32,
    most: Floats<S>,
) -> Floats<S> {
    let mut best = splat(simd, 0.0);
    let mut least_error = best;
    for step in [0, -4, -3, -2, -1, 1, 2, 3, 4] {
        let factor = splat(simd, 0.1 * step as f32 + top) / most;
        let mut error = splat(simd, 0.0);
        for (value, weight) in values.iter().zip(weights) {
            let code = nearest::<S>(factor * *value);
            let difference =
                *value - factor.recip() * if step == 0 { wrapped::<S>(code) } else { code.min(top) };
            error += *weight * difference * difference;
        }
        let better = error.simd_lt(least_error) | S::mask32s::splat(simd, step == 0);
        best = better.select(factor, best);
        least_error = better.select(error, least_error);
    }
    best
}

#[inline(always)]
fn wrapped<S: Simd>(codes: Floats<S>) -> Floats<S> {
    to_floats::<S>(low_byte::<S>(codes))
}
