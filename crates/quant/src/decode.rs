//! Any layout's weight as lazy floats.

use std::ops::Range;

use ckptforge_codec::affine::Slab;
use ckptforge_codec::compare::Budget;
use ckptforge_codec::decode::{self, Findings, Run};
use ckptforge_codec::{Float, Isa, Number};
use ckptforge_engine::layout::{self, Code, Family, Quantised, Tile};
use ckptforge_engine::shapes::{Deducer, Shapes};
use ckptforge_engine::{
    Checkpoint, Dtype, Error, Remarks, Result, Spec, Tensor, Transform, Units, dtype_of, limits,
};

use crate::encode::{group_size, split_at_spans};
use crate::error::QuantError;
use crate::parts::{Grid, Parts, read_scales};

pub(crate) const BYTE_CODES: [(Dtype, Number); 4] = [
    (Dtype::F8_E4M3, Number::E4m3),
    (Dtype::F8_E5M2, Number::E5m2),
    (Dtype::F8_E4M3FNUZ, Number::E4m3Fnuz),
    (Dtype::I8, Number::Int8),
];

/// A weight's values, and what to judge them by.
pub struct Decoded {
    pub values: Tensor,
    /// In F32, the largest that each value's scale can reach.
    pub ceilings: Tensor,
    pub budget: Budget,
    /// What the smallest scale loses.
    pub floor: f32,
    /// Whether a value beyond its ceiling is clipped to it.
    pub clips: bool,
    /// What stores it, unless it has shifts too.
    pub parts: Option<Parts>,
}

/// Decodes the weights of one checkpoint.
pub struct Decoder<'a> {
    checkpoint: &'a Checkpoint,
    /// Shapes from elsewhere, for codes that do not tell theirs.
    shapes: Shapes,
    deducer: Option<Deducer<'a>>,
    remarks: Remarks,
}

/// Where decoded values go, and who hears of trouble.
#[derive(Clone)]
pub(crate) struct Target {
    pub name: String,
    pub float: Float,
    pub remarks: Remarks,
}

impl Target {
    pub fn check(&self, findings: Findings) -> Result<()> {
        if findings.not_finite {
            self.remarks.add("NaN or infinity in the source is still there in", &self.name);
        }
        if findings.overflow {
            Err(Error::rejected(QuantError::Overflow {
                name: self.name.clone(),
                dtype: dtype_of(self.float),
            }))
        } else {
            Ok(())
        }
    }

    /// A tensor of this type that `transform` makes `unit` values at a time.
    pub fn tensor(&self, transform: impl Transform + 'static, shape: &[usize], unit: usize) -> Tensor {
        let (spec, unit_bytes) = (Spec::new(dtype_of(self.float), shape), (unit * self.float.size()) as u64);
        let [tensor] = Tensor::computed(
            transform,
            Units { count: spec.values() / unit as u64, cost: unit_bytes },
            [(spec, unit_bytes)],
        );
        tensor
    }
}

