//! The small number types that weights are stored in, with branch-free conversions.

use fearless_simd::prelude::*;

use crate::float::{EXPONENT, F16, Half, SIGN};
use crate::isa::{Floats, Words};

/// The number type of a quantised weight's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    E4m3,
    E5m2,
    E4m3Fnuz,
    Int8,
    /// An integer from -8 to 7, stored as itself plus 8. A byte holds two codes, the first in the low bits.
    Int4,
    /// FP4. A byte holds two codes, the first in the low bits.
    E2m1,
    /// Three bytes hold eight codes, the first in the low bits.
    Nf3,
}

/// Runs `$body` with the type `$element` bound to the [`Element`] for `$number`.
macro_rules! with_element {
    ($number:expr, $element:ident => $body:expr) => {
        $crate::number::with_element!(@arms $number, $element, $body, E4m3 E5m2 E4m3Fnuz Int8 Int4 E2m1 Nf3)
    };
    (@arms $number:expr, $element:ident, $body:expr, $($name:ident)*) => {
        match $number {
            $($crate::Number::$name => {
                type $element = $crate::number::$name;
                $body
            })*
        }
    };
}
pub(crate) use with_element;

impl Number {
    /// Returns the largest finite magnitude that a scale is chosen for, such as 448 for E4M3.
    pub fn max(self) -> f32 {
        with_element!(self, E => E::MAX)
    }

    /// Returns the width of one code in bits.
    pub fn bits(self) -> usize {
        with_element!(self, E => E::BITS)
    }
}

/// A [`Number`] at the type level, so that the compiler specialises the loops for each.
pub(crate) trait Element: Copy {
    const MAX: f32;
    const BITS: usize = 8;

    /// Clamps the values to the type's range and rounds them to the nearest code. They must not be NaN.
    fn encode<S: Simd>(simd: S, values: Floats<S>) -> Words<S>;

    fn decode<S: Simd>(simd: S, codes: Words<S>) -> Floats<S>;

    /// Encodes two vectors of BF16 values, each times two to its power. Lanes of 16 bits take half the work of
    /// [`Element::encode`], but only FP8 can use them, and only if no code is subnormal. Otherwise this returns `None`.
    #[inline(always)]
    fn encode_bf16<S: Simd>(_: S, _values: [S::i16s; 2], _powers: [i16; 2]) -> Option<S::u8s> {
        None
    }
}

/// A float with a sign at bit `SIGN_BIT`, `M` mantissa bits and this exponent `BIAS`.
struct Mini<const SIGN_BIT: u32, const M: u32, const BIAS: u32>;

impl<const SIGN_BIT: u32, const M: u32, const BIAS: u32> Mini<SIGN_BIT, M, BIAS> {
    const DROPPED: u32 = 23 - M;
    const REBIAS: u32 = (127 - BIAS) << 23;
    const LEAST_NORMAL: f32 = f32::from_bits(Self::REBIAS + (1 << 23));

    /// Returns the codes of the magnitudes and, separately, the sign bits. Ties round to even.
    #[inline(always)]
    fn encode<S: Simd>(values: Floats<S>, max: f32) -> (Words<S>, Words<S>) {
        let magnitudes = values.abs().min(max);
        let exponents =
            Floats::<S>::from_bits(magnitudes.to_bits() & EXPONENT).max(Self::LEAST_NORMAL).to_bits();
        // Adding an f32 whose last place equals this exponent's step rounds the magnitude, and leaves the
        // number of steps in the low bits. Those bits start at `unbias`, which cancels the bias of the
        // exponent that is added below.
        let unbias = (Self::LEAST_NORMAL.to_bits() >> Self::DROPPED).wrapping_neg() & 0xff;
        let steps = magnitudes + Floats::<S>::from_bits(exponents + ((Self::DROPPED << 23) + unbias));
        (
            (steps.to_bits() + (exponents >> Self::DROPPED)) & 0xff,
            (values.to_bits() & SIGN) >> (31 - SIGN_BIT),
        )
    }

