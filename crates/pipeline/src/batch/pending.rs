//! Decides whether one job has to run and what it may replace, and runs it.

use std::path::Path;

use ckptforge_engine::{self as engine, Checkpoint, ErrorKind, Progress, digest};
use ckptforge_store::{Destination, Fault, Guard, SmallFile};

use super::job::Job;
use super::receipt::Receipt;
use crate::convert::{convert, convert_with};
use crate::error::Error;
use crate::inspect::inspect;
use crate::options::Options;
use crate::recipe::Recipe;
use crate::report::{Report, Totals};
use crate::verify::verify;

/// A job that has been planned.
pub(super) struct Pending<'a> {
    job: &'a Job,
    recipe: &'a Recipe,
    options: &'a Options,
    receipt_file: SmallFile,
    /// Only the summary of the dry run, so that memory and open files do not grow with the number of jobs.
    pub plan: Report,
    pub need: Need,
}

pub(super) enum Need {
    /// The job has to run, for this reason.
    Run(&'static str),
    /// The output is there, and nothing that it depends on has changed. It was made with these warnings.
    Nothing { output: Totals, warnings: Vec<String> },
}

/// With `redoes`, the job runs even if nothing has changed.
pub(super) fn plan<'a>(
    job: &'a Job,
    recipe: &'a Recipe,
    options: &'a Options,
    redoes: bool,
    guard: &Guard,
) -> Result<Pending<'a>, Error> {
    let destination = &job.destination;
    let receipt = Receipt::read(destination);
    let is_own = receipt.owns(destination);
    let dry_run = |ignores_destination| {
        let force = options.force || is_own;
        let options =
            Options { dry_run: true, force, ignores_destination, is_for_batch: true, ..options.clone() };
        let plan = convert(&job.source, destination, recipe, &options, &Progress::default())?;
        let fingerprint = digest(&(&plan.fingerprint, donor_stamps(recipe).map_err(Error::new)?));
        Ok::<_, Error>(Report { fingerprint, stages: Vec::new(), ..plan })
    };
    let pending = |plan, need| {
        let receipt_file = guard.private_file(&Receipt::path_beside(destination))?;
        Ok(Pending { job, recipe, options, receipt_file, plan, need })
    };
    let reason = if !is_own {
        if Destination::exists(destination) {
            "no batch wrote what is at its destination"
        } else {
            "it has no output yet"
        }
    } else if redoes {
        "--redo"
    } else {
        // Files that the user has added to an output matter only if it has to be replaced.
        let plan = dry_run(true)?;
        match receipt.unchanged_output(&plan, destination) {
            Ok(output) => return pending(plan, Need::Nothing { output, warnings: receipt.warnings }),
            Err(reason) => reason,
        }
    };
    let plan = dry_run(false)?;
    if !options.force {
        receipt.check_companions(&plan, destination)?;
    }
    pending(plan, Need::Run(reason))
}

/// The stamps of all files of each donor. A dry run does not know which experts will be kept, so its own
/// fingerprint may miss some of those files.
fn donor_stamps(recipe: &Recipe) -> engine::Result<Vec<String>> {
    let mut recipe = recipe.clone();
    let mut stamps = Vec::new();
    for donor in recipe.inputs().filter(|(key, _)| *key == "donor").filter_map(|(_, input)| input.path()) {
        let (_, origin) = Checkpoint::open_unmerged(&donor)?;
        stamps.extend(origin.files.iter().map(|file| file.stamp()));
    }
    Ok(stamps)
}

impl Pending<'_> {
    pub fn verifies(&self) -> bool {
        self.recipe.verifies(self.options)
    }

    /// Holds an output that is not made again to the gates that need no look at it.
    pub fn check_gates(&self, output: Totals, warnings: &[String]) -> Result<(), Error> {
        let gates = self.options.gates.or(self.recipe.settings.gates());
        let tensors = || inspect(&self.job.destination).map(|found| found.tensors).unwrap_or_default();
        let checked = gates.check_size(output.bytes, tensors).and(gates.check_warnings(warnings.iter()));
        checked.map_err(|miss| Error::after(warnings.to_vec(), miss))
    }

    /// Verifies the output that is there. Returns whether it passed.
    pub fn verify(&self, progress: &Progress) -> Result<bool, Error> {
        let checks = self.recipe.checks(&self.job.source, self.options);
        match verify(&self.job.destination, &checks, self.options, progress) {
            Err(error) if error.kind() < ErrorKind::Io => Ok(false),
            outcome => Ok(outcome?.problems.is_empty()),
        }
    }

    pub fn run(&self, progress: &Progress) -> Result<Report, Error> {
        let Job { source, destination, .. } = self.job;
        // The receipt is read again, because the jobs before this one may have taken hours.
        let receipt = Receipt::read(destination);
        let is_forced_by_receipt = !self.options.force && receipt.owns(destination);
        let options = Options { force: self.options.force || is_forced_by_receipt, ..self.options.clone() };
        let before_commit = |staged: &Path| {
            if is_forced_by_receipt && Destination::exists(destination) && !receipt.owns(destination) {
                return Err(Fault::Exists.at(destination).into());
            }
            // If the process is killed just after the commit, this is how the next batch knows its own output.
            Ok(receipt.before_commit(staged, &self.plan, destination).save(&self.receipt_file)?)
        };
        let report = convert_with(source, destination, self.recipe, &options, progress, &before_commit)?;
        receipt.after_commit(&self.plan, &report, destination).save(&self.receipt_file)?;
        Ok(report)
    }
}
