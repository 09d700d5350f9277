//! The float types that weights come in, with conversions that vectorise.

use fearless_simd::prelude::*;
use half::{bf16, f16};

use crate::isa::{Floats, Isa, Words, vectorised};

/// A float type that a weight can be quantised from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    Bf16,
    F16,
    F32,
}

/// The input holds NaN or infinity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("holds NaN or infinity")]
pub struct NotFinite;

/// Runs `$body` with the type `$float_type` bound to the [`FloatType`] for `$float`.
macro_rules! with_float_type {
    ($float:expr, $float_type:ident => $body:expr) => {
        match $float {
            $crate::Float::Bf16 => {
                type $float_type = $crate::float::Bf16;
                $body
            }
            $crate::Float::F16 => {
                type $float_type = $crate::float::F16;
                $body
            }
            $crate::Float::F32 => {
                type $float_type = $crate::float::F32;
                $body
            }
        }
    };
}
pub(crate) use with_float_type;

impl Float {
    pub const ALL: [Float; 3] = [Float::Bf16, Float::F16, Float::F32];

    /// Returns the size of one value in bytes.
    pub fn size(self) -> usize {
        with_float_type!(self, F => size_of::<<F as FloatType>::Raw>())
    }

    pub fn max(self) -> f32 {
        match self {
            Float::Bf16 => bf16::MAX.to_f32(),
            Float::F16 => f16::MAX.to_f32(),
            Float::F32 => f32::MAX,
        }
    }

    /// Returns the distance from 1 to the next larger value.
    pub fn epsilon(self) -> f32 {
        match self {
            Float::Bf16 => bf16::EPSILON.to_f32(),
            Float::F16 => f16::EPSILON.to_f32(),
            Float::F32 => f32::EPSILON,
        }
    }

    /// Returns the smallest positive value, which is subnormal.
    pub fn least(self) -> f32 {
        self.load(&1u32.to_le_bytes()[..self.size()])[0]
    }

    /// Rounds `value` to this type's precision, ties to even. The result is not clamped, so the caller can
    /// detect overflow by comparing it with [`Float::max`].
    #[inline(always)]
    pub fn round(self, value: f32) -> f32 {
        with_float_type!(self, F => F::round(value))
    }

    /// Returns the largest absolute value in `bytes`.
    pub fn amax(self, isa: Isa, bytes: &[u8]) -> Result<f32, NotFinite> {
        with_float_type!(self, F => vectorised!(isa, F::finite_amax(F::view(bytes))))
    }

    /// Widens the values in `bytes` to f32.
    pub fn load(self, bytes: &[u8]) -> Vec<f32> {
        with_float_type!(self, F => F::view(bytes).iter().map(|raw| F::widen(*raw)).collect())
    }

    /// Rounds `values` to this type and returns their bytes.
    pub fn store(self, values: &[f32]) -> Vec<u8> {
        with_float_type!(self, F => values.iter().flat_map(|value| F::narrow(*value)).collect())
    }
}

pub(crate) const SIGN: u32 = 1 << 31;
pub(crate) const EXPONENT: u32 = 0xff << 23;
/// The bits of an f32 that BF16 keeps.
pub(crate) const HIGH_HALF: u32 = 0xffff_0000;

/// A [`Float`] at the type level, so that the compiler specialises the loops for each.
pub(crate) trait FloatType {
    type Raw: bytemuck::Pod;
    const FLOAT: Float;

    fn widen(raw: Self::Raw) -> f32;

    fn narrow(value: f32) -> Self::Raw;

    /// Implements [`Float::round`].
    fn round(value: f32) -> f32;

    /// Applies [`FloatType::round`] to each lane.
    fn round_lanes<S: Simd>(values: Floats<S>) -> Floats<S>;

    /// A faster [`FloatType::narrow`] for a value that is not NaN.
    #[inline(always)]
    fn narrow_number(value: f32) -> Self::Raw {
        Self::narrow(value)
    }

    /// Returns the largest absolute value, or NaN if any value is NaN.
    fn amax(values: &[Self::Raw]) -> f32;

    /// Returns the minimum and the maximum of `values`, which must be finite.
    #[inline(always)]
    fn range(values: &[Self::Raw]) -> (f32, f32) {
        // This mapping makes floats order as signed integers do, and is its own inverse.
        let ordered = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
        let mut least = i32::MAX;
        let mut most = i32::MIN;
        for raw in values {
            let key = ordered(Self::widen(*raw).to_bits() as i32);
            least = least.min(key);
            most = most.max(key);
        }
        (f32::from_bits(ordered(least) as u32), f32::from_bits(ordered(most) as u32))
    }

