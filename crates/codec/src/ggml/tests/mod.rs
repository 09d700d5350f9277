//! Tests the encoders and decoders against their plain twins. The interop tests compare them with ggml.

mod plain;
mod rows;

use fastrand::Rng;
use fearless_simd::prelude::*;
use float8::F8E4M3;

use super::BlockType::{self, *};
use super::Unencodable;
use super::lanes::splat;
use super::levels::{IQ4_LEVELS, mxfp4_scale};
use super::search::nonlinear;
use crate::isa::vectorised;
use crate::{Float, Isa, NotFinite};

fn encode(
    kind: BlockType,
    isa: Isa,
    float: Float,
    values: &[f32],
    width: usize,
    importance: Option<&[f32]>,
) -> Result<Vec<u8>, Unencodable> {
    let mut blocks = vec![0xaa; values.len() / kind.block_values() * kind.block_bytes()];
    kind.encode(isa, (float, &float.store(values)), width, importance, &mut blocks).map(|()| blocks)
}

fn decode(kind: BlockType, isa: Isa, blocks: &[u8]) -> Vec<f32> {
    let mut values = vec![0xaa; blocks.len() / kind.block_bytes() * kind.block_values() * 4];
    kind.decode(isa, blocks, &mut values);
    Float::F32.load(&values)
}

#[test]
fn encoders_equal_their_twins() {
    let mut random = Rng::with_seed(1);
    for kind in BlockType::ALL {
        let mut encoded = 0;
        for (name, run, value) in rows::KINDS {
            for float in Float::ALL {
                // The last vector is seldom full, and a vector's lanes hold blocks of several rows.
                let width = kind.block_values() * random.usize(1..=5);
                let count = width * random.usize(1..=2048 / kind.block_values());
                let values = float.load(&float.store(&rows::values(&mut random, run, value, count)));
                for (which, importance) in rows::importances(&mut random, width).iter().enumerate() {
                    let expected = plain::encode(kind, &values, width, importance.as_deref());
                    encoded += usize::from(expected.is_ok());
                    for isa in Isa::available() {
                        let found = encode(kind, isa, float, &values, width, importance.as_deref());
                        assert!(
                            found == expected,
                            "{kind:?}, {name}, {float:?}, importance {which}, {isa:?}"
                        );
                    }
                }
            }
        }
        assert!(encoded > 150, "{kind:?} refused all but {encoded}");
    }
}

/// Q3_K stops polishing a group early, and a mistake in when it stops shows only in rare near ties.
#[test]
fn q3_k_equals_its_twin_on_many_blocks() {
    let mut random = Rng::with_seed(2);
    for (name, run, value) in &rows::KINDS[..10] {
        let values = rows::values(&mut random, *run, *value, 1 << 18);
        let expected = plain::encode(Q3_K, &values, 256, None);
        for isa in Isa::available() {
            assert!(encode(Q3_K, isa, Float::F32, &values, 256, None) == expected, "{name}, {isa:?}");
        }
    }
}

#[test]
fn decoders_equal_their_twins_on_any_bytes() {
    let mut random = Rng::with_seed(3);
    let bits = |values: Vec<f32>| Vec::from_iter(values.iter().map(|x| (!x.is_nan()).then_some(x.to_bits())));
    for kind in BlockType::ALL {
        let blocks: Vec<u8> = (0..1001 * kind.block_bytes()).map(|_| random.u8(..)).collect();
        let expected = bits(plain::decode(kind, &blocks));
        for isa in Isa::available() {
            assert!(bits(decode(kind, isa, &blocks)) == expected, "{kind:?}, {isa:?}");
        }
    }
}

