//! Checks the encoders and the decoder of the FP8, FP4 and NF3 formats against the CPU's.

use std::ops::Range;

use ckptforge_codec::decode::{self, Run};
use ckptforge_codec::grouped::{Grouped, Nf3Rule, PowerRule, nvfp4_global_scale};
use ckptforge_codec::integer::{Rows, Storage};
use ckptforge_codec::scaled::{self, Rule};
use ckptforge_codec::{Float, Isa, Number, power_of_two};
use ckptforge_engine::{Dtype, Result};

use super::data::{Sample, edge_cases, noise, tensor};
use super::outcome::{Disagreement, of_arrays, of_encodings};
use super::suite::Suite;
use crate::decode::{Coded, Global};
use crate::encode::Encoded;
use crate::types::Tiles;

const RULES: [Rule; 5] =
    [Rule::Quanto(Number::E4m3), Rule::CompressedTensors, Rule::Transformers, Rule::PowerOfTwo, Rule::Comfy];

/// A stack of matrices of `rows` by `width`, and its tiles.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub rows: usize,
    pub width: usize,
    pub tile: [usize; 2],
}

impl Shape {
    pub const fn new(rows: usize, width: usize, tile: [usize; 2]) -> Shape {
        Shape { rows, width, tile }
    }

    fn tiles(self) -> Tiles {
        match self.tile {
            [1, span] if self.width.is_multiple_of(span) => Tiles::spans(span as u64),
            tile => Tiles::blocks(self.rows as u64, self.width as u64, tile.map(|side| side as u64)),
        }
    }

    fn scale_count(self) -> usize {
        self.rows.div_ceil(self.tile[0]) * self.width.div_ceil(self.tile[1])
    }

    /// Finds the scale of each value by walking the rows, which is independent of the kernels' arithmetic.
    fn runs(self, scales: &[f32]) -> Vec<Run> {
        let [tall, wide] = self.tile;
        let mut runs = Vec::new();
        for matrix in scales.chunks(self.scale_count()) {
            let rows =
                matrix.chunks(self.width.div_ceil(wide)).flat_map(|band| std::iter::repeat_n(band, tall));
            for (along, scale) in rows.take(self.rows).flat_map(|band| band.iter().enumerate()) {
                runs.push(Run { values: wide.min(self.width - along * wide) as u32, scale: *scale });
            }
        }
        runs
    }
}

/// The format of a test weight, which is a stack of two matrices.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stored {
    pub number: Number,
    pub scales: Dtype,
    pub global: Global,
    pub has_zero_points: bool,
    pub shape: Shape,
}

impl Stored {
    pub const fn new(number: Number, scales: Dtype, shape: Shape) -> Stored {
        Stored { number, scales, global: Global::Times(1.0), has_zero_points: false, shape }
    }

    pub fn count(self) -> usize {
        2 * self.shape.rows * self.shape.width
    }
}

pub(super) fn grouped_formats(sample: &Sample) -> Vec<(&'static str, Grouped)> {
    let global = nvfp4_global_scale(sample.float.amax(Isa::current(), &sample.bytes).unwrap_or(1.0));
    let mut formats = vec![("nvfp4", Grouped::Nvfp4(global))];
    formats.extend([("nf3", Grouped::Nf3(Nf3Rule::Weighted)), ("nf3 absmax", Grouped::Nf3(Nf3Rule::Absmax))]);
    for rule in [PowerRule::Ceil, PowerRule::CompressedTensors, PowerRule::Floor] {
        formats.extend([("mxfp8", Grouped::Mxfp8(rule)), ("mxfp4", Grouped::Mxfp4(rule))]);
    }
    formats
}

/// Returns the bits of each value as an F32. All NaNs become one, since processors differ in which they produce.
fn comparable_bits(float: Float, bytes: &[u8]) -> Vec<u32> {
    let bits = |value: f32| if value.is_nan() { f32::NAN.to_bits() } else { value.to_bits() };
    float.load(bytes).into_iter().map(bits).collect()
}

