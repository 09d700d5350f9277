//! The search for a scale and an offset, as in Q4_K.

use fearless_simd::prelude::*;

use crate::ggml::lanes::{nearest, nearest_small, outlined, range, splat, sum};
use crate::isa::Floats;

/// The candidates. Step `k` stretches a group's range over `first + k * stride` more than the highest code.
#[derive(Clone, Copy)]
pub struct Steps {
    pub first: f32,
    pub stride: f32,
    pub last_step: u8,
    /// Whether candidates are compared by absolute error and not by squared error.
    pub absolute: bool,
}

impl Steps {
    pub const WITH_IMPORTANCE: Steps = Steps { first: -0.9, stride: 0.05, last_step: 36, absolute: false };
}

/// A value is `scale * code + low`, and `low` is never positive.
#[derive(Clone, Copy)]
pub struct Fit<S: Simd> {
    pub scale: Floats<S>,
    pub low: Floats<S>,
}

/// A value's code is `factor * (value - origin)`, rounded and clamped.
#[derive(Clone, Copy)]
struct Grid<S: Simd> {
    factor: Floats<S>,
    origin: Floats<S>,
}

/// A group, and the best candidate for it so far.
#[derive(Clone, Copy)]
struct Group<'a, S: Simd> {
    values: &'a [Floats<S>],
    weights: &'a [Floats<S>],
    least: Floats<S>,
    high: Floats<S>,
    /// The lanes that need no scale, since their range is empty.
    flat: S::mask32s,
    total_weight: Floats<S>,
    weighted_sum: Floats<S>,
    grid: Grid<S>,
    fit: Fit<S>,
    error: Floats<S>,
}

/// Returns the fits of `N` groups of at most 32 values, and writes their `codes`, which are in `0..=top`. Each
/// addition to a sum waits for the one before, so two groups at once take little longer than one.
#[inline(never)]
pub fn search<S: Simd, const N: usize>(
    simd: S,
    values: &[Floats<S>],
    weights: &[Floats<S>],
    top: f32,
    steps: Steps,
    codes: &mut [Floats<S>],
) -> [Fit<S>; N] {
    outlined!(simd, {
        let size = values.len() / N;
        let mut groups = [Group::new(simd, &values[..size], &weights[..size], top); N];
        for at in 1..N {
            groups[at] = Group::new(simd, &values[at * size..][..size], &weights[at * size..][..size], top);
        }
        let mut grids = groups.map(|group| group.grid);
        let mut fits = groups.map(|group| group.fit);
        let mut candidates = [[splat(simd, 0.0); N]; 32];
        let candidates = &mut candidates[..size];
        moments::<S, N, false>(simd, &groups, grids, top, candidates);
        for (error, group) in errors(simd, &groups, fits, steps, candidates).into_iter().zip(&mut groups) {
            group.error = error;
        }
        for step in 0..=steps.last_step {
            let stretched = splat(simd, steps.first + steps.stride * f32::from(step) + top);
            let mut small = S::mask32s::splat(simd, true);
            for (grid, group) in grids.iter_mut().zip(&groups) {
                // Each candidate starts from the best low so far, and not from the least value.
                *grid = Grid { factor: stretched / (group.high - group.fit.low), origin: group.fit.low };
                small &= group.flat | (grid.factor * (group.least - grid.origin)).abs().simd_lt(1e6);
            }
            let moments = match small.all_true() {
                true => moments::<S, N, true>(simd, &groups, grids, top, candidates),
                false => moments::<S, N, false>(simd, &groups, grids, top, candidates),
            };
            let mut solved = [small; N];
            for at in 0..N {
                (fits[at], solved[at]) = groups[at].solve(simd, moments[at]);
            }
            let errors = errors(simd, &groups, fits, steps, candidates);
            for at in 0..N {
                groups[at].consider(grids[at], fits[at], solved[at], errors[at]);
            }
        }
        for ((fit, group), codes) in fits.iter_mut().zip(&groups).zip(codes.chunks_exact_mut(size)) {
            *fit = group.finish(simd, top, codes);
        }
        fits
    })
}

