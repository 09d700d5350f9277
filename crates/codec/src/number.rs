//! The small number types that weights are stored in, with branch-free conversions.

use fearless_simd::prelude::*;

use crate::columns::{Floats, Words};
use crate::float::{EXPONENT, F16, Half, SIGN};

/// What one code is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    E4m3,
    E5m2,
    E4m3Fnuz,
    Int8,
    /// Two in a byte, the first in the low bits.
    E2m1,
    /// Eight in three bytes, the first in the low bits.
    Nf3,
}

/// Runs `$body` with `$code` standing for the [`Code`] of `$number`.
macro_rules! with_code {
    ($number:expr, $code:ident => $body:expr) => {
        $crate::number::with_code!(@arms $number, $code, $body, E4m3 E5m2 E4m3Fnuz Int8 E2m1 Nf3)
    };
    (@arms $number:expr, $code:ident, $body:expr, $($name:ident)*) => {
        match $number {
            $($crate::Number::$name => {
                type $code = $crate::number::$name;
                $body
            })*
        }
    };
}
pub(crate) use with_code;

impl Number {
    /// The largest value.
    pub fn max(self) -> f32 {
        with_code!(self, C => C::MAX)
    }

    /// The bits that one code takes.
    pub fn bits(self) -> usize {
        with_code!(self, C => C::BITS)
    }
}

/// One [`Number`] as a type, so that each gets its own loops.
pub(crate) trait Code: Copy {
    const MAX: f32;
    const BITS: usize = 8;

    /// Clamps, then rounds to nearest. Callers keep NaN out.
    fn encode<S: Simd>(simd: S, values: Floats<S>) -> Words<S>;

    fn decode<S: Simd>(simd: S, codes: Words<S>) -> Floats<S>;
}

/// A float with a sign at bit `SIGN_BIT`, `M` mantissa bits and this exponent `BIAS`.
struct Mini<const SIGN_BIT: u32, const M: u32, const BIAS: u32>;

impl<const SIGN_BIT: u32, const M: u32, const BIAS: u32> Mini<SIGN_BIT, M, BIAS> {
    const DROPPED: u32 = 23 - M;
    const REBIAS: u32 = (127 - BIAS) << 23;
    const LEAST_NORMAL: f32 = f32::from_bits(Self::REBIAS + (1 << 23));

    /// The magnitudes' codes, and the sign bits. Ties go to even.
    #[inline(always)]
    fn encode<S: Simd>(values: Floats<S>, max: f32) -> (Words<S>, Words<S>) {
        let magnitudes = values.abs().min(max);
        let exponents =
            Floats::<S>::from_bits(magnitudes.to_bits() & EXPONENT).max(Self::LEAST_NORMAL).to_bits();
        // Adding an f32 that moves in the steps of this exponent rounds, and leaves the steps in the
        // low bits. What starts there cancels the bias, which comes with the exponent.
        let unbias = (Self::LEAST_NORMAL.to_bits() >> Self::DROPPED).wrapping_neg() & 0xff;
        let steps = magnitudes + Floats::<S>::from_bits(exponents + ((Self::DROPPED << 23) + unbias));
        (
            (steps.to_bits() + (exponents >> Self::DROPPED)) & 0xff,
            (values.to_bits() & SIGN) >> (31 - SIGN_BIT),
        )
    }

