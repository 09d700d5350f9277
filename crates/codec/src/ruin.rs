//! Finds out whether a lossy conversion ruined a tensor, at almost no cost if it did not.
//!
//! A conversion fails at the ends of its range: where a scale underflows, or where a value rounds up to
//! infinity. The scales that an encoder has just written show which groups of values are near an end. Only
//! those groups are *suspect*, and only they are decoded and compared with their originals.
//!
//! Error that comes from outliers in a group with an ordinary scale is not found. That takes
//! [`compare`](crate::compare), which reads every value.
//!
//! ```
//! use ckptforge_codec::ruin::{Ruin, RuinCheck};
//! use ckptforge_codec::{Float, Isa, decode};
//!
//! let mut tensor = RuinCheck::default();
//! for block in Float::F32.store(&[1e-9; 64]).chunks(32 * 4) {
//!     let mut out = [0; 32 * 2];
//!     decode::cast(Isa::current(), Float::F32, block, Float::F16, &mut out);
//!     tensor += RuinCheck::cast(Isa::current(), Float::F32, block, Float::F16, &out);
//! }
//! assert_eq!(tensor.ruin(), Some(Ruin::FlushedToZero));
//! ```

use std::ops::{AddAssign, Range};

use crate::affine::{GroupScale, Slab};
use crate::compare::Budget;
use crate::decode::{self, Coded, Run};
use crate::exact_sum::ExactSum;
use crate::grouped::Grouped;
use crate::integer::{GroupScales, Int4Rule};
use crate::isa::vectorised;
use crate::scaled::Rule;
use crate::{Float, Isa, Loss, Number, power_of_two};

/// What a conversion did to a tensor. The message follows the name of the tensor.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Ruin {
    #[error("has a finite value that decodes to infinity")]
    Overflow,
    #[error("is all zeros now, because its values are too small for the format")]
    FlushedToZero,
    /// `relative_rms` leaves out the error of groups that are not suspect, so the true figure may be higher.
    #[error("has a relative RMS error of {relative_rms:.3}, beyond the {} budget of {:.3}", budget.name, budget.relative_rms)]
    BeyondBudget { relative_rms: f64, budget: Budget },
}

/// The evidence from some blocks of one tensor. Add up the checks of all its blocks, each block once, and
/// then call [`RuinCheck::ruin`]. The answer does not depend on the size or the order of the blocks.
#[derive(Clone, Debug, Default)]
pub struct RuinCheck {
    /// The sums over the values of suspect groups.
    squared_error: ExactSum,
    squared_original: ExactSum,
    /// The number of values in the other groups, and the largest magnitude that their scales can encode.
    trusted_values: u64,
    trusted_ceiling: f32,
    budget: Option<Budget>,
    has_nonzero_original: bool,
    has_nonzero_result: bool,
    has_overflow: bool,
}

/// A subnormal scale of fewer than this many steps may be more than an eighth off.
const MIN_SCALE_STEPS: f32 = 4.0;

/// The same bound for a scale in E4M3, whose subnormal codes count its steps.
const MIN_E4M3_SCALE: u8 = MIN_SCALE_STEPS as u8;

/// The E4M3 code of 1. NVFP4 gives this scale to a group whose own scale would be zero.
const E4M3_ONE: u8 = 0x38;

/// One-byte scales are screened this many at a time, so that the loop vectorises.
const SCREENED_SCALES: usize = 256;

/// A cast is trusted once a result is this many subnormal steps from zero, which is 0.001 in F16.
const TRUSTED_CAST_STEPS: f32 = 16384.0;

/// A float's budget is its last bit, which gradual underflow exceeds long before it does harm. So a cast
/// is reported only beyond this relative RMS error.
const CAST_TOLERANCE: f64 = 0.01;

impl RuinCheck {
    /// Returns what went wrong with the tensor, if anything did.
    pub fn ruin(&self) -> Option<Ruin> {
        if self.has_overflow {
            return Some(Ruin::Overflow);
        }
        if self.has_nonzero_original && !self.has_nonzero_result && self.trusted_values == 0 {
            return Some(Ruin::FlushedToZero);
        }
        // Trusted values count as exact and as large as they can be, so they never cause a false alarm.
        let trusted = self.trusted_values as f64 * f64::from(self.trusted_ceiling).powi(2);
        let loss = Loss {
            squared_error: self.squared_error.total(),
            squared_original: self.squared_original.total() + trusted,
        };
        let relative_rms = loss.relative_rms();
        let budget = self.budget?;
        let is_beyond = relative_rms > budget.relative_rms.max(CAST_TOLERANCE);
        is_beyond.then_some(Ruin::BeyondBudget { relative_rms, budget })
    }