impl<'a> Decoder<'a> {
    pub fn new(
        checkpoint: &'a Checkpoint,
        weights: &[Quantised],
        shapes: Shapes,
        remarks: Remarks,
    ) -> Decoder<'a> {
        let needs_shapes = weights.iter().any(|weight| *weight.layout == layout::QUANTO_PACKED);
        let deducer = needs_shapes
            .then(|| Deducer::new(checkpoint, weights.iter().map(|weight| weight.name.clone()).collect()));
        Decoder { checkpoint, shapes, deducer, remarks }
    }

    /// The weight in `float`, or why it cannot be read.
    pub fn decode(&self, weight: &Quantised, float: Float) -> Result<Decoded, String> {
        let target = Target { name: weight.name.clone(), float, remarks: self.remarks.clone() };
        let [codes, scales] = [0, 1].map(|part| self.checkpoint.tensors[&weight.parts[part].1].clone());
        if codes.spec.values() == 0 || scales.spec.values() == 0 {
            return Err("it is empty".into());
        }
        let number = match weight.layout.code {
            Code::Opaque if weight.layout.family == Family::Quanto => {
                return self.affine(weight, target, codes, scales);
            }
            Code::Opaque => return Err(format!("ckptforge does not read {}", weight.layout.name)),
            Code::Byte => number_of(codes.spec.dtype)?,
            Code::Fp4 => Number::E2m1,
            Code::Nf3 => Number::Nf3,
        };
        let least_scale = scales
            .spec
            .float()
            .map_or(if number == Number::Nf3 { Number::E4m3.decode(1) } else { 0.0 }, Float::least);
        let global = (weight.layout.tile == Tile::Group(16))
            .then(|| self.checkpoint.tensors[&weight.parts[2].1].clone());
        if global.as_ref().is_some_and(|global| global.spec.values() != 1) {
            return Err("its global scale is not one number".into());
        }
        let grid = self.grid(weight, &scales.spec)?;
        let parts = Parts {
            number,
            codes: codes.clone(),
            scales: scales.clone(),
            grid,
            global: global.clone(),
            global_divides: weight.layout.family == Family::CompressedTensors,
        };
        let scaled =
            Scaled { target, number, codes: Some(codes), scales, grid, global, family: weight.layout.family };
        let ceilings = Scaled {
            codes: None,
            target: Target { float: Float::F32, ..scaled.target.clone() },
            ..scaled.clone()
        };
        let [values, ceilings] = [scaled, ceilings].map(|scaled| {
            scaled.target.clone().tensor(scaled, &weight.shape, weight.layout.code.packing().0)
        });
        Ok(Decoded {
            values,
            ceilings,
            budget: Budget::of_number(number),
            floor: least_scale * number.max(),
            clips: true,
            parts: Some(parts),
        })
    }

    fn grid(&self, weight: &Quantised, scales: &Spec) -> Result<Grid, String> {
        let values = Spec::new(Dtype::U8, weight.shape.clone()).values();
        let (Tile::Block, 2.., Some((stack, &[rows, width]))) =
            (weight.layout.tile, scales.values(), weight.shape.split_last_chunk())
        else {
            return Ok(Grid::Span(values / scales.values()));
        };
        // The scales' shape does not give the block's: 192 rows have two of 128 or two of 96.
        let stated = layout::block_size(&self.checkpoint.config);
        let fits = |block: &[usize; 2]| {
            scales.shape == [stack, &[rows.div_ceil(block[0]), width.div_ceil(block[1])]].concat()
        };
        let block = [stated, [1, 32]].into_iter().find(fits);
        let block = block.ok_or_else(|| {
            format!("its scales do not fit blocks of {stated:?}, and no config gives another size")
        })?;
        limits::ROW_VALUES
            .check(width.div_ceil(block[1]))
            .map_err(|limit| format!("its scales have {limit}"))?;
        Ok(Grid::Blocks { rows: rows as u64, width: width as u64, block: block.map(|size| size as u64) })
    }

    fn affine(
        &self,
        weight: &Quantised,
        target: Target,
        codes: Tensor,
        scales: Tensor,
    ) -> Result<Decoded, String> {
        let shifts = self.checkpoint.tensors[&weight.parts[2].1].clone();
        let float = scales
            .spec
            .float()
            .filter(|_| shifts.spec == scales.spec)
            .ok_or("its shifts are not floats like its scales")?;
        let (bits, budget) = if layout::quanto_qtype(weight, self.checkpoint) == "qint4" {
            (4, Budget::QINT4)
        } else {
            (2, Budget::QINT2)
        };
        let groups = scales.spec.values();
        let is_by_columns = scales.spec.shape == codes.spec.shape && codes.spec.shape[0] == 1;
        let stored_rows = if is_by_columns { groups } else { codes.spec.shape[0] as u64 };
        if !is_by_columns && stored_rows != groups.div_ceil(8 / u64::from(bits)) {
            return Err("its codes and its scales do not fit each other".into());
        }
        let group = (codes.spec.values() / stored_rows) as usize;
        limits::ROW_VALUES.check(group).map_err(|limit| format!("it has {limit}"))?;
        let shape = if is_by_columns {
            codes.spec.shape.clone()
        } else {
            self.affine_shape(weight, &codes.spec, groups as usize, group)?
        };
        let affine = Affine {
            target,
            slab: Slab { float, bits, group, index: 0 },
            codes: Some(codes),
            scales,
            shifts,
            stored_rows,
        };
        let ceilings = Affine {
            codes: None,
            target: Target { float: Float::F32, ..affine.target.clone() },
            ..affine.clone()
        };
        let [values, ceilings] =
            [affine, ceilings].map(|affine| affine.target.clone().tensor(affine, &shape, group));
        Ok(Decoded { values, ceilings, budget, floor: float.least() * 16.0, clips: false, parts: None })
    }

    /// Grouping flattens a weight, and quanto keeps no record of its shape.
    fn affine_shape(
        &self,
        weight: &Quantised,
        codes: &Spec,
        groups: usize,
        group: usize,
    ) -> Result<Vec<usize>, String> {
        if codes.shape.len() != 2 || ![128, 96, 64, 32].contains(&group) {
            return Ok([&[groups], &codes.shape[1..]].concat());
        }
        let values = groups * group;
        let recorded = self.checkpoint.quanto_map.get(weight.module()).and_then(|entry| entry.shape.clone());
        let deduced = || {
            Some(self.deducer.as_ref()?.shape(&weight.name, values as u64)?.0)
                .filter(|_| !weight.name.contains("conv"))
        };
        let fits = |shape: &Vec<usize>| {
            Spec::new(Dtype::U8, shape.clone()).values() == values as u64
                && shape
                    .first()
                    .is_some_and(|rows| group_size(values / rows).unwrap_or(values / rows) == group)
        };
        let shape = recorded.or_else(|| self.shapes.get(&weight.name).cloned()).or_else(deduced);
        shape.filter(fits).ok_or_else(|| {
            "quanto does not store the shape of a packed weight; give the original model by --shapes".into()
        })
    }
}

