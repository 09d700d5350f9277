//! Measures the error of decoded values, and defines how much error each format may have.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, f64x8};

use crate::decode::{Coded, DecodedStrip, StripDecoder};
use crate::isa::{Floats, vectorised};
use crate::strip::{STRIP, Strip};
use crate::{Float, Isa, Loss, Number};

/// The most error that a correct encoding has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget {
    pub name: &'static str,
    /// The limit for a whole tensor: the RMS of the error over the RMS of the original.
    pub relative_rms: f64,
    /// The limit for one value, as a fraction of its ceiling (see [`Limit::ceilings`]). It is about the
    /// widest step between two codes, which is twice what rounding can cost.
    pub step: f32,
}

impl Budget {
    pub const QINT4: Budget = Budget { name: "qint4", relative_rms: 0.2, step: 0.07 };
    pub const QINT2: Budget = Budget { name: "qint2", relative_rms: 0.8, step: 0.3 };
    /// For codes that were moved to another layout. Only the reciprocal of a global scale may round.
    pub const MOVED: Budget = Budget { name: "moved codes", relative_rms: 1e-6, step: 1e-6 };

    /// Returns the budget of integers of so many bits. Their ceiling is the scale times half the number of codes.
    pub fn of_integers(bits: u32, is_symmetric: bool) -> Budget {
        let (name, relative_rms, step) = match (bits, is_symmetric) {
            (8, _) => ("int8", 0.06, 0.012),
            (7, _) => ("int7", 0.08, 0.02),
            (6, _) => ("int6", 0.1, 0.035),
            (5, _) => ("int5", 0.16, 0.065),
            (4, true) => ("int4", 0.25, 0.13),
            (4, false) => ("asymmetric int4", 0.2, 0.13),
            (3, _) => ("int3", 0.45, 0.26),
            (2, _) => ("int2", 0.8, 0.52),
            _ => ("int1", 1.5, 1.04),
        };
        Budget { name, relative_rms, step }
    }

    pub fn of_number(number: Number) -> Budget {
        let (name, relative_rms, step) = match number {
            Number::E4m3 | Number::E4m3Fnuz => ("e4m3", 0.07, 0.075),
            Number::E5m2 => ("e5m2", 0.14, 0.15),
            Number::Int8 => return Budget::of_integers(8, true),
            Number::Int4 => return Budget::of_integers(4, true),
            Number::E2m1 => ("fp4", 0.2, 0.3),
            Number::Nf3 => ("nf3", 0.26, 0.3),
        };
        Budget { name, relative_rms, step }
    }

    /// The budget where importance chose the scales, which adds error to the columns that matter less.
    pub fn with_importance(self) -> Budget {
        match self {
            _ if self == Budget::of_number(Number::E2m1) => {
                Budget { name: "fp4 by importance", relative_rms: 0.25, ..self }
            }
            _ if self == Budget::of_number(Number::Nf3) => {
                Budget { name: "nf3 by importance", relative_rms: 0.32, ..self }
            }
            _ if self == Budget::of_integers(4, true) => {
                Budget { name: "int4 by importance", relative_rms: 0.3, ..self }
            }
            // With a zero point, a ceiling does not tell where values are clipped, so the step allows for that.
            _ if self == Budget::of_integers(4, false) => {
                Budget { name: "asymmetric int4 by importance", relative_rms: 0.25, step: 0.38 }
            }
            _ => self,
        }
    }

    /// Returns the budget of a cast. Floats have no scale, so `step` is a fraction of the value itself.
    pub fn of_float(float: Float) -> Budget {
        let name = match float {
            Float::Bf16 => "bf16",
            Float::F16 => "f16",
            Float::F32 => "f32",
        };
        Budget { name, relative_rms: f64::from(float.epsilon()), step: float.epsilon() }
    }
}

/// What a cast to some type may cost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Precision {
    pub budget: Budget,
    /// The type's smallest positive value.
    pub least: f32,
}

impl Precision {
    pub fn of_float(float: Float) -> Precision {
        Precision { budget: Budget::of_float(float), least: float.least() }
    }

    /// For FP8 with no scale.
    pub fn of_fp8(number: Number) -> Precision {
        let (name, step, least) = match number {
            Number::E5m2 => ("unscaled e5m2", 0.25, 1.0 / 65536.0),
            _ => ("unscaled e4m3", 0.125, 1.0 / 512.0),
        };
        Precision { budget: Budget { name, relative_rms: f64::from(step), step }, least }
    }
}

