//! The search for scales by importance, against its definition in F64.

use super::grouped::plain_scale;
use super::*;
use crate::grouped::{Grouped, Importance, Nf3Rule, PowerRule, nvfp4_global_scale};

fn unit(format: Grouped, byte: u8) -> f32 {
    match format {
        Grouped::Nvfp4(global) => plain_decode(Number::E4m3, byte) * global,
        Grouped::Nf3(_) => plain_decode(Number::E4m3, byte),
        _ => crate::power_of_two(byte),
    }
}

fn decoded(format: Grouped, value: f32, unit: f32) -> f64 {
    let number = format.number();
    f64::from(plain_decode(number, plain_encode(number, value / unit))) * f64::from(unit)
}

fn cost(format: Grouped, group: &[f32], importance: &[f32], byte: u8) -> f64 {
    let [mut noise, mut shrinkage, mut energy] = [0.0; 3];
    for (value, importance) in group.iter().zip(importance) {
        let magnitude = f64::from(value.abs());
        let error = decoded(format, value.abs(), unit(format, byte)) - magnitude;
        noise += f64::from(*importance) * error * error;
        shrinkage += f64::from(*importance) * magnitude * error;
        energy += f64::from(*importance) * magnitude * magnitude;
    }
    let gain = match format {
        Grouped::Nvfp4(_) => 2.0,
        Grouped::Nf3(_) => 3.0,
        _ => 0.0,
    };
    noise + gain * shrinkage * shrinkage / energy
}

fn candidates(format: Grouped, group: &[f32]) -> Vec<u8> {
    let (steps, bytes) = match format {
        Grouped::Nvfp4(_) => (-3..=6, 1..=0x7e),
        Grouped::Nf3(_) => (-7..=3, 1..=0x5f),
        _ => (-1..=1, 0..=252),
    };
    let plain = i32::from(plain_scale(format, group).0);
    let all = steps.map(|step| (plain + step).clamp(*bytes.start(), *bytes.end()) as u8);
    all.filter(|byte| amax(group) / unit(format, *byte) < 1.99 * format.number().max()).collect()
}

fn check(format: Grouped, float: Float, values: &[f32], importance: Importance) {
    let bytes = float.store(values);
    let values = float.load(&bytes);
    let number = format.number();
    let encode = |isa| {
        let mut codes = vec![0; values.len() * number.bits() / 8];
        let mut scales = vec![0; values.len() / format.group()];
        let losses = format.encode_by_importance(isa, float, &bytes, importance, &mut codes, &mut scales);
        (codes, scales, losses.unwrap())
    };
    let (codes, scales, losses) = encode(Isa::current());
    for isa in Isa::available() {
        assert!(encode(isa) == (codes.clone(), scales.clone(), losses), "{format:?} {isa:?}");
    }

    let each: Vec<f32> =
        importance.columns.iter().cycle().skip(importance.first).take(values.len()).copied().collect();
    let mut plain_codes = Vec::new();
    let mut found = Vec::new();
    for ((group, each), &byte) in values.chunks(format.group()).zip(each.chunks(format.group())).zip(&scales)
    {
        if amax(group) == 0.0 {
            assert_eq!(byte, plain_scale(format, group).0);
        } else {
            let candidates = candidates(format, group);
            let least =
                candidates.iter().map(|byte| cost(format, group, each, *byte)).fold(f64::MAX, f64::min);
            assert!(candidates.contains(&byte), "{format:?}: {byte} of {candidates:?}");
            assert!(cost(format, group, each, byte) <= least * 1.0001, "{format:?}: {byte} for {group:?}");
        }
        let unit = unit(format, byte);
        let divisor = if unit == 0.0 { 1.0 } else { unit };
        plain_codes.extend(group.iter().map(|value| plain_encode(number, value / divisor)));
        found.extend(
            group.iter().map(|value| if unit == 0.0 { 0.0 } else { decoded(format, *value, unit) as f32 }),
        );
    }
    assert!(codes == plain_pack(&plain_codes, number.bits()), "{format:?}");
    let expected = importance.losses(&found, &values);
    for (ours, plain) in [(losses.plain, expected.plain), (losses.weighted, expected.weighted)] {
        assert!((ours.relative_rms() - plain.relative_rms()).abs() < 1e-4, "{format:?}");
    }
}

#[test]
fn the_chosen_scale_has_the_least_cost_at_any_width_and_start() {
    let mut random = fastrand::Rng::with_seed(7);
    for (width, first, count) in
        [(32, 0, 32), (96, 64, 4000), (48, 16, 1616), (4096, 4000, 320), (576, 0, 9216)]
    {
        let columns: Vec<f32> = (0..width).map(|_| (6.0 * random.f32() - 4.0).exp()).collect();
        let sizes: Vec<f32> = (0..count)
            .map(|_| if random.u8(..9) == 0 { 0.0 } else { 0.5f32.powi(random.i32(-4..7)) })
            .collect();
        let values: Vec<f32> = (0..count).map(|at| (random.f32() - random.f32()) * sizes[at / 32]).collect();
        let nvfp4 = Grouped::Nvfp4(nvfp4_global_scale(amax(&values)));
        for format in [nvfp4, Grouped::Nf3(Nf3Rule::Absmax), Grouped::Mxfp4(PowerRule::CompressedTensors)] {
            for float in Float::ALL.into_iter().filter(|_| width % format.group() == 0) {
                check(format, float, &values, Importance { columns: &columns, first });
            }
        }
    }
}

/// A few experts have one input that is a thousand times the rest, and the whole model depends on them.
#[test]
fn a_small_weight_in_a_column_that_outweighs_the_rest_gets_the_best_scale() {
    let mut random = fastrand::Rng::with_seed(9);
    let mut columns = [0.01; 32];
    columns[14] = 300.0;
    let size = |at: usize| if at % 32 == 14 { 0.03 } else { 1.0 };
    let values: Vec<f32> = (0..3200).map(|at| (random.f32() - random.f32()) * size(at)).collect();
    let nvfp4 = Grouped::Nvfp4(nvfp4_global_scale(amax(&values)));
    for format in [nvfp4, Grouped::Nf3(Nf3Rule::Absmax), Grouped::Mxfp4(PowerRule::CompressedTensors)] {
        check(format, Float::F32, &values, Importance { columns: &columns, first: 0 });
    }
}

#[test]
fn the_size_of_a_weight_does_not_change_its_fp4_codes() {
    let mut random = fastrand::Rng::with_seed(8);
    let columns: Vec<f32> = (0..64).map(|_| random.f32() * 2.0).collect();
    let values: Vec<f32> = (0..640).map(|_| random.f32() - random.f32()).collect();
    let codes = |power: i32| {
        let values: Vec<f32> = values.iter().map(|value| value * 2f32.powi(power)).collect();
        [Grouped::Nvfp4(nvfp4_global_scale(amax(&values))), Grouped::Mxfp4(PowerRule::Ceil)].map(|format| {
            let mut codes = vec![0; 320];
            let mut scales = vec![0; 640 / format.group()];
            let importance = Importance { columns: &columns, first: 0 };
            let bytes = Float::F32.store(&values);
            format
                .encode_by_importance(Isa::current(), Float::F32, &bytes, importance, &mut codes, &mut scales)
                .unwrap();
            codes
        })
    };
    assert_eq!([codes(-100), codes(120)], [codes(0), codes(0)]);
}
