//! One output from many processes: each writes a share of the files, and `finish` commits.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use ckptforge_store::{Claim, Destination, Fault, PreviousRun, Staging, StagingMode};
use serde::{Deserialize, Serialize};

use super::ledger::{self, Finished};
use super::output::Writer;
use super::side_files::{self, SideFiles};
use super::{Executor, Written, shard};
use crate::checkpoint::Origin;
use crate::error::{Error, Result};
use crate::manifest::Manifest;
use crate::plan::{Outline, Plan};
use crate::progress::Progress;

/// The key of a record in `DST.partial`. The record of a weights file has its number as its key.
const DIVISION: &str = "division";
/// Each claim is an open file.
const CLAIMS_AT_ONCE: usize = 16;

const POLL: Duration = Duration::from_millis(50);

/// One of `count` shares of an output's files. Written `I/N`, with `I` from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Part {
    index: usize,
    count: usize,
}

#[derive(Debug, thiserror::Error)]
#[error("expected I/N with I from 0 to N - 1, such as 0/4")]
pub struct BadPart;

#[derive(Debug, thiserror::Error)]
#[error("{}: of {count} parts, these are missing: {parts}; run each with --part I/{count}, and finish again", path.display())]
struct MissingParts {
    path: PathBuf,
    count: usize,
    parts: String,
}

impl FromStr for Part {
    type Err = BadPart;

    fn from_str(text: &str) -> Result<Part, BadPart> {
        let part = || {
            let (index, count) = text.split_once('/')?;
            Some(Part { index: index.parse().ok()?, count: count.parse().ok()? })
        };
        part().filter(|part| part.index < part.count).ok_or(BadPart)
    }
}

impl std::fmt::Display for Part {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{}/{}", self.index, self.count)
    }
}

impl Part {
    /// The names of the files that this part writes. The first part also has the side files.
    pub fn files(self, plan: &Plan) -> Vec<String> {
        let weights = self.numbers(plan).into_iter().map(|at| &plan.shards[at].name);
        let side_files = plan.side_file_names().filter(|_| self.index == 0);
        weights.chain(side_files).cloned().collect()
    }

    fn numbers(self, plan: &Plan) -> Vec<usize> {
        let owners = self.owners(plan);
        (0..owners.len()).filter(|at| owners[*at] == self.index).collect()
    }

    fn owners(self, plan: &Plan) -> Vec<usize> {
        divide(&plan.shards.iter().map(shard::likely_size).collect::<Vec<_>>(), self.count)
    }
}

/// Assigns each file to a part. The largest file goes first, to the part with the fewest bytes so far.
fn divide(sizes: &[u64], parts: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..sizes.len());
    order.sort_by_key(|at| Reverse(sizes[*at]));
    let mut owners = vec![0; sizes.len()];
    let mut loads = vec![0; parts.min(sizes.len())];
    for at in order {
        owners[at] = (0..loads.len()).min_by_key(|part| loads[*part]).unwrap_or_default();
        loads[owners[at]] += sizes[at];
    }
    owners
}

/// The record of how the files were divided, which every part writes and `finish` reads.
#[derive(Serialize, Deserialize)]
struct Division {
    outline: Outline,
    count: usize,
    owners: Vec<usize>,
    force: bool,
}

