//! Tests every fast path against a plain scalar twin on every instruction set, and against the bytes that
//! other libraries write.

mod decoding;
mod grouped;
mod importance;
mod integer;
mod ruin;
mod scaled;

use fearless_simd::prelude::*;
use float8::{F8E4M3, F8E5M2};

use crate::float::sample;
use crate::isa::{Floats, vectorised};
use crate::number::{Element, with_element};
use crate::{Float, Isa, NotFinite, Number};

const NF3_LEVELS: [f32; 8] = [-1.0, -0.6047, -0.3563, -0.1275, 0.1275, 0.3563, 0.6047, 1.0];

fn plain_decode(number: Number, code: u8) -> f32 {
    match number {
        Number::E4m3 => F8E4M3::from_bits(code).to_f32(),
        Number::E5m2 => half::f16::from_bits(u16::from(code) << 8).to_f32(),
        Number::E4m3Fnuz if code == 0x80 => f32::NAN,
        Number::E4m3Fnuz if code & 0x7f == 0x7f => 240f32.copysign(f32::from(code as i8)),
        Number::E4m3Fnuz => F8E4M3::from_bits(code).to_f32() / 2.0,
        Number::Int8 => f32::from(code as i8),
        Number::Int4 => f32::from(code) - 8.0,
        Number::E2m1 => {
            [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)]
                * if code < 8 { 1.0 } else { -1.0 }
        }
        Number::Nf3 => NF3_LEVELS[usize::from(code)],
    }
}

fn plain_encode(number: Number, value: f32) -> u8 {
    // Searches for the nearest magnitude. A tie goes to the even code.
    let nearest = |sign: u8| {
        let distance = |code: &u8| {
            (
                (f64::from(plain_decode(number, *code)) - f64::from(value.abs().min(number.max())))
                    .abs()
                    .to_bits(),
                code & 1,
            )
        };
        (0..sign).min_by_key(distance).unwrap() | if value.is_sign_negative() { sign } else { 0 }
    };
    match number {
        Number::E4m3 => F8E4M3::from_f32(value).to_bits(),
        Number::E5m2 => F8E5M2::from_f32(value.clamp(-57344.0, 57344.0)).to_bits(),
        Number::E4m3Fnuz => Some(nearest(0x80)).filter(|code| *code != 0x80).unwrap_or(0),
        Number::Int8 => value.round_ties_even() as i8 as u8,
        Number::Int4 => (value.round_ties_even().clamp(-8.0, 7.0) + 8.0) as u8,
        Number::E2m1 => nearest(8),
        Number::Nf3 => [-0.80235, -0.4805, -0.2419, 0.0, 0.2419, 0.4805, 0.80235]
            .partition_point(|midpoint| *midpoint <= value) as u8,
    }
}

fn plain_pack(codes: &[u8], bits: usize) -> Vec<u8> {
    let stream: Vec<u8> = codes.iter().flat_map(|code| (0..bits).map(move |bit| code >> bit & 1)).collect();
    stream.chunks(8).map(|byte| byte.iter().rev().fold(0, |all, bit| all << 1 | bit)).collect()
}

/// Rounds with the half crate, which is independent of the code under test.
fn round(float: Float, value: f32) -> f32 {
    match float {
        Float::Bf16 => half::bf16::from_f32(value).to_f32(),
        Float::F16 => half::f16::from_f32(value).to_f32(),
        Float::F32 => value,
    }
}

fn amax<'a>(values: impl IntoIterator<Item = &'a f32>) -> f32 {
    values.into_iter().fold(0.0, |amax, value| amax.max(value.abs()))
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[inline(always)]
fn encode_all<S: Simd, E: Element>(simd: S, values: &[f32], codes: &mut Vec<u8>) {
    for values in values.chunks(Floats::<S>::LEN) {
        let mut vector = Floats::<S>::splat(simd, 0.0);
        vector.as_mut_slice()[..values.len()].copy_from_slice(values);
        codes.extend(E::encode(simd, vector).as_slice()[..values.len()].iter().map(|code| *code as u8));
    }
}

fn assert_encodes_as_the_twin(number: Number, bits: impl Iterator<Item = u32>) {
    let values: Vec<f32> = bits.map(f32::from_bits).filter(|value| !value.is_nan()).collect();
    let expected: Vec<u8> = values.iter().map(|value| plain_encode(number, *value)).collect();
    for isa in Isa::available() {
        let mut codes = Vec::with_capacity(values.len());
        with_element!(number, E => vectorised!(isa, simd => encode_all::<_, E>(simd, &values, &mut codes)));
        let wrong = codes.iter().zip(&expected).position(|(ours, theirs)| ours != theirs);
        assert_eq!(wrong.map(|at| values[at]), None, "{number:?} {}", isa.name());
    }
}

const NUMBERS: [Number; 7] =
    [Number::E4m3, Number::E5m2, Number::E4m3Fnuz, Number::Int8, Number::Int4, Number::E2m1, Number::Nf3];

#[test]
fn codes_equal_the_float8_crate_or_a_search_on_and_beside_every_tie() {
    for number in NUMBERS {
        let values = (0..=u32::MAX).step_by(if number == Number::E4m3 { 1 << 13 } else { 1 << 16 });
        assert_encodes_as_the_twin(number, values.flat_map(|bits| [bits.wrapping_sub(1), bits, bits + 1]));
    }
}

#[test]
#[ignore = "takes a minute; .ci/slow runs it"]
fn e4m3_equals_the_float8_crate_on_every_f32() {
    for high in 0..1 << 12 {
        assert_encodes_as_the_twin(Number::E4m3, (0..1 << 20).map(|low| high << 20 | low));
    }
}
