//! The searches for one group's scale, a value at a time.

use crate::ggml::levels::IQ4_LEVELS;

/// A group with no magnitude of this or more counts as zeros.
pub const TINY: f32 = 1e-15;

/// The candidates of [`Group::affine`] with importance.
pub const THOROUGH: (f32, f32, i32) = (-0.9, 0.05, 36);

/// Rounds to the nearest integer, ties to even. Beyond 2^22 it wraps, as llama.cpp's rounding does.
pub fn nearest(value: f32) -> i32 {
    ((value + 12_582_912.0).to_bits() & 0x7f_ffff) as i32 - 0x40_0000
}

/// Returns the first value of the largest magnitude.
pub fn peak(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |peak, value| if value.abs() > peak.abs() { *value } else { peak })
}

pub fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

pub fn sum(terms: impl Iterator<Item = f32>) -> f32 {
    terms.fold(0.0, |sum, term| sum + term)
}

pub fn mean_square(values: &[f32]) -> f32 {
    sum(values.iter().map(|x| x * x)) / values.len() as f32
}

pub fn map<T: Copy, U>(items: &[T], change: impl Fn(T) -> U) -> Vec<U> {
    items.iter().map(|item| change(*item)).collect()
}

pub fn groups<'a>(values: &'a [f32], weights: &'a [f32], size: usize) -> impl Iterator<Item = Group<'a>> {
    values.chunks(size).zip(weights.chunks(size)).map(|(values, weights)| Group(values, weights))
}

/// A value is `scale * code - offset`.
#[derive(Default)]
pub struct Fit {
    pub scale: f32,
    pub offset: f32,
    pub codes: Vec<i32>,
}

impl Fit {
    fn new(scale: f32, codes: Vec<i32>) -> Fit {
        Fit { scale, offset: 0.0, codes }
    }
}

/// Values, and the weight of each one's error.
#[derive(Clone, Copy)]
pub struct Group<'a>(pub &'a [f32], pub &'a [f32]);