impl Executor<'_> {
    /// Writes the files of `part` in `DST.partial`. The folder stays after an error, since other parts use it.
    /// Files that were written before `check` fails are removed.
    pub fn write_part(
        self,
        plan: &Plan,
        origin: &Origin,
        destination: &Destination,
        part: Part,
        mut check: impl FnMut() -> Result<()>,
    ) -> Result<Written> {
        let inputs = plan.inputs(origin);
        let (staging, earlier) =
            Staging::begin(destination, StagingMode::Part(&plan.weights_fingerprint(&inputs)))?;
        if matches!(earlier, PreviousRun::Committed(_)) {
            return Err(Fault::Unsuitable("is in place already; `finish` will tidy up")
                .at(destination.path())
                .into());
        }
        destination.check_keeps_added_files(&plan.files())?;
        let division = Division {
            outline: plan.outline(),
            count: part.count,
            owners: part.owners(plan),
            force: destination.is_forced(),
        };
        {
            let _claim = self.claim(&staging, DIVISION)?;
            staging.keep_record(DIVISION, &division)?;
        }

        // A part holds claims on only one batch at a time, and takes them in order, so two cannot wait for each other.
        let writer = Writer { executor: self, plan, inputs: &inputs, staging: &staging };
        let numbers = part.numbers(plan);
        let mut finished = Vec::new();
        let mut resumed = 0;
        for batch in numbers.chunks(CLAIMS_AT_ONCE) {
            let _claims =
                batch.iter().map(|at| self.claim(&staging, &at.to_string())).collect::<Result<Vec<_>>>()?;
            let written = writer.weights(batch, false);
            let (files, kept) = writer.check_inputs().and(written)?;
            if let Err(failure) = check() {
                // `finish` must not commit what has failed its check.
                batch.iter().try_for_each(|at| staging.forget(&at.to_string(), &plan.shards[*at].name))?;
                return Err(failure);
            }
            finished.extend(files);
            resumed += kept;
        }
        if part.index == 0 {
            let _claim = self.claim(&staging, side_files::KEY)?;
            SideFiles::write(plan, &staging, self)?;
        }
        Ok(Written { resumed, has_discarded: earlier == PreviousRun::Discarded, ..Written::of(&finished) })
    }

    /// Waits while another process has `key`: a scheduler may retry a part whose first try still runs.
    fn claim(self, staging: &Staging, key: &str) -> Result<Claim> {
        loop {
            if let Some(lock) = staging.claim(key)? {
                return Ok(lock);
            }
            self.progress.check()?;
            std::thread::sleep(POLL);
        }
    }
}

/// Commits what the parts wrote for `path`, or names those that are missing.
pub fn finish(path: &Path) -> Result<Written> {
    let place = Destination::unchecked(path, false, BTreeSet::new(), &[])?;
    let (staging, earlier) = Staging::begin(&place, StagingMode::Finish)?;
    if let PreviousRun::Committed(receipt) = &earlier {
        staging.discard()?;
        return Ok(Written::of_receipt(receipt, 0));
    }
    let Division { mut outline, count, owners, force } =
        staging.record(DIVISION)?.ok_or_else(|| Fault::NothingToFinish.at(path))?;

    let progress = Progress::default();
    let mut finished = Vec::new();
    let mut missing = BTreeSet::new();
    for ((at, name), owner) in outline.shards.iter().enumerate().zip(owners) {
        match Finished::find(&staging, at, name, Executor::new(&progress))? {
            Some(file) => finished.push(file),
            None => {
                missing.insert(owner);
            }
        }
    }
    let side_files = SideFiles::find(&staging)?.map(|found| found.checksums);
    if side_files.is_none() {
        missing.insert(0);
    }
    let side_files = side_files.unwrap_or_default();
    outline.set_side_files(&Vec::from_iter(side_files.keys()));
    if !missing.is_empty() {
        let parts = missing.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        return Err(Error::rejected(MissingParts { path: path.into(), count, parts }));
    }
    let destination = Destination::unchecked(path, force, Manifest::files_in(path), &[])?;
    // The destination is checked before the commit, because on a disk a refused commit discards the parts' work.
    if !staging.uploads() {
        destination.check_is_free()?;
    }
    let last = outline.last_files();
    let written = outline.conclude(&staging, finished, &side_files)?;
    staging.bound_for(&destination).commit(&ledger::to_text(&written), &last)?;
    Ok(written)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_are_balanced_by_bytes_and_not_by_count() {
        assert_eq!(divide(&[1, 1, 1, 6, 1, 2], 2), [1, 1, 1, 0, 1, 1]);
        assert_eq!(divide(&[5, 7], usize::MAX), [1, 0]);
    }
}
