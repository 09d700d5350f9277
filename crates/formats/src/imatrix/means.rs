//! An imatrix as llama-quantize uses it: by the names of a GGUF's tensors, and with no floor under a column.

use std::collections::BTreeSet;
use std::sync::Arc;

use ckptforge_engine::{Error, PlanContext, Result, limits};

use super::entry::Entry;
use super::error::Problem;
use super::file::Imatrix;
use super::names;

/// The mean square of each column's input, for each matrix of one tensor. They are read when they are needed.
#[derive(Clone)]
pub struct Means {
    entry: Arc<Entry>,
    width: usize,
}

impl Means {
    /// `matrix` counts the experts of a stack, and is 0 for a lone matrix.
    pub fn of_matrix(&self, matrix: usize) -> Result<Vec<f32>> {
        self.entry.means(matrix, self.width)
    }
}

impl Imatrix {
    /// Fails if the imatrix has none of a GGUF's `tensors`, or has layers that they lack.
    pub fn check_names(&self, tensors: &[&str], context: &mut PlanContext) -> Result<()> {
        if !tensors.iter().any(|name| self.entries.contains_key(*name)) {
            let example = self.entries.keys().next().cloned().unwrap_or_default();
            return Err(Problem::NoWeight(example).at(self.path()));
        }
        let layer = |name: &&str| Some(names::split_entry(name)?.0);
        let layers: BTreeSet<u32> = tensors.iter().filter_map(layer).collect();
        let with_experts =
            tensors.iter().filter(|name| names::is_of_experts(name)).filter_map(layer).collect();
        context.mismatch(self.describe_foreign_entries(&layers, &with_experts));
        context.check()
    }

    /// The statistics of the GGUF's tensor `name`, if there are any. Fails if they are for another `shape`.
    pub fn means(&self, name: &str, shape: &[usize]) -> Result<Option<Means>> {
        let (Some(entry), [stack @ .., _, width]) = (self.entries.get(name), shape) else { return Ok(None) };
        limits::ROW_VALUES.check(*width).map_err(|limit| Error::beyond(name, limit))?;
        let matrices = stack.iter().product();
        if !entry.has_shape(matrices, *width) {
            let found = entry.spec().shape.clone();
            let expected = [matrices, *width];
            return Err(
                Problem::Shape { entry: name.into(), found, expected, weight: name.into() }.at(self.path())
            );
        }
        entry.check_counts(matrices)?;
        Ok(Some(Means { entry: entry.clone(), width: *width }))
    }
}
