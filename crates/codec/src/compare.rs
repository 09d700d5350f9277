//! How far decoded values are from the originals, and how far each format may be.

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

/// Each side is values of some type, as bytes.
pub fn compare(isa: Isa, found: (Float, &[u8]), original: (Float, &[u8]), limit: Limit) -> Difference {
    vectorised!(isa, compare_tiles(found, original, limit))
}

#[inline(always)]
fn compare_tiles(found: (Float, &[u8]), original: (Float, &[u8]), limit: Limit) -> Difference {
    /// A BF16 scale is off by up to this share, and so is whatever was computed with it.
    const ROUNDING: f32 = 1.0 / 128.0;
    let [mut founds, mut originals, mut ceilings, mut errors] = [(); 4].map(|()| Tile::new());
    let mut total = Difference::default();
    let tiles = found.1.chunks(TILE * found.0.size()).zip(original.1.chunks(TILE * original.0.size()));
    for (index, (found_bytes, original_bytes)) in tiles.enumerate() {
        let (found, original) =
            (founds.load(found.0, found_bytes), originals.load(original.0, original_bytes));
        let (ceilings, slack) = match limit.ceilings {
            Some(bytes) => {
                (ceilings.load(Float::F32, &bytes[4 * TILE * index..][..4 * found.len()]), 2.0 * ROUNDING)
            }
            None => (original, 0.0),
        };
        let (mut largest, mut saturated, mut strays) = (0, 0u32, 0u32);
        for (((error, found), original), ceiling) in
            errors.0.iter_mut().zip(found).zip(original).zip(ceilings)
        {
            let is_same = (found == original) | (found.is_nan() & original.is_nan());
            let distance = (found - original).abs();
            *error = if is_same {
                0.0
            } else if distance.is_nan() {
                f32::INFINITY
            } else {
                distance
            };
            let (size, ceiling) = (original.abs(), ceiling.abs());
            let is_clipped = limit.clips & (size > ceiling * (1.0 + ROUNDING));
            // No scale rule clips a value to less than half.
            let clipped = if is_clipped & (size <= 2.0 * ceiling) { size - ceiling } else { 0.0 };
            let is_within = is_same | (*error <= limit.step * ceiling + clipped + slack * size + limit.floor);
            (largest, saturated, strays) = (
                largest.max(error.to_bits()),
                saturated + u32::from(is_clipped),
                strays + u32::from(!is_within),
            );
        }
        total = total.merge(Difference {
            squared_error: sum_of_squares(&errors.0[..found.len()], f32::INFINITY),
            squared_original: sum_of_squares(original, f32::MAX),
            largest_error: f32::from_bits(largest),
            saturated: saturated.into(),
            strays: strays.into(),
        });
    }
    total
}

/// Of the values up to `most`, in one fixed order whatever the instruction set.
#[inline(always)]
fn sum_of_squares(values: &[f32], most: f32) -> f64 {
    let square = |value: &f32| if value.abs() <= most { f64::from(*value) * f64::from(*value) } else { 0.0 };
    let ((rows, tail), mut lanes) = (values.as_chunks::<32>(), [0f64; 32]);
    for row in rows {
        for (lane, value) in lanes.iter_mut().zip(row) {
            *lane += square(value);
        }
    }
    lanes.into_iter().chain(tail.iter().map(square)).sum()
}
