//! quanto's packed weights, which have a shift beside each scale, as lazy floats.

use std::ops::Range;

use ckptforge_codec::affine::Slab;
use ckptforge_codec::compare::Budget;
use ckptforge_codec::decode::{self, Run};
use ckptforge_codec::{Float, Isa};
use ckptforge_engine::layout::{self, Quantised};
use ckptforge_engine::{Dtype, Result, Spec, Tensor, Transform, limits};

use super::parts::read_scales;
use super::{Decoded, Decoder};
use crate::encode::{group_size, split_at_spans};
use crate::target::Target;

impl Decoder<'_> {
    pub(super) fn affine(
        &self,
        weight: &Quantised,
        target: Target,
        codes: Tensor,
        scales: Tensor,
    ) -> Result<Decoded, String> {
        let shifts = weight.tensor(2, self.checkpoint).clone();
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