    /// Whether the blocks so far have `values` values or more, and none of them was suspect.
    pub fn trusts_all(&self, values: u64) -> bool {
        self.trusted_values >= values && !self.has_nonzero_original && !self.has_overflow
    }

    /// Checks a block that [`decode::cast`] wrote to `out`. That function reports overflow itself.
    pub fn cast(isa: Isa, from: Float, values: &[u8], to: Float, out: &[u8]) -> RuinCheck {
        RuinCheck::narrowed(isa, to, out, || from.load(values).into_iter().map(f64::from))
    }

    /// Checks a block of F64 `values` that was cast to `out`.
    pub fn cast_f64(isa: Isa, values: &[u8], to: Float, out: &[u8]) -> RuinCheck {
        RuinCheck::narrowed(isa, to, out, || values.as_chunks().0.iter().map(|raw| f64::from_le_bytes(*raw)))
    }

    /// Checks a block that [`decode::decode`] wrote to `out`. That function reports overflow itself.
    pub fn decoded(isa: Isa, coded: Coded, to: Float, out: &[u8]) -> RuinCheck {
        RuinCheck::narrowed(isa, to, out, || decode_to_f32(isa, coded).into_iter().map(f64::from))
    }

    /// Floats have no scale, so a tensor is suspect only if all its results are tiny. An ordinary block
    /// disproves that with its first few values, and `originals` is then never called.
    fn narrowed<I>(isa: Isa, to: Float, out: &[u8], originals: impl FnOnce() -> I) -> RuinCheck
    where
        I: Iterator<Item = f64>,
    {
        let mut check = RuinCheck::new(Budget::of_float(to));
        let threshold = TRUSTED_CAST_STEPS * to.least();
        let is_tiny = |bytes| to.amax(isa, bytes).is_ok_and(|amax| amax < threshold);
        if out.chunks(256 * to.size()).all(is_tiny) {
            for (original, result) in originals().zip(to.load(out)) {
                check.measure_value(original, result);
            }
        } else {
            check.trust(out.len() / to.size(), f32::INFINITY);
        }
        check
    }

    /// Checks what [`scaled::encode`](crate::scaled::encode) made of `block.values`.
    pub fn scaled(
        isa: Isa,
        rule: Rule,
        width: usize,
        [rows, columns]: [usize; 2],
        block: Encoded,
        scales: &[f32],
    ) -> RuinCheck {
        let Encoded { float, codes, .. } = block;
        let number = rule.number();
        let element_max = number.max();
        let mut check = RuinCheck::new(Budget::of_number(number));
        let min_scale = MIN_SCALE_STEPS * float.least();
        let fallback = rule.scale(float, 0.0).stored;
        let max_ceiling = max_trusted_ceiling(float);
        for (band, scales) in scales.chunks(width.div_ceil(columns)).enumerate() {
            let first = band * rows * width;
            let end = codes.len().min(first + rows * width);
            let band_rows = if rows == 1 { 1 } else { (end - first) / width };
            for (index, &scale) in scales.iter().enumerate() {
                let left = index * columns;
                let length = columns.min(width - left);
                let ceiling = scale * element_max;
                if scale >= min_scale && scale != fallback && ceiling <= max_ceiling {
                    check.trust(band_rows * length, ceiling);
                    continue;
                }
                for start in (first + left..end).step_by(width) {
                    check.measure_run(isa, number, scale, block, start..start + length);
                }
            }
        }
        check
    }

    /// Checks what [`scaled::encode_with_scale`](crate::scaled::encode_with_scale) made of a piece of a
    /// row. `scale` is the stored one.
    pub fn scaled_piece(isa: Isa, rule: Rule, block: Encoded, scale: f32) -> RuinCheck {
        let width = block.codes.len().max(1);
        let scales: &[f32] = if block.codes.is_empty() { &[] } else { &[scale] };
        RuinCheck::scaled(isa, rule, width, [1, width], block, scales)
    }

