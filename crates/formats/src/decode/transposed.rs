//! A faster way to the values of a stack of MXFP4 whose matrices are transposed, as gpt-oss's are.
//!
//! The codes are brought into the result's order, since they are a quarter of its size. Each group's values are then
//! transposed within the cache.

use std::ops::Range;

use ckptforge_codec::decode::{Coded, Run};
use ckptforge_codec::{Isa, Number, power_of_two, transpose};
use ckptforge_engine::{Prepared, Result, Tensor, Transform};

use super::canonical::{Canonical, Form};
use super::coded::Grid;
use super::output::Output;
use super::scaled::decode_block;
use crate::layout::EXPONENT;
use crate::spans::split_at_spans;

const GROUP: usize = 32;

/// Each block reads all the codes of its matrix, so a larger one goes the general way. So does the encoder, which holds them.
pub(crate) const MAX_MATRIX_VALUES: usize = 1 << 25;

/// The values as [`View::Transposed`](super::View::Transposed) gives them, if `weight` is such a stack.
pub(super) fn decode(weight: &Canonical, output: Output) -> Option<Tensor> {
    let (Form::Scaled { arithmetic, global: None }, &[count, rows, width]) =
        (&weight.form, &weight.shape[..])
    else {
        return None;
    };
    let is_mxfp4 = arithmetic.number == Number::E2m1
        && arithmetic.grid == Grid::Span(GROUP as u64)
        && EXPONENT.contains(&weight.scales.spec.dtype);
    if !is_mxfp4
        || !rows.is_multiple_of(GROUP)
        || !width.is_multiple_of(GROUP)
        || rows * width > MAX_MATRIX_VALUES
    {
        return None;
    }
    let bands = Bands { output: output.clone(), rows, groups: width / GROUP };
    Some(output.tensor(
        bands,
        vec![weight.codes.clone(), weight.scales.clone()],
        &[count, width, rows],
        GROUP * rows,
    ))
}

/// A unit is one group of every row of a matrix, which is 32 rows of the result.
struct Bands {
    output: Output,
    rows: usize,
    /// In each row.
    groups: usize,
}

impl Bands {
    /// The cells of `groups` in a matrix of `tensor`, group after group.
    fn gather<const CELL: usize>(
        &self,
        tensor: &Prepared,
        matrix: usize,
        groups: Range<usize>,
    ) -> Result<Vec<[u8; CELL]>> {
        let mut cells = vec![[0; CELL]; groups.len() * self.rows];
        let row_bytes = self.groups * CELL;
        let step = (GROUP * ((1 << 13) / row_bytes).max(1)).min(self.rows);
        for first in (0..self.rows).step_by(step) {
            let start = (matrix * self.rows + first) * row_bytes;
            let count = step.min(self.rows - first);
            let bytes = tensor.read(start as u64..(start + count * row_bytes) as u64)?;
            for (group, cells) in groups.clone().zip(cells.chunks_mut(self.rows)) {
                for (cell, row) in cells[first..].iter_mut().zip(bytes.as_chunks().0.chunks(self.groups)) {
                    *cell = row[group];
                }
            }
        }
        Ok(cells)
    }
}

impl Transform for Bands {
    fn block_factor(&self) -> u64 {
        32
    }

    fn run(&self, inputs: &[Prepared], units: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        /// The rows that are decoded together.
        const PIECE: usize = 512;
        let size = self.output.float.size();
        let total = 2 * inputs[0].spec().bytes();
        let mut bands = outputs[0].chunks_mut(GROUP * self.rows * size);
        let mut values = vec![0; PIECE * GROUP * size];
        for (matrix, part) in split_at_spans(units.clone(), self.groups as u64) {
            let first = (units.start as usize + part.start) % self.groups;
            let codes = self.gather::<{ GROUP / 2 }>(&inputs[0], matrix, first..first + part.len())?;
            let scales = self.gather::<1>(&inputs[1], matrix, first..first + part.len())?;
            for ((codes, scales), band) in
                codes.chunks(self.rows).zip(scales.chunks(self.rows)).zip(&mut bands)
            {
                for (index, (codes, scales)) in codes.chunks(PIECE).zip(scales.chunks(PIECE)).enumerate() {
                    let runs: Vec<Run> = scales
                        .iter()
                        .map(|[byte]| Run { values: GROUP as u32, scale: power_of_two(*byte) })
                        .collect();
                    let values = &mut values[..codes.len() * GROUP * size];
                    decode_block(
                        &self.output,
                        Coded { number: Number::E2m1, packed: codes.as_flattened(), runs: &runs },
                        total,
                        values,
                    )?;
                    let to = (&mut band[index * PIECE * size..], self.rows * size);
                    transpose::tiles(Isa::current(), size, [codes.len(), GROUP], (values, GROUP * size), to);
                }
            }
        }
        Ok(())
    }
}
