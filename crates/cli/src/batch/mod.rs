//! The `batch` command, and its reports for people and for CI.

mod junit;
mod table;

use std::io::{self, IsTerminal};

use ckptforge_pipeline::{Batch, Error, JobReport, Jobs};
use ckptforge_store::{Guard, SmallFile};

use crate::args::{BatchArgs, GlobalArgs};
use crate::output::{Failure, Output, print_messages};
use crate::progress::with_progress;

/// Names the file whose Markdown GitHub Actions shows on a run's page.
const GITHUB_SUMMARY: &str = "GITHUB_STEP_SUMMARY";

pub fn run(args: &BatchArgs, global: &GlobalArgs) -> Result<Output, Error> {
    let jobs = Jobs::read(&args.jobs);
    // A bad jobs file gets its reports too, so that CI never shows those of an earlier run.
    let reports = match &jobs {
        Ok(jobs) => CiReports::new(args, jobs.guard())?,
        Err(_) => CiReports::new(args, &Guard::new(std::slice::from_ref(&args.jobs)))?,
    };
    let outcome = jobs.and_then(|jobs| run_jobs(&jobs, args, global));
    let write_errors = reports.write(outcome.as_ref());
    let mut batch = outcome?;

    let mut failure = Failure::default();
    for job in &batch.jobs {
        let with_name = |message| format!("{}: {message}", job.name);
        batch.warnings.extend(job.warnings.iter().map(with_name));
        if let Some(kind) = job.failure {
            failure.add(kind, job.errors.iter().map(with_name));
        }
    }
    for error in write_errors {
        failure.add(error.kind(), error.messages());
    }
    Ok(Output::with_failure(&batch, table::plain(&batch), &batch.warnings, failure, global))
}

fn run_jobs(jobs: &Jobs, args: &BatchArgs, global: &GlobalArgs) -> Result<Batch, Error> {
    // A log has no progress bar, so it gets a line for each job.
    let log_job = |job: &JobReport| {
        if !global.quiet && !io::stderr().is_terminal() {
            print_messages(table::status_name(job.status), &[format!("{} ({:.1} s)", job.name, job.seconds)]);
        }
    };
    let options = args.flags.options(global);
    with_progress(global, |progress| jobs.run(&options, &args.selection, progress, &log_job))
}

/// The files that a batch writes for CI. Their paths are checked before any job runs.
struct CiReports {
    title: String,
    junit: Option<SmallFile>,
    summary: Option<SmallFile>,
}

impl CiReports {
    fn new(args: &BatchArgs, guard: &Guard) -> Result<CiReports, Error> {
        let summary = std::env::var_os(GITHUB_SUMMARY).filter(|path| !path.is_empty());
        Ok(CiReports {
            title: args.jobs.display().to_string(),
            junit: args.junit.as_ref().map(|path| guard.report(path, junit::KIND)).transpose()?,
            summary: summary.map(|path| guard.log(path.as_ref())).transpose()?,
        })
    }

    /// Writes each report even if the other fails, and returns the errors.
    fn write(&self, outcome: Result<&Batch, &Error>) -> Vec<Error> {
        let mut results = Vec::new();
        if let Some(file) = &self.junit {
            results.push(file.write(&junit::render(&self.title, outcome)));
        }
        if let Some(file) = &self.summary {
            results.push(file.write(&table::markdown(&self.title, outcome)));
        }
        results.into_iter().filter_map(Result::err).map(Error::from).collect()
    }
}
