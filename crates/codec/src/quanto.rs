//! optimum-quanto's `qfloat8_e4m3fn`: one scale a row, in the weight's own type.
//!
//! `scale = round(largest / 448)` and `code = e4m3(round(value / scale))`, where `round` goes to the
//! weight's type. The inner rounding is quanto's, and changes 3% of the codes of a BF16 weight.

use crate::float::{Element, with_element};
use crate::isa::vectorised;
use crate::{Float, Isa, NotFinite, e4m3};

/// The relative RMS error that a sound encoding stays under: half a step of a 3-bit mantissa.
pub const ERROR_BUDGET: f64 = 0.0625;

/// Encodes whole rows, one for each scale in `scales`. Returns how many got a scale of zero.
pub fn encode_rows(
    isa: Isa,
    float: Float,
    values: &[u8],
    codes: &mut [u8],
    scales: &mut [u8],
) -> Result<usize, NotFinite> {
    with_element!(float, E => vectorised!(isa, rows::<E>(values, codes, scales)))
}

/// The scale of a row whose largest absolute value is known.
pub fn scale_for(float: Float, largest: f32) -> f32 {
    with_element!(float, E => scale::<E>(largest))
}

/// Encodes part of a row whose scale is known.
pub fn encode_part(isa: Isa, float: Float, values: &[u8], scale: f32, codes: &mut [u8]) {
    with_element!(float, E => vectorised!(isa, part::<E>(E::view(values), scale, codes)))
}

/// The values of whole rows, one for each of `scales`, before any rounding to the weight's type.
pub fn decode_rows(codes: &[u8], scales: &[f32]) -> Vec<f32> {
    let rows = codes.chunks(codes.len() / scales.len()).zip(scales);
    rows.flat_map(|(row, scale)| row.iter().map(move |code| e4m3::decode(*code) * scale)).collect()
}

#[inline(always)]
fn rows<E: Element>(values: &[u8], codes: &mut [u8], scales: &mut [u8]) -> Result<usize, NotFinite> {
    let scales: &mut [E::Raw] = bytemuck::cast_slice_mut(scales);
    let width = codes.len() / scales.len();
    let rows = E::view(values).chunks_exact(width).zip(codes.chunks_exact_mut(width));
    let mut zero_scales = 0;
    for ((row, codes), stored) in rows.zip(scales) {
        let scale = scale::<E>(E::largest_finite(row)?);
        *stored = E::narrow(scale);
        zero_scales += usize::from(scale == 0.0);
        part::<E>(row, scale, codes);
    }
    Ok(zero_scales)
}

#[inline(always)]
fn scale<E: Element>(largest: f32) -> f32 {
    E::round(largest / e4m3::MAX)
}

#[inline(always)]
fn part<E: Element>(values: &[E::Raw], scale: f32, codes: &mut [u8]) {
    if scale == 0.0 {
        // quanto writes NaN for 0/0 here, which poisons that output channel.
        for (code, raw) in codes.iter_mut().zip(values) {
            let value = E::widen(*raw);
            *code = if value == 0.0 { 0 } else { e4m3::encode(value / scale) };
        }
        return;
    }
    for (code, raw) in codes.iter_mut().zip(values) {
        *code = e4m3::encode(E::round(E::widen(*raw) / scale));
    }
}

#[cfg(test)]
mod tests {
    use float8::F8E4M3;

    use super::*;
    use crate::float::sample;

    fn encode(isa: Isa, float: Float, values: &[u8], rows: usize) -> (Vec<u8>, Vec<u8>) {
        let mut codes = vec![0; values.len() / float.size()];
        let mut scales = vec![0; rows * float.size()];
        encode_rows(isa, float, values, &mut codes, &mut scales).unwrap();
        (codes, scales)
    }

    fn plain_twin(float: Float, values: &[u8], rows: usize) -> (Vec<u8>, Vec<u8>) {
        let round = |value: f32| float.load(&float.store(&[value]))[0];
        let values = float.load(values);
        let (mut codes, mut scales) = (Vec::new(), Vec::new());
        for row in values.chunks(values.len() / rows) {
            let scale = round(row.iter().fold(0f32, |a, b| a.max(b.abs())) / 448.0);
            scales.push(scale);
            let scaled = row.iter().map(|value| round(value / scale));
            codes.extend(scaled.map(|y| if y.is_nan() { 0 } else { F8E4M3::from_f32(y).to_bits() }));
        }
        (codes, float.store(&scales))
    }

    #[test]
    fn every_instruction_set_equals_the_plain_twin() {
        let mut random = fastrand::Rng::with_seed(1);
        for float in Float::ALL {
            for width in 1..300 {
                let values: Vec<u8> = (0..5).flat_map(|_| sample(&mut random, float, width)).collect();
                let expected = plain_twin(float, &values, 5);
                for isa in Isa::available() {
                    assert_eq!(encode(isa, float, &values, 5), expected, "{float:?} {isa:?}");
                }
            }
        }
    }

    #[test]
    fn gives_the_bytes_that_quanto_gives() {
        let values = [0.1, -0.25, 0.7, 0.0123, 3.0, -1.0, 0.001, 2.9];
        for (float, scales) in [
            (Float::Bf16, &[0xcd, 0x3a, 0xdb, 0x3b][..]),
            (Float::F16, &[0x67, 0x16, 0xdb, 0x1e]),
            (Float::F32, &[0xcd, 0xcc, 0xcc, 0x3a, 0xb7, 0x6d, 0xdb, 0x3b]),
        ] {
            let codes = vec![0x68, 0xf2, 0x7e, 0x50, 0x7e, 0xf1, 0x22, 0x7e];
            assert_eq!(encode(Isa::current(), float, &float.store(&values), 2), (codes, scales.into()));
        }
    }

    #[test]
    fn rounds_twice_as_quanto_does() {
        for (float, value) in [(Float::Bf16, 123.0 / 128.0), (Float::F16, 987.0 / 1024.0)] {
            assert_eq!(encode(Isa::current(), float, &float.store(&[1.0, value]), 1).0, [0x7e, 0x7e]);
        }
    }

    #[test]
    fn refuses_nan_and_infinity() {
        for float in Float::ALL {
            for bad in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                let values = float.store(&[1.0, bad, 2.0]);
                assert_eq!(
                    encode_rows(Isa::current(), float, &values, &mut [0; 3], &mut vec![0; float.size()]),
                    Err(NotFinite)
                );
            }
        }
    }
}
