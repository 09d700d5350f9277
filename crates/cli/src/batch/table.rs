//! The closing table of a batch.

use ckptforge_pipeline::{Batch, Error, ErrorKind, JobReport, Status, Totals};

use crate::summary::{column_widths, size};
use ckptforge_pipeline::escape::for_markdown;

const HEADINGS: [&str; 6] = ["job", "status", "before", "after", "time", "why"];

pub fn status_name(status: Status) -> &'static str {
    match status {
        Status::Done => "done",
        Status::Skipped => "skipped",
        Status::Planned => "planned",
        Status::Failed => "failed",
        Status::NotRun => "not run",
    }
}

fn row(job: &JobReport) -> [String; 6] {
    let bytes = |totals: Option<Totals>| totals.map_or("-".into(), |totals| size(totals.bytes));
    let time = if job.seconds > 0.0 { format!("{:.1} s", job.seconds) } else { "-".into() };
    [
        job.name.clone(),
        status_name(job.status).into(),
        bytes(job.input),
        bytes(job.output),
        time,
        job.reason.clone(),
    ]
}

/// How many jobs have each status, such as `2 done, 1 failed`.
fn status_counts(batch: &Batch) -> String {
    let mut counts = Vec::new();
    for status in [Status::Done, Status::Planned, Status::Skipped, Status::Failed, Status::NotRun] {
        let count = batch.jobs.iter().filter(|job| job.status == status).count();
        if count > 0 {
            counts.push(format!("{count} {}", status_name(status)));
        }
    }
    counts.join(", ")
}

pub fn plain(batch: &Batch) -> Vec<String> {
    let mut rows = vec![HEADINGS.map(String::from)];
    rows.extend(batch.jobs.iter().map(row));
    let [a, b, c, d, e, _] = column_widths(&rows);
    let mut lines = Vec::new();
    for [name, status, before, after, time, why] in &rows {
        lines.push(format!("{name:a$}  {status:b$}  {before:>c$}  {after:>d$}  {time:>e$}  {why}"));
    }
    let is_cut_short = batch.failure() != Some(ErrorKind::Interrupted)
        && batch.jobs.iter().any(|job| job.status == Status::NotRun);
    let hint = if is_cut_short { "; --keep-going runs the other jobs when one fails" } else { "" };
    lines.push(String::new());
    lines.push(status_counts(batch) + hint);
    lines
}

pub fn markdown(title: &str, outcome: Result<&Batch, &Error>) -> String {
    let lines = match outcome {
        Ok(batch) => markdown_table(batch),
        Err(error) => error.messages().iter().map(|message| format!("- {}", for_markdown(message))).collect(),
    };
    format!("### ckptforge batch {}\n\n{}\n\n", for_markdown(title), lines.join("\n"))
}

fn markdown_table(batch: &Batch) -> Vec<String> {
    let mut lines = vec![format!("| {} |", HEADINGS.join(" | ")), "|---|---|--:|--:|--:|---|".into()];
    for job in &batch.jobs {
        lines.push(format!("| {} |", row(job).map(|cell| for_markdown(&cell)).join(" | ")));
    }
    lines.extend([String::new(), status_counts(batch), String::new()]);
    for job in &batch.jobs {
        for error in &job.errors {
            lines.push(format!("- **{}**: {}", for_markdown(&job.name), for_markdown(error)));
        }
        for warning in &job.warnings {
            lines.push(format!("- {}: warning: {}", for_markdown(&job.name), for_markdown(warning)));
        }
    }
    lines
}
