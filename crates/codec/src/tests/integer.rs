//! Integers in groups, the orders that files have them in, and the rotation.

use super::*;
use crate::grouped::Importance;
use crate::integer::{GroupScales, Int4Rule, Rows, Storage};
use crate::levels::Levels;
use crate::packing::{self, ColumnPacking};
use crate::{hadamard, transpose, unscaled};

fn bell(random: &mut fastrand::Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| random.f32() + random.f32() - random.f32() - random.f32()).collect()
}

fn plain_int4(rule: Int4Rule, float: Float, values: &[f32]) -> (Vec<u8>, GroupScales) {
    let round = |value| round(float, value);
    let mut codes = Vec::new();
    let mut found = GroupScales::default();
    for group in values.chunks(rule.group) {
        let low = group.iter().copied().fold(0.0, f32::min);
        let high = group.iter().copied().fold(0.0, f32::max);
        let mut scale =
            if rule.is_symmetric { round(high.max(-low) / 7.5) } else { round(round(high - low) / 15.0) };
        let mut zero_point = 0.0;
        if scale == 0.0 {
            scale = float.epsilon();
        } else if !rule.is_symmetric {
            zero_point = round(-8.0 - round(low / scale)).clamp(-8.0, 7.0).round_ties_even();
        }
        codes.extend(
            group.iter().map(|value| plain_encode(Number::Int4, round(round(value / scale) + zero_point))),
        );
        found.scales.push(scale);
        found.zero_points.push(zero_point);
    }
    (plain_pack(&codes, 4), found)
}

fn rules() -> impl Iterator<Item = Int4Rule> {
    Int4Rule::GROUPS
        .into_iter()
        .flat_map(|group| [true, false].map(|is_symmetric| Int4Rule { group, is_symmetric }))
}

#[test]
fn int4_equals_the_plain_twin() {
    let mut random = fastrand::Rng::with_seed(4);
    for (rule, float) in rules().flat_map(|rule| Float::ALL.map(|float| (rule, float))) {
        for groups in [1, 3, 33, 131] {
            let mut values = bell(&mut random, groups * rule.group);
            for group in values.chunks_mut(rule.group) {
                let size = [0.0, 1e-2, 1.0, 300.0][random.usize(..4)];
                let shift = [0.0, 0.0, 3.0, -3.0][random.usize(..4)];
                group.iter_mut().for_each(|value| *value = (*value + shift) * size);
            }
            let bytes = float.store(&values);
            let expected = plain_int4(rule, float, &float.load(&bytes));
            for isa in Isa::available() {
                let mut codes = vec![0; values.len() / 2];
                let found = rule.encode(isa, float, &bytes, None, &mut codes).unwrap();
                assert!((codes, found) == expected, "{rule:?} {float:?} {isa:?}");
            }
        }
    }
}

#[test]
fn importance_lowers_int4s_weighted_error_alike_on_every_instruction_set() {
    let mut random = fastrand::Rng::with_seed(5);
    let columns: Vec<f32> = (0..384).map(|_| 0.01 + 20.0 * random.f32().powi(8)).collect();
    let importance = Importance { columns: &columns, first: 0 };
    let bytes = Float::Bf16.store(&bell(&mut random, 40 * columns.len()));
    for rule in rules() {
        let encode = |isa, importance| {
            let mut codes = vec![0; bytes.len() / 4];
            let found = rule.encode(isa, Float::Bf16, &bytes, importance, &mut codes).unwrap();
            (codes, found)
        };
        let error = |(codes, found): &(Vec<u8>, GroupScales)| {
            let value = |at: usize| {
                let integer = plain_decode(Number::Int4, codes[at / 2] >> (at % 2 * 4) & 15);
                (integer - found.zero_points[at / rule.group]) * found.scales[at / rule.group]
            };
            let decoded: Vec<f32> = (0..2 * codes.len()).map(value).collect();
            importance.losses(&decoded, &Float::Bf16.load(&bytes)).weighted.relative_rms()
        };
        let steered = encode(Isa::current(), Some(importance));
        assert!(error(&steered) < 0.93 * error(&encode(Isa::current(), None)), "{rule:?}");
        assert!(Isa::available().into_iter().all(|isa| encode(isa, Some(importance)) == steered), "{rule:?}");
    }
}

#[test]
fn rows_of_any_bits_decode_as_the_plain_twin() {
    let mut random = fastrand::Rng::with_seed(6);
    for (bits, (width, group)) in
        (1..=8).flat_map(|bits| [(96, 32), (75, 32), (40, 5), (21, 21)].map(|sizes| (bits, sizes)))
    {
        let across = usize::div_ceil(width, group);
        let codes: Vec<u8> = (0..3 * width).map(|_| random.u8(..) >> (8 - bits)).collect();
        let packed: Vec<u8> = codes.chunks(width).flat_map(|row| plain_pack(row, bits as usize)).collect();
        let scales = bell(&mut random, 3 * across);
        let others: Vec<f32> = scales.iter().map(|_| f32::from(random.i8(-4..4))).collect();
        let shuffled: Vec<u32> = (0..width).map(|_| random.u32(..across as u32)).collect();
        for (has_biases, order) in [(false, None), (false, Some(&shuffled[..])), (true, None)] {
            let value = |(at, code): (usize, &u8)| {
                let own = at / width * across
                    + order.map_or(at % width / group, |order| order[at % width] as usize);
                if has_biases {
                    return round(Float::Bf16, f32::from(*code) * scales[own]) + others[own];
                }
                (f32::from(*code) - (1 << (bits - 1)) as f32 - others[own]) * scales[own]
            };
            let expected = Float::Bf16.store(&Vec::from_iter(codes.iter().enumerate().map(value)));
            let rows = Rows {
                storage: if has_biases { Storage::Unsigned { bits } } else { Storage::Offset { bits } },
                packed: &packed,
                row_bytes: packed.len() / 3,
                width,
                group,
                column_groups: order,
                scales: &scales,
                zero_points: (!has_biases).then_some(&others[..]),
                biases: has_biases.then_some(&others[..]),
                factor: 1.0,
            };
            for isa in Isa::available() {
                let mut found = vec![0; expected.len()];
                rows.decode(isa, Float::Bf16, &mut found);
                assert!(found == expected, "{bits} bits, {width} wide, {isa:?}");
            }
        }
    }
}

