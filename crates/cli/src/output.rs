//! What goes to stdout and stderr, and the exit status.

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::ExitCode;

use ckptforge_pipeline::{Error, ErrorKind, Survey};
use serde::Serialize;
use serde_json::json;

use crate::args::GlobalArgs;
use ckptforge_pipeline::escape::{for_terminal, json_for_terminal, needs_escape};

const SCHEMA: u32 = 1;

const CHECK_FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;
const IO_FAILED: u8 = 3;
pub const INTERRUPTED: u8 = 130;

/// What a command prints once it has run to its end.
pub struct Output {
    stdout: Vec<String>,
    warnings: Vec<String>,
    failure: Failure,
}

/// What went wrong in a command that still has a report to give. The default means success.
#[derive(Default)]
pub struct Failure {
    /// The kind with the highest exit status so far.
    kind: Option<ErrorKind>,
    messages: Vec<String>,
}

impl Failure {
    /// A failed check if there are any `problems`, and otherwise success.
    pub fn of_problems(problems: &[String]) -> Failure {
        let kind = (!problems.is_empty()).then_some(ErrorKind::Check);
        Failure { kind, messages: problems.to_vec() }
    }

    pub fn add(&mut self, kind: ErrorKind, messages: impl IntoIterator<Item = String>) {
        self.kind = self.kind.max(Some(kind));
        self.messages.extend(messages);
    }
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
    vec![json_for_terminal(&serde_json::to_string(&envelope).expect("reports have only string keys"))]
}

impl Output {
    pub fn new(
        body: &impl Serialize,
        summary: Vec<String>,
        warnings: &[String],
        global: &GlobalArgs,
    ) -> Output {
        Output::with_failure(body, summary, warnings, Failure::default(), global)
    }

    /// The output of a check, which has failed if there are any `problems`.
    pub fn of_check(
        body: &impl Serialize,
        summary: Vec<String>,
        warnings: &[String],
        problems: &[String],
        global: &GlobalArgs,
    ) -> Output {
        Output::with_failure(body, summary, warnings, Failure::of_problems(problems), global)
    }

    /// `body` is printed under `--json`, and `summary` otherwise.
    pub fn with_failure(
        body: &impl Serialize,
        summary: Vec<String>,
        warnings: &[String],
        failure: Failure,
        global: &GlobalArgs,
    ) -> Output {
        let stdout = match global {
            GlobalArgs { json: true, .. } => to_json(body, &failure.messages),
            GlobalArgs { quiet: true, .. } => Vec::new(),
            _ => summary.iter().map(|line| for_terminal(line)).collect(),
        };
        Output { stdout, warnings: warnings.to_vec(), failure }
    }

    /// The output of `tier` or `score`. Unless the result was `written` to a file, it goes to stdout, even
    /// under `--quiet`.
    pub fn of_survey(survey: &Survey, written: Option<&Path>, global: &GlobalArgs) -> Output {
        let summary = written.map(|path| format!("wrote {}", path.display()));
        let output = Output::new(survey, Vec::from_iter(summary), &survey.warnings, global);
        if written.is_none() { output.printing(&survey.text, global) } else { output }
    }

    /// Prints the text of a JSON or TOML file in place of the summary.
    pub fn printing(self, text: &str, global: &GlobalArgs) -> Output {
        if global.json {
            self
        } else {
            Output { stdout: text.lines().map(json_for_terminal).collect(), ..self }
        }
    }

    pub fn print(self) -> ExitCode {
        print_messages("warning", &self.warnings);
        print_messages("error", &self.failure.messages);
        match print_lines(io::stdout(), &self.stdout) {
            // A reader such as `head` closes the pipe once it has enough, which is not a failure.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                print_messages("error", &[format!("cannot write to stdout: {error}")]);
                IO_FAILED.into()
            }
            _ => self.failure.kind.map_or(ExitCode::SUCCESS, exit_code),
        }
    }
}

pub fn print_error(error: &Error, global: &GlobalArgs) -> ExitCode {
    print_messages("warning", error.warnings());
    print_messages("error", &error.messages());
    if global.json {
        print_json_failure(error.warnings(), &error.messages());
    }
    exit_code(error.kind())
}

fn exit_code(kind: ErrorKind) -> ExitCode {
    ExitCode::from(match kind {
        ErrorKind::Check => CHECK_FAILED,
        ErrorKind::Io => IO_FAILED,
        ErrorKind::Interrupted => INTERRUPTED,
        _ => BAD_INPUT,
    })
}

/// Prints help, the version, or a mistake in the arguments.
pub fn print_usage(error: &clap::Error) -> ExitCode {
    // clap quotes arguments without escaping them, so its own printing is used only if none needs that.
    let are_plain = || std::env::args_os().all(|argument| !argument.to_string_lossy().contains(needs_escape));
    let _ = if error.use_stderr() && !are_plain() {
        print_lines(io::stderr(), &Vec::from_iter(error.to_string().lines().map(for_terminal)))
    } else {
        error.print()
    };
    if !error.use_stderr() {
        return ExitCode::SUCCESS;
    }
    if std::env::args_os().any(|argument| argument == "--json") {
        let text = error.to_string();
        let message = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        print_json_failure(&[], &[message.split_whitespace().collect::<Vec<_>>().join(" ")]);
    }
    BAD_INPUT.into()
}

fn print_json_failure(warnings: &[String], errors: &[String]) {
    // If stdout fails too, the exit status still reports the first failure.
    let _ = print_lines(io::stdout(), &to_json(json!({"warnings": warnings}), errors));
}

pub fn print_messages(level: &str, messages: &[String]) {
    let lines: Vec<String> =
        messages.iter().map(|message| format!("{level}: {}", for_terminal(message))).collect();
    // There is nowhere left to report a failure of stderr.
    let _ = print_lines(io::stderr(), &lines);
}

fn print_lines(stream: impl Write, lines: &[String]) -> io::Result<()> {
    let mut stream = BufWriter::new(stream);
    lines.iter().try_for_each(|line| writeln!(stream, "{line}"))?;
    stream.flush()
}