/// The error that each single value may have.
#[derive(Clone, Copy, Debug)]
pub struct Limit<'a> {
    /// One F32 for each value: its ceiling, which is its scale times the largest code. If there are none,
    /// each original value is its own ceiling.
    pub ceilings: Option<&'a [u8]>,
    pub step: f32,
    /// An absolute error that is always allowed, because the smallest scale or value underflows by that
    /// much.
    pub floor: f32,
    /// Whether a value beyond its ceiling is clipped to it.
    pub clips: bool,
}

/// The result of a comparison. The results for the blocks of a tensor are merged into one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Difference {
    pub squared_error: f64,
    pub squared_original: f64,
    pub largest_error: f32,
    /// The number of values that exceed their ceiling by more than the rounding of the scale explains.
    pub saturated: u64,
    /// The number of values whose error exceeds their limit. They reveal damage that is too small to move
    /// the RMS.
    pub strays: u64,
}

impl Difference {
    pub fn merge(mut self, other: Difference) -> Difference {
        self.squared_error += other.squared_error;
        self.squared_original += other.squared_original;
        self.largest_error = self.largest_error.max(other.largest_error);
        self.saturated += other.saturated;
        self.strays += other.strays;
        self
    }

    /// Returns the RMS of the error over the RMS of the original. It is infinite if only the original is
    /// zero, or if a value is finite on one side only.
    pub fn relative_rms(&self) -> f64 {
        Loss { squared_error: self.squared_error, squared_original: self.squared_original }.relative_rms()
    }
}

/// The relative error that rounding a scale to BF16 can add to the values computed with it.
const ROUNDING: f32 = 1.0 / 128.0;

/// Compares two slices of floats, each given as its type and its bytes.
pub fn compare(isa: Isa, found: (Float, &[u8]), original: (Float, &[u8]), limit: Limit) -> Difference {
    vectorised!(isa, simd => {
        let [mut founds, mut originals, mut ceilings, mut errors] = [const { Strip([0.0; STRIP]) }; 4];
        let mut total = Difference::default();
        let strips = found.1.chunks(STRIP * found.0.size()).zip(original.1.chunks(STRIP * original.0.size()));
        for (index, (found_bytes, original_bytes)) in strips.enumerate() {
            let found = founds.load(found.0, found_bytes);
            let original = originals.load(original.0, original_bytes);
            let scales = match limit.ceilings {
                Some(bytes) => ceilings.load(Float::F32, &bytes[4 * STRIP * index..][..4 * found.len()]),
                None => original,
            };
            let slack = if limit.ceilings.is_some() { 2.0 * ROUNDING } else { 0.0 };
            let pair = StripPair { found, original, scales, element_max: 1.0, slack, limit };
            total = total.merge(pair.compare(simd, &mut errors));
        }
        total
    })
}

/// Decodes `found` and compares it as [`compare`] does, with the ceilings that its scales give.
pub fn compare_coded(isa: Isa, found: Coded, original: (Float, &[u8]), limit: Limit) -> Difference {
    vectorised!(isa, simd => {
        let mut strips = StripDecoder::new(found);
        let element_max = found.number.max();
        let mut originals = Strip::new();
        let mut errors = Strip::new();
        let mut total = Difference::default();
        for bytes in original.1.chunks(STRIP * original.0.size()) {
            let DecodedStrip { values: found, scales } = strips.next(simd);
            let original = originals.load(original.0, bytes);
            let pair = StripPair { found, original, scales, element_max, slack: 2.0 * ROUNDING, limit };
            total = total.merge(pair.compare(simd, &mut errors));
        }
        total
    })
}

/// One strip from each side of a comparison. A value's ceiling is its scale times `element_max`.
struct StripPair<'a> {
    found: &'a [f32],
    original: &'a [f32],
    scales: &'a [f32],
    element_max: f32,
    /// An additional allowance for each error, as a fraction of the original value.
    slack: f32,
    limit: Limit<'a>,
}

