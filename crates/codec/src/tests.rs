//! Every fast path against a plain twin, on every instruction set, and against other libraries' bytes.

use fearless_simd::prelude::*;
use float8::{F8E4M3, F8E5M2};

use crate::affine::Slab;
use crate::columns::Floats;
use crate::compare::{Budget, Limit, compare, compare_coded};
use crate::decode::{Coded, Findings, Run, cast, decode, spread};
use crate::float::sample;
use crate::grouped::{Grouped, Nf3Rule, PowerRule, Unencodable, nf3_loss, nvfp4_global_scale};
use crate::isa::vectorised;
use crate::number::{Code, with_code};
use crate::scaled::{self, Rule};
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
        Number::E2m1 => {
            [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)]
                * if code < 8 { 1.0 } else { -1.0 }
        }
        Number::Nf3 => NF3_LEVELS[usize::from(code)],
    }
}

fn plain_encode(number: Number, value: f32) -> u8 {
    // The nearest magnitude by search, and of two the even one.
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
        Number::E2m1 => nearest(8),
        Number::Nf3 => [-0.80235, -0.4805, -0.2419, 0.0, 0.2419, 0.4805, 0.80235]
            .partition_point(|midpoint| *midpoint <= value) as u8,
    }
}

fn plain_pack(codes: &[u8], bits: usize) -> Vec<u8> {
    let stream: Vec<u8> = codes.iter().flat_map(|code| (0..bits).map(move |bit| code >> bit & 1)).collect();
    stream.chunks(8).map(|byte| byte.iter().rev().fold(0, |all, bit| all << 1 | bit)).collect()
}

/// By the half crate.
fn round(float: Float, value: f32) -> f32 {
    match float {
        Float::Bf16 => half::bf16::from_f32(value).to_f32(),
        Float::F16 => half::f16::from_f32(value).to_f32(),
        Float::F32 => value,
    }
}

