//! Writes the files of a plan that no earlier run has finished, and commits the output.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use ckptforge_store::{Destination, InputFile, PreviousRun, Staging, StagingMode, release_freed_memory};
use rayon::prelude::*;

use super::ledger::{self, Finished, Written};
use super::side_files::SideFiles;
use super::{Executor, shard};
use crate::checkpoint::Origin;
use crate::error::{Error, ErrorKind, Result};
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
        check: impl FnOnce(&Path, &Written) -> Result<()>,
    ) -> Result<Written> {
        let inputs = plan.inputs(origin);
        let (staging, earlier) =
            Staging::begin(destination, StagingMode::Whole(&plan.weights_fingerprint(&inputs)))?;
        if let PreviousRun::Committed(receipt) = &earlier {
            let written = Written::of_receipt(receipt, plan.shards.len());
            check(destination.path(), &written)?;
            staging.discard()?;
            return Ok(written);
        }
        destination.check_keeps_added_files(&plan.files())?;
        let writer = Writer { executor: self, plan, inputs: &inputs, staging: &staging };
        let written =
            writer.everything().and_then(|written| check(&staging.output(), &written).map(|()| written));
        // A change to the source is reported first: it may have caused any other error, and it makes
        // even a successful write unreliable.
        match writer.check_inputs().and(written) {
            Ok(written) => {
                staging.commit(&ledger::to_text(&written), &plan.outline().last_files())?;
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
        release_freed_memory();
        let side_files = SideFiles::write(self.plan, self.staging, self.executor)?;
        let written = self.plan.outline().conclude(self.staging, finished, &side_files.checksums)?;
        self.executor.progress.check().map(|()| Written { resumed, ..written })
    }

    /// Finishes the weights files with these numbers. Also returns how many were finished already.
    pub fn weights(&self, numbers: &[usize], has_side_files: bool) -> Result<(Vec<Finished<'a>>, usize)> {
        let Writer { executor, plan, staging, .. } = *self;
        let mut finished = BTreeMap::new();
        let mut unfinished = Vec::new();
        let mut sizes = Vec::new();
        for &at in numbers {
            let shard = &plan.shards[at];
            if let Some(file) = Finished::find(staging, at, &shard.name, executor)? {
                finished.insert(at, file);
                continue;
            }
            staging.forget(&at.to_string(), &shard.name)?;
            executor.progress.expect(shard::cost(shard));
            sizes.push(shard::room_needed(shard, staging)?);
            unfinished.push(at);
        }
        if has_side_files && !staging.uploads() {
            for path in plan.copies.values() {
                sizes.push(InputFile::open(path)?.size());
            }
        }
        staging.check_room(&sizes)?;
        let resumed = finished.len();
        release_freed_memory();
        finished.extend(if staging.uploads() {
            self.in_turn(&unfinished)?
        } else {
            self.side_by_side(&unfinished)?
        });
        Ok((finished.into_values().collect(), resumed))
    }

    /// Writes as many files at a time as there are threads, and no more, which bounds the open files.
    fn side_by_side(&self, numbers: &[usize]) -> Result<Vec<(usize, Finished<'a>)>> {
        // Each worker starts in a run of its own, so that two seldom read the same part of the source.
        let workers = rayon::current_num_threads().min(numbers.len());
        let run = numbers.len().div_ceil(workers.max(1));
        let mut order = Vec::from_iter(0..numbers.len());
        order.sort_by_key(|place| place % run);
        let next = AtomicUsize::new(0);
        let work = |_| {
            let mut finished = Vec::new();
            while let Some(place) = order.get(next.fetch_add(1, Relaxed)) {
                let at = numbers[*place];
                let file = shard::write(self.executor, self.plan, &self.plan.shards[at], self.staging);
                let file = file.and_then(|file| self.publish(at, file));
                finished.push(file.inspect_err(|_| next.store(order.len(), Relaxed))?);
            }
            Ok(finished)
        };
        let finished = (0..workers).into_par_iter().with_max_len(1).map(work).collect::<Result<Vec<_>>>()?;
        Ok(finished.into_iter().flatten().collect())
    }

    /// Writes one file with all threads while the one before it is uploaded, so the disk never holds more than two.
    fn in_turn(&self, numbers: &[usize]) -> Result<Vec<(usize, Finished<'a>)>> {
        thread::scope(|scope| {
            let mut finished = Vec::new();
            let mut uploading = None;
            let join = |upload: thread::ScopedJoinHandle<'_, _>| upload.join().expect("no upload panics");
            for &at in numbers {
                let file = shard::write(self.executor, self.plan, &self.plan.shards[at], self.staging);
                finished.extend(uploading.take().map(join).transpose()?);
                let file = file?;
                let upload = thread::Builder::new().spawn_scoped(scope, move || self.publish(at, file));
                uploading = Some(upload.map_err(|error| Error::System(error.into()))?);
            }
            finished.extend(uploading.map(join).transpose()?);
            Ok(finished)
        })
    }

    fn publish(&self, at: usize, file: Finished<'a>) -> Result<(usize, Finished<'a>)> {
        let name = &self.plan.shards[at].name;
        // `finish` trusts the record and never sees the source, so the source is checked before recording.
        self.check_inputs()?;
        self.staging.publish(name)?;
        let file = Finished { stamp: self.staging.stamp_of(name), ..file };
        self.staging.keep_record(&at.to_string(), &file)?;
        Ok((at, file))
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