    #[inline(always)]
    fn view(bytes: &[u8]) -> &[Self::Raw] {
        bytemuck::cast_slice(bytes)
    }

    #[inline(always)]
    fn finite_amax(values: &[Self::Raw]) -> Result<f32, NotFinite> {
        Some(Self::amax(values)).filter(|amax| amax.is_finite()).ok_or(NotFinite)
    }
}

/// A [`FloatType`] of 16 bits.
pub(crate) trait Half {
    /// Widens the value in the high half of each word. The low halves must be zero.
    fn widen_high_halves<S: Simd>(words: Words<S>) -> Floats<S>;
}

impl Half for F16 {
    #[inline(always)]
    fn widen_high_halves<S: Simd>(words: Words<S>) -> Floats<S> {
        let magnitudes = (words & !SIGN) >> 3;
        let as_normal = Floats::<S>::from_bits(magnitudes + (112 << 23));
        let finite = as_normal.min(as_normal + as_normal - F16_LEAST_NORMAL).to_bits();
        Floats::<S>::from_bits(
            as_normal.simd_lt(65536.0).select(finite, magnitudes | EXPONENT) | (words & SIGN),
        )
    }
}

impl Half for Bf16 {
    #[inline(always)]
    fn widen_high_halves<S: Simd>(words: Words<S>) -> Floats<S> {
        words.bitcast()
    }
}

/// Compares bits as integers: without the sign, floats order as their bits do, with NaN last.
#[inline(always)]
fn amax_16_bit(values: &[[u8; 2]]) -> [u8; 2] {
    let mut amax = 0;
    for raw in values {
        amax = amax.max(i16::from_le_bytes(*raw) & i16::MAX);
    }
    amax.to_le_bytes()
}

/// Clears the `dropped` low bits of an f32, rounding to nearest even.
#[inline(always)]
fn round_mantissa(bits: u32, dropped: u32) -> u32 {
    let odd = (bits >> dropped) & 1;
    bits.wrapping_add((1 << (dropped - 1)) - 1 + odd) & (u32::MAX << dropped)
}

#[inline(always)]
fn round_mantissas<S: Simd>(bits: Words<S>, dropped: u32) -> Words<S> {
    (bits + ((bits >> dropped) & 1) + ((1 << (dropped - 1)) - 1)) & (u32::MAX << dropped)
}

pub(crate) struct Bf16;

impl FloatType for Bf16 {
    type Raw = [u8; 2];
    const FLOAT: Float = Float::Bf16;