impl Suite<'_> {
    pub fn scaled_edges(&mut self) -> Result<()> {
        let shapes = [
            ("fp8 by row", Shape::new(9, 264, [1, 264])),
            ("fp8 by row", Shape::new(41, 3, [1, 3])),
            ("fp8 by block", Shape::new(11, 291, [4, 128])),
            ("fp8 by tensor", Shape::new(1, 2051, [1, 2051])),
        ];
        for (float, (name, shape)) in
            Float::ALL.into_iter().flat_map(|float| shapes.map(|shape| (float, shape)))
        {
            for sample in edge_cases(float, shape.rows * shape.width, shape.width * shape.tile[0]) {
                RULES.into_iter().try_for_each(|rule| self.encode_scaled(name, &sample, rule, shape))?;
            }
        }
        Ok(())
    }

    pub fn encode_scaled(&mut self, name: &str, sample: &Sample, rule: Rule, shape: Shape) -> Result<()> {
        let Shape { width, tile, .. } = shape;
        let mut codes = vec![0; sample.count()];
        let scales =
            scaled::encode(Isa::current(), sample.float, rule, width, tile, &sample.bytes, &mut codes);
        let expected =
            scales.map(|scales| Encoded { codes, scales: Float::F32.store(&scales) }).map_err(Into::into);
        self.case(&format!("encode {name}"), format!("{sample}, {rule:?}"), |lane| {
            let values = sample.upload(lane)?;
            Ok(of_encodings(&lane.encode_scaled(values, rule, shape.tiles())?, &expected))
        })
    }

    pub fn grouped_edges(&mut self) -> Result<()> {
        for (float, groups) in Float::ALL.into_iter().flat_map(|float| [(float, 1), (float, 203)]) {
            for sample in edge_cases(float, 32 * groups, 32) {
                for (name, format) in grouped_formats(&sample) {
                    self.encode_grouped(name, &sample, format)?;
                }
            }
        }
        Ok(())
    }

    pub fn encode_grouped(&mut self, name: &str, sample: &Sample, format: Grouped) -> Result<()> {
        let mut codes = vec![0; sample.count() / 8 * format.number().bits()];
        let mut scales = vec![0; sample.count() / format.group()];
        let expected = format.encode(Isa::current(), sample.float, &sample.bytes, &mut codes, &mut scales);
        self.case(&format!("encode {name}"), format!("{sample}, {format:?}"), |lane| {
            let values = sample.upload(lane)?;
            let expected = expected.map(|()| Encoded { codes, scales });
            Ok(of_encodings(&lane.encode_grouped(values, format)?, &expected))
        })
    }

    pub fn decode_edges(&mut self) -> Result<()> {
        let groups = |group| Shape::new(37, 96, [1, group]);
        let nvfp4 =
            |global| ("nvfp4", Stored { global, ..Stored::new(Number::E2m1, Dtype::F8_E4M3, groups(16)) });
        let mut formats = vec![
            ("mxfp8", Stored::new(Number::E4m3, Dtype::U8, groups(32))),
            ("mxfp4", Stored::new(Number::E2m1, Dtype::U8, groups(32))),
            ("nf3", Stored::new(Number::Nf3, Dtype::F8_E4M3, groups(32))),
            nvfp4(Global::Times(0.003)),
            nvfp4(Global::Over(333.3)),
        ];
        for scales in [Dtype::BF16, Dtype::F16, Dtype::F32, Dtype::F8_E8M0] {
            let stored =
                |number, rows, width, tile| Stored::new(number, scales, Shape::new(rows, width, tile));
            formats.extend([
                ("fp8 by row", stored(Number::E4m3, 99, 41, [1, 41])),
                ("fp8 by block", stored(Number::E4m3, 11, 291, [4, 128])),
                ("fp8 by block", stored(Number::E4m3, 7, 75, [1, 32])),
                ("fp8 by tensor", stored(Number::E4m3, 1, 2051, [1, 2051])),
                ("e5m2", stored(Number::E5m2, 99, 41, [1, 41])),
                ("e4m3fnuz", stored(Number::E4m3Fnuz, 99, 41, [1, 41])),
                ("int8", stored(Number::Int8, 99, 41, [1, 41])),
                ("int4", stored(Number::Int4, 9, 192, [1, 64])),
                (
                    "asymmetric int4",
                    Stored { has_zero_points: true, ..stored(Number::Int4, 9, 192, [1, 32]) },
                ),
            ]);
        }
        for (name, stored) in formats {
            for float in Float::ALL {
                self.decode(name, stored, 0..stored.count(), float, true)?;
                self.decode(name, stored, 1000..stored.count() - 8, float, false)?;
            }
        }
        Ok(())
    }

    /// Decodes random bytes, so that every code meets scales of every size, NaN and infinity.
    pub fn decode(
        &mut self,
        name: &str,
        stored: Stored,
        values: Range<usize>,
        float: Float,
        with_ceilings: bool,
    ) -> Result<()> {
        let Stored { number, global, shape, .. } = stored;
        let codes = noise(stored.count() * number.bits() / 8);
        let bytes = noise(2 * shape.scale_count() * stored.scales.bitsize() / 8);
        let tiles = shape.tiles();
        let scales = tensor(stored.scales, &bytes);
        let mut widened = match (scales.spec().float(), stored.scales) {
            (Some(float), _) => float.load(&bytes),
            (None, Dtype::F8_E4M3) => decode::face_values(Isa::current(), Number::E4m3, &bytes),
            _ => bytes.into_iter().map(power_of_two).collect(),
        };
        widened.iter_mut().for_each(|scale| match global {
            Global::Times(global) => *scale *= global,
            Global::Over(global) => *scale /= global,
        });
        let runs = shape.runs(&widened);
        let mut expected = vec![0; stored.count() * float.size()];
        let mut ceilings = vec![0; stored.count() * 4];
        decode::decode(
            Isa::current(),
            decode::Coded { number, packed: &codes, runs: &runs },
            float,
            &mut expected,
        );
        decode::spread(Isa::current(), &runs, number.max(), &mut ceilings);
        let zero_points: Vec<u8> =
            noise(widened.len()).iter().map(|byte| (byte % 16).wrapping_sub(8)).collect();
        if stored.has_zero_points {
            let rows = Rows {
                storage: Storage::Offset { bits: 4 },
                packed: &codes,
                row_bytes: shape.width / 2,
                width: shape.width,
                group: shape.tile[1],
                column_groups: None,
                scales: &widened,
                zero_points: Some(&decode::face_values(Isa::current(), Number::Int8, &zero_points)),
                biases: None,
                factor: 1.0,
            };
            rows.decode(Isa::current(), float, &mut expected);
        }
        let zero_points = stored.has_zero_points.then(|| tensor(Dtype::I8, &zero_points));

        let coded = Coded { number, codes: tensor(Dtype::U8, &codes), scales, zero_points, tiles, global };
        self.case(&format!("decode {name}"), format!("{values:?} of {stored:?}, to {float:?}"), |lane| {
            let range = values.start as u64..values.end as u64;
            let (found, found_ceilings) = lane.decode(&coded, &range, float, with_ceilings)?;
            let mut compare = |name, buffer, float: Float, all: &[u8]| -> Result<Disagreement> {
                let expected = &all[values.start * float.size()..values.end * float.size()];
                let found = lane.download(buffer)?;
                Ok(of_arrays(name, &comparable_bits(float, &found), &comparable_bits(float, expected)))
            };
            match (compare("F32 bits of values", found.buffer, float, &expected)?, found_ceilings) {
                (None, Some(found)) => compare("F32 bits of ceilings", found, Float::F32, &ceilings),
                (disagreement, _) => Ok(disagreement),
            }
        })
    }
}
