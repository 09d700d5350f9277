//! Integers with a scale for each group of a row, as lazy floats.

use std::ops::Range;

use ckptforge_codec::compare::Budget;
use ckptforge_codec::decode::{self, Run};
use ckptforge_codec::integer::{Rows, Storage};
use ckptforge_codec::{Float, Isa, Number};
use ckptforge_engine::{Dtype, Error, Prepared, Result, Spec, Tensor, Transform, limits};

use super::canonical::{Canonical, Integers};
use super::coded::{Arithmetic, Coded, Grid, read_scales};
use super::decoded::Decoded;
use super::error::Undecodable;
use super::output::Output;
use crate::error::FormatError;
use crate::layout::ScaleUse;
use crate::spans::split_at_spans;

pub(super) fn decode(
    weight: &Canonical,
    integers: &Integers,
    output: Output,
) -> Result<Decoded, Undecodable> {
    let Canonical { shape, codes, scales, .. } = weight;
    let geometry = Geometry::of(weight, integers)?;
    let others = [&integers.zero_points, &integers.biases, &integers.column_groups];
    let inputs: Vec<Tensor> =
        [codes, scales].into_iter().chain(others.into_iter().flatten()).cloned().collect();
    let make = |output: Output, is_ceiling| {
        let transform = Values { output: output.clone(), geometry, integers: integers.clone(), is_ceiling };
        output.tensor(transform, inputs.clone(), shape, geometry.width)
    };
    let is_symmetric = integers.zero_points.is_none() && integers.biases.is_none();
    let least_scale = scales.spec.float().map_or(0.0, Float::least);
    Ok(Decoded {
        values: make(output.clone(), false),
        ceilings: make(Output { float: Float::F32, ..output }, true),
        budget: Budget::of_integers(integers.bits, is_symmetric),
        floor: least_scale * (1 << integers.bits) as f32,
        clips: is_symmetric,
        coded: as_coded(weight, integers, geometry),
        unviewed: None,
    })
}

/// INT4 in whole groups is a number type like any other, which the GPU decodes too.
fn as_coded(weight: &Canonical, integers: &Integers, geometry: Geometry) -> Option<Coded> {
    let is_regular = integers.storage == Storage::Offset { bits: 4 }
        && integers.column_groups.is_none()
        && geometry.width == 2 * geometry.row_bytes
        && geometry.width.is_multiple_of(integers.group)
        && geometry.rows_per_scale == 1;
    let grid = Grid::Span(integers.group as u64);
    is_regular.then(|| Coded {
        arithmetic: Arithmetic { number: Number::Int4, grid, scale_use: ScaleUse::Multiply },
        tensors: vec![weight.codes.clone(), weight.scales.clone()],
        zero_points: integers.zero_points.clone(),
    })
}

#[derive(Clone, Copy)]
struct Geometry {
    width: usize,
    row_bytes: usize,
    /// The groups in a row.
    across: usize,
    /// More than 1 if a whole matrix has one scale.
    rows_per_scale: u64,
    /// The rows that share a list of column groups.
    rows_per_order: u64,
}

impl Geometry {
    /// Checks that every tensor covers the weight, which the decoding loop relies on.
    fn of(weight: &Canonical, integers: &Integers) -> Result<Geometry, Undecodable> {
        let width = weight.shape.last().copied().unwrap_or(1);
        limits::ROW_VALUES.check(width).map_err(Undecodable::TooWide)?;
        let divide = |all: u64, parts: u64| {
            all.checked_div(parts).filter(|each| each * parts == all && all > 0).ok_or(Undecodable::Mismatch)
        };
        let rows = divide(Spec::new(Dtype::U8, weight.shape.clone()).values(), width as u64)?;
        let across = width.div_ceil(integers.group.max(1));
        let scales = weight.scales.spec.values();
        let orders = integers.column_groups.as_ref().map(|groups| divide(groups.spec.values(), width as u64));
        let geometry = Geometry {
            width,
            row_bytes: divide(weight.codes.spec.bytes(), rows)? as usize,
            across,
            rows_per_scale: divide(rows, divide(scales, across as u64)?)?,
            rows_per_order: divide(rows, orders.transpose()?.unwrap_or(1))?,
        };
        let fits = |tensor: &Option<Tensor>, has_dtype: fn(&Spec) -> bool| {
            tensor.iter().all(|tensor| tensor.spec.values() == scales && has_dtype(&tensor.spec))
        };
        let is_sound = 8 * geometry.row_bytes >= width * integers.storage.bits() as usize
            && (geometry.rows_per_scale == 1 || across == 1)
            && fits(&integers.zero_points, |spec| spec.dtype == Dtype::I8)
            && fits(&integers.biases, |spec| spec.float().is_some())
            && integers.column_groups.iter().all(|groups| groups.spec.dtype == Dtype::I32);
        if is_sound { Ok(geometry) } else { Err(Undecodable::Mismatch) }
    }
}

