//! The searches that end by changing one code at a time for as long as the fit improves.

use std::num::NonZero;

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
    fn unrounded_code(self, value: Floats<S>) -> Floats<S> {
        value * self.square / self.cross
    }

    /// Takes `new` in the `allowed` lanes where it fits better, and returns those lanes.
    #[inline(always)]
    fn improve(&mut self, new: Self, allowed: S::mask32s) -> S::mask32s {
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
        let mut others = moments;
        let mut wanted = [splat(simd, 0.0); 16];
        // For each place in a group, a bit for each group that changed there or later in the last sweep.
        let mut changed_since = [u16::MAX; 16];
        for _ in 0..SWEEPS {
            let mut changed = 0;
            for (place, changed_here) in changed_since.iter_mut().enumerate() {
                // A group that has not changed since this place was last tried never will.
                let unsettled = changed | std::mem::take(changed_here);
                for group in Groups(unsettled) {
                    let value = values[16 * group + place];
                    others[group] = moments[group].without(value, value * value, codes[16 * group + place]);
                    wanted[group] = others[group].unrounded_code(value);
                }
                // Most codes stay. The others are noted without a branch, which would often be mispredicted.
                let mut differing = 0;
                for group in Groups(unsettled) {
                    let code = nearest::<S>(wanted[group]).max(-4.0).min(3.0);
                    let change = others[group]
                        .cross
                        .simd_gt(0.0)
                        .select(code - codes[16 * group + place], splat(simd, 0.0));
                    wanted[group] = change;
                    differing |= u16::from(change.simd_ne(0.0).any_true()) << group;
                }
                for group in Groups(differing) {
                    let at = 16 * group + place;
                    let value = values[at];
                    let change = wanted[group];
                    let new = others[group].with(value, value * value, codes[at] + change);
                    let better = moments[group].improve(new, change.simd_ne(0.0) & new.square.simd_gt(0.0));
                    codes[at] += better.select(change, splat(simd, 0.0));
                    *changed_here |= u16::from(better.any_true()) << group;
                }
                changed |= *changed_here;
            }
            if changed == 0 {
                break;
            }
            for place in (0..15).rev() {
                changed_since[place] |= changed_since[place + 1];
            }
        }
        let mut scales = [splat(simd, 0.0); 16];
        for (scale, moments) in scales.iter_mut().zip(moments) {
            *scale = moments.scale(simd);
        }
        scales
    })
}

/// The groups whose bits are set.
struct Groups(u16);

impl Iterator for Groups {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        let group = NonZero::new(self.0)?.trailing_zeros();
        self.0 &= self.0 - 1;
        Some(group as usize)
    }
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