/// FP8 that was cast with no scale.
pub(crate) fn unscaled(codes: &Tensor, target: Target) -> Result<Tensor, String> {
    let (number, grid) = (number_of(codes.spec.dtype)?, Grid::Span(codes.spec.values().max(1)));
    let scales = Tensor::inline(Spec::new(Dtype::F32, []), 1f32.to_le_bytes());
    let scaled = Scaled {
        target: target.clone(),
        number,
        codes: Some(codes.clone()),
        scales,
        grid,
        global: None,
        family: Family::Foreign,
    };
    Ok(target.tensor(scaled, &codes.spec.shape, 1))
}

fn number_of(dtype: Dtype) -> Result<Number, String> {
    BYTE_CODES
        .iter()
        .find(|(known, _)| *known == dtype)
        .map(|(_, number)| *number)
        .ok_or_else(|| format!("ckptforge does not read {dtype}"))
}

#[derive(Clone)]
struct Scaled {
    target: Target,
    number: Number,
    /// Without them, the output is the ceilings.
    codes: Option<Tensor>,
    scales: Tensor,
    grid: Grid,
    global: Option<Tensor>,
    family: Family,
}

impl Scaled {
    fn runs(&self, values: Range<u64>) -> Result<Vec<Run>> {
        let run = |part: Range<usize>, scale: f32| Run { values: part.len() as u32, scale };
        let mut runs: Vec<Run> = match self.grid {
            Grid::Span(span) => {
                let scales = read_scales(&self.scales, values.start / span..values.end.div_ceil(span))?;
                split_at_spans(values, span).zip(scales).map(|((_, part), scale)| run(part, scale)).collect()
            }
            Grid::Blocks { rows, width, block } => {
                let across = width.div_ceil(block[1]);
                let first_of =
                    |row: u64| (row / rows * rows.div_ceil(block[0]) + row % rows / block[0]) * across;
                let first = first_of(values.start / width);
                let scales = read_scales(&self.scales, first..first_of((values.end - 1) / width) + across)?;
                let row_runs = |(row, part): (usize, Range<usize>)| {
                    let (column, scales) = (
                        (values.start + part.start as u64) % width,
                        &scales[(first_of(row as u64) - first) as usize..],
                    );
                    split_at_spans(column..column + part.len() as u64, block[1])
                        .map(move |(index, part)| run(part, scales[index]))
                };
                split_at_spans(values.clone(), width).flat_map(row_runs).collect()
            }
        };
        let global = self.global.as_ref().map(|global| read_scales(global, 0..1)).transpose()?;
        match (global.as_deref(), self.family) {
            (Some([global]), Family::CompressedTensors) => {
                runs.iter_mut().for_each(|run| run.scale /= global)
            }
            (Some([global]), _) => runs.iter_mut().for_each(|run| run.scale *= global),
            // ComfyUI computes in the output's type.
            (_, Family::Comfy) => {
                runs.iter_mut().for_each(|run| run.scale = self.target.float.round(run.scale))
            }
            _ => {}
        }
        Ok(runs)
    }
}

