//! FP8 E4M3 (`float8_e4m3fn`): no infinity, largest value 448.

use float8::F8E4M3;

use crate::float::SIGN;

/// Not the float8 crate's `MAX`, which is 416.
pub const MAX: f32 = 448.0;

const LEAST_NORMAL: f32 = 1.0 / 64.0;

/// An f32 of this size moves in steps of E4M3's least subnormal, 2^-9.
const SUBNORMAL_ROUNDER: f32 = 16384.0;

/// Clamps to ±448, then rounds to nearest even. Callers keep NaN out: it would saturate too.
#[inline(always)]
pub fn encode(value: f32) -> u8 {
    let bits = value.to_bits();
    let magnitude = (bits & !SIGN).min(MAX.to_bits());
    let odd = (magnitude >> 20) & 1;
    let normal = (magnitude + odd).wrapping_sub((120 << 23) - 0x7_ffff) >> 20;
    let subnormal = (f32::from_bits(magnitude) + SUBNORMAL_ROUNDER).to_bits();
    let code = if magnitude < LEAST_NORMAL.to_bits() { subnormal } else { normal };
    (code | ((bits >> 24) & 0x80)) as u8
}

pub fn decode(code: u8) -> f32 {
    F8E4M3::from_bits(code).to_f32()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Isa;
    use crate::isa::vectorised;

    #[inline(always)]
    fn encode_all(values: &[f32], codes: &mut [u8]) {
        for (code, value) in codes.iter_mut().zip(values) {
            *code = encode(*value);
        }
    }

    fn assert_equals_float8(bits: impl Iterator<Item = u32>) {
        let values: Vec<f32> = bits.map(f32::from_bits).filter(|value| !value.is_nan()).collect();
        let expected: Vec<u8> = values.iter().map(|v| F8E4M3::from_f32(*v).to_bits()).collect();
        for isa in Isa::available() {
            let mut codes = vec![0; values.len()];
            vectorised!(isa, encode_all(&values, &mut codes));
            let wrong = codes.iter().zip(&expected).position(|(ours, theirs)| ours != theirs);
            assert_eq!(wrong.map(|at| values[at]), None, "{}", isa.name());
        }
    }

    #[test]
    fn equals_the_float8_crate_on_and_beside_every_16_bit_value() {
        let values = (0..=u32::MAX).step_by(1 << 13);
        assert_equals_float8(values.flat_map(|bits| [bits.wrapping_sub(1), bits, bits + 1]));
    }

    #[test]
    #[ignore = "takes a minute; .ci/slow runs it"]
    fn equals_the_float8_crate_on_every_f32() {
        for high in 0..1 << 12 {
            assert_equals_float8((0..1 << 20).map(|low| high << 20 | low));
        }
    }
}
