//! MXFP8, MXFP4, NVFP4 and NF3.

use super::*;
use crate::grouped::{Grouped, Nf3Rule, PowerRule, Unencodable, nf3_loss, nvfp4_global_scale};

fn encode_grouped(
    isa: Isa,
    format: Grouped,
    float: Float,
    values: &[u8],
) -> Result<(Vec<u8>, Vec<u8>), Unencodable> {
    let count = values.len() / float.size();
    let mut codes = vec![0; count * format.number().bits() / 8];
    let mut scales = vec![0; count / format.group()];
    format.encode(isa, float, values, &mut codes, &mut scales).map(|()| (codes, scales))
}

/// Returns a group's scale byte and the divisor of its values.
pub(super) fn plain_scale(format: Grouped, group: &[f32]) -> (u8, f64) {
    let amax = amax(group);
    let max = f64::from(format.number().max());
    let e4m3 = |byte: u8| plain_decode(Number::E4m3, byte);
    let absmax = plain_encode(Number::E4m3, amax).min(0x5f);
    let nf3 = |byte: u8| (byte, if byte == 0 { 1.0 } else { f64::from(e4m3(byte)) });
    match format {
        Grouped::Mxfp8(rule) | Grouped::Mxfp4(rule) => {
            let fits = |scaled: f64| match rule {
                PowerRule::Ceil => scaled <= max,
                PowerRule::CompressedTensors => scaled < 1.75 * max.log2().floor().exp2(),
                PowerRule::Floor => scaled < 2.0 * max.log2().floor().exp2(),
            };
            let exponent = (-127..128).find(|exponent| fits(f64::from(amax) / 2f64.powi(*exponent))).unwrap();
            ((exponent + 127) as u8, 2f64.powi(exponent))
        }
        Grouped::Nvfp4(global) => {
            let wanted = amax / (6.0 * global);
            let byte = if wanted == 0.0 { 0x38 } else { plain_encode(Number::E4m3, wanted).max(1) };
            (byte, f64::from(e4m3(byte) * global))
        }
        Grouped::ComfyNvfp4(global) => {
            let byte = plain_encode(Number::E4m3, amax / 6.0 / global);
            (byte, f64::from(e4m3(byte) * global))
        }
        Grouped::Nf3(Nf3Rule::Absmax) => nf3(absmax),
        Grouped::Nf3(Nf3Rule::Weighted) => {
            let cost = |byte: &u8| {
                let distance = |value: f32| {
                    NF3_LEVELS
                        .map(|level| (value - level * e4m3(*byte)).abs())
                        .into_iter()
                        .fold(f32::MAX, f32::min)
                };
                let mut costs: Vec<f32> =
                    group.iter().map(|value| value.abs() * (distance(*value) * distance(*value))).collect();
                while costs.len() > 1 {
                    costs = costs.chunks(2).map(|pair| pair[0] + pair[1]).collect();
                }
                costs[0].to_bits()
            };
            nf3((absmax.saturating_sub(4)..=(absmax + 1).min(0x5f)).min_by_key(cost).unwrap())
        }
    }
}

fn assert_grouped_equals_the_twin(format: Grouped, float: Float, bytes: &[u8]) {
    let mut codes = Vec::new();
    let mut scales = Vec::new();
    for group in float.load(bytes).chunks(format.group()) {
        let (scale, divisor) = plain_scale(format, group);
        scales.push(scale);
        let scaled = |value: &f32| if divisor == 0.0 { 0.0 } else { (f64::from(*value) / divisor) as f32 };
        codes.extend(group.iter().map(|value| plain_encode(format.number(), scaled(value))));
    }
    let expected = Ok((plain_pack(&codes, format.number().bits()), scales));
    for isa in Isa::available() {
        assert!(encode_grouped(isa, format, float, bytes) == expected, "{format:?} {float:?} {isa:?}");
    }
}

const POWER_RULES: [PowerRule; 3] = [PowerRule::Ceil, PowerRule::CompressedTensors, PowerRule::Floor];

#[test]
fn groups_equal_the_plain_twin() {
    let mut random = fastrand::Rng::with_seed(2);
    for (float, groups) in
        Float::ALL.into_iter().flat_map(|float| [1, 2, 63, 64, 65, 700].map(|groups| (float, groups)))
    {
        let wild: Vec<u8> = (0..groups).flat_map(|_| sample(&mut random, float, 32)).collect();
        for format in POWER_RULES.into_iter().flat_map(|rule| [Grouped::Mxfp8(rule), Grouped::Mxfp4(rule)]) {
            assert_grouped_equals_the_twin(format, float, &wild);
        }
        let sizes: Vec<f32> = (0..groups)
            .map(|_| [0.0, 31.0, 0.5f32.powi(random.i32(0..16))][random.usize(..6).min(2)])
            .collect();
        let tame = float.store(
            &(0..32 * groups).map(|at| (random.f32() - random.f32()) * sizes[at / 32]).collect::<Vec<_>>(),
        );
        let global = nvfp4_global_scale(amax(&float.load(&tame)));
        for format in [
            Grouped::Nvfp4(global),
            Grouped::ComfyNvfp4(global),
            Grouped::Nf3(Nf3Rule::Absmax),
            Grouped::Nf3(Nf3Rule::Weighted),
        ] {
            assert_grouped_equals_the_twin(format, float, &tame);
        }
    }
}

