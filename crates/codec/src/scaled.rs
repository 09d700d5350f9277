//! Eight-bit codes with one float scale for each row, block or tensor.

use fearless_simd::prelude::*;

use crate::columns::{self, Floats, MAX_LANES, Words};
use crate::float::{Element, with_element};
use crate::isa::vectorised;
use crate::number::{Code, E4m3, E4m3Fnuz, E5m2, Int8};
use crate::{Float, Isa, NotFinite, Number};

/// Whose arithmetic to follow. They agree on the idea, and differ in the last bit.
/// Below, `round` goes to the weight's own type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// `scale = round(largest / max)` and `code = round(value / scale)`. The inner rounding changes
    /// 3% of the codes of a BF16 weight.
    Quanto(Number),
    /// As quanto, with the type's epsilon in place of a scale of zero.
    CompressedTensors,
    /// `code = value * (1 / largest * 448)`, in f32.
    Transformers,
    /// That, with the scale raised to a power of two.
    PowerOfTwo,
    /// `code = round(value * round(1 / scale))`, with a scale in f32.
    Comfy,
}

/// The scale to store, and the number that values are divided or multiplied by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scale {
    pub stored: f32,
    factor: f32,
}

impl Rule {
    pub fn number(self) -> Number {
        if let Rule::Quanto(number) = self { number } else { Number::E4m3 }
    }

    #[inline(always)]
    pub fn scale(self, float: Float, largest: f32) -> Scale {
        let divisor = float.round(largest / self.number().max());
        let (stored, factor) = match self {
            Rule::CompressedTensors if divisor == 0.0 => (float.epsilon(), float.epsilon()),
            Rule::Quanto(_) | Rule::CompressedTensors => (divisor, divisor),
            Rule::Transformers => (1.0 / (1.0 / largest * E4m3::MAX), 1.0 / largest * E4m3::MAX),
            Rule::PowerOfTwo => {
                // The logarithm is rounded to f32 before the ceiling, as transformers' is.
                let scale = f64::from(1.0 / (1.0 / largest * E4m3::MAX));
                let power = f64::from((scale.log2() as f32).ceil()).exp2() as f32;
                (power, 1.0 / power)
            }
            Rule::Comfy => {
                let scale = largest / E4m3::MAX;
                let scale = if float == Float::F16 { 1.0 / (1.0 / scale).min(65504.0) } else { scale };
                (scale, float.round(1.0 / scale))
            }
        };
        // Values too small to scale up are as good as zero, and must not meet infinity.
        if factor.is_finite() { Scale { stored, factor } } else { Scale { stored: 1.0, factor: 1.0 } }
    }
}

/// Encodes whole rows of `width` values, in tiles of `[rows, columns]` that are cut short at the
/// edges. Returns the tiles' scales.
pub fn encode(
    isa: Isa,
    float: Float,
    rule: Rule,
    width: usize,
    tile: [usize; 2],
    values: &[u8],
    codes: &mut [u8],
) -> Result<Vec<f32>, NotFinite> {
    with_element!(float, E => vectorised!(isa, simd => tiles::<_, E>(simd, rule, width, tile, E::view(values), codes)))
}

/// Encodes values whose scale is known.
pub fn encode_part(isa: Isa, float: Float, rule: Rule, scale: Scale, values: &[u8], codes: &mut [u8]) {
    with_element!(float, E => vectorised!(isa, simd => part::<_, E>(simd, rule, scale.factor, E::view(values), codes)))
}

