//! The cheap test for ruined tensors, against a comparison of every value.

use super::*;
use crate::Loss;
use crate::affine::Slab;
use crate::compare::Budget;
use crate::decode::{Coded, Findings, Run, cast, decode};
use crate::grouped::{Grouped, Nf3Rule, PowerRule, nvfp4_global_scale};
use crate::ruin::{Encoded, Ruin, RuinCheck};
use crate::scaled::{self, Rule};

const WIDTH: usize = 192;
const ROWS: usize = 50;

/// The rows and columns of a block. Neither divides its side of the matrix.
const BLOCK: [usize; 2] = [4, 128];

#[derive(Clone, Copy, Debug)]
enum Conversion {
    Cast(Float),
    Blocks(Rule),
    /// One scale for the whole tensor, which is encoded in pieces.
    Whole(Rule),
    Grouped(Grouped),
    Affine {
        bits: u32,
    },
}

const NF3: Conversion = Conversion::Grouped(Grouped::Nf3(Nf3Rule::Weighted));
const MXFP8: Conversion = Conversion::Grouped(Grouped::Mxfp8(PowerRule::Ceil));

const CONVERSIONS: [Conversion; 18] = [
    Conversion::Cast(Float::F16),
    Conversion::Cast(Float::Bf16),
    Conversion::Blocks(Rule::Quanto(Number::E4m3)),
    Conversion::Blocks(Rule::Quanto(Number::E5m2)),
    Conversion::Blocks(Rule::Quanto(Number::Int8)),
    Conversion::Blocks(Rule::CompressedTensors),
    Conversion::Blocks(Rule::Transformers),
    Conversion::Blocks(Rule::PowerOfTwo),
    Conversion::Whole(Rule::Comfy),
    Conversion::Whole(Rule::CompressedTensors),
    MXFP8,
    Conversion::Grouped(Grouped::Mxfp4(PowerRule::Ceil)),
    Conversion::Grouped(Grouped::Mxfp4(PowerRule::Floor)),
    Conversion::Grouped(Grouped::Nvfp4(1.0)),
    NF3,
    Conversion::Grouped(Grouped::Nf3(Nf3Rule::Absmax)),
    Conversion::Affine { bits: 4 },
    Conversion::Affine { bits: 2 },
];

struct Outcome {
    check: RuinCheck,
    decoded: Vec<f32>,
}

impl Conversion {
    /// Returns the relative RMS error beyond which a tensor may be reported.
    fn tolerance(self) -> f64 {
        match self {
            Conversion::Cast(_) => 0.01,
            Conversion::Blocks(rule) | Conversion::Whole(rule) => {
                Budget::of_number(rule.number()).relative_rms
            }
            Conversion::Grouped(format) => Budget::of_number(format.number()).relative_rms,
            Conversion::Affine { bits: 4 } => Budget::QINT4.relative_rms,
            Conversion::Affine { .. } => Budget::QINT2.relative_rms,
        }
    }

    /// Converts whole rows of a tensor whose amax is `amax`, and decodes them again with the plain twins.
    fn block(self, isa: Isa, float: Float, amax: f32, values: &[u8]) -> Outcome {
        let count = values.len() / float.size();
        let mut codes = vec![0; count];
        match self {
            Conversion::Cast(to) => {
                let mut out = vec![0; count * to.size()];
                cast(isa, float, values, to, &mut out);
                Outcome { check: RuinCheck::cast(isa, float, values, to, &out), decoded: to.load(&out) }
            }
            Conversion::Blocks(rule) => {
                let scales = scaled::encode(isa, float, rule, WIDTH, BLOCK, values, &mut codes).unwrap();
                let scale = |at: usize| scales[at / WIDTH / BLOCK[0] * 2 + at % WIDTH / BLOCK[1]];
                let block = Encoded { float, values, codes: &codes };
                Outcome {
                    check: RuinCheck::scaled(isa, rule, WIDTH, BLOCK, block, &scales),
                    decoded: (0..count)
                        .map(|at| plain_decode(rule.number(), codes[at]) * scale(at))
                        .collect(),
                }
            }
            Conversion::Whole(rule) => {
                let scale = rule.scale(float, amax);
                scaled::encode_with_scale(isa, float, rule, scale, values, &mut codes);
                let block = Encoded { float, values, codes: &codes };
                Outcome {
                    check: RuinCheck::scaled_piece(isa, rule, block, scale.stored),
                    decoded: codes
                        .iter()
                        .map(|code| plain_decode(rule.number(), *code) * scale.stored)
                        .collect(),
                }
            }
            Conversion::Grouped(Grouped::Nvfp4(_)) => {
                grouped(isa, Grouped::Nvfp4(nvfp4_global_scale(amax)), float, values)
            }
            Conversion::Grouped(format) => grouped(isa, format, float, values),
            Conversion::Affine { bits } => {
                let slab = Slab { float, bits, group: 96, index: 1 };
                let groups = slab.encode(isa, values, &mut codes).unwrap();
                let value = |at: usize| {
                    let group = groups[at / slab.group];
                    round(float, round(float, f32::from(codes[at] >> bits) * group.scale) - group.shift)
                };
                let decoded = (0..count).map(value).collect();
                Outcome { check: RuinCheck::affine(isa, slab, values, &codes, &groups), decoded }
            }
        }
    }

