//! The checks that read a checkpoint's data: its DF11 streams and its checksums.
//!
//! They start before the values are compared and end after that, so that one pass over the disk serves all three.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use ckptforge_engine::{
    Checkpoint, ChecksumTable, Error, Executor, Manifest, Result, RunningSums, Tensor, names,
};
use ckptforge_formats::df11;
use rayon::prelude::*;

use super::findings::{Verification, about};

pub(super) struct DataChecks {
    pub groups: Groups,
    checksums: Option<Checksums>,
    /// How many checks and problems come before those of the data in the report.
    checks_before: usize,
    problems_before: usize,
}

impl DataChecks {
    /// The findings will follow those that `verification` has now.
    pub fn new(groups: Groups, checksums: Option<Checksums>, verification: &Verification) -> DataChecks {
        let checks_before = verification.checks.len();
        let problems_before = verification.problems.len();
        DataChecks { groups, checksums, checks_before, problems_before }
    }

    pub fn finish(self, executor: Executor, verification: &mut Verification) -> Result<()> {
        let later_checks = verification.checks.split_off(self.checks_before);
        let later_problems = verification.problems.split_off(self.problems_before);
        self.groups.finish(verification)?;
        if let Some(checksums) = self.checksums {
            checksums.finish(executor, verification)?;
        }
        verification.checks.extend(later_checks);
        verification.problems.extend(later_problems);
        Ok(())
    }
}

/// A checkpoint's DF11 groups, of which each is checked once.
#[derive(Default)]
pub(super) struct Groups {
    /// Empty if there are no groups.
    pub checkpoint: Checkpoint,
    is_taken: BTreeMap<String, AtomicBool>,
    faults: Mutex<BTreeMap<String, Error>>,
}

impl Groups {
    pub fn of(checkpoint: &Checkpoint) -> Groups {
        let names = df11::groups(&checkpoint.tensors);
        if names.is_empty() {
            return Groups::default();
        }
        let is_taken = names.into_iter().map(|name| (name.into(), false.into())).collect();
        Groups { checkpoint: checkpoint.clone(), is_taken, ..Groups::default() }
    }

    /// Checks the group that `weight` lies beneath. Its stream is then in the page cache for decoding the weight.
    pub fn check_around(&self, weight: &str) {
        for module in names::ancestors(weight).chain([weight]) {
            self.check(module);
        }
    }

    fn check(&self, name: &str) {
        if self.is_taken.get(name).is_some_and(|is_taken| !is_taken.swap(true, Relaxed))
            && let Some(fault) = ckptforge_df11::group_fault(name, &self.checkpoint)
        {
            self.faults.lock().unwrap_or_else(PoisonError::into_inner).insert(name.into(), fault);
        }
    }

    /// Checks the groups that are left, and returns whether all can be read.
    pub fn are_sound(&self) -> bool {
        self.is_taken.par_iter().for_each(|(name, _)| self.check(name));
        self.faults.lock().unwrap_or_else(PoisonError::into_inner).is_empty()
    }

    fn finish(self, verification: &mut Verification) -> Result<()> {
        if !self.are_sound() {
            let faults = self.faults.into_inner().unwrap_or_else(PoisonError::into_inner);
            verification.blame::<()>(Err(Error::Several(faults.into_values().collect())))?;
        } else if !self.is_taken.is_empty() {
            let count = self.is_taken.len();
            verification.checks.push(format!("{count} DF11 groups have sound tables and streams"));
        }
        Ok(())
    }
}

/// The tensors' checksums, against the manifest's.
pub(super) struct Checksums {
    sums: RunningSums,
    recorded: ChecksumTable,
    /// The row of `recorded` for each of `sums`.
    rows: Vec<usize>,
    /// What the manifest or the checkpoint has alone.
    problems: Vec<String>,
}

impl Checksums {
    /// `files` has the tensors of each rank, or all tensors at once.
    pub fn start(files: &[BTreeMap<String, Tensor>], manifest: &Manifest) -> Checksums {
        let stored = Manifest::keyed(
            files.iter().map(|file| file.iter().map(|(name, tensor)| (name.as_str(), tensor))),
        );
        let recorded = manifest.crc32.clone();
        let (tensors, rows): (Vec<&Tensor>, _) =
            stored.iter().filter_map(|(name, tensor)| Some((*tensor, recorded.row_of(name)?))).unzip();
        let missing = recorded.names().filter(|name| !stored.contains_key(*name));
        let extra = stored.keys().filter(|name| !recorded.contains(name));
        let problems = [
            about("tensors in the manifest are missing", missing),
            about("tensors are not in the manifest", extra),
        ];
        Checksums {
            sums: RunningSums::watch(&tensors),
            recorded,
            rows,
            problems: problems.into_iter().flatten().collect(),
        }
    }

    fn finish(self, executor: Executor, verification: &mut Verification) -> Result<()> {
        let found = self.sums.finish(executor)?;
        let recorded = self.rows.iter().map(|row| self.recorded.row(*row));
        let differing = recorded.zip(found).filter(|((_, recorded), found)| recorded != found);
        let differing = about("tensors differ from their checksums", differing.map(|((name, _), _)| name));
        let claim = format!("{} tensors match their checksums", self.rows.len());
        verification.conclude(claim, differing.into_iter().chain(self.problems).collect());
        Ok(())
    }
}
