//! One entry of an imatrix: a row of sums for each expert, or a single row.

use std::sync::{Arc, OnceLock};

use ckptforge_codec::Float;
use ckptforge_engine::{ImatrixEntry, InputFile, Result, Spec, Tensor};

use super::error::Problem;

pub(super) struct Entry {
    pub name: String,
    file: Arc<InputFile>,
    sums: Tensor,
    counts: Option<Tensor>,
    calls: u32,
    /// For each row, whether any token reached it.
    reached: OnceLock<Vec<bool>>,
}

impl Entry {
    pub fn new(name: String, stored: ImatrixEntry) -> Entry {
        let file = stored.sums.file.clone();
        let counts = stored.counts.map(Tensor::from);
        Entry { name, file, sums: stored.sums.into(), counts, calls: stored.calls, reached: OnceLock::new() }
    }

    pub fn spec(&self) -> &Spec {
        &self.sums.spec
    }

    pub fn has_counts(&self) -> bool {
        self.counts.is_some()
    }

    /// Whether it can be so many rows of that width. The older format gives only their product, and so does
    /// llama-imatrix where the rows share one count, as those of DeepSeek's attention heads do.
    pub fn has_shape(&self, rows: usize, width: usize) -> bool {
        let spec = self.spec();
        let is_flat = self.counts.as_ref().is_none_or(|counts| counts.spec.values() == 1);
        rows.checked_mul(width) == Some(spec.values() as usize)
            && (is_flat || spec.shape.last() == Some(&width))
    }

    pub fn row(&self, row: usize, width: usize) -> Result<Vec<f32>> {
        self.read(&self.sums, row * width, width)
    }

    /// Fails unless the counts divide among so many rows. A matrix for each attention head has one count for all.
    pub fn check_counts(&self, rows: usize) -> Result<()> {
        match &self.counts {
            Some(counts) if !(rows as u64).is_multiple_of(counts.spec.values()) => {
                Err(Problem::Counts(self.name.clone()).at(self.file.path()))
            }
            _ => Ok(()),
        }
    }

    /// The row's mean squares, to the bit as llama-quantize works them out. They are all 1 if no token reached it.
    pub fn means(&self, row: usize, width: usize) -> Result<Vec<f32>> {
        let mut means = self.row(row, width)?;
        let count = match &self.counts {
            Some(counts) => {
                let values_per_count = (self.spec().values() / counts.spec.values()) as usize;
                self.read(counts, row * width / values_per_count, 1)?[0].round()
            }
            None => self.calls.max(1) as f32,
        };
        for mean in &mut means {
            *mean = if count > 0.0 { *mean / count } else { 1.0 };
        }
        Ok(means)
    }

    fn read(&self, tensor: &Tensor, first: usize, count: usize) -> Result<Vec<f32>> {
        let values = Float::F32.load(&tensor.prepared()?.read_values(first as u64..(first + count) as u64)?);
        // The file's checksum is in the recipe already.
        self.file.check_unchanged()?;
        if values.iter().fold(true, |are_sound, value| are_sound & (0.0..=f32::MAX).contains(value)) {
            Ok(values)
        } else {
            Err(Problem::Value(self.name.clone()).at(self.file.path()))
        }
    }

    /// For each row of that width, whether any token reached it. The first call reads and checks them all.
    pub fn reached(&self, width: usize) -> Result<&[bool]> {
        if let Some(reached) = self.reached.get() {
            return Ok(reached);
        }
        let rows = self.spec().values() as usize / width;
        let counts = match &self.counts {
            Some(counts) if counts.spec.values() == rows as u64 => Some(self.read(counts, 0, rows)?),
            Some(_) => return Err(Problem::Counts(self.name.clone()).at(self.file.path())),
            None => None,
        };
        let is_reached = |row| {
            let sums = self.row(row, width)?;
            Ok(match &counts {
                Some(counts) => counts[row] > 0.0 && sums.iter().any(|sum| *sum > 0.0),
                // The older format has one number in every column of an expert that had no token.
                None => sums.iter().any(|sum| *sum != sums[0]),
            })
        };
        let reached = (0..rows).map(is_reached).collect::<Result<_>>()?;
        Ok(self.reached.get_or_init(|| reached))
    }
}