    /// Checks what [`Grouped::encode`] made of `block.values`. NVFP4 must have its true global scale.
    pub fn grouped(isa: Isa, format: Grouped, block: Encoded, scales: &[u8]) -> RuinCheck {
        let number = format.number();
        let group = format.group();
        let code_bytes = group * number.bits() / 8;
        let mut check = RuinCheck::new(Budget::of_number(number));
        let max_ceiling = max_trusted_ceiling(block.float);
        let min_byte = match format {
            Grouped::Mxfp8(_) | Grouped::Mxfp4(_) => 1,
            Grouped::Nvfp4(_) | Grouped::ComfyNvfp4(_) | Grouped::Nf3(_) => MIN_E4M3_SCALE,
        };
        // A byte of zero is suspect in every format, so it stands in where there is no fallback.
        let fallback = if let Grouped::Nvfp4(_) = format { E4M3_ONE } else { 0 };
        let ceiling = |byte| decode_scale(format, byte) * number.max();
        for (chunk, bytes) in scales.chunks(SCREENED_SCALES).enumerate() {
            let summary = vectorised!(isa, ByteSummary::new(bytes, fallback));
            let highest = ceiling(summary.max);
            if summary.min >= min_byte && highest <= max_ceiling && !summary.has_fallback {
                check.trust(bytes.len() * group, highest);
                continue;
            }
            let mut trusted_groups = 0;
            let mut trusted_max = 0;
            for (index, &byte) in (chunk * SCREENED_SCALES..).zip(bytes) {
                // The fallback is an ordinary scale too, but then some code has a magnitude.
                let codes = || &block.codes[index * code_bytes..][..code_bytes];
                let is_fallback = byte == fallback && codes().iter().all(|pair| pair & 0x77 == 0);
                if byte < min_byte || is_fallback || highest > max_ceiling && ceiling(byte) > max_ceiling {
                    let values = index * group..(index + 1) * group;
                    check.measure_run(isa, number, decode_scale(format, byte), block, values);
                } else {
                    trusted_groups += 1;
                    trusted_max = trusted_max.max(byte);
                }
            }
            if trusted_groups > 0 {
                check.trust(trusted_groups * group, ceiling(trusted_max));
            }
        }
        check
    }

    /// Checks what [`Int4Rule::encode`] made of `block.values`.
    pub fn int4(isa: Isa, rule: Int4Rule, block: Encoded, found: &GroupScales) -> RuinCheck {
        let float = block.float;
        let mut check = RuinCheck::new(Budget::of_integers(4, rule.is_symmetric));
        let min_scale = MIN_SCALE_STEPS * float.least();
        let max_ceiling = max_trusted_ceiling(float);
        let fallback = float.epsilon();
        let group = rule.group;
        for (index, (&scale, &zero_point)) in found.scales.iter().zip(&found.zero_points).enumerate() {
            let ceiling = scale * (Number::Int4.max() + zero_point.abs());
            if scale >= min_scale && scale != fallback && ceiling <= max_ceiling {
                check.trust(group, ceiling);
                continue;
            }
            let codes = &block.codes[index * group / 2..][..group / 2];
            let mut results = decode::face_values(isa, Number::Int4, codes);
            results.iter_mut().for_each(|value| *value = (*value - zero_point) * scale);
            check.measure(
                float,
                &block.values[index * group * float.size()..][..group * float.size()],
                &results,
            );
        }
        check
    }

    /// Checks a block that [`unscaled::cast`](crate::unscaled::cast) wrote. It is suspect only if all its codes are
    /// subnormal or zero.
    pub fn unscaled(isa: Isa, number: Number, block: Encoded) -> RuinCheck {
        let mut check = RuinCheck::new(Budget::of_number(number));
        let least_normal = if number == Number::E5m2 { 4 } else { 8 };
        if block.codes.iter().any(|code| code & 0x7f >= least_normal) {
            check.trust(block.codes.len(), f32::INFINITY);
        } else {
            check.measure_run(isa, number, 1.0, block, 0..block.codes.len());
        }
        check
    }

    /// Checks what [`Slab::encode`] made of `values`.
    pub fn affine(isa: Isa, slab: Slab, values: &[u8], packed: &[u8], scales: &[GroupScale]) -> RuinCheck {
        let mut check = RuinCheck::new(if slab.bits == 4 { Budget::QINT4 } else { Budget::QINT2 });
        let top = ((1 << slab.bits) - 1) as f32;
        let min_scale = MIN_SCALE_STEPS * slab.float.least();
        let max_ceiling = max_trusted_ceiling(slab.float);
        let group_bytes = slab.group * slab.float.size();
        for (index, &GroupScale { scale, shift }) in scales.iter().enumerate() {
            let ceiling = shift.abs().max((top * scale - shift).abs());
            if scale >= min_scale && ceiling <= max_ceiling {
                check.trust(slab.group, ceiling);
                continue;
            }
            let mut results = vec![0f32; slab.group];
            let codes = &packed[index * slab.group..][..slab.group];
            slab.decode(isa, codes, &[scale], &[shift], bytemuck::cast_slice_mut(&mut results));
            check.measure(slab.float, &values[index * group_bytes..][..group_bytes], &results);
        }
        check
    }

