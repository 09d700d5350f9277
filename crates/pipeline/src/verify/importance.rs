//! `--importance`: gives a recorded recipe its imatrix files again, and weighs errors by them.

use std::path::PathBuf;

use ckptforge_engine::{Checksum, Error, Executor, Input, PlanContext, Result};
use ckptforge_formats::Model;
use ckptforge_formats::imatrix::{Imatrix, Record, Statistics};

use super::findings::{Measured, Verification};
use crate::recipe::Recipe;

#[derive(Debug, thiserror::Error)]
#[error(
    "the recipe decodes weights whose scales an imatrix chose (CRC-32 {0}), so comparing them takes that file; give it to `verify` with --importance"
)]
struct Needed(Checksum);

/// The files that the user gave.
pub(super) struct Given(Vec<(PathBuf, Record)>);

impl Given {
    pub fn read(paths: &[PathBuf], executor: Executor) -> Result<Given> {
        let read = |path: &PathBuf| Ok((path.clone(), Imatrix::open(path)?.record(executor)?));
        Ok(Given(paths.iter().map(read).collect::<Result<_>>()?))
    }

    /// Names the files in the first `replayed` steps, whose encoders run again, and takes the option from the others.
    /// Returns whether the recipe had any.
    pub fn supply(
        &self,
        recipe: &mut Recipe,
        replayed: usize,
        verification: &mut Verification,
    ) -> Result<bool> {
        let mut recorded = Vec::new();
        for (index, step) in recipe.steps.iter_mut().enumerate() {
            let Some(option) = step.importance() else { continue };
            let Some(input) = option.take() else { continue };
            let record = Record::of(&input)?;
            recorded.push(record);
            if index < replayed {
                let given = self.0.iter().find(|(_, given)| *given == record);
                let (path, _) = given.ok_or_else(|| Error::rejected(Needed(record.crc32)))?;
                *option = Some(Input::named(path));
            }
        }
        if recorded.is_empty() {
            return Ok(false);
        }
        for (path, record) in &self.0 {
            let Record { crc32, .. } = record;
            let problem = (!recorded.contains(record)).then(|| {
                format!(
                    "{} (CRC-32 {crc32}) is not the imatrix that the output was made with (CRC-32 {})",
                    path.display(),
                    recorded[0].crc32
                )
            });
            let claim = format!("the imatrix is the one that the recipe records, with CRC-32 {crc32}");
            verification.conclude(claim, Vec::from_iter(problem));
        }
        Ok(true)
    }

    /// The statistics of the weights of `original`. A file that does not fit them gives a warning, since a later
    /// stage may have renamed them.
    pub fn fit(&self, original: &Model, verification: &mut Verification) -> Result<Vec<Statistics>> {
        let mut all = Vec::new();
        for (path, _) in &self.0 {
            let mut context = PlanContext::default();
            context.allow_unmatched = true;
            match Imatrix::open(path)?.fit(original, &mut context) {
                Ok(statistics) => all.push(statistics),
                Err(error) => verification.warnings.push(format!("no error is weighted: {error}")),
            }
        }
        Ok(all)
    }
}

/// The end of a sentence on tensors of one format, if any of them has a weighted error.
pub(super) fn describe_weighted(tensors: &[&Measured]) -> String {
    let worst = tensors.iter().filter_map(|measured| measured.weighted_relative_rms).reduce(f64::max);
    worst.map_or(String::new(), |worst| format!(" (weighted by importance, at most {worst:.4})"))
}
