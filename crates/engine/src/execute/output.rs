//! Writes the files of a plan that an earlier run has not, and commits.

use std::path::Path;
use std::sync::Arc;

use ckptforge_store::{Destination, InputFile, PreviousRun, Role, Staging};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::ledger::{self, Finished, Outline};
use super::{Executor, shard};
use crate::checkpoint::Origin;
use crate::error::{ErrorKind, Result};
use crate::plan::Plan;

/// The totals of what a run finished.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Written {
    pub tensors: usize,
    pub bytes: u64,
    /// How many weights files an earlier run had finished.
    pub resumed: usize,
    /// Whether unfinished output of another source or recipe was there, and was removed.
    pub has_discarded: bool,
}

impl Written {
    pub(super) fn of(finished: &[Finished]) -> Written {
        let all = || finished.iter().flat_map(|file| &file.tensors);
        Written {
            tensors: all().count(),
            bytes: all().map(|record| record.bytes).sum(),
            ..Written::default()
        }
    }

    /// Tidies up after a run that was killed when its output was already in place.
    pub(super) fn after_commit(staging: Staging, receipt: &str, files: usize) -> Result<Written> {
        staging.discard()?;
        Ok(Written { resumed: files, ..serde_json::from_str(receipt).unwrap_or_default() })
    }
}

/// One run's work in a staging folder.
pub(super) struct Writer<'a> {
    pub executor: Executor<'a>,
    pub plan: &'a Plan,
    pub inputs: &'a [Arc<InputFile>],
    pub staging: &'a Staging<'a>,
}

impl Executor<'_> {
    /// Writes the files that an earlier run has not, lets `check` look at the whole output, and commits.
    /// After an error, the destination is as it was.
    pub fn write(
        self,
        plan: &Plan,
        origin: &Origin,
        destination: &Destination,
        check: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Written> {
        let inputs = plan.inputs(origin);
        let (staging, earlier) = Staging::begin(destination, Role::Whole(&plan.fingerprint_over(&inputs)?))?;
        if let PreviousRun::Committed(receipt) = &earlier {
            check(destination.path())?;
            return Written::after_commit(staging, receipt, plan.shards.len());
        }
        let writer = Writer { executor: self, plan, inputs: &inputs, staging: &staging };
        let written = writer.everything().and_then(|written| check(&staging.output()).map(|()| written));
        // A source that changed explains any other error, and spoils a success.
        match writer.check_inputs().and(written) {
            Ok(written) => {
                staging.commit(&ledger::to_text(&written))?;
                Ok(Written { has_discarded: earlier == PreviousRun::Discarded, ..written })
            }
            Err(error) if error.kind() >= ErrorKind::Io => Err(error),
            Err(error) => staging.discard().map_err(Into::into).and(Err(error)),
        }
    }
}

impl<'a> Writer<'a> {
    fn everything(&self) -> Result<Written> {
        let (finished, resumed) = self.weights(&Vec::from_iter(0..self.plan.shards.len()), true)?;
        self.side_files()?;
        let written = Outline::of(self.plan).conclude(self.staging, finished)?;
        self.executor.progress.check().map(|()| Written { resumed, ..written })
    }

    /// Finishes the weights files with these numbers. Also returns how many were finished already.
    pub fn weights(&self, numbers: &[usize], has_side_files: bool) -> Result<(Vec<Finished<'a>>, usize)> {
        let Writer { executor, plan, staging, .. } = *self;
        let found: Vec<(usize, Option<Finished>)> =
            numbers.iter().map(|at| (*at, Finished::find(staging, *at, &plan.shards[*at].name))).collect();
        let (mut needed, mut resumed) = (0, numbers.len());
        for (at, _) in found.iter().filter(|(_, finished)| finished.is_none()) {
            let shard = &plan.shards[*at];
            staging.forget(&at.to_string(), &shard.name)?;
            executor.progress.expect(shard::cost(shard));
            (needed, resumed) = (needed + shard::likely_size(shard), resumed - 1);
        }
        for path in plan.copies.values().filter(|_| has_side_files) {
            needed += InputFile::open(path)?.size();
        }
        staging.check_room(needed)?;
        let files = found.into_par_iter().with_max_len(1);
        let finished = files.map(|(at, finished)| finished.map_or_else(|| self.weights_file(at), Ok));
        Ok((finished.collect::<Result<_>>()?, resumed))
    }

    fn weights_file(&self, at: usize) -> Result<Finished<'a>> {
        let shard = &self.plan.shards[at];
        let tensors = shard::write(self.executor, self.plan, shard, self.staging)?;
        // `finish` trusts the record, and never sees the source.
        self.check_inputs()?;
        let finished = Finished { size: self.staging.size_of(&shard.name).unwrap_or_default(), tensors };
        self.staging.keep_record(&at.to_string(), &finished)?;
        Ok(finished)
    }

    pub fn side_files(&self) -> Result<()> {
        self.plan.texts.iter().try_for_each(|(name, text)| self.staging.write(name, text))?;
        Ok(self.plan.copies.iter().try_for_each(|(name, path)| self.staging.copy(name, path))?)
    }

    pub fn check_inputs(&self) -> Result<()> {
        Ok(self.inputs.iter().try_for_each(|file| file.check_unchanged())?)
    }
}

impl Plan {
    /// The bytes that writing all of it adds to the progress.
    pub fn cost(&self) -> u64 {
        self.shards.iter().map(shard::cost).sum()
    }
}