impl<'a, S: Simd> Group<'a, S> {
    #[inline(always)]
    fn new(simd: S, values: &'a [Floats<S>], weights: &'a [Floats<S>], top: f32) -> Self {
        let zeros = splat(simd, 0.0);
        let (least, high) = range::<S>(values);
        let low = least.simd_gt(0.0).select(zeros, least);
        let mut weighted_sum = zeros;
        for (value, weight) in values.iter().zip(weights) {
            weighted_sum += *weight * *value;
        }
        let factor = splat(simd, top) / (high - low);
        Group {
            values,
            weights,
            least,
            high,
            flat: high.simd_eq(low),
            total_weight: sum(simd, weights),
            weighted_sum,
            grid: Grid { factor, origin: low },
            fit: Fit { scale: factor.recip(), low },
            error: zeros,
        }
    }

    /// Returns the least-squares fit, and the lanes that have one.
    #[inline(always)]
    fn solve(&self, simd: S, [linear, square, cross]: [Floats<S>; 3]) -> (Fit<S>, S::mask32s) {
        let determinant = self.total_weight * square - linear * linear;
        let scale = (self.total_weight * cross - self.weighted_sum * linear) / determinant;
        let low = (square * self.weighted_sum - linear * cross) / determinant;
        let positive = low.simd_gt(0.0);
        let fit = Fit {
            scale: positive.select(cross / square, scale),
            low: positive.select(splat(simd, 0.0), low),
        };
        (fit, determinant.simd_gt(0.0) & !self.flat)
    }

    #[inline(always)]
    fn consider(&mut self, grid: Grid<S>, fit: Fit<S>, solved: S::mask32s, error: Floats<S>) {
        let better = solved & error.simd_lt(self.error);
        self.error = better.select(error, self.error);
        self.fit.scale = better.select(fit.scale, self.fit.scale);
        self.fit.low = better.select(fit.low, self.fit.low);
        self.grid.factor = better.select(grid.factor, self.grid.factor);
        self.grid.origin = better.select(grid.origin, self.grid.origin);
    }

    #[inline(always)]
    fn finish(&self, simd: S, top: f32, codes: &mut [Floats<S>]) -> Fit<S> {
        let factor = self.flat.select(splat(simd, 0.0), self.grid.factor);
        for (code, value) in codes.iter_mut().zip(self.values) {
            *code = nearest::<S>(factor * (*value - self.grid.origin)).max(0.0).min(top);
        }
        Fit { scale: self.flat.select(splat(simd, 0.0), self.fit.scale), low: self.fit.low }
    }
}

/// Writes each group's `codes`, and returns the weighted sums of them, of their squares, and of their products
/// with the values. `SMALL` promises that no scaled value reaches 2^22.
#[inline(always)]
fn moments<S: Simd, const N: usize, const SMALL: bool>(
    simd: S,
    groups: &[Group<S>; N],
    grids: [Grid<S>; N],
    top: f32,
    codes: &mut [[Floats<S>; N]],
) -> [[Floats<S>; 3]; N] {
    let mut sums = [[splat(simd, 0.0); 3]; N];
    for (place, codes) in codes.iter_mut().enumerate() {
        for at in 0..N {
            let value = groups[at].values[place];
            let scaled = grids[at].factor * (value - grids[at].origin);
            let rounded = if SMALL { nearest_small::<S>(scaled) } else { nearest::<S>(scaled) };
            codes[at] = rounded.max(0.0).min(top);
            let weighted = groups[at].weights[place] * codes[at];
            let [linear, square, cross] = &mut sums[at];
            *linear += weighted;
            *square += weighted * codes[at];
            *cross += weighted * value;
        }
    }
    sums
}

#[inline(always)]
fn errors<S: Simd, const N: usize>(
    simd: S,
    groups: &[Group<S>; N],
    fits: [Fit<S>; N],
    steps: Steps,
    codes: &[[Floats<S>; N]],
) -> [Floats<S>; N] {
    let mut sums = [splat(simd, 0.0); N];
    for (place, codes) in codes.iter().enumerate() {
        for at in 0..N {
            let error = fits[at].scale * codes[at] + fits[at].low - groups[at].values[place];
            sums[at] += groups[at].weights[place] * if steps.absolute { error.abs() } else { error * error };
        }
    }
    sums
}
