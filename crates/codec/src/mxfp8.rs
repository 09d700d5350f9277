//! MXFP8: E4M3 codes, and one power-of-two scale (E8M0) for every 32 values.
//!
//! The scale is `2^ceil(log2(largest / 448))`, as in vLLM, ModelOpt and torchao's `RCEIL`.

use crate::isa::vectorised;
use crate::tile::{TILE, Tile};
use crate::{Float, Isa, NotFinite, e4m3};

/// Values that share a scale.
pub const GROUP: usize = 32;

/// The relative RMS error that a sound encoding stays under: half a step of a 3-bit mantissa.
pub const ERROR_BUDGET: f64 = 0.0625;

/// Encodes whole groups, one for each byte of `scales`.
pub fn encode(
    isa: Isa,
    float: Float,
    values: &[u8],
    codes: &mut [u8],
    scales: &mut [u8],
) -> Result<(), NotFinite> {
    vectorised!(isa, tiles(float, values, codes, scales))
}

/// The values of whole groups, one for each of `scales`.
pub fn decode(codes: &[u8], scales: &[u8]) -> Vec<f32> {
    let groups = codes.chunks(GROUP).zip(scales.iter().map(|byte| 2f64.powi(i32::from(*byte) - 127)));
    let value = |code: u8, scale: f64| (f64::from(e4m3::decode(code)) * scale) as f32;
    groups.flat_map(|(codes, scale)| codes.iter().map(move |code| value(*code, scale))).collect()
}

/// The ceil rule on the bits of the largest value: a mantissa above 1.75 carries into the exponent.
#[inline(always)]
fn scale_byte(largest: f32) -> u32 {
    ((largest.to_bits() + 0x1f_ffff) >> 23).saturating_sub(8)
}

#[inline(always)]
fn tiles(float: Float, values: &[u8], codes: &mut [u8], scales: &mut [u8]) -> Result<(), NotFinite> {
    let (mut loaded, mut scratch, mut inverses) = (Tile::new(), Tile::new(), [0.0; TILE / GROUP]);
    let outputs = codes.chunks_mut(TILE).zip(scales.chunks_mut(TILE / GROUP));
    for (bytes, (codes, scales)) in values.chunks(TILE * float.size()).zip(outputs) {
        let values = loaded.load(float, bytes);
        for ((largest, scale), inverse) in
            scratch.maxima(values, GROUP)?.iter().zip(scales).zip(&mut inverses)
        {
            let byte = scale_byte(*largest);
            (*scale, *inverse) = (byte as u8, f32::from_bits((254 - byte) << 23));
        }
        for ((code, value), inverse) in codes.iter_mut().zip(values).zip(scratch.spread::<GROUP>(&inverses)) {
            *code = e4m3::encode(value * inverse);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use float8::F8E4M3;

    use super::*;
    use crate::float::sample;

    fn encoded(isa: Isa, float: Float, values: &[u8]) -> Result<(Vec<u8>, Vec<u8>), NotFinite> {
        let mut codes = vec![0; values.len() / float.size()];
        let mut scales = vec![0; codes.len() / GROUP];
        encode(isa, float, values, &mut codes, &mut scales).map(|()| (codes, scales))
    }

    fn plain_twin(values: &[f32]) -> (Vec<u8>, Vec<u8>) {
        let (mut codes, mut scales) = (Vec::new(), Vec::new());
        for group in values.chunks(GROUP) {
            let largest = f64::from(group.iter().fold(0f32, |a, b| a.max(b.abs())));
            let exponent = (-127..128).find(|x| largest <= 448.0 * 2f64.powi(*x)).unwrap();
            scales.push((exponent + 127) as u8);
            let scaled = group.iter().map(|value| (f64::from(*value) / 2f64.powi(exponent)) as f32);
            codes.extend(scaled.map(|value| F8E4M3::from_f32(value).to_bits()));
        }
        (codes, scales)
    }

    fn assert_equals_twin(float: Float, values: &[u8]) {
        let expected = Ok(plain_twin(&float.load(values)));
        for isa in Isa::available() {
            assert!(encoded(isa, float, values) == expected, "{float:?} {isa:?}");
        }
    }

    #[test]
    fn every_instruction_set_equals_the_plain_twin() {
        let mut random = fastrand::Rng::with_seed(2);
        for float in Float::ALL {
            for groups in (1..70).chain([3000]) {
                let values = (0..groups).flat_map(|_| sample(&mut random, float, GROUP));
                assert_equals_twin(float, &values.collect::<Vec<_>>());
            }
        }
    }

    #[test]
    fn every_bf16_value_can_be_the_largest_of_its_group() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut values = Vec::new();
        for largest in 0..0x7f80u16 {
            let mut below = || largest.saturating_sub(random.u16(..2600)) | random.u16(..2) << 15;
            values.extend((1..GROUP).flat_map(|_| below().to_le_bytes()));
            values.extend(largest.to_le_bytes());
        }
        assert_equals_twin(Float::Bf16, &values);
    }

    #[test]
    fn gives_the_bytes_that_vllm_gives() {
        let values: Vec<f32> = (0..32).map(|i| (i - 12) as f32 / 256.0).collect();
        let (codes, scales) = encoded(Isa::current(), Float::Bf16, &Float::Bf16.store(&values)).unwrap();
        assert_eq!(scales, [0x73]);
        assert_eq!(
            codes.iter().map(|code| format!("{code:02x}")).collect::<String>(),
            "f4f3f2f1f0eeeceae8e4e0d800586064686a6c6e70717273747576777878797a"
        );
        assert_eq!(decode(&codes, &scales)[..29], values[..29]);
    }

    #[test]
    fn refuses_nan_and_infinity() {
        for float in Float::ALL {
            for bad in [f32::NAN, f32::NEG_INFINITY] {
                let mut values = [1.0; 3 * GROUP];
                values[40] = bad;
                assert_eq!(encoded(Isa::current(), float, &float.store(&values)), Err(NotFinite));
            }
        }
    }
}