    /// As if no code were NaN or infinite.
    #[inline(always)]
    fn decode<S: Simd>(codes: Words<S>) -> Floats<S> {
        let as_normal =
            Floats::<S>::from_bits(((codes & ((1 << SIGN_BIT) - 1)) << Self::DROPPED) + Self::REBIAS);
        // The second is a subnormal's value, and is the greater for all others.
        let magnitudes = as_normal.min(as_normal + as_normal - Self::LEAST_NORMAL);
        Floats::<S>::from_bits(magnitudes.to_bits() | (codes << (31 - SIGN_BIT)) & SIGN)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct E4m3;

impl Code for E4m3 {
    // Not the float8 crate's `MAX`, which is 416.
    const MAX: f32 = 448.0;

    #[inline(always)]
    fn encode<S: Simd>(_: S, values: Floats<S>) -> Words<S> {
        let (magnitudes, signs) = Mini::<7, 3, 7>::encode::<S>(values, Self::MAX);
        magnitudes | signs
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, codes: Words<S>) -> Floats<S> {
        (codes & 0x7f)
            .simd_eq(0x7f)
            .select(Floats::<S>::splat(simd, f32::NAN), Mini::<7, 3, 7>::decode::<S>(codes))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct E5m2;

impl Code for E5m2 {
    const MAX: f32 = 57344.0;

    #[inline(always)]
    fn encode<S: Simd>(_: S, values: Floats<S>) -> Words<S> {
        let (magnitudes, signs) = Mini::<7, 2, 15>::encode::<S>(values, Self::MAX);
        magnitudes | signs
    }

    /// It is the high byte of an F16.
    #[inline(always)]
    fn decode<S: Simd>(_: S, codes: Words<S>) -> Floats<S> {
        F16::widen_high_halves::<S>(codes << 24)
    }
}

/// Has no negative zero: that code is NaN.
#[derive(Clone, Copy)]
pub(crate) struct E4m3Fnuz;

impl Code for E4m3Fnuz {
    const MAX: f32 = 240.0;

    #[inline(always)]
    fn encode<S: Simd>(_: S, values: Floats<S>) -> Words<S> {
        let (magnitudes, signs) = Mini::<7, 3, 8>::encode::<S>(values, Self::MAX);
        magnitudes.simd_eq(0).select(magnitudes, magnitudes | signs)
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, codes: Words<S>) -> Floats<S> {
        codes.simd_eq(0x80).select(Floats::<S>::splat(simd, f32::NAN), Mini::<7, 3, 8>::decode::<S>(codes))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Int8;

/// An f32 of this size moves in steps of one, so adding it rounds to a whole number in the low bits.
pub(crate) const INTEGER_ROUNDER: f32 = 12_582_912.0;

impl Code for Int8 {
    const MAX: f32 = 127.0;

    #[inline(always)]
    fn encode<S: Simd>(_: S, values: Floats<S>) -> Words<S> {
        (values.max(-128.0).min(Self::MAX) + INTEGER_ROUNDER).to_bits() & 0xff
    }

    #[inline(always)]
    fn decode<S: Simd>(_: S, codes: Words<S>) -> Floats<S> {
        ((codes << 24).cast_signed() >> 24).to_float()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct E2m1;

impl Code for E2m1 {
    const MAX: f32 = 6.0;
    const BITS: usize = 4;

    #[inline(always)]
    fn encode<S: Simd>(_: S, values: Floats<S>) -> Words<S> {
        let (magnitudes, signs) = Mini::<3, 1, 1>::encode::<S>(values, Self::MAX);
        magnitudes | signs
    }

    #[inline(always)]
    fn decode<S: Simd>(_: S, codes: Words<S>) -> Floats<S> {
        Mini::<3, 1, 1>::decode::<S>(codes)
    }
}

/// Eight levels, symmetric about zero and without it.
#[derive(Clone, Copy)]
pub(crate) struct Nf3;

impl Nf3 {
    pub const LEVELS: [f32; 4] = [0.1275, 0.3563, 0.6047, 1.0];
    const MIDPOINTS: [f32; 3] = [0.2419, 0.4805, 0.80235];
}

impl Code for Nf3 {
    const MAX: f32 = 1.0;
    const BITS: usize = 3;

    /// Ties go up.
    #[inline(always)]
    fn encode<S: Simd>(simd: S, values: Floats<S>) -> Words<S> {
        // A mask counts as -1. So a negative value's size is a step less, which sends its ties up.
        let negatives = values.simd_lt(0.0).to_vector();
        let (sizes, mut codes) = (values.abs().bitcast::<S::i32s>() + negatives, S::i32s::splat(simd, 4));
        for midpoint in Self::MIDPOINTS {
            codes -= sizes.simd_gt(midpoint.to_bits() as i32 - 1).to_vector();
        }
        ((codes ^ negatives) & 7).cast_unsigned()
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, codes: Words<S>) -> Floats<S> {
        let negatives = (codes & 4).simd_eq(0).to_vector().cast_unsigned();
        let (ranks, mut levels) = ((codes ^ negatives) & 3, Floats::<S>::splat(simd, Self::LEVELS[0]));
        for rank in 1..4 {
            levels =
                ranks.simd_eq(rank).select(Floats::<S>::splat(simd, Self::LEVELS[rank as usize]), levels);
        }
        Floats::<S>::from_bits(levels.to_bits() | negatives & SIGN)
    }
}

/// The value of an E8M0 scale.
pub fn power_of_two(byte: u8) -> f32 {
    match byte {
        0 => f32::MIN_POSITIVE / 2.0,
        255 => f32::NAN,
        _ => f32::from_bits(u32::from(byte) << 23),
    }
}
