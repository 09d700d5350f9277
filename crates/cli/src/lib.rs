//! The command line: arguments, progress and printing.
//!
//! Internal to ckptforge: this API may change in any release.

mod args;
mod batch;
mod commands;
mod comparison;
mod escape;
mod gpu_summary;
mod output;
mod progress;
mod summary;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::args::Cli;

/// The definition of the command line, for tests that read it without running it.
pub fn command() -> clap::Command {
    Cli::command()
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let Cli { command, global } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return output::print_usage(&error),
    };
    // Every shard stays open during a run, and a DF11 folder can have thousands.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    match commands::run(command, &global) {
        Ok(output) => output.print(),
        Err(error) => output::print_error(&error, &global),
    }
}