impl StripPair<'_> {
    #[inline(always)]
    fn compare<S: Simd>(&self, simd: S, errors: &mut Strip<f32>) -> Difference {
        let errors = &mut errors.0[..self.found.len()];
        match self.fast_path(simd, errors) {
            Some(difference) => difference,
            None => self.general_path(simd, errors),
        }
    }

    /// Gives the result of [`StripPair::general_path`] if every value is finite and within its limit without
    /// an allowance for clipping. Returns `None` otherwise.
    #[inline(always)]
    fn fast_path<S: Simd>(&self, simd: S, errors: &mut [f32]) -> Option<Difference> {
        let lanes = Floats::<S>::LEN;
        let zeros = Floats::<S>::splat(simd, 0.0);
        let mut largest = zeros;
        let mut saturated = S::i32s::splat(simd, 0);
        let mut within = S::i32s::splat(simd, 0);
        let sides = self.found.chunks_exact(lanes).zip(self.original.chunks_exact(lanes));
        for ((errors, scales), (found, original)) in
            errors.chunks_exact_mut(lanes).zip(self.scales.chunks_exact(lanes)).zip(sides)
        {
            let original = Floats::<S>::from_slice(simd, original);
            let error = (Floats::<S>::from_slice(simd, found) - original).abs();
            let magnitude = original.abs();
            let ceiling = (Floats::<S>::from_slice(simd, scales) * self.element_max).abs();
            within -= error
                .simd_le(ceiling * self.limit.step + magnitude * self.slack + self.limit.floor)
                .to_vector();
            saturated -= magnitude.simd_gt(ceiling * (1.0 + ROUNDING)).to_vector();
            largest = largest.max(error);
            error.store_slice(errors);
        }
        if within.reduce_sum() as usize != errors.len() {
            return None;
        }
        let difference = Difference {
            squared_error: sum_of_squares(simd, errors),
            squared_original: sum_of_squares(simd, self.original),
            largest_error: largest.reduce_max(),
            saturated: if self.limit.clips { saturated.reduce_sum() as u64 } else { 0 },
            strays: 0,
        };
        difference.squared_original.is_finite().then_some(difference)
    }

    #[inline(always)]
    fn general_path<S: Simd>(&self, simd: S, errors: &mut [f32]) -> Difference {
        let limit = self.limit;
        let mut largest = 0;
        let mut saturated = 0u32;
        let mut strays = 0u32;
        for (((error, found), original), scale) in
            errors.iter_mut().zip(self.found).zip(self.original).zip(self.scales)
        {
            let is_same = (found == original) | (found.is_nan() & original.is_nan());
            let distance = if is_same { 0.0 } else { (found - original).abs() };
            *error = if distance.is_nan() { f32::INFINITY } else { distance };
            let magnitude = original.abs();
            let ceiling = (scale * self.element_max).abs();
            let is_clipped = limit.clips & (magnitude > ceiling * (1.0 + ROUNDING));
            // No scale rule clips a value to less than half.
            let clipped = if is_clipped & (magnitude <= 2.0 * ceiling) { magnitude - ceiling } else { 0.0 };
            let is_within =
                is_same | (*error <= limit.step * ceiling + clipped + self.slack * magnitude + limit.floor);
            largest = largest.max(error.to_bits());
            saturated += u32::from(is_clipped);
            strays += u32::from(!is_within);
        }
        let squared_error = sum_of_squares(simd, errors);
        for (finite, original) in errors.iter_mut().zip(self.original) {
            *finite = if original.is_finite() { *original } else { 0.0 };
        }
        Difference {
            squared_error,
            squared_original: sum_of_squares(simd, errors),
            largest_error: f32::from_bits(largest),
            saturated: saturated.into(),
            strays: strays.into(),
        }
    }
}

/// Sums in 32 lanes and then across them on every instruction set. The CUDA kernel uses the same order, so
/// that all results agree bit for bit.
#[inline(always)]
fn sum_of_squares<S: Simd>(simd: S, values: &[f32]) -> f64 {
    let (rows, tail) = values.as_chunks::<32>();
    let mut lanes = [f64x8::splat(simd, 0.0); 4];
    for row in rows {
        let (a, b) = f32x16::from_slice(simd, &row[..16]).widen();
        let (c, d) = f32x16::from_slice(simd, &row[16..]).widen();
        for (lanes, values) in lanes.iter_mut().zip([a, b, c, d]) {
            // An f32's square is exact in f64, so it does not matter whether this is fused.
            *lanes = values.mul_add(values, *lanes);
        }
    }
    let squares = tail.iter().map(|value| f64::from(*value) * f64::from(*value));
    lanes.iter().flat_map(|lanes| lanes.to_array()).chain(squares).sum()
}
