//! The `batch` command, and its reports for people and for CI.

mod junit;
mod table;

use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use ckptforge_pipeline::{Batch, Error, ErrorKind, JobReport, batch};
use clap::Args;

use crate::args::{Global, Manner};
use crate::output::{Output, say};

/// Names the file whose Markdown GitHub Actions shows on a run's page.
const GITHUB_SUMMARY: &str = "GITHUB_STEP_SUMMARY";

#[derive(Args)]
pub struct BatchArgs {
    /// A TOML file of [[job]] tables, each with src, dst and recipe
    #[arg(value_name = "JOBS.toml")]
    jobs: PathBuf,
    /// Run the other jobs when one fails
    #[arg(long)]
    keep_going: bool,
    /// Also write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    #[command(flatten)]
    manner: Manner,
}

pub fn run(args: BatchArgs, global: &Global) -> Result<Output, Error> {
    let options = args.manner.options(global);
    // A log has no bar, so it gets a line for each job.
    let ended = |job: &JobReport| {
        if !global.quiet && !io::stderr().is_terminal() {
            say(table::status(job.status), &[format!("{} ({:.1} s)", job.name, job.seconds)]);
        }
    };
    let outcome =
        crate::watched(global, |progress| batch(&args.jobs, &options, args.keep_going, progress, &ended));
    let unwritten = write_reports(&args, outcome.as_ref());
    let mut batch = outcome?;

    let named = |lines: fn(&JobReport) -> &[String]| {
        Vec::from_iter(
            batch.jobs.iter().flat_map(|job| lines(job).iter().map(|line| format!("{}: {line}", job.name))),
        )
    };
    let (warnings, mut errors) = (named(|job| &job.warnings), named(|job| &job.errors));
    batch.warnings.extend(warnings);
    let failure = batch.failure().max((!unwritten.is_empty()).then_some(ErrorKind::Io));
    errors.extend(unwritten);
    Ok(Output::ending(&batch, table::plain(&batch), &batch.warnings, (failure, errors), global))
}

/// Writes them for a bad jobs file too, so that CI never shows an earlier run's. Returns what went wrong.
fn write_reports(args: &BatchArgs, outcome: Result<&Batch, &Error>) -> Vec<String> {
    let title = args.jobs.display().to_string();
    let junit = args.junit.as_deref().map(|path| {
        let made = path.parent().map_or(Ok(()), fs::create_dir_all);
        (path.to_owned(), made.and_then(|()| fs::write(path, junit::render(&title, outcome)?)))
    });
    let summary = std::env::var_os(GITHUB_SUMMARY).filter(|path| !path.is_empty()).map(|path| {
        let written = append(path.as_ref(), &table::markdown(&title, outcome));
        (PathBuf::from(path), written)
    });
    let results = junit.into_iter().chain(summary);
    results
        .filter_map(|(path, result)| Some(format!("cannot write {}: {}", path.display(), result.err()?)))
        .collect()
}

fn append(path: &Path, text: &str) -> io::Result<()> {
    File::options().append(true).create(true).open(path)?.write_all(text.as_bytes())
}