    /// Implements [`Element::encode_bf16`], with the signs apart as in [`Mini::encode`].
    #[inline(always)]
    fn encode_bf16<S: Simd>(values: [S::i16s; 2], powers: [i16; 2], max: f32) -> Option<(S::i8s, S::i8s)> {
        let dropped = Self::DROPPED - 16;
        let mut rounded = values;
        for (bits, power) in rounded.iter_mut().zip(powers) {
            let offset = (power << 7) - (Self::REBIAS >> 16) as i16 + (1 << (dropped - 1)) - 1;
            let odd = (*bits >> dropped) & 1;
            *bits = ((*bits & i16::MAX) + offset + odd) >> dropped;
        }
        let codes = rounded[0].saturating_narrow(rounded[1]);
        // The exponent is wrong below the least normal code. It does not matter below half the least subnormal one,
        // where every value rounds to zero.
        let least_normal = 1 << M;
        let half_least_subnormal = -(M as i8) << M;
        if (codes.simd_lt(least_normal) & codes.simd_gt(half_least_subnormal - 1)).any_true() {
            return None;
        }
        let largest = ((max.to_bits() - Self::REBIAS) >> Self::DROPPED) as i8;
        Some((codes.max(0).min(largest), values[0].saturating_narrow(values[1]) & i8::MIN))
    }

