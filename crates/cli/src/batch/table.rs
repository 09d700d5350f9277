//! The closing table of a batch.

use ckptforge_pipeline::{Batch, Error, ErrorKind, JobReport, Status, Totals};

use crate::escape::harmless;
use crate::summary::{column_widths, size};

const HEADINGS: [&str; 5] = ["job", "status", "before", "after", "time"];

pub fn status(status: Status) -> &'static str {
    match status {
        Status::Done => "done",
        Status::Skipped => "skipped",
        Status::Planned => "planned",
        Status::Failed => "failed",
        Status::NotRun => "not run",
    }
}

fn row(job: &JobReport) -> [String; 5] {
    let bytes = |totals: Option<Totals>| totals.map_or("-".into(), |totals| size(totals.bytes));
    let time = if job.seconds > 0.0 { format!("{:.1} s", job.seconds) } else { "-".into() };
    [job.name.clone(), status(job.status).into(), bytes(job.input), bytes(job.output), time]
}

/// Such as `2 done, 1 failed`.
fn tally(batch: &Batch) -> String {
    let kinds = [Status::Done, Status::Planned, Status::Skipped, Status::Failed, Status::NotRun];
    let counts = kinds.map(|kind| (batch.jobs.iter().filter(|job| job.status == kind).count(), status(kind)));
    let present = counts.iter().filter(|(count, _)| *count > 0);
    present.map(|(count, status)| format!("{count} {status}")).collect::<Vec<_>>().join(", ")
}

pub fn plain(batch: &Batch) -> Vec<String> {
    let rows = Vec::from_iter([HEADINGS.map(String::from)].into_iter().chain(batch.jobs.iter().map(row)));
    let [a, b, c, d, e] = column_widths(&rows);
    let lines = rows.iter().map(|[name, status, before, after, time]| {
        format!("{name:a$}  {status:b$}  {before:>c$}  {after:>d$}  {time:>e$}")
    });
    let is_cut_short = batch.failure() != Some(ErrorKind::Interrupted)
        && batch.jobs.iter().any(|job| job.status == Status::NotRun);
    let advice = if is_cut_short { "; --keep-going runs the other jobs when one fails" } else { "" };
    lines.chain([String::new(), tally(batch) + advice]).collect()
}

pub fn markdown(title: &str, outcome: Result<&Batch, &Error>) -> String {
    let mut lines = vec![format!("### ckptforge batch {}", escaped(title)), String::new()];
    match outcome {
        Ok(batch) => {
            lines.extend([format!("| {} |", HEADINGS.join(" | ")), "|---|---|--:|--:|--:|".into()]);
            let cells = |job| row(job).map(|cell| escaped(&cell)).join(" | ");
            lines.extend(batch.jobs.iter().map(|job| format!("| {} |", cells(job))));
            lines.extend([String::new(), tally(batch), String::new()]);
            for job in &batch.jobs {
                lines.extend(
                    job.errors
                        .iter()
                        .map(|error| format!("- **{}**: {}", escaped(&job.name), escaped(error))),
                );
            }
        }
        Err(error) => lines.extend(error.messages().iter().map(|message| format!("- {}", escaped(message)))),
    }
    lines.join("\n") + "\n\n"
}

/// Names come from files, and must not be read as Markdown or HTML.
fn escaped(text: &str) -> String {
    let escape =
        |character| r"\`*_[]<>|&~$".contains(character).then_some('\\').into_iter().chain([character]);
    harmless(text).chars().flat_map(escape).collect()
}