#[test]
fn levels_decode_as_the_plain_twin() {
    let mut random = fastrand::Rng::with_seed(7);
    let levels: [f32; 16] = std::array::from_fn(|_| random.f32());
    let packed: Vec<u8> = (0..1501).map(|_| random.u8(..)).collect();
    let scales = bell(&mut random, 47);
    let value = |at: usize| levels[usize::from(packed[at / 2] >> (4 - at % 2 * 4) & 15)] * scales[at / 64];
    let expected = Float::F32.store(&Vec::from_iter((0..3001).map(value)));
    for isa in Isa::available() {
        let mut found = vec![0; expected.len()];
        Levels { levels: &levels, packed: &packed, group: 64, scales: &scales }.decode(
            isa,
            Float::F32,
            &mut found,
        );
        assert!(found == expected, "{isa:?}");
    }
}

#[test]
fn the_rotation_is_the_kronecker_power() {
    let mut random = fastrand::Rng::with_seed(8);
    for size in [16usize, 64, 256, 1024] {
        // Sums of small integers are exact in any order.
        let values: Vec<f32> = (0..5 * size).map(|_| f32::from(random.i8(..))).collect();
        let entry = |row: usize, column: usize| {
            let signs = (0..size.ilog2() / 2)
                .filter(|digit| (row >> (2 * digit)) % 4 + (column >> (2 * digit)) % 4 == 3);
            (-1f32).powi(signs.count() as i32) / (size as f32).sqrt()
        };
        let rotated = |at: usize| {
            (0..size).map(|row| values[at / size * size + row] * entry(row, at % size)).sum::<f32>()
        };
        let expected: Vec<f32> = (0..values.len()).map(rotated).collect();
        for (isa, float) in Isa::available().into_iter().flat_map(|isa| Float::ALL.map(|float| (isa, float)))
        {
            let mut found = vec![0; 4 * values.len()];
            hadamard::rotate(isa, size, float, &float.store(&values), &mut found);
            assert!(Float::F32.load(&found) == expected, "{size} {float:?} {isa:?}");
        }
    }
}

#[test]
fn awqs_order_is_the_even_codes_and_then_the_odd() {
    let packing = ColumnPacking { is_interleaved: true, ..ColumnPacking::plain(4) };
    let mut integers = [0; 8];
    packing.unpack_words(Isa::current(), &0x7531_6420u32.to_le_bytes(), 1, &mut integers);
    assert_eq!(integers.map(u8::cast_signed), [-8, -7, -6, -5, -4, -3, -2, -1]);
    assert_eq!(packing.in_order(0x7531_6420), 0x7654_3210);
    let mut packed = [0; 4];
    packing::pack_columns(&integers, 1, 4, &mut packed);
    assert_eq!(u32::from_le_bytes(packed), 0x7654_3210);
}

#[test]
fn an_unscaled_cast_equals_the_float8_crate_and_finds_an_overflow() {
    let values = Float::Bf16.load(&Vec::from_iter((0..=u16::MAX).flat_map(u16::to_le_bytes)));
    for (number, isa) in [Number::E4m3, Number::E5m2]
        .into_iter()
        .flat_map(|number| Isa::available().into_iter().map(move |isa| (number, isa)))
    {
        let within: Vec<f32> = values.iter().copied().filter(|value| value.abs() <= number.max()).collect();
        let mut codes = vec![0; within.len()];
        assert!(!unscaled::cast(isa, Float::Bf16, &Float::Bf16.store(&within), number, &mut codes).overflow);
        assert!(within.iter().map(|value| plain_encode(number, *value)).eq(codes), "{number:?} {isa:?}");
        assert!(
            unscaled::cast(isa, Float::F32, &(1.1 * number.max()).to_le_bytes(), number, &mut [0]).overflow
        );
    }
}

#[test]
fn tiles_transpose_as_the_plain_twin() {
    let mut random = fastrand::Rng::with_seed(9);
    let [rows, columns] = [64, 96];
    for (isa, size) in Isa::available().into_iter().flat_map(|isa| [(isa, 2), (isa, 4)]) {
        let from: Vec<u8> = (0..rows * columns * size).map(|_| random.u8(..)).collect();
        let element = |at: usize| &from[(at % rows * columns + at / rows) * size..][..size];
        let mut to = vec![0; from.len()];
        transpose::tiles(isa, size, [rows, columns], (&from, columns * size), (&mut to, rows * size));
        assert!((0..rows * columns).flat_map(element).eq(&to), "{size} {isa:?}");
    }
}
