//! Many conversions from one file, of which only those that changed are run.

mod jobs;
mod receipt;
mod report;

use std::path::Path;
use std::time::Instant;

use ckptforge_engine::{self as engine, Checkpoint, ErrorKind, PlanContext, Progress, digest};

use self::jobs::Job;
use self::receipt::Receipt;
pub use self::report::{Batch, JobReport, Status};
use crate::convert::{Options, convert};
use crate::error::Error;
use crate::recipe::Recipe;
use crate::report::Report;

/// A job that has been planned, and has to run.
struct Pending<'a> {
    job: &'a Job,
    recipe: &'a Recipe,
    options: Options,
    plan: Report,
}

/// Plans every job in `file`, and then runs them in order. Unless `keep_going`, a failure ends the batch.
///
/// An error is about the file itself; a job's failure is in its report. `ended` hears of each job that ran.
pub fn batch(
    file: &Path,
    options: &Options,
    keep_going: bool,
    progress: &Progress,
    ended: &dyn Fn(&JobReport),
) -> Result<Batch, Error> {
    let mut context = PlanContext::default();
    let jobs =
        jobs::read(file, &mut context).map_err(|error| Error::after(context.warnings.clone(), error))?;
    let mut reports: Vec<JobReport> = jobs.iter().map(JobReport::new).collect();
    let mut queue = Vec::new();
    for (job, report) in jobs.iter().zip(&mut reports) {
        progress.check().map_err(Error::new)?;
        queue.push(plan(job, options, report));
    }

    let is_sound = reports.iter().all(|report| report.failure.is_none());
    if !options.dry_run && (is_sound || keep_going) {
        let mut queued: u64 = queue.iter().flatten().map(|pending| pending.plan.cost).sum();
        for (pending, report) in queue.iter().zip(&mut reports) {
            let Some(pending) = pending else { continue };
            queued -= pending.plan.cost;
            progress.start_job(&report.name, queued);
            let start = Instant::now();
            match pending.run(progress) {
                Ok(done) => {
                    (report.status, report.output, report.warnings) =
                        (Status::Done, Some(done.output), done.warnings)
                }
                Err(error) => report.fail(&error),
            }
            report.seconds = start.elapsed().as_secs_f64();
            ended(report);
            if report.failure.is_some_and(|kind| kind == ErrorKind::Interrupted || !keep_going) {
                break;
            }
        }
    }
    Ok(Batch::new(reports, context.warnings))
}

/// Tells `report` all that is known without running the job. Only the plan's summary is kept, so that
/// memory and open files do not grow with the number of jobs.
fn plan<'a>(job: &'a Job, options: &Options, report: &mut JobReport) -> Option<Pending<'a>> {
    let recipe = job.recipe.as_ref().inspect_err(|error| report.fail(error)).ok()?;
    let receipt = Receipt::find(&job.destination);
    let options = Options { force: options.force || receipt.is_some(), ..options.clone() };
    let rehearse = |ignores_destination| {
        let options = Options { dry_run: true, ignores_destination, ..options.clone() };
        let plan = convert(&job.source, &job.destination, recipe, &options, &Progress::default())?;
        let fingerprint = digest(&(&plan.fingerprint, donor_stamps(recipe).map_err(Error::new)?));
        Ok::<_, Error>(Report { fingerprint, ..plan })
    };
    // Files that the user has added to an output matter only if it has to be replaced.
    if let Some(receipt) = receipt
        && let Ok(plan) = rehearse(true)
        && let Some(output) = receipt.vouches_for(&plan, &job.destination)
    {
        (report.status, report.input, report.output) = (Status::Skipped, Some(plan.input), Some(output));
        return None;
    }
    let plan = rehearse(false).inspect_err(|error| report.fail(error)).ok()?;
    report.input = Some(plan.input);
    if options.dry_run {
        (report.status, report.output, report.warnings) =
            (Status::Planned, Some(plan.output), plan.warnings.clone());
    }
    Some(Pending { job, recipe, options, plan: Report { tensors: None, stages: Vec::new(), ..plan } })
}

/// A dry run does not know which experts will be kept, so its plan may miss files of a donor.
fn donor_stamps(recipe: &Recipe) -> engine::Result<Vec<String>> {
    let (mut recipe, mut stamps) = (recipe.clone(), Vec::new());
    for donor in recipe.inputs().filter(|(key, _)| *key == "donor").filter_map(|(_, input)| input.path()) {
        stamps.extend(Checkpoint::open(&donor)?.1.files.iter().map(|file| file.stamp()));
    }
    Ok(stamps)
}

impl Pending<'_> {
    fn run(&self, progress: &Progress) -> Result<Report, Error> {
        let Job { source, destination, .. } = self.job;
        // Written first, so that a kill just after the commit leaves an output that is known as ours.
        if Receipt::find(destination).is_none() {
            Receipt::default().save(destination).map_err(Error::new)?;
        }
        let report =
            convert(source, destination, self.recipe, &self.options, progress).inspect_err(|_| {
                if !destination.exists() {
                    Receipt::remove(destination);
                }
            })?;
        Receipt::new(&self.plan, report.output, destination).save(destination).map_err(Error::new)?;
        Ok(report)
    }
}