#[inline(always)]
fn tiles<S: Simd, E: Element>(
    simd: S,
    rule: Rule,
    width: usize,
    [rows, columns]: [usize; 2],
    values: &[E::Raw],
    codes: &mut [u8],
) -> Result<Vec<f32>, NotFinite> {
    let (mut stored, mut largest, mut factors) =
        (Vec::new(), vec![0f32; width.div_ceil(columns)], vec![0f32; width.div_ceil(columns)]);
    for (values, codes) in values.chunks(rows * width).zip(codes.chunks_mut(rows * width)) {
        for row in values.chunks(width) {
            for (largest, values) in largest.iter_mut().zip(row.chunks(columns)) {
                *largest = largest.max(E::largest_finite(values)?);
            }
        }
        for (largest, factor) in largest.iter_mut().zip(&mut factors) {
            let scale = rule.scale(E::FLOAT, std::mem::take(largest));
            stored.push(scale.stored);
            *factor = scale.factor;
        }
        for (row, codes) in values.chunks(width).zip(codes.chunks_mut(width)) {
            for ((values, codes), factor) in row.chunks(columns).zip(codes.chunks_mut(columns)).zip(&factors)
            {
                part::<S, E>(simd, rule, *factor, values, codes);
            }
        }
    }
    Ok(stored)
}

#[inline(always)]
fn part<S: Simd, E: Element>(simd: S, rule: Rule, factor: f32, values: &[E::Raw], codes: &mut [u8]) {
    macro_rules! encode {
        ($code:ty, $values:ident => $scaled:expr) => {
            in_fours::<S, E, $code>(
                simd,
                values,
                codes,
                #[inline(always)]
                |$values| $scaled,
            )
        };
    }
    macro_rules! divide {
        // quanto writes NaN for 0/0 here, which poisons that output channel.
        ($code:ty) => {
            if factor == 0.0 {
                encode!($code, values => values.simd_eq(0.0).select(values.abs(), values / factor))
            } else {
                encode!($code, values => E::round_lanes::<S>(values / factor))
            }
        };
    }
    match rule {
        Rule::Quanto(Number::E5m2) => divide!(E5m2),
        Rule::Quanto(Number::E4m3Fnuz) => divide!(E4m3Fnuz),
        Rule::Quanto(Number::Int8) => divide!(Int8),
        Rule::Quanto(_) | Rule::CompressedTensors => divide!(E4m3),
        Rule::Transformers | Rule::PowerOfTwo => encode!(E4m3, values => values * factor),
        Rule::Comfy => encode!(E4m3, values => E::round_lanes::<S>(values * factor)),
    }
}

/// Takes four values in each lane, whose codes make one word.
#[inline(always)]
fn in_fours<S: Simd, E: Element, C: Code>(
    simd: S,
    values: &[E::Raw],
    codes: &mut [u8],
    scale: impl Fn(Floats<S>) -> Floats<S> + Copy,
) {
    let (count, bytes): (_, &[u8]) = (S::u8s::LEN, bytemuck::cast_slice(values));
    let mut steps = bytes.chunks_exact(count * size_of::<E::Raw>());
    let mut places = codes[..values.len()].chunks_exact_mut(count);
    for (bytes, codes) in (&mut steps).zip(&mut places) {
        encode_fours::<S, C>(simd, E::FLOAT, bytes, scale).store_slice(codes);
    }
    if let (rest @ [_, ..], codes) = (steps.remainder(), places.into_remainder()) {
        let mut padded = [0; 16 * MAX_LANES];
        padded[..rest.len()].copy_from_slice(rest);
        codes
            .copy_from_slice(&encode_fours::<S, C>(simd, E::FLOAT, &padded, scale).as_slice()[..codes.len()]);
    }
}

#[inline(always)]
fn encode_fours<S: Simd, C: Code>(
    simd: S,
    float: Float,
    bytes: &[u8],
    scale: impl Fn(Floats<S>) -> Floats<S>,
) -> S::u8s {
    let (mut four, mut words) = ([Floats::<S>::splat(simd, 0.0); 4], Words::<S>::splat(simd, 0));
    columns::load::<S, 4, 2>(simd, float, bytes, &mut four);
    for (place, values) in (0..).zip(four) {
        words |= C::encode(simd, scale(values)) << (8 * place);
    }
    words.to_bytes()
}
