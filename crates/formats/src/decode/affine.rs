//! quanto's packed weights, which have a shift beside each scale, as lazy floats.

use std::ops::Range;

use ckptforge_codec::affine::Slab;
use ckptforge_codec::compare::Budget;
use ckptforge_codec::decode::{self, Run};
use ckptforge_codec::ruin::RuinCheck;
use ckptforge_codec::{Float, Isa};
use ckptforge_engine::{Buffer, Dtype, Prepared, Result, Spec, Transform, limits};

use super::coded::read_scales;
use super::decoded::Decoded;
use super::error::Undecodable;
use super::output::Output;
use crate::encode::{GROUP_SIZES, group_size};
use crate::layout::Purpose;
use crate::spans::split_at_spans;
use crate::weight::Quantized;

/// Grouping flattens a weight, and quanto keeps no record of its shape. `shape_of` gives the shape from
/// elsewhere, for so many values.
pub(super) fn decode(
    weight: &Quantized,
    bits: u32,
    output: Output,
    shape_of: impl FnOnce(u64) -> Option<Vec<usize>>,
) -> Result<Decoded, Undecodable> {
    let codes = &weight.codes().spec;
    let scales = &weight.scales().spec;
    let shifts = weight.piece(Purpose::Shifts).filter(|shifts| shifts.spec == *scales);
    let (float, shifts) = scales.float().zip(shifts).ok_or(Undecodable::Shifts)?;
    let groups = scales.values();
    // quanto takes a lone row by its columns, so each value is its own group.
    let is_by_columns = scales.shape == codes.shape && codes.shape[0] == 1;
    let stored_rows = if is_by_columns { groups } else { codes.shape[0] as u64 };
    if !is_by_columns && stored_rows != groups.div_ceil(8 / u64::from(bits)) {
        return Err(Undecodable::Mismatch);
    }
    let group = (codes.values() / stored_rows) as usize;
    limits::ROW_VALUES.check(group).map_err(Undecodable::TooWide)?;
    let shape = if is_by_columns {
        codes.shape.clone()
    } else if codes.shape.len() != 2 || !GROUP_SIZES.contains(&group) {
        [&[groups as usize], &codes.shape[1..]].concat()
    } else {
        let values = groups * group as u64;
        shape_of(values)
            .filter(|shape| has_groups_of(group, shape, values))
            .ok_or(Undecodable::UnknownShape)?
    };

    let slab = Slab { float, bits, group, index: 0 };
    let inputs = vec![weight.codes().clone(), weight.scales().clone(), shifts.clone()];
    let values = output.tensor(Values { output: output.clone(), slab, stored_rows }, inputs, &shape, group);
    let ceilings = Output { float: Float::F32, ..output }.tensor(
        Ranges(slab),
        vec![weight.scales().clone()],
        &shape,
        group,
    );
    let budget = if bits == 4 { Budget::QINT4 } else { Budget::QINT2 };
    Ok(Decoded {
        values,
        ceilings,
        budget,
        floor: float.least() * 16.0,
        clips: false,
        coded: None,
        unviewed: None,
    })
}

/// Whether `shape` has so many values, and quanto would cut its rows into groups of that size.
fn has_groups_of(group: usize, shape: &[usize], values: u64) -> bool {
    if shape.is_empty() || Spec::new(Dtype::U8, shape).values() != values {
        return false;
    }
    let width = values as usize / shape[0];
    group_size(width).unwrap_or(width) == group
}

/// Decodes one group for each unit.
struct Values {
    output: Output,
    slab: Slab,
    stored_rows: u64,
}

impl Transform for Values {
    fn run(&self, inputs: &[Prepared], groups: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let [codes, scales, shifts] = inputs else { unreachable!("three inputs") };
        let group = self.slab.group;
        let total = scales.spec().values() * group as u64;
        let scales = read_scales(scales, groups.clone())?;
        let shifts = read_scales(shifts, groups.clone())?;
        let mut values = Buffer::new(4 * group * scales.len());
        for (index, span) in split_at_spans(groups.clone(), self.stored_rows) {
            let first = (groups.start + span.start as u64) % self.stored_rows * group as u64;
            let packed = codes.read(first..first + (span.len() * group) as u64)?;
            let out = &mut values[4 * group * span.start..4 * group * span.end];
            let slab = Slab { index: index as u32, ..self.slab };
            slab.decode(Isa::current(), &packed, &scales[span.clone()], &shifts[span], out);
        }
        let float = self.output.float;
        self.output.check(decode::cast(Isa::current(), Float::F32, &values, float, outputs[0]))?;
        self.output.report(total, RuinCheck::cast(Isa::current(), Float::F32, &values, float, outputs[0]));
        Ok(())
    }
}

/// Gives each value the range that its group's codes span.
struct Ranges(Slab);

impl Transform for Ranges {
    fn run(&self, inputs: &[Prepared], groups: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let scales = read_scales(&inputs[0], groups)?;
        let runs: Vec<Run> =
            scales.into_iter().map(|scale| Run { values: self.0.group as u32, scale }).collect();
        decode::spread(Isa::current(), &runs, ((1 << self.0.bits) - 1) as f32, outputs[0]);
        Ok(())
    }
}
