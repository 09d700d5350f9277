//! Eight-bit codes with one float scale for each row, block or tensor.

use fearless_simd::prelude::*;

use crate::columns;
use crate::float::{FloatType, HIGH_HALF, with_float_type};
use crate::isa::{Floats, MAX_LANES, Words, vectorised};
use crate::number::{E4m3, E4m3Fnuz, E5m2, Element, Int8};
use crate::{Float, Isa, NotFinite, Number};

/// The library whose arithmetic an encoder reproduces. The libraries round at different points, so their
/// codes differ in the last bit. In the formulas, `round` rounds to the weight's own float type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// `scale = round(amax / max)` and `code = round(value / scale)`. Rounding the quotient before it is
    /// encoded changes 3% of the codes of a BF16 weight.
    Quanto(Number),
    /// Quanto's formula, with the float type's epsilon in place of a scale of zero.
    CompressedTensors,
    /// `code = value * (1 / amax * 448)`, computed in f32.
    Transformers,
    /// Transformers' formula, with the scale rounded up to a power of two.
    PowerOfTwo,
    /// `code = round(value * round(1 / scale))`, with a scale in f32.
    Comfy,
    /// [`Rule::CompressedTensors`] for INT8, with 127.5 as the largest code.
    CompressedTensorsInt8,
    /// Quanto's formula for INT8, with a scale of at least 1e-30.
    ComfyInt8,
}

/// The scale to store, and the number that values are divided or multiplied by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scale {
    pub stored: f32,
    factor: f32,
}

impl Rule {
    pub fn number(self) -> Number {
        match self {
            Rule::Quanto(number) => number,
            Rule::CompressedTensorsInt8 | Rule::ComfyInt8 => Number::Int8,
            _ => Number::E4m3,
        }
    }

    /// Computes the scale for values of type `float` whose largest absolute value is `amax`.
    #[inline(always)]
    pub fn scale(self, float: Float, amax: f32) -> Scale {
        let largest_code = if self == Rule::CompressedTensorsInt8 { 127.5 } else { self.number().max() };
        let divisor = float.round(amax / largest_code);
        let (stored, factor) = match self {
            Rule::CompressedTensors | Rule::CompressedTensorsInt8 if divisor == 0.0 => {
                (float.epsilon(), float.epsilon())
            }
            Rule::Quanto(_) | Rule::CompressedTensors | Rule::CompressedTensorsInt8 => (divisor, divisor),
            Rule::ComfyInt8 => (divisor.max(1e-30), divisor.max(1e-30)),
            Rule::Transformers => (1.0 / (1.0 / amax * E4m3::MAX), 1.0 / amax * E4m3::MAX),
            Rule::PowerOfTwo => {
                // The logarithm is rounded to f32 before the ceiling, as transformers' is.
                let scale = f64::from(1.0 / (1.0 / amax * E4m3::MAX));
                let power = f64::from((scale.log2() as f32).ceil()).exp2() as f32;
                (power, 1.0 / power)
            }
            Rule::Comfy => {
                let scale = amax / E4m3::MAX;
                let scale = if float == Float::F16 { 1.0 / (1.0 / scale).min(65504.0) } else { scale };
                (scale, float.round(1.0 / scale))
            }
        };
        // The factor overflows if amax is zero or tiny. A scale of 1 then encodes zeros, where an infinite
        // factor would give NaN.
        if factor.is_finite() { Scale { stored, factor } } else { Scale { stored: 1.0, factor: 1.0 } }
    }
}

/// Encodes whole rows of `width` values, with one scale for each `block` of `[rows, columns]`. Blocks at
/// the edges may be smaller. Returns the scales in row-major order.
pub fn encode(
    isa: Isa,
    float: Float,
    rule: Rule,
    width: usize,
    block: [usize; 2],
    values: &[u8],
    codes: &mut [u8],
) -> Result<Vec<f32>, NotFinite> {
    with_float_type!(float, F => vectorised!(isa, simd => encode_blocks::<_, F>(simd, rule, width, block, F::view(values), codes)))
}

/// Encodes values with a scale found earlier, for rows that are too long to hold in memory.
pub fn encode_with_scale(isa: Isa, float: Float, rule: Rule, scale: Scale, values: &[u8], codes: &mut [u8]) {
    with_float_type!(float, F => vectorised!(isa, simd => encode_run::<_, F>(simd, rule, scale.factor, F::view(values), codes)))
}

#[inline(always)]
fn encode_blocks<S: Simd, F: FloatType>(
    simd: S,
    rule: Rule,
    width: usize,
    [rows, columns]: [usize; 2],
    values: &[F::Raw],
    codes: &mut [u8],
) -> Result<Vec<f32>, NotFinite> {
    let mut stored = Vec::new();
    let mut amax = vec![0f32; width.div_ceil(columns)];
    let mut factors = vec![0f32; width.div_ceil(columns)];
    for (values, codes) in values.chunks(rows * width).zip(codes.chunks_mut(rows * width)) {
        for row in values.chunks(width) {
            for (amax, values) in amax.iter_mut().zip(row.chunks(columns)) {
                *amax = amax.max(F::finite_amax(values)?);
            }
        }
        for (amax, factor) in amax.iter_mut().zip(&mut factors) {
            let scale = rule.scale(F::FLOAT, std::mem::take(amax));
            stored.push(scale.stored);
            *factor = scale.factor;
        }
        for (row, codes) in values.chunks(width).zip(codes.chunks_mut(width)) {
            for ((values, codes), factor) in row.chunks(columns).zip(codes.chunks_mut(columns)).zip(&factors)
            {
                encode_run::<S, F>(simd, rule, *factor, values, codes);
            }
        }
    }
    Ok(stored)
}

