//! How far decoded values are from the originals, and how far each format may be.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, f64x8};

use crate::columns::Floats;
use crate::decode::{Coded, Tiles};
use crate::isa::vectorised;
use crate::tile::{TILE, Tile};
use crate::{Float, Isa, Number};

/// What a sound encoding stays within.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget {
    pub name: &'static str,
    /// For a whole tensor: the RMS of the error over the RMS of the original.
    pub relative_rms: f64,
    /// For one value, as a share of the largest that its scale can reach. About a whole step of the
    /// coarsest codes, where rounding costs half of one.
    pub step: f32,
}

impl Budget {
    pub const QINT4: Budget = Budget { name: "qint4", relative_rms: 0.2, step: 0.07 };
    pub const QINT2: Budget = Budget { name: "qint2", relative_rms: 0.8, step: 0.3 };

    pub fn of_number(number: Number) -> Budget {
        let (name, relative_rms, step) = match number {
            Number::E4m3 | Number::E4m3Fnuz => ("e4m3", 0.07, 0.075),
            Number::E5m2 => ("e5m2", 0.14, 0.15),
            Number::Int8 => ("int8", 0.06, 0.012),
            Number::E2m1 => ("fp4", 0.2, 0.3),
            Number::Nf3 => ("nf3", 0.26, 0.3),
        };
        Budget { name, relative_rms, step }
    }

    /// Here the step is a share of the value itself.
    pub fn of_float(float: Float) -> Budget {
        let name = match float {
            Float::Bf16 => "bf16",
            Float::F16 => "f16",
            Float::F32 => "f32",
        };
        Budget { name, relative_rms: f64::from(float.epsilon()), step: float.epsilon() }
    }
}

/// The limit for each single value.
#[derive(Clone, Copy, Debug)]
pub struct Limit<'a> {
    /// The largest that each value's scale can reach, in F32. Without them, each value is its own.
    pub ceilings: Option<&'a [u8]>,
    pub step: f32,
    /// An error that is always allowed: what the smallest scale or value loses.
    pub floor: f32,
    /// Whether a value beyond its ceiling is clipped to it.
    pub clips: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Difference {
    pub squared_error: f64,
    pub squared_original: f64,
    pub largest_error: f32,
    /// Values beyond their ceiling, by more than the rounding of a scale explains.
    pub saturated: u64,
    /// Values with more error than their limit. They show damage that is too small to move the RMS.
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

    /// Infinite where only the original is zero, or where only one side is finite.
    pub fn relative_rms(&self) -> f64 {
        if self.squared_error == 0.0 { 0.0 } else { (self.squared_error / self.squared_original).sqrt() }
    }
}

/// A BF16 scale is off by up to this share, and so is whatever was computed with it.
const ROUNDING: f32 = 1.0 / 128.0;

/// Each side is values of some type, as bytes.
pub fn compare(isa: Isa, found: (Float, &[u8]), original: (Float, &[u8]), limit: Limit) -> Difference {
    vectorised!(isa, simd => {
        let ([mut founds, mut originals, mut ceilings, mut errors], mut total) =
            ([const { Tile([0.0; TILE]) }; 4], Difference::default());
        let tiles = found.1.chunks(TILE * found.0.size()).zip(original.1.chunks(TILE * original.0.size()));
        for (index, (found_bytes, original_bytes)) in tiles.enumerate() {
            let (found, original) = (founds.load(found.0, found_bytes), originals.load(original.0, original_bytes));
            let (scales, slack) = match limit.ceilings {
                Some(bytes) => (ceilings.load(Float::F32, &bytes[4 * TILE * index..][..4 * found.len()]), 2.0 * ROUNDING),
                None => (original, 0.0),
            };
            total = total.merge(Sides { found, original, scales, reach: 1.0, slack, limit }.compare(simd, &mut errors));
        }
        total
    })
}