impl Group<'_> {
    fn codes(self, code: impl Fn(f32) -> i32) -> Vec<i32> {
        self.0.iter().map(|value| code(*value)).collect()
    }

    /// Sums `term(weight, value, code)`.
    fn sum(self, codes: &[i32], term: impl Fn(f32, f32, f32) -> f32) -> f32 {
        sum((0..codes.len()).map(|at| term(self.1[at], self.0[at], codes[at] as f32)))
    }

    /// The numerator and the denominator of the least-squares scale.
    fn moments(self, codes: &[i32]) -> (f32, f32) {
        (self.sum(codes, |w, x, l| w * x * l), self.sum(codes, |w, _, l| w * l * l))
    }

    /// Codes are in `-half..half`.
    pub fn symmetric(self, half: i32) -> Fit {
        let peak = peak(self.0);
        if peak.abs() < TINY {
            return Fit::new(0.0, self.codes(|_| -half));
        }
        let mut fit = Fit::default();
        let mut best = 0.0;
        for step in [0].into_iter().chain(-9..0).chain(1..=9) {
            let factor = -(half as f32 + 0.1 * step as f32) / peak;
            let codes = self.codes(|x| nearest(factor * x).clamp(-half, half - 1));
            let (cross, square) = self.moments(&codes);
            if step == 0 || square > 0.0 && cross * cross > best * square {
                fit = Fit::new(if square == 0.0 { 0.0 } else { cross / square }, codes);
                best = fit.scale * cross;
            }
        }
        fit
    }

    /// Q3_K's search without importance.
    pub fn three_bit(self) -> Fit {
        let peak = peak(self.0);
        if peak.abs() < TINY {
            return Fit::new(0.0, self.codes(|_| -4));
        }
        self.polish(self.codes(|x| nearest(-4.0 / peak * x).clamp(-4, 3)), true, 3)
    }

    fn polish(self, mut codes: Vec<i32>, signed: bool, top: i32) -> Fit {
        let stored = |code: i32| if signed { code } else { code & 255 };
        let (mut cross, mut square) = self.moments(&codes);
        codes = codes.into_iter().map(stored).collect();
        for _ in 0..5 {
            for ((x, w), code) in self.0.iter().zip(self.1).zip(&mut codes) {
                let old = *code as f32;
                let other_cross = cross - w * x * old;
                let other_square = square - w * old * old;
                let wanted = nearest(x * other_square / other_cross).min(top);
                let wanted = if signed { wanted.max(-top - 1) } else { wanted };
                let new = wanted as f32;
                let new_cross = other_cross + w * x * new;
                let new_square = other_square + w * new * new;
                let sound = other_cross > 0.0 && (if signed { new_square } else { other_square }) > 0.0;
                if sound && wanted != *code && new_cross * new_cross * square > cross * cross * new_square {
                    *code = stored(wanted);
                    cross = new_cross;
                    square = new_square;
                }
            }
        }
        Fit::new(if square > 0.0 { cross / square } else { 0.0 }, codes)
    }

    /// Codes the scales or offsets of a block's groups in `0..=top`.
    pub fn positive(self, top: i32) -> Fit {
        let most = self.0.iter().fold(0.0, |most, x| if most > *x { most } else { *x });
        if most < TINY {
            return Fit::new(0.0, self.codes(|_| 0));
        }
        let mut best = (0.0, 0.0);
        for step in [0, -4, -3, -2, -1, 1, 2, 3, 4] {
            let factor = (0.1 * step as f32 + top as f32) / most;
            let codes = self
                .codes(|x| if step == 0 { nearest(factor * x) & 255 } else { nearest(factor * x).min(top) });
            let error = self.sum(&codes, |w, x, l| w * (x - 1.0 / factor * l) * (x - 1.0 / factor * l));
            if step == 0 || error < best.0 {
                best = (error, factor);
            }
        }
        self.polish(self.codes(|x| nearest(best.1 * x).min(top)), false, top)
    }

    /// Codes are in `0..=top`. The candidates stretch the range by `first + stride * step`.
    pub fn affine(self, top: i32, (first, stride, steps): (f32, f32, i32), cost: fn(f32) -> f32) -> Fit {
        let Group(values, weights) = self;
        let high = values.iter().fold(values[0], |high, x| if *x > high { *x } else { high });
        let low = values.iter().fold(values[0], |low, x| if *x < low { *x } else { low });
        let low = if low > 0.0 { 0.0 } else { low };
        if high == low {
            return Fit { scale: 0.0, offset: -low, codes: self.codes(|_| 0) };
        }
        let total = sum(weights.iter().copied());
        let moment = sum(weights.iter().zip(values).map(|(w, x)| w * x));
        let error = |fit: &Fit| self.sum(&fit.codes, |w, x, l| w * cost(fit.scale * l - fit.offset - x));
        let factor = top as f32 / (high - low);
        let codes = self.codes(|x| nearest(factor * (x - low)).clamp(0, top));
        let mut best = Fit { scale: 1.0 / factor, offset: -low, codes };
        for step in 0..=steps {
            let low = -best.offset;
            let factor = (first + stride * step as f32 + top as f32) / (high - low);
            let codes = self.codes(|x| nearest(factor * (x - low)).clamp(0, top));
            let linear = self.sum(&codes, |w, _, l| w * l);
            let square = self.sum(&codes, |w, _, l| w * l * l);
            let cross = self.sum(&codes, |w, x, l| w * l * x);
            let determinant = total * square - linear * linear;
            let scale = (total * cross - moment * linear) / determinant;
            let low = (square * moment - linear * cross) / determinant;
            let (scale, low) = if low > 0.0 { (cross / square, 0.0) } else { (scale, low) };
            let fit = Fit { scale, offset: -low, codes };
            if determinant > 0.0 && error(&fit) < error(&best) {
                best = fit;
            }
        }
        best
    }

    /// Returns the scale for IQ4's levels.
    pub fn nonlinear(self) -> f32 {
        let peak = peak(self.0);
        if peak.abs() < TINY {
            return 0.0;
        }
        let mut scale = 0.0;
        let mut best = 0.0;
        for step in -8..=7 {
            let factor = if step == -8 { 1.0 / (peak / 127.0) } else { (step - 127) as f32 / peak };
            let levels = self.codes(|x| IQ4_LEVELS[iq4_code(factor * x) as usize].into());
            let cross = self.sum(&levels, |w, x, l| w * l * x);
            let square = self.sum(&levels, |w, _, l| w * l * l);
            if square > 0.0 && (step == -8 || cross * cross > best * square) {
                scale = cross / square;
                best = scale * cross;
            }
        }
        scale
    }
}

pub fn iq4_code(value: f32) -> i32 {
    let above = IQ4_LEVELS.windows(2).filter(|pair| value < (f32::from(pair[0]) + f32::from(pair[1])) / 2.0);
    15 - above.count() as i32
}