#[inline(always)]
fn encode_run<S: Simd, F: FloatType>(simd: S, rule: Rule, factor: f32, values: &[F::Raw], codes: &mut [u8]) {
    macro_rules! encode {
        ($element:ty, $values:ident => $scaled:expr) => {
            in_fours::<S, F, $element, true>(
                simd,
                values,
                codes,
                #[inline(always)]
                |$values| $scaled,
            )
        };
    }
    macro_rules! divide {
        ($element:ty) => {
            if F::FLOAT == Float::Bf16 && factor.is_normal() && F::round(factor) == factor {
                // A quotient of two BF16 values is never within 2^-17 of a tie between two others. So the error of
                // a reciprocal cannot change how it rounds, and ties need no care.
                let reciprocal = 1.0 / factor;
                encode!($element, values => (((values * reciprocal).to_bits() + 0x8000) & HIGH_HALF).bitcast())
            } else if factor == 0.0 {
                // quanto writes NaN for 0/0 here, which poisons that output channel.
                encode!($element, values => values.simd_eq(0.0).select(values.abs(), values / factor))
            } else {
                encode!($element, values => F::round_lanes::<S>(values / factor))
            }
        };
    }
    match rule {
        Rule::Quanto(Number::E5m2) => divide!(E5m2),
        Rule::Quanto(Number::E4m3Fnuz) => divide!(E4m3Fnuz),
        Rule::Quanto(Number::Int8) | Rule::CompressedTensorsInt8 | Rule::ComfyInt8 => divide!(Int8),
        Rule::Quanto(_) | Rule::CompressedTensors => divide!(E4m3),
        Rule::Transformers | Rule::PowerOfTwo => encode!(E4m3, values => values * factor),
        Rule::Comfy => encode!(E4m3, values => F::round_lanes::<S>(values * factor)),
    }
}

/// Encodes four vectors of values at a time, whose codes fill one vector.
///
/// `FILLS_RANGE` says that the scaled values reach the largest code. Few codes are then subnormal, so it pays to try
/// [`Element::encode_bf16`] first.
#[inline(always)]
pub(crate) fn in_fours<S: Simd, F: FloatType, E: Element, const FILLS_RANGE: bool>(
    simd: S,
    values: &[F::Raw],
    codes: &mut [u8],
    scale: impl Fn(Floats<S>) -> Floats<S> + Copy,
) {
    let count = S::u8s::LEN;
    let bytes: &[u8] = bytemuck::cast_slice(values);
    let mut steps = bytes.chunks_exact(count * size_of::<F::Raw>());
    let mut places = codes[..values.len()].chunks_exact_mut(count);
    for (bytes, codes) in (&mut steps).zip(&mut places) {
        encode_fours::<S, E, FILLS_RANGE>(simd, F::FLOAT, bytes, scale).store_slice(codes);
    }
    if let (rest @ [_, ..], codes) = (steps.remainder(), places.into_remainder()) {
        let mut padded = [0; 16 * MAX_LANES];
        padded[..rest.len()].copy_from_slice(rest);
        let whole = encode_fours::<S, E, FILLS_RANGE>(simd, F::FLOAT, &padded, scale);
        codes.copy_from_slice(&whole.as_slice()[..codes.len()]);
    }
}

#[inline(always)]
fn encode_fours<S: Simd, E: Element, const FILLS_RANGE: bool>(
    simd: S,
    float: Float,
    bytes: &[u8],
    scale: impl Fn(Floats<S>) -> Floats<S>,
) -> S::u8s {
    let mut pairs = [[Floats::<S>::splat(simd, 0.0); 2]; 2];
    let mut as_bf16 = [S::i16s::splat(simd, 0); 2];
    for (index, pair) in pairs.iter_mut().enumerate() {
        columns::load::<S, 2, 1>(simd, float, &bytes[index * S::i16s::LEN * float.size()..], pair);
        *pair = [scale(pair[0]), scale(pair[1])];
        as_bf16[index] = (round_to_odd::<S>(pair[0]) >> 16 | round_to_odd::<S>(pair[1])).bitcast();
    }
    if FILLS_RANGE && let Some(codes) = E::encode_bf16(simd, as_bf16, [0; 2]) {
        return codes;
    }
    let mut codes = [S::u16s::splat(simd, 0); 2];
    for (codes, [even, odd]) in codes.iter_mut().zip(pairs) {
        *codes = (E::encode(simd, even) | E::encode(simd, odd) << 16).bitcast();
    }
    codes[0].narrow(codes[1])
}

/// Cuts each value to BF16, and sets the last bit if anything was lost. Rounding that to FP8 gives the same code as
/// rounding the value itself.
#[inline(always)]
fn round_to_odd<S: Simd>(values: Floats<S>) -> Words<S> {
    let bits = values.to_bits();
    (bits | ((bits & !HIGH_HALF) + !HIGH_HALF)) & HIGH_HALF
}
