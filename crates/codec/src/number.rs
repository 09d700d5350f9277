//! The small number types that weights are stored in, with branch-free conversions.

use crate::float::SIGN;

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
        match self {
            Number::E2m1 => 4,
            Number::Nf3 => 3,
            _ => 8,
        }
    }

    pub fn decode(self, code: u8) -> f32 {
        with_code!(self, C => C::decode(code))
    }

    /// Decodes codes that are a byte each.
    pub fn decode_all(self, codes: &[u8]) -> Vec<f32> {
        with_code!(self, C => codes.iter().map(|code| C::decode(*code)).collect())
    }
}

/// One [`Number`] as a type, so that each gets its own loops.
pub(crate) trait Code {
    const MAX: f32;

    /// Clamps, then rounds to nearest. Callers keep NaN out.
    fn encode(value: f32) -> u8;

    fn decode(code: u8) -> f32;
}

/// A float with a sign at bit `S`, `M` mantissa bits and this exponent `BIAS`.
struct Mini<const S: u32, const M: u32, const BIAS: u32>;

impl<const S: u32, const M: u32, const BIAS: u32> Mini<S, M, BIAS> {
    const DROPPED: u32 = 23 - M;
    const REBIAS: u32 = (127 - BIAS) << 23;
    const LEAST_NORMAL: u32 = Self::REBIAS + (1 << 23);
    /// An f32 of this size moves in steps of the least subnormal, so adding it rounds.
    const ROUNDER: f32 = f32::from_bits(Self::LEAST_NORMAL + (Self::DROPPED << 23));

    /// The magnitude's code, and the sign bit. Ties go to even.
    #[inline(always)]
    fn encode(value: f32, max: f32) -> (u32, u32) {
        let bits = value.to_bits();
        let magnitude = (bits & !SIGN).min(max.to_bits());
        let odd = (magnitude >> Self::DROPPED) & 1;
        let normal =
            (magnitude + odd + (1 << (Self::DROPPED - 1)) - 1).wrapping_sub(Self::REBIAS) >> Self::DROPPED;
        let subnormal = (f32::from_bits(magnitude) + Self::ROUNDER).to_bits() & 0xff;
        (if magnitude < Self::LEAST_NORMAL { subnormal } else { normal }, (bits >> 31) << S)
    }

    #[inline(always)]
    fn decode(code: u8) -> f32 {
        let magnitude = u32::from(code) & ((1 << S) - 1);
        let subnormal = f32::from_bits(Self::ROUNDER.to_bits() | magnitude) - Self::ROUNDER;
        let bits = if magnitude < 1 << M {
            subnormal.to_bits()
        } else {
            (magnitude << Self::DROPPED) + Self::REBIAS
        };
        f32::from_bits(bits | (u32::from(code) >> S) << 31)
    }
}

pub(crate) struct E4m3;

impl Code for E4m3 {
    // Not the float8 crate's `MAX`, which is 416.
    const MAX: f32 = 448.0;

    #[inline(always)]
    fn encode(value: f32) -> u8 {
        let (magnitude, sign) = Mini::<7, 3, 7>::encode(value, Self::MAX);
        (magnitude | sign) as u8
    }

    #[inline(always)]
    fn decode(code: u8) -> f32 {
        if code & 0x7f == 0x7f { f32::NAN } else { Mini::<7, 3, 7>::decode(code) }
    }
}

pub(crate) struct E5m2;

impl Code for E5m2 {
    const MAX: f32 = 57344.0;

    #[inline(always)]
    fn encode(value: f32) -> u8 {
        let (magnitude, sign) = Mini::<7, 2, 15>::encode(value, Self::MAX);
        (magnitude | sign) as u8
    }

    /// It is the high byte of an F16.
    #[inline(always)]
    fn decode(code: u8) -> f32 {
        <crate::float::F16 as crate::float::Element>::widen([0, code])
    }
}

/// Has no negative zero: that code is NaN.
pub(crate) struct E4m3Fnuz;

impl Code for E4m3Fnuz {
    const MAX: f32 = 240.0;

    #[inline(always)]
    fn encode(value: f32) -> u8 {
        let (magnitude, sign) = Mini::<7, 3, 8>::encode(value, Self::MAX);
        (if magnitude == 0 { 0 } else { magnitude | sign }) as u8
    }

    #[inline(always)]
    fn decode(code: u8) -> f32 {
        if code == 0x80 { f32::NAN } else { Mini::<7, 3, 8>::decode(code) }
    }
}

pub(crate) struct Int8;