/// Neighbours are alike, so that few vectors hold a subnormal code and the rest take the 16-bit lanes.
#[test]
fn mxfp8_of_every_bf16_near_each_kind_of_amax_equals_the_plain_twin() {
    for exponent in (0..24).chain([127, 254]) {
        for mantissa in [0, 0x5f, 0x60, 0x61, 0x7f] {
            let amax: u16 = exponent << 7 | mantissa;
            let magnitudes = Vec::from_iter((amax.saturating_sub(22 << 7)..=amax).chain([0; 640]));
            let groups = magnitudes.chunks_exact(10).flat_map(|ten| {
                let negatives = ten.iter().map(|bits| bits | 0x8000);
                ten.iter().copied().chain(negatives).chain([amax; 12])
            });
            let bytes: Vec<u8> = groups.flat_map(u16::to_le_bytes).collect();
            for rule in POWER_RULES {
                assert_grouped_equals_the_twin(Grouped::Mxfp8(rule), Float::Bf16, &bytes);
            }
        }
    }
}

#[test]
fn measured_errors_equal_plain_sums_and_are_the_same_on_every_instruction_set() {
    let mut random = fastrand::Rng::with_seed(5);
    let values: Vec<f32> = (0..32 * 203).map(|_| round(Float::Bf16, random.f32() - random.f32())).collect();
    let bytes = Float::Bf16.store(&values);
    let absmax = Grouped::Nf3(Nf3Rule::Absmax);
    let formats = [Grouped::Mxfp8(PowerRule::Ceil), Grouped::Mxfp4(PowerRule::Floor), Grouped::Nvfp4(0.001)];
    for format in formats.into_iter().chain([absmax, Grouped::Nf3(Nf3Rule::Weighted)]) {
        let mut expected = [0.0; 2];
        for group in values.chunks(format.group()) {
            let divisor = plain_scale(format, group).1;
            let number = format.number();
            for value in group.iter().map(|value| f64::from(*value)) {
                let face = plain_decode(number, plain_encode(number, (value / divisor) as f32));
                expected =
                    [expected[0] + (value - f64::from(face) * divisor).powi(2), expected[1] + value * value];
            }
        }
        let measure = |isa| {
            let (mut codes, mut scales) = encode_grouped(isa, format, Float::Bf16, &bytes).unwrap();
            format.encode_measured(isa, Float::Bf16, &bytes, &mut codes, &mut scales).unwrap()
        };
        let sums = measure(Isa::current());
        assert!(
            [sums.squared_error, sums.squared_original].iter().zip(expected).all(|(ours, plain)| (ours
                / plain
                - 1.0)
                .abs()
                < 1e-5),
            "{format:?}"
        );
        for isa in Isa::available() {
            assert_eq!(measure(isa), sums, "{format:?} {isa:?}");
            assert!(format != absmax || nf3_loss(isa, Float::Bf16, &bytes) == Ok(sums));
        }
    }
}

#[test]
fn every_bf16_value_can_be_the_largest_of_its_group() {
    let values: Vec<u8> = (0..0x7f80u16)
        .flat_map(|amax| (0..32).flat_map(move |below| amax.saturating_sub(below * 83).to_le_bytes()))
        .collect();
    assert_grouped_equals_the_twin(Grouped::Mxfp8(PowerRule::Ceil), Float::Bf16, &values);
}

#[test]
fn groups_give_the_published_bytes_and_refuse_what_they_cannot_hold() {
    let mut values: Vec<f32> = (0..32).map(|at| (at - 12) as f32 / 256.0).collect();
    let encode = |format, values: &[f32]| {
        encode_grouped(Isa::current(), format, Float::Bf16, &Float::Bf16.store(values))
    };
    let global = nvfp4_global_scale(amax(&values));
    assert_eq!(global.to_bits(), 0x37e7_9e7a);
    let vectors = [
        (
            Grouped::Mxfp8(PowerRule::Ceil),
            "73",
            "f4f3f2f1f0eeeceae8e4e0d800586064686a6c6e70717273747576777878797a",
        ),
        (Grouped::Nvfp4(global), "797e", "ffeedecdbc9a10323344555566667777"),
        (Grouped::Nf3(Nf3Rule::Absmax), "1a", "492449db46926cdbdab6edff"),
    ];
    for (format, scales, codes) in vectors {
        assert_eq!(
            encode(format, &values).map(|(codes, scales)| (hex(&scales), hex(&codes))),
            Ok((scales.into(), codes.into()))
        );
        assert_eq!(
            encode(format, &[&values[1..], &[f32::NAN]].concat()),
            Err(Unencodable::NotFinite(NotFinite))
        );
    }
    values[7] = -32.0;
    assert_eq!(encode(Grouped::Nf3(Nf3Rule::Weighted), &values), Err(Unencodable::TooLarge));
    assert_eq!(encode(Grouped::Nf3(Nf3Rule::Weighted), &[0.0; 32]).unwrap().1, [0]);
}
