//! A batch as JUnit XML: one test case for each job.

use std::time::Duration;

use ckptforge_pipeline::{Batch, Error, JobReport, Status};
use ckptforge_store::FileKind;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use ckptforge_pipeline::escape::for_terminal;

pub const KIND: FileKind = FileKind { name: "a JUnit report", matches: is_junit };

/// Whether the root element is `testsuites` or `testsuite`.
fn is_junit(start: &str) -> bool {
    let after_declaration = start.strip_prefix("<?xml").and_then(|rest| rest.split_once("?>"));
    after_declaration.map_or(start, |(_, rest)| rest).trim_start().starts_with("<testsuite")
}

/// An error of the whole batch becomes a single test case, named `title`.
pub fn render(title: &str, outcome: Result<&Batch, &Error>) -> String {
    let title = for_terminal(title);
    let cases = match outcome {
        Ok(batch) => batch.jobs.iter().map(job_case).collect(),
        Err(error) => vec![case(&title, failed(NonSuccessKind::Error, &error.messages()), 0.0)],
    };
    let time = cases.iter().filter_map(|case| case.time).sum();
    let mut suite = TestSuite::new(title.as_str());
    suite.set_time(time);
    for mut case in cases {
        case.set_classname(title.as_str());
        suite.add_test_case(case);
    }
    let mut report = Report::new(title);
    report.add_test_suite(suite);
    report.to_string().expect("writing UTF-8 to memory cannot fail")
}

fn job_case(job: &JobReport) -> TestCase {
    let status = match job.status {
        Status::Done => TestCaseStatus::success(),
        Status::Failed => failed(NonSuccessKind::Failure, &job.errors),
        Status::Skipped => skipped(&job.reason),
        Status::Planned => skipped("a dry run"),
        Status::NotRun => skipped("the batch stopped before it"),
    };
    case(&for_terminal(&job.name), status, job.seconds)
}

fn case(name: &str, status: TestCaseStatus, seconds: f64) -> TestCase {
    let mut case = TestCase::new(name, status);
    case.set_time(Duration::from_secs_f64(seconds));
    case
}

fn failed(kind: NonSuccessKind, errors: &[String]) -> TestCaseStatus {
    let lines: Vec<String> = errors.iter().map(|error| for_terminal(error)).collect();
    let mut status = TestCaseStatus::non_success(kind);
    status.set_message(lines.first().cloned().unwrap_or_default());
    status.set_description(lines.join("\n"));
    status
}

fn skipped(reason: &str) -> TestCaseStatus {
    let mut status = TestCaseStatus::skipped();
    status.set_message(reason);
    status.set_description(reason);
    status
}
