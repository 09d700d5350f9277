//! Formats with a float scale for each row, block or group.

use super::*;
use crate::affine::{GroupScale, Slab};
use crate::scaled::{self, Rule};

fn encode_scaled(
    isa: Isa,
    float: Float,
    rule: Rule,
    width: usize,
    block: [usize; 2],
    values: &[u8],
) -> Result<(Vec<u8>, Vec<f32>), NotFinite> {
    let mut codes = vec![0; values.len() / float.size()];
    scaled::encode(isa, float, rule, width, block, values, &mut codes).map(|scales| (codes, scales))
}

const RULES: [Rule; 10] = [
    Rule::Quanto(Number::E4m3),
    Rule::Quanto(Number::E5m2),
    Rule::Quanto(Number::E4m3Fnuz),
    Rule::Quanto(Number::Int8),
    Rule::CompressedTensors,
    Rule::Transformers,
    Rule::PowerOfTwo,
    Rule::Comfy,
    Rule::CompressedTensorsInt8,
    Rule::ComfyInt8,
];

fn assert_scaled_equals_the_twin(rule: Rule, float: Float, width: usize, block: [usize; 2], bytes: &[u8]) {
    let values = float.load(bytes);
    let block_of = |at: usize| at / width / block[0] * width.div_ceil(block[1]) + at % width / block[1];
    let maximum = |index: usize| {
        amax(values.iter().enumerate().filter(|(at, _)| block_of(*at) == index).map(|(_, value)| value))
    };
    let maxima: Vec<f32> = (0..=block_of(values.len() - 1)).map(maximum).collect();
    let scales: Vec<f32> = maxima.iter().map(|amax| rule.scale(float, *amax).stored).collect();
    let code = |(at, value): (usize, &f32)| {
        let scale = scales[block_of(at)];
        let amax = maxima[block_of(at)];
        let scaled = match rule {
            Rule::Quanto(_) | Rule::CompressedTensors | Rule::CompressedTensorsInt8 => {
                round(float, value / scale)
            }
            Rule::ComfyInt8 => round(float, value / scale),
            Rule::Transformers if scale != 1.0 => value * (1.0 / amax * 448.0),
            Rule::Transformers | Rule::PowerOfTwo => value / scale,
            Rule::Comfy => round(float, value * round(float, 1.0 / scale)),
        };
        if scaled.is_nan() { 0 } else { plain_encode(rule.number(), scaled) }
    };
    let expected = Ok((values.iter().enumerate().map(code).collect(), scales.clone()));
    for isa in Isa::available() {
        assert_eq!(
            encode_scaled(isa, float, rule, width, block, bytes),
            expected,
            "{rule:?} {float:?} {isa:?}"
        );
    }
}

#[test]
fn scaled_blocks_equal_the_plain_twin() {
    let mut random = fastrand::Rng::with_seed(1);
    for (rule, float) in RULES.into_iter().flat_map(|rule| Float::ALL.map(|float| (rule, float))) {
        for width in (1..300).step_by(7) {
            let block = if random.bool() { [1, width] } else { [2, 128] };
            let bytes: Vec<u8> = (0..5).flat_map(|_| sample(&mut random, float, width)).collect();
            assert_scaled_equals_the_twin(rule, float, width, block, &bytes);
        }
    }
}

/// The values are in order, so that few vectors hold a subnormal code and the rest take the 16-bit lanes.
#[test]
fn every_bf16_mantissa_under_every_other_as_amax_equals_the_plain_twin() {
    let near_one = 0x3f80..0x4000u16;
    let extremes = [0x0001, 0x0400, 0x04e0, 0x0500, 0x0880, 0x0e00, 0x1180, 0x7f7f];
    for amax in near_one.chain(extremes) {
        let magnitudes = (amax.saturating_sub(34 << 7)..=amax).chain([0; 64]);
        let bytes: Vec<u8> =
            magnitudes.flat_map(|bits| [bits, bits | 0x8000]).flat_map(u16::to_le_bytes).collect();
        for rule in RULES {
            let width = bytes.len() / 2;
            assert_scaled_equals_the_twin(rule, Float::Bf16, width, [1, width], &bytes);
        }
    }
}