    /// Converts a tensor in blocks of `rows`, and adds their checks last block first.
    fn tensor(self, isa: Isa, float: Float, values: &[f32], rows: usize) -> Outcome {
        let bytes = float.store(values);
        let amax = amax(&float.load(&bytes));
        let mut whole = Outcome { check: RuinCheck::default(), decoded: Vec::new() };
        for bytes in bytes.chunks(rows * WIDTH * float.size()).rev() {
            let block = self.block(isa, float, amax, bytes);
            whole.check += block.check;
            whole.decoded.splice(..0, block.decoded);
        }
        whole
    }

    fn ruin(self, float: Float, values: &[f32]) -> Option<Ruin> {
        self.tensor(Isa::current(), float, values, ROWS).check.ruin()
    }
}

fn grouped(isa: Isa, format: Grouped, float: Float, values: &[u8]) -> Outcome {
    let count = values.len() / float.size();
    let bits = format.number().bits();
    let mut codes = vec![0; count * bits / 8];
    let mut scales = vec![0; count / format.group()];
    format.encode(isa, float, values, &mut codes, &mut scales).unwrap();
    let value = |at: usize| {
        let bit = |place: usize| (codes[(at * bits + place) / 8] >> ((at * bits + place) % 8) & 1) << place;
        let byte = scales[at / format.group()];
        let scale = match format {
            Grouped::Nvfp4(global) => plain_decode(Number::E4m3, byte) * global,
            Grouped::Nf3(_) => plain_decode(Number::E4m3, byte),
            _ => 2f64.powi(i32::from(byte) - 127) as f32,
        };
        plain_decode(format.number(), (0..bits).map(bit).sum()) * scale
    };
    let check = RuinCheck::grouped(isa, format, Encoded { float, values, codes: &codes }, &scales);
    Outcome { check, decoded: (0..count).map(value).collect() }
}

/// Generates a bell-shaped matrix with this standard deviation. Its first rows are zeros.
fn weights(deviation: f64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(8);
    let mut value = || ((random.f64() + random.f64() + random.f64() - 1.5) * 2.0 * deviation) as f32;
    let mut values: Vec<f32> = (0..ROWS * WIDTH).map(|_| value()).collect();
    values[..BLOCK[0] * WIDTH].fill(0.0);
    values
}

fn relative_rms(originals: &[f32], decoded: &[f32]) -> f64 {
    let mut loss = Loss::default();
    for (original, decoded) in originals.iter().zip(decoded) {
        loss.squared_error += (f64::from(*original) - f64::from(*decoded)).powi(2);
        loss.squared_original += f64::from(*original).powi(2);
    }
    loss.relative_rms()
}

#[test]
fn at_every_magnitude_a_ruined_tensor_is_reported_and_a_sound_one_is_not() {
    for conversion in CONVERSIONS {
        let mut reports = 0;
        for float in Float::ALL {
            for exponent in (-150..-112).chain(-28..2) {
                let values = float.load(&float.store(&weights(2f64.powi(exponent))));
                let Outcome { check, decoded } = conversion.tensor(Isa::current(), float, &values, ROWS);
                let error = relative_rms(&values, &decoded);
                let case = format!("{conversion:?} of {float:?} at 2^{exponent}, with an error of {error}");
                let is_flushed = amax(&decoded) == 0.0 && amax(&values) > 0.0;
                assert_eq!(check.ruin() == Some(Ruin::FlushedToZero), is_flushed, "{case}");
                match check.ruin() {
                    None => assert!(error <= 1.25 * conversion.tolerance(), "missed {case}"),
                    Some(Ruin::BeyondBudget { relative_rms, .. }) => {
                        assert!(conversion.tolerance() < relative_rms, "{case}");
                        assert!(relative_rms <= error * (1.0 + 1e-9), "{relative_rms} for {case}");
                    }
                    Some(ruin) => assert_eq!(ruin, Ruin::FlushedToZero, "{case}"),
                }
                reports += usize::from(check.ruin().is_some());
            }
        }
        assert!(reports > 0, "{conversion:?} ruined nothing");
    }
}

