//! What goes to stdout and stderr, and the exit status.

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::ExitCode;

use ckptforge_pipeline::{Error, ErrorKind, Survey};
use serde::Serialize;
use serde_json::json;

use crate::args::Global;
use crate::escape::{harmless, harmless_json, is_harmful};

const SCHEMA: u32 = 1;

const CHECK_FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;
const IO_FAILED: u8 = 3;
pub const INTERRUPTED: u8 = 130;

/// What a command that ran to its end has to say.
pub struct Output {
    stdout: Vec<String>,
    warnings: Vec<String>,
    errors: Vec<String>,
    failure: Option<ErrorKind>,
}

#[derive(Serialize)]
struct Envelope<'a, T> {
    schema: u32,
    ok: bool,
    #[serde(flatten)]
    body: T,
    errors: &'a [String],
}

fn to_json(body: impl Serialize, errors: &[String]) -> Vec<String> {
    let envelope = Envelope { schema: SCHEMA, ok: errors.is_empty(), body, errors };
    vec![harmless_json(&serde_json::to_string(&envelope).expect("reports have only string keys"))]
}

impl Output {
    pub fn new(body: &impl Serialize, summary: Vec<String>, warnings: &[String], global: &Global) -> Output {
        Output::of_check(body, summary, warnings, &[], global)
    }

    pub fn of_check(
        body: &impl Serialize,
        summary: Vec<String>,
        warnings: &[String],
        problems: &[String],
        global: &Global,
    ) -> Output {
        let failure = (!problems.is_empty()).then_some(ErrorKind::Check);
        Output::ending(body, summary, warnings, (failure, problems.to_vec()), global)
    }

    /// For a command that has a report to give even when it fails.
    pub fn ending(
        body: &impl Serialize,
        summary: Vec<String>,
        warnings: &[String],
        (failure, errors): (Option<ErrorKind>, Vec<String>),
        global: &Global,
    ) -> Output {
        let stdout = match global {
            Global { json: true, .. } => to_json(body, &errors),
            Global { quiet: true, .. } => Vec::new(),
            _ => summary.iter().map(|line| harmless(line)).collect(),
        };
        Output { stdout, warnings: warnings.to_vec(), errors, failure }
    }

    /// A small file, which goes to stdout unless it was `written` somewhere. There, it is no chatter to silence.
    pub fn of_file(survey: &Survey, written: Option<&Path>, global: &Global) -> Output {
        let summary = written.map(|path| format!("wrote {}", path.display()));
        let output = Output::new(survey, Vec::from_iter(summary), &survey.warnings, global);
        if written.is_some() || global.json {
            output
        } else {
            Output { stdout: survey.text.lines().map(harmless_json).collect(), ..output }
        }
    }

    pub fn print(self) -> ExitCode {
        say("warning", &self.warnings);
        say("error", &self.errors);
        match print_lines(io::stdout(), &self.stdout) {
            // A reader that has seen enough, such as `head`, is no failure.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                say("error", &[format!("cannot write to stdout: {error}")]);
                IO_FAILED.into()
            }
            _ => self.failure.map_or(ExitCode::SUCCESS, status),
        }
    }
}

pub fn failure(error: &Error, global: &Global) -> ExitCode {
    say("warning", error.warnings());
    say("error", &error.messages());
    if global.json {
        print_failure(error.warnings(), &error.messages());
    }
    status(error.kind())
}

fn status(kind: ErrorKind) -> ExitCode {
    ExitCode::from(match kind {
        ErrorKind::Check => CHECK_FAILED,
        ErrorKind::Io => IO_FAILED,
        ErrorKind::Interrupted => INTERRUPTED,
        _ => BAD_INPUT,
    })
}

/// Prints help, the version, or a mistake in the arguments.
pub fn usage(error: &clap::Error) -> ExitCode {
    // clap quotes arguments as they are.
    let is_quotable = || std::env::args_os().all(|argument| !argument.to_string_lossy().contains(is_harmful));
    let _ = if error.use_stderr() && !is_quotable() {
        print_lines(io::stderr(), &Vec::from_iter(error.to_string().lines().map(harmless)))
    } else {
        error.print()
    };
    if !error.use_stderr() {
        return ExitCode::SUCCESS;
    }
    if std::env::args_os().any(|argument| argument == "--json") {
        let text = error.to_string();
        let message = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        print_failure(&[], &[message.split_whitespace().collect::<Vec<_>>().join(" ")]);
    }
    BAD_INPUT.into()
}

fn print_failure(warnings: &[String], errors: &[String]) {
    // The exit status already says that it failed.
    let _ = print_lines(io::stdout(), &to_json(json!({"warnings": warnings}), errors));
}

pub fn say(level: &str, messages: &[String]) {
    let lines: Vec<String> =
        messages.iter().map(|message| format!("{level}: {}", harmless(message))).collect();
    // There is nowhere left to report a failure of stderr.
    let _ = print_lines(io::stderr(), &lines);
}

fn print_lines(stream: impl Write, lines: &[String]) -> io::Result<()> {
    let mut stream = BufWriter::new(stream);
    lines.iter().try_for_each(|line| writeln!(stream, "{line}"))?;
    stream.flush()
}
