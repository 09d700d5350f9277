//! Decides whether one job has to run and what it may replace, and runs it.

use std::path::Path;

use ckptforge_engine::{self as engine, Checkpoint, Progress, digest};
use ckptforge_store::{Fault, Guard, SmallFile};

use super::job::Job;
use super::receipt::Receipt;
use crate::convert::{convert, convert_with};
use crate::error::Error;
use crate::options::Options;
use crate::recipe::Recipe;
use crate::report::{Report, Totals};

pub(super) enum Planned<'a> {
    /// The output is there, and nothing that it depends on has changed.
    Unchanged {
        input: Totals,
        output: Totals,
    },
    Changed(Box<Pending<'a>>),
}

/// A job that has been planned, and has to run.
pub(super) struct Pending<'a> {
    job: &'a Job,
    recipe: &'a Recipe,
    options: &'a Options,
    receipt_file: SmallFile,
    /// Only the summary of the dry run, so that memory and open files do not grow with the number of jobs.
    pub plan: Report,
}

pub(super) fn plan<'a>(
    job: &'a Job,
    recipe: &'a Recipe,
    options: &'a Options,
    guard: &Guard,
) -> Result<Planned<'a>, Error> {
    let destination = &job.destination;
    let receipt = Receipt::read(destination);
    let is_own = receipt.owns(destination);
    let dry_run = |ignores_destination| {
        let force = options.force || is_own;
        let options = Options { dry_run: true, force, ignores_destination, ..options.clone() };
        let plan = convert(&job.source, destination, recipe, &options, &Progress::default())?;
        let fingerprint = digest(&(&plan.fingerprint, donor_stamps(recipe).map_err(Error::new)?));
        Ok::<_, Error>(Report { fingerprint, tensors: None, stages: Vec::new(), ..plan })
    };
    // Files that the user has added to an output matter only if it has to be replaced.
    if is_own
        && let Ok(plan) = dry_run(true)
        && let Some(output) = receipt.unchanged_output(&plan, destination)
    {
        return Ok(Planned::Unchanged { input: plan.input, output });
    }
    let plan = dry_run(false)?;
    if !options.force {
        receipt.check_companions(&plan, destination)?;
    }
    let receipt_file = guard.private_file(&Receipt::path_beside(destination))?;
    Ok(Planned::Changed(Box::new(Pending { job, recipe, options, receipt_file, plan })))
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
    pub fn run(&self, progress: &Progress) -> Result<Report, Error> {
        let Job { source, destination, .. } = self.job;
        // The receipt is read again, because the jobs before this one may have taken hours.
        let receipt = Receipt::read(destination);
        let is_forced_by_receipt = !self.options.force && receipt.owns(destination);
        let options = Options { force: self.options.force || is_forced_by_receipt, ..self.options.clone() };
        let before_commit = |staged: &Path| {
            if is_forced_by_receipt && destination.exists() && !receipt.owns(destination) {
                return Err(Fault::Exists.at(destination).into());
            }
            // If the process is killed just after the commit, this is how the next batch knows its own output.
            Ok(receipt.before_commit(staged, &self.plan, destination).save(&self.receipt_file)?)
        };
        let report = convert_with(source, destination, self.recipe, &options, progress, &before_commit)?;
        receipt.after_commit(&self.plan, report.output, destination).save(&self.receipt_file)?;
        Ok(report)
    }
}
