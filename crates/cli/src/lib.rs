//! The command line: arguments, progress and printing.
//!
//! Internal to ckptforge: this API may change in any release.

mod args;
mod batch;
mod commands;
mod comparison;
mod gpu_summary;
mod help;
mod inspection;
mod output;
mod progress;
mod signals;
mod summary;

use std::process::ExitCode;

use ckptforge_store::process;
use clap::FromArgMatches;

use crate::args::Cli;
pub use crate::help::command;

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let parsed = command().try_get_matches().and_then(|mut matches| Cli::from_arg_matches_mut(&mut matches));
    let Cli { command, global } = match parsed {
        Ok(cli) => cli,
        Err(error) => return output::print_usage(&error),
    };
    if global.follow_links {
        process::follow_links();
    }
    process::announce_waits(|message| output::print_messages("waiting", &[message.into()]));
    // Each thread may have a file and a connection open, and some systems start a process with a limit of 256.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    match commands::run(command, &global) {
        Ok(output) => output.print(),
        Err(error) => output::print_error(&error, &global),
    }
}
