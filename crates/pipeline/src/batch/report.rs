//! What a batch did.

use ckptforge_engine::ErrorKind;
use serde::Serialize;

use super::job::Job;
use crate::error::Error;
use crate::report::{Report, Totals};

/// The result of running a jobs file.
#[derive(Clone, Debug, Serialize)]
pub struct Batch {
    /// In the order of the jobs file.
    pub jobs: Vec<JobReport>,
    /// The sums over the jobs that have an output, or would have in a dry run.
    pub input: Totals,
    pub output: Totals,
    /// The warnings about the jobs file. Each job has its own too.
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Done,
    /// Its output is there and nothing that it depends on has changed, or `--only` has not picked it.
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
    /// Why it ran, would run, or did not.
    pub reason: String,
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
            reason: "the batch stopped before it".into(),
            input: None,
            output: None,
            seconds: 0.0,
            warnings: Vec::new(),
            errors: Vec::new(),
            failure: None,
        }
    }

    pub(super) fn succeed(&mut self, status: Status, conversion: &Report) {
        self.status = status;
        self.output = Some(conversion.output);
        self.warnings = conversion.warnings.clone();
    }

    pub(super) fn fail(&mut self, error: &Error) {
        self.status = Status::Failed;
        self.failure = Some(error.kind());
        self.warnings = error.warnings().to_vec();
        self.errors = error.messages();
    }
}

impl Batch {
    pub(super) fn new(jobs: Vec<JobReport>, warnings: Vec<String>) -> Batch {
        let with_output = || jobs.iter().filter(|job| job.output.is_some());
        let input = sum(with_output().filter_map(|job| job.input));
        let output = sum(with_output().filter_map(|job| job.output));
        Batch { jobs, input, output, warnings }
    }

    /// The failure with the highest exit status among the jobs.
    pub fn failure(&self) -> Option<ErrorKind> {
        self.jobs.iter().filter_map(|job| job.failure).max()
    }
}

fn sum(all: impl Iterator<Item = Totals>) -> Totals {
    let mut sum = Totals::default();
    for totals in all {
        sum.tensors += totals.tensors;
        sum.bytes += totals.bytes;
        sum.estimate |= totals.estimate;
    }
    sum
}
