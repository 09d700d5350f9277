//! One of the two thin matrices of a product, as a view of an adapter's tensor.

use std::ops::Range;

use ckptforge_engine::{Prepared, Result};
use ndarray::Array2;

use super::values::{Floats, Named};

/// The most values that are read at a time from a factor whose values lie apart.
const READ_VALUES: usize = 1 << 16;

/// The value at `(row, column)` is the tensor's at `start + row * row_step + column * column_step`.
#[derive(Clone)]
pub(crate) struct Factor {
    pub source: Named,
    pub start: usize,
    pub rows: usize,
    pub columns: usize,
    pub row_step: usize,
    pub column_step: usize,
}

impl Factor {
    /// The first `rows` by `columns` values of `source`, in row order.
    pub fn new(source: &Named, rows: usize, columns: usize) -> Factor {
        Factor { source: source.clone(), start: 0, rows, columns, row_step: columns, column_step: 1 }
    }

    pub fn transposed(self) -> Factor {
        Factor {
            rows: self.columns,
            columns: self.rows,
            row_step: self.column_step,
            column_step: self.row_step,
            ..self
        }
    }

    /// Reads `rows` of the factor. `tensor` is its source, prepared.
    pub(super) fn read(&self, tensor: &Prepared, rows: Range<usize>) -> Result<Array2<f32>> {
        let start = self.start + rows.start * self.row_step;
        let part = Factor { start, rows: rows.len(), ..self.clone() };
        // The tensor is always read in the order in which it is stored.
        if part.row_step >= part.column_step {
            part.read_by_rows(tensor)
        } else {
            Ok(part.transposed().read_by_rows(tensor)?.reversed_axes())
        }
    }

    fn read_by_rows(&self, tensor: &Prepared) -> Result<Array2<f32>> {
        let row_span = (self.columns - 1) * self.column_step + 1;
        // Rows are read together unless most of what lies between them is not wanted.
        let together = if self.row_step <= 4 * row_span { (READ_VALUES / self.row_step).max(1) } else { 1 };
        let mut values = Vec::with_capacity(self.rows * self.columns);
        for first in (0..self.rows).step_by(together) {
            let start = self.start + first * self.row_step;
            let end = start + (together.min(self.rows - first) - 1) * self.row_step + row_span;
            let floats = Floats::read_finite(tensor, &self.source.name, start as u64..end as u64)?;
            for row in (0..end - start).step_by(self.row_step).map(|at| &floats.values()[at..at + row_span]) {
                if self.column_step == 1 {
                    values.extend_from_slice(row);
                } else {
                    values.extend(row.iter().step_by(self.column_step));
                }
            }
        }
        Ok(Array2::from_shape_vec((self.rows, self.columns), values).expect("a value for each place"))
    }
}
