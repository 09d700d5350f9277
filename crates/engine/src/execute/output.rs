//! Writes the files of a plan that no earlier run has finished, and commits the output.

use std::path::Path;
use std::sync::Arc;

use ckptforge_store::{Destination, InputFile, PreviousRun, Staging, StagingMode};
use rayon::prelude::*;

use super::ledger::{self, Finished, Outline, Written};
use super::{Executor, shard};
use crate::checkpoint::Origin;
use crate::error::{ErrorKind, Result};
use crate::plan::Plan;

/// One run's work in a staging folder.
pub(super) struct Writer<'a> {
    pub executor: Executor<'a>,
    pub plan: &'a Plan,
    pub inputs: &'a [Arc<InputFile>],
    pub staging: &'a Staging<'a>,
}

impl Executor<'_> {
    /// Writes the unfinished files, lets `check` look at the whole output, and commits it.
    /// After an error, the destination is as it was.
    pub fn write(
        self,
        plan: &Plan,
        origin: &Origin,
        destination: &Destination,
        check: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Written> {
        let inputs = plan.inputs(origin);
        let (staging, earlier) =
            Staging::begin(destination, StagingMode::Whole(&plan.fingerprint_over(&inputs)?))?;
        if let PreviousRun::Committed(receipt) = &earlier {
            check(destination.path())?;
            return Written::after_commit(staging, receipt, plan.shards.len());
        }
        let writer = Writer { executor: self, plan, inputs: &inputs, staging: &staging };
        let written = writer.everything().and_then(|written| check(&staging.output()).map(|()| written));
        // A change to the source is reported first: it may have caused any other error, and it makes
        // even a successful write unreliable.
        match writer.check_inputs().and(written) {
            Ok(written) => {
                staging.commit(&ledger::to_text(&written))?;
                Ok(Written { has_discarded: earlier == PreviousRun::Discarded, ..written })
            }
            // After an I/O error or an interruption, the finished files stay for the next run to resume.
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
        let mut needed = 0;
        let mut resumed = numbers.len();
        for (at, _) in found.iter().filter(|(_, finished)| finished.is_none()) {
            let shard = &plan.shards[*at];
            staging.forget(&at.to_string(), &shard.name)?;
            executor.progress.expect(shard::cost(shard));
            needed += shard::room_needed(shard, staging)?;
            resumed -= 1;
        }
        if has_side_files {
            for path in plan.copies.values() {
                needed += InputFile::open(path)?.size();
            }
        }
        staging.check_room(needed)?;
        let files = found.into_par_iter().with_max_len(1);
        let finished = files.map(|(at, finished)| finished.map_or_else(|| self.weights_file(at), Ok));
        Ok((finished.collect::<Result<_>>()?, resumed))
    }

    fn weights_file(&self, at: usize) -> Result<Finished<'a>> {
        let shard = &self.plan.shards[at];
        let finished = shard::write(self.executor, self.plan, shard, self.staging)?;
        // `finish` trusts the record and never sees the source, so the source is checked before recording.
        self.check_inputs()?;
        self.staging.keep_record(&at.to_string(), &finished)?;
        Ok(finished)
    }

    pub fn side_files(&self) -> Result<()> {
        for (name, text) in &self.plan.texts {
            self.staging.write(name, text)?;
        }
        for (name, path) in &self.plan.copies {
            self.staging.copy(name, path)?;
        }
        Ok(())
    }

    pub fn check_inputs(&self) -> Result<()> {
        Ok(self.inputs.iter().try_for_each(|file| file.check_unchanged())?)
    }
}

impl Plan {
    /// The bytes that writing the whole plan adds to the progress.
    pub fn cost(&self) -> u64 {
        self.shards.iter().map(shard::cost).sum()
    }
}
