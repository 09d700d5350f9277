//! The searches that end by changing one code at a time for as long as the fit improves.

use fearless_simd::prelude::*;

use crate::ggml::lanes::{TINY, low_byte, nearest, nearest_small, outlined, peak, splat, to_floats};
use crate::isa::Floats;

const SWEEPS: usize = 5;

/// The weighted sums that give the least-squares scale.
#[derive(Clone, Copy)]
struct Moments<S: Simd> {
    /// Of each value times its code.
    cross: Floats<S>,
    /// Of each code squared.
    square: Floats<S>,
}

impl<S: Simd> Moments<S> {
    #[inline(always)]
    fn none(simd: S) -> Self {
        Moments { cross: splat(simd, 0.0), square: splat(simd, 0.0) }
    }

    #[inline(always)]
    fn with(self, value: Floats<S>, weight: Floats<S>, code: Floats<S>) -> Self {
        Moments { cross: self.cross + weight * value * code, square: self.square + weight * code * code }
    }

    #[inline(always)]
    fn without(self, value: Floats<S>, weight: Floats<S>, code: Floats<S>) -> Self {
        Moments { cross: self.cross - weight * value * code, square: self.square - weight * code * code }
    }

    /// Returns the code of `value` under the scale that these moments give.
    #[inline(always)]
    fn code(self, value: Floats<S>) -> Floats<S> {
        nearest::<S>(value * self.square / self.cross)
    }

    /// Takes `new` in the `allowed` lanes where it fits better, and returns those lanes.
    #[inline(always)]
    fn improve(&mut self, new: Self, allowed: S::mask32s) -> S::mask32s {
        let better =
            allowed & (new.cross * new.cross * self.square).simd_gt(self.cross * self.cross * new.square);
        self.cross = better.select(new.cross, self.cross);
        self.square = better.select(new.square, self.square);
        better
    }

    #[inline(always)]
    fn scale(self, simd: S) -> Floats<S> {
        self.square.simd_gt(0.0).select(self.cross / self.square, splat(simd, 0.0))
    }
}

/// Q3_K's search without importance. Returns the scales of a block's 16 groups, and writes its `codes`.
///
/// Each change to a group depends on the one before, so the groups take turns to keep the processor busy.
#[inline(never)]
pub fn three_bits<S: Simd>(
    simd: S,
    values: &[Floats<S>; 256],
    codes: &mut [Floats<S>; 256],
) -> [Floats<S>; 16] {
    outlined!(simd, {
        let mut moments = [Moments::none(simd); 16];
        for ((values, codes), moments) in
            values.chunks_exact(16).zip(codes.chunks_exact_mut(16)).zip(&mut moments)
        {
            *moments = start(simd, values, codes);
        }
        // A group has settled once no lane changed in a whole round of its values.
        let mut settled_at = [16; 16];
        let mut unsettled: [usize; 16] = std::array::from_fn(|group| group);
        let mut count = 16;
        let mut others = moments;
        let mut wanted = [splat(simd, 0.0); 16];
        for step in 0..SWEEPS * 16 {
            // Both lists are built without a branch, since one would often be mispredicted.
            let mut changing = [0; 16];
            let mut changes = 0;
            for group in &unsettled[..count] {
                let group = group % 16;
                let at = 16 * group + step % 16;
                let value = values[at];
                others[group] = moments[group].without(value, value * value, codes[at]);
                wanted[group] = others[group].code(value).max(-4.0).min(3.0);
                changing[changes % 16] = group;
                changes += usize::from(wanted[group].simd_ne(codes[at]).any_true());
            }
            for group in &changing[..changes] {
                let group = group % 16;
                let at = 16 * group + step % 16;
                let value = values[at];
                let new = others[group].with(value, value * value, wanted[group]);
                let allowed = others[group].cross.simd_gt(0.0)
                    & wanted[group].simd_ne(codes[at])
                    & new.square.simd_gt(0.0);
                let better = moments[group].improve(new, allowed);
                codes[at] = better.select(wanted[group], codes[at]);
                settled_at[group] =
                    std::hint::select_unpredictable(better.any_true(), step + 17, settled_at[group]);
            }
            let before = std::mem::take(&mut count);
            for index in 0..before {
                let group = unsettled[index] % 16;
                unsettled[count % 16] = group;
                count += usize::from(settled_at[group] > step + 1);
            }
            if count == 0 {
                break;
            }
        }
        let mut scales = [splat(simd, 0.0); 16];
        for (scale, moments) in scales.iter_mut().zip(moments) {
            *scale = moments.scale(simd);
        }
        scales
    })
}

/// Codes a group so that its peak is -4. A tiny group gets moments of 0, which no change is allowed to improve.
#[inline(always)]
fn start<S: Simd>(simd: S, values: &[Floats<S>], codes: &mut [Floats<S>]) -> Moments<S> {
    let peak = peak(simd, values);
    let factor = splat(simd, -4.0) / peak;
    let tiny = peak.abs().simd_lt(TINY);
    let mut moments = Moments::none(simd);
    for (code, value) in codes.iter_mut().zip(values) {
        *code = tiny.select(splat(simd, -4.0), nearest_small::<S>(factor * *value).min(3.0));
        moments = moments.with(*value, *value * *value, *code);
    }
    Moments {
        cross: tiny.select(splat(simd, 0.0), moments.cross),
        square: tiny.select(splat(simd, 0.0), moments.square),
    }
}

/// Codes the scales or the offsets of a block's groups in `0..=top`, and returns the unit of those `codes`.
/// llama.cpp keeps the codes in bytes, so that of a negative value wraps.
#[inline(never)]
pub fn positive<S: Simd>(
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
                let wanted = others.code(*value).min(top);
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
