//! What a batch did.

use ckptforge_engine::ErrorKind;
use serde::Serialize;

use super::jobs::Job;
use crate::error::Error;
use crate::report::Totals;

/// The result of [`batch`](super::batch).
#[derive(Clone, Debug, Serialize)]
pub struct Batch {
    /// In the order of the jobs file.
    pub jobs: Vec<JobReport>,
    /// The sums over the jobs that have an output, or would have in a dry run.
    pub input: Totals,
    pub output: Totals,
    /// About the jobs file; each job has its own too.
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Done,
    /// Its output is there, and nothing that it depends on has changed.
    Skipped,
    /// It would run, but this is a dry run.
    Planned,
    Failed,
    /// The batch stopped before it.
    NotRun,
}

#[derive(Clone, Debug, Serialize)]
pub struct JobReport {
    pub name: String,
    pub src: String,
    pub dst: String,
    pub status: Status,
    pub input: Option<Totals>,
    pub output: Option<Totals>,
    pub seconds: f64,
    pub warnings: Vec<String>,
    pub errors: Vec<String>,
    #[serde(skip)]
    pub failure: Option<ErrorKind>,
}

impl JobReport {
    pub(super) fn new(job: &Job) -> JobReport {
        JobReport {
            name: job.name.clone(),
            src: job.source.display().to_string(),
            dst: job.destination.display().to_string(),
            status: Status::NotRun,
            input: None,
            output: None,
            seconds: 0.0,
            warnings: Vec::new(),
            errors: Vec::new(),
            failure: None,
        }
    }

    pub(super) fn fail(&mut self, error: &Error) {
        (self.status, self.failure) = (Status::Failed, Some(error.kind()));
        (self.warnings, self.errors) = (error.warnings().to_vec(), error.messages());
    }
}

impl Batch {
    pub(super) fn new(jobs: Vec<JobReport>, warnings: Vec<String>) -> Batch {
        let [mut input, mut output] = [Totals::default(); 2];
        for (read, written) in jobs.iter().filter_map(|job| job.input.zip(job.output)) {
            for (sum, more) in [(&mut input, read), (&mut output, written)] {
                sum.tensors += more.tensors;
                sum.bytes += more.bytes;
                sum.estimate |= more.estimate;
            }
        }
        Batch { jobs, input, output, warnings }
    }

    /// The gravest of the jobs' failures.
    pub fn failure(&self) -> Option<ErrorKind> {
        self.jobs.iter().filter_map(|job| job.failure).max()
    }
}