/// Decodes one row for each unit.
struct Values {
    output: Output,
    geometry: Geometry,
    integers: Integers,
    /// Whether to write each value's ceiling in its place.
    is_ceiling: bool,
}

impl Transform for Values {
    fn run(&self, inputs: &[Prepared], all: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let Geometry { width, row_bytes, rows_per_order, .. } = self.geometry;
        let Integers { storage, group, factor, .. } = self.integers;
        let mut others = inputs[2..].iter();
        let [zero_points, biases, column_groups] =
            [&self.integers.zero_points, &self.integers.biases, &self.integers.column_groups]
                .map(|tensor| tensor.as_ref().and_then(|_| others.next()));
        let out_bytes = width * self.output.float.size();
        for (matrix, part) in split_at_spans(all.clone(), rows_per_order) {
            let rows = all.start + part.start as u64..all.start + part.end as u64;
            let out = &mut outputs[0][part.start * out_bytes..part.end * out_bytes];
            let scales = self.for_rows(&inputs[1], &rows)?;
            let order = column_groups.map(|groups| self.order(groups, matrix as u64)).transpose()?.flatten();
            if self.is_ceiling {
                self.write_ceilings(&scales, order.as_deref(), out);
                continue;
            }
            let zero_points = zero_points.map(|tensor| self.for_rows(tensor, &rows)).transpose()?;
            let biases = biases.map(|tensor| self.for_rows(tensor, &rows)).transpose()?;
            let rows = Rows {
                storage,
                packed: &inputs[0].read(rows.start * row_bytes as u64..rows.end * row_bytes as u64)?,
                row_bytes,
                width,
                group,
                column_groups: order.as_deref(),
                scales: &scales,
                zero_points: zero_points.as_deref(),
                biases: biases.as_deref(),
                factor,
            };
            self.output.check(rows.decode(Isa::current(), self.output.float, out))?;
        }
        Ok(())
    }
}

impl Values {
    /// The entry of `tensor` for each group of `rows`.
    fn for_rows(&self, tensor: &Prepared, rows: &Range<u64>) -> Result<Vec<f32>> {
        let Geometry { across, rows_per_scale, .. } = self.geometry;
        if rows_per_scale == 1 {
            return read_scales(tensor, rows.start * across as u64..rows.end * across as u64);
        }
        let first = rows.start / rows_per_scale;
        let shared = read_scales(tensor, first..rows.end.div_ceil(rows_per_scale))?;
        Ok(rows.clone().map(|row| shared[(row / rows_per_scale - first) as usize]).collect())
    }

    /// The group of each column of a matrix, or `None` if its groups are runs of neighbours after all.
    fn order(&self, groups: &Prepared, matrix: u64) -> Result<Option<Vec<u32>>> {
        let width = self.geometry.width as u64;
        let bytes = groups.read_values(matrix * width..(matrix + 1) * width)?;
        let order: Vec<u32> = bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect();
        let is_in_runs =
            (0..).zip(order.chunks(self.integers.group)).all(|(own, run)| run.iter().all(|of| *of == own));
        // compressed-tensors fills the list with -1 until it has an order.
        if is_in_runs || order.iter().all(|group| *group == u32::MAX) {
            return Ok(None);
        }
        if order.iter().any(|group| *group as usize >= self.geometry.across) {
            let why = "its g_idx names a group that has no scale";
            return Err(Error::rejected(FormatError::Damaged { name: self.output.name.to_string(), why }));
        }
        Ok(Some(order))
    }

    fn write_ceilings(&self, scales: &[f32], order: Option<&[u32]>, out: &mut [u8]) {
        let Geometry { width, across, .. } = self.geometry;
        let group = self.integers.group;
        let mut runs = Vec::new();
        for row in scales.chunks(across) {
            let run = |values: usize, group: usize| Run { values: values as u32, scale: row[group].abs() };
            match order {
                Some(order) => runs.extend(order.iter().map(|of| run(1, *of as usize))),
                None => runs.extend((0..across).map(|index| run(group.min(width - index * group), index))),
            }
        }
        decode::spread(
            Isa::current(),
            &runs,
            (1 << (self.integers.bits - 1)) as f32 * self.integers.factor,
            out,
        );
    }
}