/// The nearest whole number within `low..=high`, ties to even, as its low byte. NaN gives `low`.
#[inline(always)]
pub(crate) fn nearest_integer(value: f32, low: f32, high: f32) -> u8 {
    // An f32 of this size moves in steps of one.
    const ROUNDER: f32 = 12_582_912.0;
    let raised = if value > low { value } else { low };
    (if raised < high { raised } else { high } + ROUNDER).to_bits() as u8
}

impl Code for Int8 {
    const MAX: f32 = 127.0;

    #[inline(always)]
    fn encode(value: f32) -> u8 {
        nearest_integer(value, -128.0, Self::MAX)
    }

    #[inline(always)]
    fn decode(code: u8) -> f32 {
        f32::from(code as i8)
    }
}

pub(crate) struct E2m1;

impl Code for E2m1 {
    const MAX: f32 = 6.0;

    #[inline(always)]
    fn encode(value: f32) -> u8 {
        let (magnitude, sign) = Mini::<3, 1, 1>::encode(value, Self::MAX);
        (magnitude | sign) as u8
    }

    #[inline(always)]
    fn decode(code: u8) -> f32 {
        Mini::<3, 1, 1>::decode(code)
    }
}

/// Eight levels, symmetric about zero and without it.
pub(crate) struct Nf3;

impl Nf3 {
    pub const LEVELS: [f32; 4] = [0.1275, 0.3563, 0.6047, 1.0];
    const MIDPOINTS: [f32; 7] = [-0.80235, -0.4805, -0.2419, 0.0, 0.2419, 0.4805, 0.80235];
}

impl Code for Nf3 {
    const MAX: f32 = 1.0;

    /// Ties go up.
    #[inline(always)]
    fn encode(value: f32) -> u8 {
        // By halving, which takes three comparisons and not seven.
        let [m0, m1, m2, m3, m4, m5, m6] = Self::MIDPOINTS;
        let is_high = m3 <= value;
        let (below, middle, above) = if is_high { (m4, m5, m6) } else { (m0, m1, m2) };
        let is_upper = middle <= value;
        let is_odd = if is_upper { above } else { below } <= value;
        u8::from(is_high) << 2 | u8::from(is_upper) << 1 | u8::from(is_odd)
    }

    #[inline(always)]
    fn decode(code: u8) -> f32 {
        let [first, second, third, fourth] = Self::LEVELS;
        let (is_negative, code) = (code < 4, u32::from(code));
        let rank = if is_negative { !code } else { code };
        let (low, high) = if rank & 1 == 0 { (first, third) } else { (second, fourth) };
        let level = if rank & 2 == 0 { low } else { high };
        if is_negative { -level } else { level }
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

/// Puts `codes`, which are a byte each, into `packed` at `bits` each.
#[inline(always)]
pub(crate) fn pack(codes: &[u8], bits: usize, packed: &mut [u8]) {
    match bits {
        4 => {
            for (packed, pair) in packed.iter_mut().zip(codes.as_chunks().0) {
                let pair = u16::from_le_bytes(*pair);
                *packed = (pair | pair >> 4) as u8;
            }
        }
        3 => {
            for (packed, eight) in packed.as_chunks_mut::<3>().0.iter_mut().zip(codes.as_chunks().0) {
                let eight = u64::from_le_bytes(*eight);
                let pairs = (eight | eight >> 5) & 0x003f_003f_003f_003f;
                let fours = (pairs | pairs >> 10) & 0x0000_0fff_0000_0fff;
                packed.copy_from_slice(&(fours | fours >> 20).to_le_bytes()[..3]);
            }
        }
        _ => packed.copy_from_slice(&codes[..packed.len()]),
    }
}

/// The inverse of [`pack`].
#[inline(always)]
pub(crate) fn unpack<'a>(packed: &'a [u8], bits: usize, codes: &'a mut [u8]) -> &'a [u8] {
    match bits {
        4 => {
            for (pair, packed) in codes.as_chunks_mut().0.iter_mut().zip(packed) {
                *pair = ((u16::from(*packed) << 4 | u16::from(*packed)) & 0x0f0f).to_le_bytes();
            }
        }
        3 => {
            for (eight, [a, b, c]) in codes.as_chunks_mut().0.iter_mut().zip(packed.as_chunks::<3>().0) {
                let all = u64::from(u32::from_le_bytes([*a, *b, *c, 0]));
                let fours = (all | all << 20) & 0x0000_0fff_0000_0fff;
                let pairs = (fours | fours << 10) & 0x003f_003f_003f_003f;
                *eight = ((pairs | pairs << 5) & 0x0707_0707_0707_0707).to_le_bytes();
            }
        }
        _ => return packed,
    }
    &codes[..packed.len() * 8 / bits]
}
