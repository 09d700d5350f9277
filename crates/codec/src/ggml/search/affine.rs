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

struct Group<'a, S: Simd> {
    values: &'a [Floats<S>],
    weights: &'a [Floats<S>],
    top: f32,
}

/// Returns the fit of one group, and writes its `codes`, which are in `0..=top`.
#[inline(never)]
pub fn search<S: Simd>(
    simd: S,
    values: &[Floats<S>],
    weights: &[Floats<S>],
    top: f32,
    steps: Steps,
    codes: &mut [Floats<S>],
) -> Fit<S> {
    outlined!(simd, {
        let group = Group { values, weights, top };
        let zeros = splat(simd, 0.0);
        let (least, high) = range::<S>(values);
        let low = least.simd_gt(0.0).select(zeros, least);
        let flat = high.simd_eq(low);
        let total = sum(simd, weights);
        let mut moment = zeros;
        for (value, weight) in values.iter().zip(weights) {
            moment += *weight * *value;
        }

        let mut best_grid = Grid::<S> { factor: splat(simd, top) / (high - low), origin: low };
        let mut best = Fit::<S> { scale: best_grid.factor.recip(), low };
        group.code(best_grid, codes);
        let mut least_error = group.error(simd, codes, best, steps.absolute);
        for step in 0..=steps.last_step {
            // Each candidate starts from the best low so far, and not from the least value.
            let stretched = steps.first + steps.stride * f32::from(step) + top;
            let grid = Grid::<S> { factor: splat(simd, stretched) / (high - best.low), origin: best.low };
            let small =
                flat | (grid.factor * (least - grid.origin)).abs().simd_lt(1e6) & grid.factor.is_finite();
            let [linear, square, cross] = match small.all_true() {
                true => group.moments::<true>(simd, grid, codes),
                false => group.moments::<false>(simd, grid, codes),
            };
            let determinant = total * square - linear * linear;
            let fitted_low = (square * moment - linear * cross) / determinant;
            let positive = fitted_low.simd_gt(0.0);
            let fit = Fit::<S> {
                scale: positive.select(cross, total * cross - moment * linear)
                    / positive.select(square, determinant),
                low: positive.select(zeros, fitted_low),
            };
            let error = group.error(simd, codes, fit, steps.absolute);
            let better = determinant.simd_gt(0.0) & error.simd_lt(least_error);
            least_error = better.select(error, least_error);
            best.scale = better.select(fit.scale, best.scale);
            best.low = better.select(fit.low, best.low);
            best_grid.factor = better.select(grid.factor, best_grid.factor);
            best_grid.origin = better.select(grid.origin, best_grid.origin);
        }
        best_grid.factor = flat.select(zeros, best_grid.factor);
        group.code(best_grid, codes);
        Fit { scale: flat.select(zeros, best.scale), low: flat.select(low, best.low) }
    })
}

impl<S: Simd> Group<'_, S> {
    #[inline(always)]
    fn code(&self, grid: Grid<S>, codes: &mut [Floats<S>]) {
        for (code, value) in codes.iter_mut().zip(self.values) {
            *code = nearest::<S>(grid.factor * (*value - grid.origin)).max(0.0).min(self.top);
        }
    }

    /// Writes the `codes`, and returns the weighted sums of them, of their squares, and of their products
    /// with the values. `SMALL` promises that no scaled value reaches 2^22.
    #[inline(always)]
    fn moments<const SMALL: bool>(&self, simd: S, grid: Grid<S>, codes: &mut [Floats<S>]) -> [Floats<S>; 3] {
        let [mut linear, mut square, mut cross] = [splat(simd, 0.0); 3];
        for ((code, value), weight) in codes.iter_mut().zip(self.values).zip(self.weights) {
            let scaled = grid.factor * (*value - grid.origin);
            let rounded = if SMALL { nearest_small::<S>(scaled) } else { nearest::<S>(scaled) };
            let clamped = rounded.max(0.0).min(self.top);
            let weighted = *weight * clamped;
            linear += weighted;
            square += weighted * clamped;
            cross += weighted * *value;
            *code = clamped;
        }
        [linear, square, cross]
    }

    #[inline(always)]
    fn error(&self, simd: S, codes: &[Floats<S>], fit: Fit<S>, absolute: bool) -> Floats<S> {
        let mut sum = splat(simd, 0.0);
        for ((code, value), weight) in codes.iter().zip(self.values).zip(self.weights) {
            let error = fit.scale * *code + fit.low - *value;
            sum += *weight * if absolute { error.abs() } else { error * error };
        }
        sum
    }
}