    /// Decodes every code as a finite number. The caller handles the codes for NaN and infinity.
    #[inline(always)]
    fn decode<S: Simd>(codes: Words<S>) -> Floats<S> {
        let as_normal =
            Floats::<S>::from_bits(((codes & ((1 << SIGN_BIT) - 1)) << Self::DROPPED) + Self::REBIAS);
        // The second operand is the value of a subnormal code. For a normal code it is never the smaller,
        // so `min` picks the right one without a branch.
        let magnitudes = as_normal.min(as_normal + as_normal - Self::LEAST_NORMAL);
        Floats::<S>::from_bits(magnitudes.to_bits() | (codes << (31 - SIGN_BIT)) & SIGN)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct E4m3;

impl Element for E4m3 {
    // The float8 crate's `MAX` is 416, but the largest finite E4M3 value is 448.
    const MAX: f32 = 448.0;

    #[inline(always)]
    fn encode<S: Simd>(_: S, values: Floats<S>) -> Words<S> {
        let (magnitudes, signs) = Mini::<7, 3, 7>::encode::<S>(values, Self::MAX);
        magnitudes | signs
    }

    #[inline(always)]
    fn encode_bf16<S: Simd>(_: S, values: [S::i16s; 2], powers: [i16; 2]) -> Option<S::u8s> {
        let (magnitudes, signs) = Mini::<7, 3, 7>::encode_bf16::<S>(values, powers, Self::MAX)?;
        Some((magnitudes | signs).to_bytes())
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

impl Element for E5m2 {
    const MAX: f32 = 57344.0;

    #[inline(always)]
    fn encode<S: Simd>(_: S, values: Floats<S>) -> Words<S> {
        let (magnitudes, signs) = Mini::<7, 2, 15>::encode::<S>(values, Self::MAX);
        magnitudes | signs
    }

    #[inline(always)]
    fn encode_bf16<S: Simd>(_: S, values: [S::i16s; 2], powers: [i16; 2]) -> Option<S::u8s> {
        let (magnitudes, signs) = Mini::<7, 2, 15>::encode_bf16::<S>(values, powers, Self::MAX)?;
        Some((magnitudes | signs).to_bytes())
    }

    /// An E5M2 code is the high byte of an F16, so the F16 conversion decodes it.
    #[inline(always)]
    fn decode<S: Simd>(_: S, codes: Words<S>) -> Floats<S> {
        F16::widen_high_halves::<S>(codes << 24)
    }
}

/// E4M3 without a negative zero: the code 0x80 means NaN.
#[derive(Clone, Copy)]
pub(crate) struct E4m3Fnuz;

impl Element for E4m3Fnuz {
    const MAX: f32 = 240.0;

    #[inline(always)]
    fn encode<S: Simd>(_: S, values: Floats<S>) -> Words<S> {
        let (magnitudes, signs) = Mini::<7, 3, 8>::encode::<S>(values, Self::MAX);
        magnitudes.simd_eq(0).select(magnitudes, magnitudes | signs)
    }

    #[inline(always)]
    fn encode_bf16<S: Simd>(_: S, values: [S::i16s; 2], powers: [i16; 2]) -> Option<S::u8s> {
        let (magnitudes, signs) = Mini::<7, 3, 8>::encode_bf16::<S>(values, powers, Self::MAX)?;
        Some(magnitudes.simd_eq(0).select(magnitudes, magnitudes | signs).to_bytes())
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, codes: Words<S>) -> Floats<S> {
        codes.simd_eq(0x80).select(Floats::<S>::splat(simd, f32::NAN), Mini::<7, 3, 8>::decode::<S>(codes))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Int8;

/// 1.5 * 2^23. The last place of this f32 is 1, so adding it rounds a value to an integer and leaves that
/// integer in the low bits.
pub(crate) const INTEGER_ROUNDER: f32 = 12_582_912.0;

impl Element for Int8 {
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
pub(crate) struct Int4;

impl Element for Int4 {
    const MAX: f32 = 8.0;
    const BITS: usize = 4;

    #[inline(always)]
    fn encode<S: Simd>(_: S, values: Floats<S>) -> Words<S> {
        (values.max(-8.0).min(7.0) + (INTEGER_ROUNDER + 8.0)).to_bits() & 0xf
    }

    #[inline(always)]
    fn decode<S: Simd>(_: S, codes: Words<S>) -> Floats<S> {
        (codes.cast_signed() - 8).to_float()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct E2m1;

impl E2m1 {
    /// Rounds each magnitude to the nearest that a code has.
    #[inline(always)]
    pub fn nearest<S: Simd>(magnitudes: Floats<S>) -> Floats<S> {
        let magnitudes = magnitudes.min(Self::MAX);
        // The last place of this f32 is the step between two codes of that size, so adding it rounds.
        let rounder = Floats::<S>::from_bits((magnitudes.max(1.0).to_bits() & EXPONENT) + (22 << 23));
        magnitudes + rounder - rounder
    }
}

impl Element for E2m1 {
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

/// NF3 has eight levels, symmetric about zero. Zero itself is not a level.
#[derive(Clone, Copy)]
pub(crate) struct Nf3;

impl Nf3 {
    pub const LEVELS: [f32; 4] = [0.1275, 0.3563, 0.6047, 1.0];
    const MIDPOINTS: [f32; 3] = [0.2419, 0.4805, 0.80235];

    /// Rounds each magnitude to the nearest level.
    #[inline(always)]
    pub fn nearest<S: Simd>(simd: S, magnitudes: Floats<S>) -> Floats<S> {
        // Integer steps are faster than selects, which compete with the caller's multiplications for the same units.
        let bits = magnitudes.to_bits().cast_signed();
        let levels = Self::LEVELS.map(|level| level.to_bits() as i32);
        let mut nearest = S::i32s::splat(simd, levels[0]);
        for (below, midpoint) in Self::MIDPOINTS.into_iter().enumerate() {
            nearest +=
                bits.simd_gt(midpoint.to_bits() as i32).to_vector() & (levels[below + 1] - levels[below]);
        }
        nearest.bitcast()
    }
}

impl Element for Nf3 {
    const MAX: f32 = 1.0;
    const BITS: usize = 3;

    /// Ties round towards positive infinity.
    #[inline(always)]
    fn encode<S: Simd>(simd: S, values: Floats<S>) -> Words<S> {
        // A true mask is -1. Adding it lowers a negative value's magnitude by one last place, so that its
        // ties round towards positive infinity too.
        let negatives = values.simd_lt(0.0).to_vector();
        let magnitudes = values.abs().bitcast::<S::i32s>() + negatives;
        let mut codes = S::i32s::splat(simd, 4);
        for midpoint in Self::MIDPOINTS {
            codes -= magnitudes.simd_gt(midpoint.to_bits() as i32 - 1).to_vector();
        }
        ((codes ^ negatives) & 7).cast_unsigned()
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, codes: Words<S>) -> Floats<S> {
        let negatives = (codes & 4).simd_eq(0).to_vector().cast_unsigned();
        let ranks = (codes ^ negatives) & 3;
        let mut levels = Floats::<S>::splat(simd, Self::LEVELS[0]);
        for rank in 1..4 {
            levels =
                ranks.simd_eq(rank).select(Floats::<S>::splat(simd, Self::LEVELS[rank as usize]), levels);
        }
        Floats::<S>::from_bits(levels.to_bits() | negatives & SIGN)
    }
}

/// Decodes an E8M0 scale, which is `2^(byte - 127)`.
pub fn power_of_two(byte: u8) -> f32 {
    match byte {
        0 => f32::MIN_POSITIVE / 2.0,
        255 => f32::NAN,
        _ => f32::from_bits(u32::from(byte) << 23),
    }
}
