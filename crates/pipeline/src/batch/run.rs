//! Plans the jobs of a file, and runs those that have changed.

use std::path::{Path, PathBuf};
use std::time::Instant;

use ckptforge_engine::{ErrorKind, PlanContext, Progress};
use ckptforge_store::Guard;

use super::file;
use super::job::Job;
use super::pending::{Need, Pending, plan};
use super::report::{Batch, JobReport, Status};
use super::selection::Selection;
use crate::error::Error;
use crate::options::Options;

const UNCHANGED: &str = "nothing has changed";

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

    /// Plans every job, and then runs them in order. Unless told to keep going, a failure ends the batch.
    ///
    /// A job's failure is in its report, and is no error here. `on_end` is called after each job that ran.
    pub fn run(
        &self,
        options: &Options,
        selection: &Selection,
        progress: &Progress,
        on_end: &dyn Fn(&JobReport),
    ) -> Result<Batch, Error> {
        let gate = options.gates.check_warnings(self.warnings.iter());
        gate.map_err(|miss| Error::after(self.warnings.clone(), miss))?;
        let picked = selection.pick(&self.jobs).map_err(Error::new)?;
        let mut reports: Vec<JobReport> = self.jobs.iter().map(JobReport::new).collect();
        let mut queue = Vec::new();
        let mut has_failed = false;
        for ((job, report), is_picked) in self.jobs.iter().zip(&mut reports).zip(picked) {
            progress.check().map_err(Error::new)?;
            if !is_picked {
                report.status = Status::Skipped;
                report.reason = "--only does not pick it".into();
                continue;
            }
            match self.plan_into(report, job, options, selection.redo) {
                Some(pending) => queue.push((pending, report)),
                None => has_failed |= report.failure.is_some(),
            }
        }
        if !options.dry_run && (selection.keep_going || !has_failed) {
            run_queue(queue, selection.keep_going, progress, on_end);
        }
        Ok(Batch::new(reports, self.warnings.clone()))
    }

    /// Fills `report` with all that is known without running `job`. Returns the job if it has to run or be verified.
    fn plan_into<'a>(
        &self,
        report: &mut JobReport,
        job: &'a Job,
        options: &'a Options,
        redoes: bool,
    ) -> Option<Pending<'a>> {
        let mut fail = |error: &Error| {
            report.reason =
                if error.kind() == ErrorKind::Check { "it misses a gate" } else { "it cannot be planned" }
                    .into();
            report.fail(error);
        };
        let recipe = job.recipe.as_ref().inspect_err(|error| fail(error)).ok()?;
        let pending = plan(job, recipe, options, redoes, &self.guard).inspect_err(&mut fail).ok()?;
        match &pending.need {
            Need::Nothing { output, warnings } => {
                pending.check_gates(*output, warnings).inspect_err(fail).ok()?;
                if options.dry_run || !pending.verifies() {
                    report.skip(&pending, UNCHANGED);
                    return None;
                }
            }
            Need::Run(reason) if options.dry_run => {
                report.reason = (*reason).into();
                report.succeed(Status::Planned, &pending.plan);
            }
            Need::Run(_) => {}
        }
        report.input = Some(pending.plan.input);
        Some(pending)
    }
}

impl JobReport {
    fn skip(&mut self, pending: &Pending, reason: &str) {
        self.status = Status::Skipped;
        self.reason = reason.into();
        self.input = Some(pending.plan.input);
        if let Need::Nothing { output, warnings } = &pending.need {
            self.output = Some(*output);
            self.warnings = warnings.clone();
        }
    }
}

fn run_queue(
    queue: Vec<(Pending, &mut JobReport)>,
    keep_going: bool,
    progress: &Progress,
    on_end: &dyn Fn(&JobReport),
) {
    let cost = |pending: &Pending| if matches!(pending.need, Need::Run(_)) { pending.plan.cost } else { 0 };
    let mut queued_cost: u64 = queue.iter().map(|(pending, _)| cost(pending)).sum();
    for (pending, report) in queue {
        queued_cost -= cost(&pending);
        progress.start_job(&report.name, queued_cost);
        let start = Instant::now();
        if let Err(error) = run_one(&pending, report, progress) {
            report.fail(&error);
        }
        report.seconds = start.elapsed().as_secs_f64();
        on_end(report);
        if report.failure.is_some_and(|kind| kind == ErrorKind::Interrupted || !keep_going) {
            break;
        }
    }
}

fn run_one(pending: &Pending, report: &mut JobReport, progress: &Progress) -> Result<(), Error> {
    if let Need::Run(reason) = pending.need {
        report.reason = reason.into();
    } else {
        report.reason = "its output was to be verified".into();
        if pending.verify(progress)? {
            report.skip(pending, &format!("{UNCHANGED}, and its output is verified"));
            return Ok(());
        }
        report.reason = "its output failed verification".into();
    }
    report.succeed(Status::Done, &pending.run(progress)?);
    Ok(())
}
