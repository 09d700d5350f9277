//! The statistics of one weight's columns, read when they are needed.

use std::ops::Range;
use std::sync::Arc;

use ckptforge_codec::grouped::Importance;
use ckptforge_codec::{Float, Losses};
use ckptforge_engine::{Executor, Result, Tensor};

use super::entry::Entry;
use crate::spans::split_at_spans;

/// Every column counts at least this much beside the mean, since other text will use the columns that the
/// calibration's did not.
const LEAST_IMPORTANCE: f32 = 0.01;

#[derive(Clone)]
pub struct Columns {
    pub(super) entry: Arc<Entry>,
    /// The row of the entry that the weight's first values have.
    pub(super) first_row: usize,
    pub(super) width: usize,
    /// How many of the weight's values each row serves: all of them, unless the weight is a stack.
    pub(super) span: u64,
}

impl Columns {
    /// Each column's sum of squares, for a weight that is no stack.
    pub fn sums(&self) -> Result<Vec<f32>> {
        self.entry.row(self.first_row, self.width)
    }

    /// Calls `visit` for each run of `values` that has one row of statistics, with its place within `values`.
    /// An expert that no token reached has no importance.
    pub(crate) fn for_each_run(
        &self,
        values: Range<u64>,
        mut visit: impl FnMut(Range<usize>, Option<Importance>) -> Result<()>,
    ) -> Result<()> {
        for (index, run) in split_at_spans(values.clone(), self.span) {
            let row = self.first_row + index;
            if !self.entry.reached(self.width)?[row] {
                visit(run, None)?;
                continue;
            }
            let mut columns = self.entry.row(row, self.width)?;
            let inverse_mean = self.width as f64 / columns.iter().copied().map(f64::from).sum::<f64>();
            for column in &mut columns {
                *column = (f64::from(*column) * inverse_mean) as f32 + LEAST_IMPORTANCE;
            }
            let first = ((values.start + run.start as u64) % self.width as u64) as usize;
            visit(run, Some(Importance { columns: &columns, first }))?;
        }
        Ok(())
    }

    /// Measures how far `found` is from `original`. Both are floats, with the weight's shape.
    pub fn losses(&self, found: &Tensor, original: &Tensor, executor: Executor) -> Result<Losses> {
        let sides = [executor.prepare(found)?, executor.prepare(original)?];
        let blocks = executor.survey(found.spec.values(), 0, |values| {
            let [found, original] = sides.each_ref().map(|side| {
                let float = side.spec().float().unwrap_or(Float::F32);
                side.read_values(values.clone()).map(|bytes| float.load(&bytes))
            });
            let (found, original) = (found?, original?);
            let mut losses = Losses::default();
            self.for_each_run(values, |run, importance| {
                let importance = importance.unwrap_or(Importance { columns: &[1.0], first: 0 });
                losses += importance.losses(&found[run.clone()], &original[run]);
                Ok(())
            })?;
            Ok(losses)
        })?;
        let mut total = Losses::default();
        for block in blocks {
            total += block;
        }
        Ok(total)
    }
}
