//! Decoding, casting and comparing.

use super::*;
use crate::compare::{Budget, Limit, compare, compare_coded};
use crate::decode::{Coded, Findings, Run, cast, decode, spread};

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
        sides[0][at] = found;
        sides[1][at] = original;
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
