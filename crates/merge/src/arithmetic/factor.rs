//! One of the two thin matrices of a product, as a view of an adapter's tensor.

use std::ops::Range;
use std::sync::Arc;

use ckptforge_engine::{Prepared, Result};
use ndarray::Array2;

use super::shared::Shared;
use super::values::{Floats, Named};

/// The most values that are read at a time from a factor whose rows lie apart.
const READ_VALUES: usize = 1 << 16;
/// Up to this many values, reading through the gap between two rows costs less than another read.
const GAP_VALUES: usize = 1024;
/// The most values in a [`Bank`], unless one factor alone has more.
const BANK_VALUES: usize = 1 << 20;

#[derive(Clone)]
pub(crate) struct Factor {
    pub source: Named,
    pub rows: usize,
    pub columns: usize,
    is_transposed: bool,
    place: Place,
}

/// Where a factor's values are, before any transposition.
#[derive(Clone)]
enum Place {
    /// In row order, from this value of the source on.
    Run(usize),
    /// In row order down this column of a bank.
    Column(Arc<Bank>, usize),
}

/// Some of the factors that a tensor interleaves. Reading one takes a pass over the whole tensor, so they share a pass.
struct Bank {
    area: Area,
    values: Shared,
}

/// A rectangle of a tensor's values.
struct Area {
    start: usize,
    rows: usize,
    columns: usize,
    /// The values from the start of one row to that of the next.
    pitch: usize,
}

impl Factor {
    /// The matrix whose rows follow each other in `source`, from the value `start` on.
    pub fn new(source: &Named, start: usize, rows: usize, columns: usize) -> Factor {
        Factor { source: source.clone(), rows, columns, is_transposed: false, place: Place::Run(start) }
    }

    /// The `count` matrices of a `source` that is laid out as `[rows, columns, count]`.
    pub fn interleaved(source: &Named, rows: usize, columns: usize, count: usize) -> Vec<Factor> {
        let in_a_bank = (BANK_VALUES / (rows * columns)).max(1);
        let mut factors = Vec::with_capacity(count);
        for start in (0..count).step_by(in_a_bank) {
            let members = in_a_bank.min(count - start);
            let area = Area { start, rows: rows * columns, columns: members, pitch: count };
            let bank = Arc::new(Bank { area, values: Shared::default() });
            let factor = |member| Factor {
                place: Place::Column(bank.clone(), member),
                ..Factor::new(source, 0, rows, columns)
            };
            factors.extend((0..members).map(factor));
        }
        factors
    }

    pub fn transposed(self) -> Factor {
        Factor { rows: self.columns, columns: self.rows, is_transposed: !self.is_transposed, ..self }
    }

    /// Reads `rows` of the factor. `tensor` is its source, prepared.
    pub(super) fn read(&self, tensor: &Prepared, rows: Range<usize>) -> Result<Array2<f32>> {
        let area = if self.is_transposed {
            Area { start: rows.start, rows: self.columns, columns: rows.len(), pitch: self.rows }
        } else {
            Area {
                start: rows.start * self.columns,
                rows: rows.len(),
                columns: self.columns,
                pitch: self.columns,
            }
        };
        let values = match &self.place {
            Place::Run(start) => {
                Area { start: start + area.start, ..area }.read(tensor, &self.source.name)?
            }
            Place::Column(bank, member) => {
                let bank = bank.values.get(|| bank.area.read(tensor, &self.source.name))?;
                let value = |(row, column)| bank[(area.start + row * area.pitch + column, *member)];
                Array2::from_shape_fn((area.rows, area.columns), value)
            }
        };
        Ok(if self.is_transposed { values.reversed_axes() } else { values })
    }
}

impl Area {
    fn read(&self, tensor: &Prepared, name: &str) -> Result<Array2<f32>> {
        let Area { rows, columns, pitch, .. } = *self;
        let together = if pitch - columns <= GAP_VALUES { (READ_VALUES / pitch).max(1) } else { 1 };
        let mut values = Vec::with_capacity(rows * columns);
        for first in (0..rows).step_by(together) {
            let start = self.start + first * pitch;
            let end = start + (together.min(rows - first) - 1) * pitch + columns;
            for row in Floats::read_finite(tensor, name, start as u64..end as u64)?.values().chunks(pitch) {
                values.extend_from_slice(&row[..columns]);
            }
        }
        Ok(Array2::from_shape_vec((rows, columns), values).expect("a value for each place"))
    }
}
