//! The command line: arguments, progress and printing.
//!
//! Internal to ckptforge: this API may change in any release.

mod args;
mod bar;
mod batch;
mod escape;
mod gpu_summary;
mod output;
mod summary;

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use ckptforge_pipeline::{
    Error, Progress, Recipe, Step, apply, convert, demo, finish, gpu_check, inspect, maps, score, tier,
    verify,
};
use clap::{CommandFactory, Parser};
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::args::{Cli, Command, Conversion, Global};
use crate::output::{INTERRUPTED, Output};

/// The definition of the command line, for what reads it without running it.
pub fn command() -> clap::Command {
    Cli::command()
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let Cli { command, global } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return output::usage(&error),
    };
    // Every shard stays open during a run, and a DF11 folder can have thousands.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    match run(command, &global) {
        Ok(output) => output.print(),
        Err(error) => output::failure(&error, &global),
    }
}

fn run(command: Command, global: &Global) -> Result<Output, Error> {
    let (recipe, conversion) = match command {
        Command::Inspect { src } => {
            let inspection = inspect(src)?;
            return Ok(Output::new(
                &inspection,
                summary::inspection(&inspection),
                &inspection.warnings,
                global,
            ));
        }
        Command::Verify { dst, checks } => {
            let found = watched(global, |progress| verify(dst, &checks, &global.options(), progress))?;
            return Ok(Output::of_check(
                &found,
                summary::verification(&found),
                &found.warnings,
                &found.problems,
                global,
            ));
        }
        Command::Tier { survey, choice } => {
            let found = tier(&survey.src, survey.output.as_deref(), &choice, &survey.options(global))?;
            return Ok(Output::of_file(&found, survey.output.as_deref(), global));
        }
        Command::Score { survey } => {
            let found = watched(global, |progress| {
                score(&survey.src, survey.output.as_deref(), &survey.options(global), progress)
            })?;
            return Ok(Output::of_file(&found, survey.output.as_deref(), global));
        }
        Command::Apply { base, overlay, dst, max_shard_size, manner } => {
            let report = watched(global, |progress| {
                apply(&base, &overlay, &dst, max_shard_size, &manner.options(global), progress)
            })?;
            return Ok(Output::new(
                &report,
                summary::conversion(&report, Some(&dst)),
                &report.warnings,
                global,
            ));
        }
        Command::GpuCheck { official_ptx, no_timing } => {
            let found = watched(global, |progress| gpu_check(official_ptx.as_deref(), !no_timing, progress))?;
            let summary = gpu_summary::lines(&found);
            return Ok(Output::of_check(&found, summary, &found.warnings, &found.problems, global));
        }
        Command::Maps { name } => {
            let maps = maps(name.as_deref())?;
            return Ok(Output::new(
                &json!({"maps": maps, "warnings": []}),
                summary::maps(&maps),
                &[],
                global,
            ));
        }
        Command::Batch(args) => return batch::run(args, global),
        Command::Finish { dst } => {
            let output = finish(&dst)?;
            let body = json!({"output": output, "warnings": []});
            return Ok(Output::new(&body, summary::finished(output, &dst), &[], global));
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut self::command(), "ckptforge", &mut script);
            let script = String::from_utf8_lossy(&script);
            let lines = script.lines().map(str::to_owned).collect();
            return Ok(Output::new(&json!({"script": script, "warnings": []}), lines, &[], global));
        }
        Command::Demo { dir, writing } => {
            let (settings, options) = writing.resolve(global);
            let demo = watched(global, |progress| demo(dir.as_deref(), settings, &options, progress))?;
            return Ok(Output::new(&demo, summary::demo(&demo), &demo.report.warnings, global));
        }
        Command::Rename { conversion, stage } => (Recipe::of_one(Step::Rename(stage)), conversion),
        Command::Quantize { conversion, stage } => (Recipe::of_one(Step::Quantize(stage)), conversion),
        Command::Dequantize { conversion, stage } => (Recipe::of_one(Step::Dequantize(stage)), conversion),
        Command::Cast { conversion, stage } => (Recipe::of_one(Step::Cast(stage)), conversion),
        Command::Hybrid { conversion, stage } => (Recipe::of_one(Step::Hybrid(stage)), conversion),
        Command::Compress { conversion, stage } => (Recipe::of_one(Step::Compress(stage)), conversion),
        Command::Decompress { conversion, stage } => (Recipe::of_one(Step::Decompress(stage)), conversion),
        Command::Run { conversion, recipe, set } => (Recipe::from_file(recipe, &set)?, conversion),
    };
    let Conversion { src, dst, part, writing } = conversion;
    let (settings, mut options) = writing.resolve(global);
    options.part = part;
    let report = watched(global, |progress| convert(&src, &dst, &recipe.with(settings), &options, progress))?;
    Ok(Output::new(&report, summary::conversion(&report, Some(&dst)), &report.warnings, global))
}

/// Runs `work` under a progress bar. The first Ctrl-C asks it to stop, and the second ends the process.
fn watched<T>(global: &Global, work: impl FnOnce(&Progress) -> T) -> T {
    let cancelled = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        // Without a handler the signal kills the process, which loses nothing either.
        let _ =
            signal_hook::flag::register_conditional_shutdown(signal, INTERRUPTED.into(), cancelled.clone());
        let _ = signal_hook::flag::register(signal, cancelled.clone());
    }
    let progress = Progress::cancelled_by(cancelled);
    if global.quiet { work(&progress) } else { bar::shown(&progress, || work(&progress)) }
}