#[test]
fn the_answer_does_not_depend_on_the_blocks_or_the_instruction_set() {
    let mut figures = 0;
    for conversion in CONVERSIONS {
        for (float, exponent) in [
            (Float::F32, -147),
            (Float::Bf16, -129),
            (Float::F32, -23),
            (Float::F16, -19),
            (Float::Bf16, -12),
        ] {
            let mut values = weights(2f64.powi(exponent));
            values[20 * WIDTH..21 * WIDTH].iter_mut().for_each(|value| *value *= 16.0);
            let expected = conversion.ruin(float, &values);
            figures += usize::from(matches!(expected, Some(Ruin::BeyondBudget { .. })));
            for isa in Isa::available() {
                for rows in [4, 12, 44] {
                    let found = conversion.tensor(isa, float, &values, rows).check.ruin();
                    assert_eq!(
                        found, expected,
                        "{conversion:?} of {float:?} at 2^{exponent}, by {rows} rows"
                    );
                }
            }
        }
    }
    assert!(figures >= 5, "only {figures} answers had a figure to compare");
}

#[test]
fn tiny_rows_among_ordinary_ones_ruin_nothing() {
    let mut values = weights(0.02);
    values[..40 * WIDTH].iter_mut().for_each(|value| *value *= 1e-9);
    for conversion in CONVERSIONS {
        assert_eq!(conversion.ruin(Float::Bf16, &values), None, "{conversion:?}");
        assert_eq!(conversion.ruin(Float::Bf16, &[0.0; WIDTH]), None, "{conversion:?}");
    }
}

#[test]
fn nf3_of_small_values_is_reported_although_one_group_is_ordinary() {
    let mut values = weights(1e-4);
    let ruin = NF3.ruin(Float::Bf16, &values).unwrap();
    assert!(ruin.to_string().ends_with("beyond the nf3 budget of 0.260"), "{ruin}");
    values[0] = 0.008;
    assert!(NF3.ruin(Float::Bf16, &values).is_some());
}

#[test]
fn a_value_that_rounds_up_to_infinity_is_reported() {
    let mut overflows = 0;
    for conversion in CONVERSIONS {
        if matches!(conversion, Conversion::Cast(_) | Conversion::Grouped(Grouped::Nf3(_))) {
            continue;
        }
        for float in Float::ALL {
            for share in [0.4, 0.7, 0.95, 1.0] {
                let mut values = weights(0.02);
                values[1000] = float.max() * share;
                // The affine encoder refuses a range that its largest code would overflow.
                if matches!(conversion, Conversion::Affine { .. }) && share == 1.0 {
                    continue;
                }
                let Outcome { check, decoded } = conversion.tensor(Isa::current(), float, &values, ROWS);
                let is_infinite = round(float, decoded[1000]).is_infinite();
                assert_eq!(
                    check.ruin() == Some(Ruin::Overflow),
                    is_infinite,
                    "{conversion:?} {float:?} {share}"
                );
                overflows += usize::from(is_infinite);
            }
        }
    }
    assert!(overflows > 0);
    assert_eq!(MXFP8.ruin(Float::F32, &[3.4e38; WIDTH]), Some(Ruin::Overflow));
}

#[test]
fn f64_values_below_the_range_of_f32_are_flushed() {
    let check = |value: f64| {
        let out = (value as f32).to_le_bytes();
        RuinCheck::cast_f64(Isa::current(), &value.to_le_bytes(), Float::F32, &out).ruin()
    };
    assert_eq!(check(1e-200), Some(Ruin::FlushedToZero));
    assert!(matches!(check(2e-45), Some(Ruin::BeyondBudget { .. })));
    assert_eq!(check(1e-30), None);
}

#[test]
fn decoding_to_a_narrow_type_can_flush_a_tensor() {
    let coded = Coded { number: Number::E4m3, packed: &[0x38; 8], runs: &[Run { values: 8, scale: 1e-9 }] };
    for (to, expected) in [(Float::F16, Some(Ruin::FlushedToZero)), (Float::Bf16, None)] {
        let mut out = [0; 16];
        decode(Isa::current(), coded, to, &mut out);
        assert_eq!(RuinCheck::decoded(Isa::current(), coded, to, &out).ruin(), expected);
    }
}

#[test]
fn decoding_tells_a_product_that_overflows_from_a_stored_infinity() {
    let findings = |number, code: u8, scale| {
        let runs = [Run { values: 3000, scale: 1.0 }, Run { values: 1, scale }];
        let packed = [&[0; 3000][..], &[code]].concat();
        decode(Isa::current(), Coded { number, packed: &packed, runs: &runs }, Float::F32, &mut [0; 4 * 3001])
    };
    let stored = Findings { not_finite: true, overflow: false };
    assert_eq!(findings(Number::E4m3, 0x78, 2f32.powi(120)), Findings { not_finite: false, overflow: true });
    assert_eq!(findings(Number::E4m3, 0x77, 2f32.powi(120)), Findings::default());
    assert_eq!(findings(Number::E4m3, 0x78, f32::INFINITY), stored);
    assert_eq!(findings(Number::E5m2, 0x7c, 1.0), stored);
}