impl Transform for Scaled {
    fn inputs(&self) -> Vec<&Tensor> {
        self.codes.iter().chain([&self.scales]).chain(&self.global).collect()
    }

    fn run(&self, units: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let (count, bits) = ((outputs[0].len() / self.target.float.size()) as u64, self.number.bits() as u64);
        let first = units.start * (count / (units.end - units.start));
        let runs = self.runs(first..first + count)?;
        let Some(codes) = &self.codes else {
            decode::spread(Isa::current(), &runs, self.number.max(), outputs[0]);
            return Ok(());
        };
        let codes = codes.read(first * bits / 8..(first + count) * bits / 8)?;
        self.target.check(decode::decode(
            Isa::current(),
            self.number,
            &codes,
            &runs,
            self.target.float,
            outputs[0],
        ))
    }
}

/// Its units are groups.
#[derive(Clone)]
struct Affine {
    target: Target,
    slab: Slab,
    /// Without them, the output is each group's range.
    codes: Option<Tensor>,
    scales: Tensor,
    shifts: Tensor,
    stored_rows: u64,
}

impl Transform for Affine {
    fn inputs(&self) -> Vec<&Tensor> {
        self.codes.iter().chain([&self.scales, &self.shifts]).collect()
    }

    fn run(&self, groups: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let (scales, group) = (read_scales(&self.scales, groups.clone())?, self.slab.group);
        let Some(codes) = &self.codes else {
            let runs: Vec<Run> =
                scales.into_iter().map(|scale| Run { values: group as u32, scale }).collect();
            decode::spread(Isa::current(), &runs, ((1 << self.slab.bits) - 1) as f32, outputs[0]);
            return Ok(());
        };
        let (shifts, mut values) = (
            read_scales(&self.shifts, groups.clone())?,
            ckptforge_engine::Buffer::new(4 * group * scales.len()),
        );
        for (index, part) in split_at_spans(groups.clone(), self.stored_rows) {
            let first = (groups.start + part.start as u64) % self.stored_rows * group as u64;
            let packed = codes.read(first..first + (part.len() * group) as u64)?;
            let out = &mut values[4 * group * part.start..4 * group * part.end];
            Slab { index: index as u32, ..self.slab }.decode(
                Isa::current(),
                &packed,
                &scales[part.clone()],
                &shifts[part],
                out,
            );
        }
        self.target.check(decode::cast(Isa::current(), Float::F32, &values, self.target.float, outputs[0]))
    }
}