/// As [`compare`] of the decoded values, under the ceilings that their scales give.
pub fn compare_coded(isa: Isa, found: Coded, original: (Float, &[u8]), limit: Limit) -> Difference {
    vectorised!(isa, simd => {
        let (mut tiles, reach) = (Tiles::new(found), found.number.max());
        let (mut originals, mut errors, mut total) = (Tile::new(), Tile::new(), Difference::default());
        for bytes in original.1.chunks(TILE * original.0.size()) {
            let ([found, scales], original) = (tiles.next(simd), originals.load(original.0, bytes));
            let sides = Sides { found, original, scales, reach, slack: 2.0 * ROUNDING, limit };
            total = total.merge(sides.compare(simd, &mut errors));
        }
        total
    })
}

/// One tile of a comparison. A value's ceiling is its scale times `reach`.
struct Sides<'a> {
    found: &'a [f32],
    original: &'a [f32],
    scales: &'a [f32],
    reach: f32,
    /// The share of a value that its error may have besides.
    slack: f32,
    limit: Limit<'a>,
}

impl Sides<'_> {
    #[inline(always)]
    fn compare<S: Simd>(&self, simd: S, errors: &mut Tile<f32>) -> Difference {
        let errors = &mut errors.0[..self.found.len()];
        match self.if_plainly_sound(simd, errors) {
            Some(difference) => difference,
            None => self.in_general(simd, errors),
        }
    }

    /// The same as [`Sides::in_general`] where all is finite, and no error needs clipping to explain it.
    #[inline(always)]
    fn if_plainly_sound<S: Simd>(&self, simd: S, errors: &mut [f32]) -> Option<Difference> {
        let (lanes, zeros) = (Floats::<S>::LEN, Floats::<S>::splat(simd, 0.0));
        let (mut largest, mut saturated, mut within) =
            (zeros, S::i32s::splat(simd, 0), S::i32s::splat(simd, 0));
        let sides = self.found.chunks_exact(lanes).zip(self.original.chunks_exact(lanes));
        for ((errors, scales), (found, original)) in
            errors.chunks_exact_mut(lanes).zip(self.scales.chunks_exact(lanes)).zip(sides)
        {
            let original = Floats::<S>::from_slice(simd, original);
            let error = (Floats::<S>::from_slice(simd, found) - original).abs();
            let (size, ceiling) =
                (original.abs(), (Floats::<S>::from_slice(simd, scales) * self.reach).abs());
            within -=
                error.simd_le(ceiling * self.limit.step + size * self.slack + self.limit.floor).to_vector();
            saturated -= size.simd_gt(ceiling * (1.0 + ROUNDING)).to_vector();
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
    fn in_general<S: Simd>(&self, simd: S, errors: &mut [f32]) -> Difference {
        let (limit, mut largest, mut saturated, mut strays) = (self.limit, 0, 0u32, 0u32);
        for (((error, found), original), scale) in
            errors.iter_mut().zip(self.found).zip(self.original).zip(self.scales)
        {
            let is_same = (found == original) | (found.is_nan() & original.is_nan());
            let distance = if is_same { 0.0 } else { (found - original).abs() };
            *error = if distance.is_nan() { f32::INFINITY } else { distance };
            let (size, ceiling) = (original.abs(), (scale * self.reach).abs());
            let is_clipped = limit.clips & (size > ceiling * (1.0 + ROUNDING));
            // No scale rule clips a value to less than half.
            let clipped = if is_clipped & (size <= 2.0 * ceiling) { size - ceiling } else { 0.0 };
            let is_within =
                is_same | (*error <= limit.step * ceiling + clipped + self.slack * size + limit.floor);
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

/// In 32 lanes and then across them, whatever the instruction set. The CUDA kernel has the same order.
#[inline(always)]
fn sum_of_squares<S: Simd>(simd: S, values: &[f32]) -> f64 {
    let ((rows, tail), mut lanes) = (values.as_chunks::<32>(), [f64x8::splat(simd, 0.0); 4]);
    for row in rows {
        let ((a, b), (c, d)) =
            (f32x16::from_slice(simd, &row[..16]).widen(), f32x16::from_slice(simd, &row[16..]).widen());
        for (lanes, values) in lanes.iter_mut().zip([a, b, c, d]) {
            // An f32's square is exact in f64, so it does not matter whether this is fused.
            *lanes = values.mul_add(values, *lanes);
        }
    }
    let squares = tail.iter().map(|value| f64::from(*value) * f64::from(*value));
    lanes.iter().flat_map(|lanes| lanes.to_array()).chain(squares).sum()
}