#[test]
fn an_f32_beside_a_tie_is_rounded_only_once() {
    let ties = (2f32.powi(-12).to_bits()..=448f32.to_bits()).step_by(1 << 19);
    let values = ties.flat_map(|tie| [tie - 0x1_0000, tie - 0x8000, tie - 1, tie, tie + 1, tie + 0x8000]);
    let values: Vec<f32> = values.map(|bits| f32::from_bits(bits).min(448.0)).collect();
    let rule = Rule::Quanto(Number::E4m3);
    assert_scaled_equals_the_twin(
        rule,
        Float::F32,
        values.len(),
        [1, values.len()],
        &Float::F32.store(&values),
    );
}

#[test]
fn rows_give_the_bytes_that_quanto_gives() {
    let quanto = |float: Float, width: usize, values: &[f32]| {
        let (codes, scales) = encode_scaled(
            Isa::current(),
            float,
            Rule::Quanto(Number::E4m3),
            width,
            [1, width],
            &float.store(values),
        )?;
        Ok((hex(&codes), hex(&float.store(&scales))))
    };
    for (float, scales) in
        [(Float::Bf16, "cd3adb3b"), (Float::F16, "6716db1e"), (Float::F32, "cdcccc3ab76ddb3b")]
    {
        assert_eq!(
            quanto(float, 4, &[0.1, -0.25, 0.7, 0.0123, 3.0, -1.0, 0.001, 2.9]),
            Ok(("68f27e507ef1227e".into(), scales.into()))
        );
        for bad in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            assert_eq!(quanto(float, 3, &[1.0, bad, 2.0]), Err(NotFinite));
        }
    }
    // quanto rounds the quotient to the float type first. Without that step the codes would be 7e7d.
    assert_eq!(quanto(Float::Bf16, 2, &[1.0, 123.0 / 128.0]).unwrap().0, "7e7e");
    assert_eq!(quanto(Float::F16, 2, &[1.0, 987.0 / 1024.0]).unwrap().0, "7e7e");
}

#[test]
fn affine_groups_equal_the_plain_twin_both_ways() {
    let mut random = fastrand::Rng::with_seed(3);
    for (float, bits, group) in Float::ALL
        .into_iter()
        .flat_map(|float| [(float, 4, 128), (float, 2, 96), (float, 4, 7), (float, 2, 1)])
    {
        let slab = Slab { float, bits, group, index: 1 };
        let top = ((1 << bits) - 1) as f32;
        let round = |value| round(float, value);
        let bytes: Vec<u8> = (0..40).flat_map(|_| sample(&mut random, float, group)).collect();
        let mut codes = Vec::new();
        let mut stored = Vec::new();
        let mut decoded = Vec::new();
        for values in float.load(&bytes).chunks(group) {
            let least = values.iter().copied().fold(f32::MAX, f32::min);
            let most = values.iter().copied().fold(f32::MIN, f32::max);
            let scale = round(round(most - least) / top);
            stored.push(GroupScale { scale, shift: -least });
            for value in values {
                let code = round(round(value - least) / scale).round_ties_even().clamp(0.0, top) as u8;
                codes.push(code << bits | 1);
                decoded.push(round(round(f32::from(code) * scale) + least));
            }
        }
        for isa in Isa::available() {
            let mut packed = vec![1; codes.len()];
            let mut values = vec![0; 4 * codes.len()];
            assert_eq!((slab.encode(isa, &bytes, &mut packed), &packed), (Ok(stored.clone()), &codes));
            let scales: Vec<f32> = stored.iter().map(|group| group.scale).collect();
            let shifts: Vec<f32> = stored.iter().map(|group| group.shift).collect();
            slab.decode(isa, &packed, &scales, &shifts, &mut values);
            assert_eq!(Float::F32.load(&values), decoded);
        }
    }
}