    fn new(budget: Budget) -> RuinCheck {
        RuinCheck { budget: Some(budget), ..RuinCheck::default() }
    }

    #[inline(always)]
    fn trust(&mut self, values: usize, ceiling: f32) {
        self.trusted_values += values as u64;
        if ceiling > self.trusted_ceiling {
            self.trusted_ceiling = ceiling;
        }
    }

    /// Decodes and measures the values in `range`, which share `scale`.
    #[cold]
    fn measure_run(&mut self, isa: Isa, number: Number, scale: f32, block: Encoded, range: Range<usize>) {
        let originals = &block.values[range.start * block.float.size()..range.end * block.float.size()];
        // Pruned and padded weights have many groups of zeros, which every format stores exactly.
        if block.float.amax(isa, originals) == Ok(0.0) {
            return;
        }
        let packed = &block.codes[range.start * number.bits() / 8..range.end * number.bits() / 8];
        let runs = [Run { values: range.len() as u32, scale }];
        self.measure(block.float, originals, &decode_to_f32(isa, Coded { number, packed, runs: &runs }));
    }

    /// A result overflows if it is infinite in the original's type, which is the type that a loader uses.
    fn measure(&mut self, float: Float, originals: &[u8], results: &[f32]) {
        let max = float.max();
        for (original, &result) in float.load(originals).into_iter().zip(results) {
            if float.round(result.abs()) > max {
                self.has_overflow = true;
            } else {
                self.measure_value(original.into(), result);
            }
        }
    }

    #[inline]
    fn measure_value(&mut self, original: f64, result: f32) {
        self.has_nonzero_original |= original != 0.0;
        self.has_nonzero_result |= result != 0.0;
        self.squared_error.add((f64::from(result) - original).powi(2));
        self.squared_original.add(original.powi(2));
    }
}

impl AddAssign for RuinCheck {
    fn add_assign(&mut self, other: RuinCheck) {
        self.squared_error += other.squared_error;
        self.squared_original += other.squared_original;
        self.trusted_values += other.trusted_values;
        self.trusted_ceiling = self.trusted_ceiling.max(other.trusted_ceiling);
        self.budget = self.budget.or(other.budget);
        self.has_nonzero_original |= other.has_nonzero_original;
        self.has_nonzero_result |= other.has_nonzero_result;
        self.has_overflow |= other.has_overflow;
    }
}

/// The values that an encoder read, and the codes that it wrote for them.
#[derive(Clone, Copy)]
pub struct Encoded<'a> {
    pub float: Float,
    pub values: &'a [u8],
    pub codes: &'a [u8],
}

struct ByteSummary {
    min: u8,
    max: u8,
    has_fallback: bool,
}

impl ByteSummary {
    #[inline(always)]
    fn new(bytes: &[u8], fallback: u8) -> ByteSummary {
        let mut min = u8::MAX;
        let mut max = 0;
        let mut nearest = u8::MAX;
        for &byte in bytes {
            min = min.min(byte);
            max = max.max(byte);
            nearest = nearest.min(byte ^ fallback);
        }
        ByteSummary { min, max, has_fallback: nearest == 0 }
    }
}

/// No value of a group whose ceiling is at most this can round up to infinity.
fn max_trusted_ceiling(float: Float) -> f32 {
    float.max() / 2.0
}

/// Decodes the scale byte of one group. A larger byte gives a larger scale.
fn decode_scale(format: Grouped, byte: u8) -> f32 {
    let e4m3 = || {
        let mantissa = f32::from(byte & 7);
        match byte >> 3 {
            0 => mantissa / 512.0,
            exponent => (8.0 + mantissa) * power_of_two(exponent + 117),
        }
    };
    match format {
        Grouped::Mxfp8(_) | Grouped::Mxfp4(_) => power_of_two(byte),
        Grouped::Nvfp4(global) | Grouped::ComfyNvfp4(global) => e4m3() * global,
        Grouped::Nf3(_) => e4m3(),
    }
}

fn decode_to_f32(isa: Isa, coded: Coded) -> Vec<f32> {
    let mut values = vec![0.0; coded.packed.len() * 8 / coded.number.bits()];
    decode::decode(isa, coded, Float::F32, bytemuck::cast_slice_mut(&mut values));
    values
}