    #[inline(always)]
    fn widen(raw: [u8; 2]) -> f32 {
        f32::from_bits(u32::from(u16::from_le_bytes(raw)) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> [u8; 2] {
        let bits = if value.is_nan() { value.to_bits() | 1 << 22 } else { Self::round(value).to_bits() };
        ((bits >> 16) as u16).to_le_bytes()
    }

    #[inline(always)]
    fn round(value: f32) -> f32 {
        f32::from_bits(round_mantissa(value.to_bits(), 16))
    }

    #[inline(always)]
    fn round_lanes<S: Simd>(values: Floats<S>) -> Floats<S> {
        round_mantissas::<S>(values.to_bits(), 16).bitcast()
    }

    #[inline(always)]
    fn narrow_number(value: f32) -> [u8; 2] {
        ((Self::round(value).to_bits() >> 16) as u16).to_le_bytes()
    }

    #[inline(always)]
    fn amax(values: &[[u8; 2]]) -> f32 {
        Self::widen(amax_16_bit(values))
    }
}

pub(crate) struct F16;

const F16_LEAST_NORMAL: f32 = 1.0 / 16384.0;

impl FloatType for F16 {
    type Raw = [u8; 2];
    const FLOAT: Float = Float::F16;

    #[inline(always)]
    fn widen(raw: [u8; 2]) -> f32 {
        let bits = u32::from(u16::from_le_bytes(raw));
        let magnitude = bits & 0x7fff;
        let rebiased = (magnitude << 13) + (112 << 23);
        let subnormal = (f32::from_bits(rebiased + (1 << 23)) - F16_LEAST_NORMAL).to_bits();
        let normal = if magnitude >= 0x7c00 { rebiased + (112 << 23) } else { rebiased };
        let widened = if magnitude < 0x400 { subnormal } else { normal };
        f32::from_bits(widened | ((bits << 16) & SIGN))
    }

    #[inline(always)]
    fn narrow(value: f32) -> [u8; 2] {
        let magnitude = value.abs();
        let subnormal = (magnitude + 0.5).to_bits() & 0x7ff;
        let normal = (round_mantissa(magnitude.to_bits(), 13).wrapping_sub(112 << 23) >> 13).min(0x7c00);
        let finite = if magnitude < F16_LEAST_NORMAL { subnormal } else { normal };
        ((if value.is_nan() { 0x7e00 } else { finite } | (value.to_bits() & SIGN) >> 16) as u16).to_le_bytes()
    }

    #[inline(always)]
    fn round(value: f32) -> f32 {
        let magnitude = value.abs();
        // The last place of the f32 0.5 equals F16's smallest subnormal, so adding 0.5 does the rounding.
        let subnormal = ((magnitude + 0.5) - 0.5).to_bits();
        let normal = round_mantissa(magnitude.to_bits(), 13);
        let rounded = if magnitude < F16_LEAST_NORMAL { subnormal } else { normal };
        f32::from_bits(rounded | (value.to_bits() & SIGN))
    }

    #[inline(always)]
    fn round_lanes<S: Simd>(values: Floats<S>) -> Floats<S> {
        let magnitudes = values.abs();
        let normal = round_mantissas::<S>(magnitudes.to_bits(), 13).bitcast();
        magnitudes.simd_lt(F16_LEAST_NORMAL).select((magnitudes + 0.5) - 0.5, normal).copysign(values)
    }

    #[inline(always)]
    fn amax(values: &[[u8; 2]]) -> f32 {
        Self::widen(amax_16_bit(values))
    }
}

pub(crate) struct F32;

impl FloatType for F32 {
    type Raw = [u8; 4];
    const FLOAT: Float = Float::F32;

    #[inline(always)]
    fn widen(raw: [u8; 4]) -> f32 {
        f32::from_le_bytes(raw)
    }

    #[inline(always)]
    fn narrow(value: f32) -> [u8; 4] {
        value.to_le_bytes()
    }

    #[inline(always)]
    fn round(value: f32) -> f32 {
        value
    }

    #[inline(always)]
    fn round_lanes<S: Simd>(values: Floats<S>) -> Floats<S> {
        values
    }

    #[inline(always)]
    fn amax(values: &[[u8; 4]]) -> f32 {
        let mut amax = 0;
        for raw in values {
            amax = amax.max(i32::from_le_bytes(*raw) & i32::MAX);
        }
        f32::from_le_bytes(amax.to_le_bytes())
    }
}

/// Generates weights for tests: bell-shaped at a random magnitude, with zeros and tiny values mixed in.
#[cfg(test)]
pub(crate) fn sample(random: &mut fastrand::Rng, float: Float, count: usize) -> Vec<u8> {
    let exponents = if float == Float::F16 { -26..10 } else { -140..120 };
    let size = 2f64.powi(random.i32(exponents));
    let mut value = || match random.u8(..32) {
        0 => 0.0,
        1 => -0.0,
        2 => (random.f64() * size * 1e-5) as f32,
        _ => ((random.f64() + random.f64() - 1.0) * size) as f32,
    };
    float.store(&(0..count).map(|_| value()).collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn widening_equals_the_half_crate_on_every_value() {
        for bits in 0..=u16::MAX {
            let raw = bits.to_le_bytes();
            for (ours, theirs) in [
                (F16::widen(raw), f16::from_bits(bits).to_f32()),
                (Bf16::widen(raw), bf16::from_bits(bits).to_f32()),
            ] {
                assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan());
            }
        }
    }

    #[test]
    fn rounding_equals_the_half_crate_around_every_tie() {
        for tie in (0..0x7f00_0000u32).step_by(1 << 12) {
            for bits in [tie.saturating_sub(1), tie, tie + 1, tie | SIGN] {
                let value = f32::from_bits(bits);
                assert_eq!(Bf16::round(value).to_bits(), bf16::from_f32(value).to_f32().to_bits());
                if value.abs() <= f16::MAX.to_f32() {
                    assert_eq!(F16::round(value).to_bits(), f16::from_f32(value).to_f32().to_bits());
                }
            }
        }
    }
}