#[test]
fn a_value_without_a_code_is_refused_wherever_it_is() {
    let mut random = Rng::with_seed(4);
    let not_finite = [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
    for kind in BlockType::ALL {
        let too_large = if kind == MXFP4 { &[][..] } else { &[1e9, -1e9, 1e20, -3e38] };
        for bad in not_finite.iter().chain(too_large) {
            let expected = if bad.is_finite() { Unencodable::TooLarge } else { NotFinite.into() };
            for importance in [None, Some(&[1.0; 256][..])] {
                let mut values: Vec<f32> = (0..19 * 256).map(|_| random.f32() - 0.5).collect();
                values[random.usize(..19 * 256)] = *bad;
                for isa in Isa::available() {
                    for float in [Float::Bf16, Float::F32] {
                        let found = encode(kind, isa, float, &values, 256, importance).err();
                        assert_eq!(found, Some(expected), "{kind:?}, {bad}, {isa:?}");
                    }
                }
            }
        }
    }
}

#[test]
fn no_rows_give_no_blocks() {
    for kind in BlockType::ALL {
        assert_eq!(encode(kind, Isa::current(), Float::F32, &[], 256, Some(&[1.0; 256])), Ok(vec![]));
        assert_eq!(encode(kind, Isa::current(), Float::F32, &[], 0, Some(&[])), Ok(vec![]));
    }
}

#[test]
fn iq4_changes_its_code_exactly_at_each_midpoint() {
    for isa in Isa::available() {
        let code = |value| vectorised!(isa, simd => nonlinear::code(simd, splat(simd, value)).as_slice()[0]);
        for (lower, pair) in (0..).zip(IQ4_LEVELS.windows(2)) {
            let midpoint = (f32::from(pair[0]) + f32::from(pair[1])) / 2.0;
            assert_eq!([code(midpoint.next_down()), code(midpoint)], [lower, lower + 1]);
        }
        assert_eq!([f32::NEG_INFINITY, f32::INFINITY, f32::NAN].map(code), [0, 15, 15]);
    }
}

#[test]
fn no_mxfp4_block_gets_the_scale_that_llama_cpp_refuses() {
    assert_eq!(mxfp4_scale(f32::MIN_POSITIVE), 0);
    assert!((0..0x7f80_0000).step_by(1 << 12).all(|bits| mxfp4_scale(f32::from_bits(bits)) != 255));
}

#[test]
fn repacking_keeps_every_value() {
    const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let mut random = Rng::with_seed(5);
    let scales: Vec<u8> = (0..=255).collect();
    for (kind, group) in [(MXFP4, 32), (NVFP4, 16)] {
        let codes: Vec<u8> = (0..256 * group / 2).map(|_| random.u8(..)).collect();
        let mut blocks = vec![0; codes.len() + scales.len()];
        kind.repack(&codes, &scales, &mut blocks);
        for (at, found) in decode(kind, Isa::current(), &blocks).into_iter().enumerate() {
            let code = codes[at / 2] >> (4 * (at % 2));
            let element = E2M1[usize::from(code & 7)] * if code & 8 == 0 { 1.0 } else { -1.0 };
            let byte = scales[at / group];
            let scale = match kind {
                MXFP4 => 2f64.powi(i32::from(byte) - 127),
                // The sign is dropped, and ggml reads NaN as 0.
                _ => F8E4M3::from_bits(byte).to_f64().abs().max(0.0),
            };
            assert_eq!(found, (f64::from(element) * scale) as f32, "{kind:?}, scale {byte}, code {code}");
        }
    }
}

#[test]
fn the_error_budget_holds_and_is_not_loose() {
    let mut random = Rng::with_seed(6);
    let norm =
        |values: &mut dyn Iterator<Item = f32>| values.map(|x| f64::from(x).powi(2)).sum::<f64>().sqrt();
    for kind in BlockType::ALL {
        for (name, run, value) in &rows::KINDS[..2] {
            let values = rows::values(&mut random, *run, *value, 1 << 16);
            for importance in &rows::importances(&mut random, 1024)[..2] {
                let blocks = encode(kind, Isa::current(), Float::F32, &values, 1024, importance.as_deref());
                let decoded = decode(kind, Isa::current(), &blocks.unwrap());
                let budgets = |decoded: &[f32]| {
                    let error = norm(&mut values.iter().zip(decoded).map(|(x, y)| x - y));
                    error / norm(&mut values.iter().copied()) / kind.error_budget(importance.is_some())
                };
                assert!(budgets(&decoded) < 0.9, "{kind:?}, {name}: {}", budgets(&decoded));
                let doubled: Vec<f32> = decoded.iter().map(|x| 2.0 * x).collect();
                let moved = [&decoded[1024..], &decoded[..1024]].concat();
                for wrong in [doubled, moved, vec![0.0; values.len()]] {
                    assert!(budgets(&wrong) > 1.0, "{kind:?}, {name}");
                }
            }
        }
    }
}