fn largest<'a>(values: impl IntoIterator<Item = &'a f32>) -> f32 {
    values.into_iter().fold(0.0, |largest, value| largest.max(value.abs()))
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[inline(always)]
fn encode_all<S: Simd, C: Code>(simd: S, values: &[f32], codes: &mut Vec<u8>) {
    for values in values.chunks(Floats::<S>::LEN) {
        let mut vector = Floats::<S>::splat(simd, 0.0);
        vector.as_mut_slice()[..values.len()].copy_from_slice(values);
        codes.extend(C::encode(simd, vector).as_slice()[..values.len()].iter().map(|code| *code as u8));
    }
}

fn assert_encodes_as_the_twin(number: Number, bits: impl Iterator<Item = u32>) {
    let values: Vec<f32> = bits.map(f32::from_bits).filter(|value| !value.is_nan()).collect();
    let expected: Vec<u8> = values.iter().map(|value| plain_encode(number, *value)).collect();
    for isa in Isa::available() {
        let mut codes = Vec::with_capacity(values.len());
        with_code!(number, C => vectorised!(isa, simd => encode_all::<_, C>(simd, &values, &mut codes)));
        let wrong = codes.iter().zip(&expected).position(|(ours, theirs)| ours != theirs);
        assert_eq!(wrong.map(|at| values[at]), None, "{number:?} {}", isa.name());
    }
}

const NUMBERS: [Number; 6] =
    [Number::E4m3, Number::E5m2, Number::E4m3Fnuz, Number::Int8, Number::E2m1, Number::Nf3];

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

fn encode_scaled(
    isa: Isa,
    float: Float,
    rule: Rule,
    width: usize,
    tile: [usize; 2],
    values: &[u8],
) -> Result<(Vec<u8>, Vec<f32>), NotFinite> {
    let mut codes = vec![0; values.len() / float.size()];
    scaled::encode(isa, float, rule, width, tile, values, &mut codes).map(|scales| (codes, scales))
}

#[test]
fn scaled_tiles_equal_the_plain_twin() {
    let mut random = fastrand::Rng::with_seed(1);
    let quanto = [Number::E4m3, Number::E5m2, Number::E4m3Fnuz, Number::Int8].map(Rule::Quanto);
    let rules = quanto.into_iter().chain([
        Rule::CompressedTensors,
        Rule::Transformers,
        Rule::PowerOfTwo,
        Rule::Comfy,
    ]);
    for (rule, float) in rules.flat_map(|rule| Float::ALL.map(|float| (rule, float))) {
        for width in (1..300).step_by(7) {
            let tile = if random.bool() { [1, width] } else { [2, 128] };
            let bytes: Vec<u8> = (0..5).flat_map(|_| sample(&mut random, float, width)).collect();
            let values = float.load(&bytes);
            let tile_of = |at: usize| at / width / tile[0] * width.div_ceil(tile[1]) + at % width / tile[1];
            let maximum = |index: usize| {
                largest(
                    values.iter().enumerate().filter(|(at, _)| tile_of(*at) == index).map(|(_, value)| value),
                )
            };
            let maxima: Vec<f32> = (0..=tile_of(values.len() - 1)).map(maximum).collect();
            let scales: Vec<f32> = maxima.iter().map(|largest| rule.scale(float, *largest).stored).collect();
            let code = |(at, value): (usize, &f32)| {
                let (scale, largest) = (scales[tile_of(at)], maxima[tile_of(at)]);
                let scaled = match rule {
                    Rule::Quanto(_) | Rule::CompressedTensors => round(float, value / scale),
                    Rule::Transformers if scale != 1.0 => value * (1.0 / largest * 448.0),
                    Rule::Transformers | Rule::PowerOfTwo => value / scale,
                    Rule::Comfy => round(float, value * round(float, 1.0 / scale)),
                };
                if scaled.is_nan() { 0 } else { plain_encode(rule.number(), scaled) }
            };
            let expected = Ok((values.iter().enumerate().map(code).collect(), scales.clone()));
            for isa in Isa::available() {
                assert_eq!(
                    encode_scaled(isa, float, rule, width, tile, &bytes),
                    expected,
                    "{rule:?} {float:?} {isa:?}"
                );
            }
        }
    }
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
    // One rounding would give 7e7d.
    assert_eq!(quanto(Float::Bf16, 2, &[1.0, 123.0 / 128.0]).unwrap().0, "7e7e");
    assert_eq!(quanto(Float::F16, 2, &[1.0, 987.0 / 1024.0]).unwrap().0, "7e7e");
}

fn encode_grouped(
    isa: Isa,
    format: Grouped,
    float: Float,
    values: &[u8],
) -> Result<(Vec<u8>, Vec<u8>), Unencodable> {
    let count = values.len() / float.size();
    let (mut codes, mut scales) =
        (vec![0; count * format.number().bits() / 8], vec![0; count / format.group()]);
    format.encode(isa, float, values, &mut codes, &mut scales).map(|()| (codes, scales))
}

/// A group's scale byte, and what its values are divided by.
fn plain_scale(format: Grouped, group: &[f32]) -> (u8, f64) {
    let (largest, max) = (largest(group), f64::from(format.number().max()));
    let e4m3 = |byte: u8| plain_decode(Number::E4m3, byte);
    let absmax = plain_encode(Number::E4m3, largest).min(0x5f);
    let nf3 = |byte: u8| (byte, if byte == 0 { 1.0 } else { f64::from(e4m3(byte)) });
    match format {
        Grouped::Mxfp8(rule) | Grouped::Mxfp4(rule) => {
            let fits = |scaled: f64| match rule {
                PowerRule::Ceil => scaled <= max,
                PowerRule::CompressedTensors => scaled < 1.75 * max.log2().floor().exp2(),
                PowerRule::Floor => scaled < 2.0 * max.log2().floor().exp2(),
            };
            let exponent =
                (-127..128).find(|exponent| fits(f64::from(largest) / 2f64.powi(*exponent))).unwrap();
            ((exponent + 127) as u8, 2f64.powi(exponent))
        }
        Grouped::Nvfp4(global) => {
            let wanted = largest / (6.0 * global);
            let byte = if wanted == 0.0 { 0x38 } else { plain_encode(Number::E4m3, wanted).max(1) };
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
    let (mut codes, mut scales) = (Vec::new(), Vec::new());
    for group in float.load(bytes).chunks(format.group()) {
        let (scale, divisor) = plain_scale(format, group);
        scales.push(scale);
        codes.extend(
            group.iter().map(|value| plain_encode(format.number(), (f64::from(*value) / divisor) as f32)),
        );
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
        let global = nvfp4_global_scale(largest(&float.load(&tame)));
        for format in [Grouped::Nvfp4(global), Grouped::Nf3(Nf3Rule::Absmax), Grouped::Nf3(Nf3Rule::Weighted)]
        {
            assert_grouped_equals_the_twin(format, float, &tame);
        }
    }
}

#[test]
fn measured_errors_equal_plain_sums_and_are_the_same_on_every_instruction_set() {
    let mut random = fastrand::Rng::with_seed(5);
    let values: Vec<f32> = (0..32 * 203).map(|_| round(Float::Bf16, random.f32() - random.f32())).collect();
    let (bytes, absmax) = (Float::Bf16.store(&values), Grouped::Nf3(Nf3Rule::Absmax));
    let formats = [Grouped::Mxfp8(PowerRule::Ceil), Grouped::Mxfp4(PowerRule::Floor), Grouped::Nvfp4(0.001)];
    for format in formats.into_iter().chain([absmax, Grouped::Nf3(Nf3Rule::Weighted)]) {
        let mut expected = [0.0; 2];
        for group in values.chunks(format.group()) {
            let (divisor, number) = (plain_scale(format, group).1, format.number());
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
            sums.iter().zip(expected).all(|(ours, plain)| (ours / plain - 1.0).abs() < 1e-5),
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
        .flat_map(|largest| (0..32).flat_map(move |below| largest.saturating_sub(below * 83).to_le_bytes()))
        .collect();
    assert_grouped_equals_the_twin(Grouped::Mxfp8(PowerRule::Ceil), Float::Bf16, &values);
}

#[test]
fn groups_give_the_published_bytes_and_refuse_what_they_cannot_hold() {
    let mut values: Vec<f32> = (0..32).map(|at| (at - 12) as f32 / 256.0).collect();
    let encode = |format, values: &[f32]| {
        encode_grouped(Isa::current(), format, Float::Bf16, &Float::Bf16.store(values))
    };
    let global = nvfp4_global_scale(largest(&values));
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

#[test]
fn affine_groups_equal_the_plain_twin_both_ways() {
    let mut random = fastrand::Rng::with_seed(3);
    for (float, bits, group) in Float::ALL
        .into_iter()
        .flat_map(|float| [(float, 4, 128), (float, 2, 96), (float, 4, 7), (float, 2, 1)])
    {
        let (slab, top, round) =
            (Slab { float, bits, group, index: 1 }, ((1 << bits) - 1) as f32, |value| round(float, value));
        let bytes: Vec<u8> = (0..40).flat_map(|_| sample(&mut random, float, group)).collect();
        let (mut codes, mut stored, mut decoded) = (Vec::new(), Vec::new(), Vec::new());
        for values in float.load(&bytes).chunks(group) {
            let (least, most) = (
                values.iter().copied().fold(f32::MAX, f32::min),
                values.iter().copied().fold(f32::MIN, f32::max),
            );
            let scale = round(round(most - least) / top);
            stored.push([scale, -least]);
            for value in values {
                let code = round(round(value - least) / scale).round_ties_even().clamp(0.0, top) as u8;
                codes.push(code << bits | 1);
                decoded.push(round(round(f32::from(code) * scale) + least));
            }
        }
        for isa in Isa::available() {
            let (mut packed, mut values) = (vec![1; codes.len()], vec![0; 4 * codes.len()]);
            assert_eq!((slab.encode(isa, &bytes, &mut packed), &packed), (Ok(stored.clone()), &codes));
            let [scales, shifts] =
                [0, 1].map(|side| stored.iter().map(|pair| pair[side]).collect::<Vec<_>>());
            slab.decode(isa, &packed, &scales, &shifts, &mut values);
            assert_eq!(Float::F32.load(&values), decoded);
        }
    }
}

#[test]
fn decoding_equals_the_plain_twin() {
    let mut random = fastrand::Rng::with_seed(4);
    for (number, to) in NUMBERS.into_iter().flat_map(|number| Float::ALL.map(|to| (number, to))) {
        let runs: Vec<Run> =
            [16, 32, 1, 7, 5000, 128, 32, 16].map(|values| Run { values, scale: random.f32() / 64.0 }).into();
        let scales = runs.iter().flat_map(|run| vec![run.scale; run.values as usize]);
        let (codes, expected): (Vec<u8>, Vec<f32>) = scales
            .map(|scale| (random.u8(..) >> (8 - number.bits()), scale))
            .map(|(code, scale)| (code, round(to, plain_decode(number, code) * scale)))
            .unzip();
        for isa in Isa::available() {
            let mut out = vec![0; codes.len() * to.size()];
            let coded = Coded { number, packed: &plain_pack(&codes, number.bits()), runs: &runs };
            let findings = decode(isa, coded, to, &mut out);
            assert_eq!(
                findings,
                Findings { not_finite: expected.iter().any(|value| !value.is_finite()), overflow: false }
            );
            assert!(
                to.load(&out)
                    .iter()
                    .zip(&expected)
                    .all(|(a, b)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan()),
                "{number:?} {to:?}"
            );
        }
    }
}

#[test]
fn casting_equals_the_half_crate_and_notices_overflow() {
    let values: Vec<f32> =
        (0..=u32::MAX).step_by(1 << 12).flat_map(|bits| [bits, bits + 1]).map(f32::from_bits).collect();
    for (isa, to) in
        Isa::available().into_iter().flat_map(|isa| [Float::Bf16, Float::F16].map(|to| (isa, to)))
    {
        let run = |values: &[f32]| {
            let mut out = vec![0; 2 * values.len()];
            (cast(isa, Float::F32, &Float::F32.store(values), to, &mut out), to.load(&out))
        };
        assert!(
            run(&values)
                .1
                .iter()
                .zip(&values)
                .all(|(ours, value)| ours.to_bits() == round(to, *value).to_bits()
                    || ours.is_nan() && value.is_nan())
        );
        assert_eq!(
            run(&[to.max() * 1.0001, f32::NEG_INFINITY]).0,
            Findings { not_finite: true, overflow: false }
        );
        assert_eq!(run(&[-to.max() * 1.003]).0, Findings { not_finite: false, overflow: true });
    }
}

#[test]
fn comparing_counts_errors_clipping_and_strays() {
    let mut sides = [[1f32; 3000]; 3];
    for (at, found, original) in [(0, 1.0, 1.5), (40, 0.5, 0.55), (2100, 0.0, 0.5), (2999, 1.0, 3.0)] {
        (sides[0][at], sides[1][at]) = (found, original);
    }
    let [found, original, ceilings] = sides.map(|side| Float::F32.store(&side));
    let limit = Limit { ceilings: Some(&ceilings), step: 0.1, floor: 0.0, clips: true };
    for isa in Isa::available() {
        let difference = compare(isa, (Float::F32, &found), (Float::F32, &original), limit);
        assert_eq!((difference.largest_error, difference.saturated, difference.strays), (2.0, 2, 2));
        assert!((difference.relative_rms() - (4.5025f64 / 3007.8025).sqrt()).abs() < 1e-7);
        let [nan, one] = [f32::NAN, 1.0].map(f32::to_le_bytes);
        let error = |found: &[u8], original: &[u8]| {
            compare(isa, (Float::F32, found), (Float::F32, original), limit).relative_rms()
        };
        assert_eq!(
            [error(&nan, &nan), error(&nan, &one), error(&one, &nan)],
            [0.0, f64::INFINITY, f64::INFINITY]
        );
    }
}

#[test]
fn comparing_codes_equals_decoding_them_first() {
    let mut random = fastrand::Rng::with_seed(6);
    for (number, is_damaged) in NUMBERS.into_iter().flat_map(|number| [(number, false), (number, true)]) {
        let runs = [16, 32, 8, 5000, 128, 32, 16].map(|values| Run { values, scale: random.f32() / 64.0 });
        let scales = runs.iter().flat_map(|run| vec![run.scale; run.values as usize]);
        let (mut codes, originals): (Vec<u8>, Vec<f32>) = scales
            .map(|scale| ((random.f32() - 0.5) * 2.1 * number.max(), scale))
            .map(|(value, scale)| (plain_encode(number, value), value * scale))
            .unzip();
        if is_damaged {
            codes[3000..3100].fill(0xff >> (8 - number.bits()));
        }
        let coded = Coded { number, packed: &plain_pack(&codes, number.bits()), runs: &runs };
        let original = (Float::Bf16, &*Float::Bf16.store(&originals));
        let [mut found, mut ceilings] = [(); 2].map(|()| vec![0; 4 * codes.len()]);
        decode(Isa::current(), coded, Float::F32, &mut found);
        spread(Isa::current(), &runs, number.max(), &mut ceilings);
        let limit = Limit { ceilings: None, step: Budget::of_number(number).step, floor: 0.0, clips: true };
        let expected = compare(
            Isa::current(),
            (Float::F32, &found),
            original,
            Limit { ceilings: Some(&ceilings), ..limit },
        );
        assert!(expected.saturated > 0 && (expected.strays > 0) == is_damaged, "{number:?} {expected:?}");
        for isa in Isa::available() {
            assert_eq!(compare_coded(isa, coded, original, limit), expected, "{number:?} {isa:?}");
        }
    }
}
