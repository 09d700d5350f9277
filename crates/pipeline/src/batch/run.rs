//! Plans the jobs of a file, and runs those that have changed.

use std::path::{Path, PathBuf};
use std::time::Instant;

use ckptforge_engine::{ErrorKind, PlanContext, Progress};
use ckptforge_store::Guard;

use super::file;
use super::job::Job;
use super::pending::{Pending, Planned, plan};
use super::report::{Batch, JobReport, Status};
use crate::error::Error;
use crate::options::Options;

/// The jobs of a jobs file, with globs expanded.
pub struct Jobs {
    jobs: Vec<Job>,
    guard: Guard,
    warnings: Vec<String>,
}

impl Jobs {
    /// Fails for what is wrong with the file as a whole. A fault of one job waits for [`run`](Self::run).
    pub fn read(path: &Path) -> Result<Jobs, Error> {
        let mut context = PlanContext::default();
        let jobs = match file::read(path, &mut context) {
            Ok(jobs) => jobs,
            Err(error) => return Err(Error::after(context.warnings, error)),
        };
        let mut inputs: Vec<PathBuf> = jobs.iter().flat_map(Job::inputs).collect();
        inputs.push(path.to_owned());
        Ok(Jobs { jobs, guard: Guard::new(&inputs), warnings: context.warnings })
    }

    /// Protects the jobs file and everything that its jobs read.
    pub fn guard(&self) -> &Guard {
        &self.guard
    }

    /// Plans every job, and then runs them in order. Unless `keep_going`, a failure ends the batch.
    ///
    /// A job's failure is in its report, and is no error here. `on_end` is called after each job that ran.
    pub fn run(
        &self,
        options: &Options,
        keep_going: bool,
        progress: &Progress,
        on_end: &dyn Fn(&JobReport),
    ) -> Result<Batch, Error> {
        let mut reports: Vec<JobReport> = self.jobs.iter().map(JobReport::new).collect();
        let mut queue = Vec::new();
        let mut has_failed = false;
        for (job, report) in self.jobs.iter().zip(&mut reports) {
            progress.check().map_err(Error::new)?;
            match self.plan_into(report, job, options) {
                Some(pending) => queue.push((pending, report)),
                None => has_failed |= report.failure.is_some(),
            }
        }
        if !options.dry_run && (keep_going || !has_failed) {
            run_queue(queue, keep_going, progress, on_end);
        }
        Ok(Batch::new(reports, self.warnings.clone()))
    }

    /// Fills `report` with all that is known without running `job`. Returns the job if it has to run.
    fn plan_into<'a>(
        &self,
        report: &mut JobReport,
        job: &'a Job,
        options: &'a Options,
    ) -> Option<Pending<'a>> {
        let recipe = job.recipe.as_ref().inspect_err(|error| report.fail(error)).ok()?;
        match plan(job, recipe, options, &self.guard).inspect_err(|error| report.fail(error)).ok()? {
            Planned::Unchanged { input, output } => {
                report.status = Status::Skipped;
                report.input = Some(input);
                report.output = Some(output);
                None
            }
            Planned::Changed(pending) => {
                report.input = Some(pending.plan.input);
                if options.dry_run {
                    report.succeed(Status::Planned, &pending.plan);
                }
                Some(*pending)
            }
        }
    }
}

fn run_queue(
    queue: Vec<(Pending, &mut JobReport)>,
    keep_going: bool,
    progress: &Progress,
    on_end: &dyn Fn(&JobReport),
) {
    let mut queued_cost: u64 = queue.iter().map(|(pending, _)| pending.plan.cost).sum();
    for (pending, report) in queue {
        queued_cost -= pending.plan.cost;
        progress.start_job(&report.name, queued_cost);
        let start = Instant::now();
        match pending.run(progress) {
            Ok(conversion) => report.succeed(Status::Done, &conversion),
            Err(error) => report.fail(&error),
        }
        report.seconds = start.elapsed().as_secs_f64();
        on_end(report);
        if report.failure.is_some_and(|kind| kind == ErrorKind::Interrupted || !keep_going) {
            break;
        }
    }
}
