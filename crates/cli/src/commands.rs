//! Calls the library for each command, and chooses what to print.

use std::path::PathBuf;

use ckptforge_pipeline::{self as pipeline, Error, Recipe, Step};
use serde_json::json;

use crate::args::{Command, ConversionArgs, GlobalArgs};
use crate::output::Output;
use crate::progress::with_progress;
use crate::{batch, comparison, gpu_summary, help, inspection, summary};

pub fn run(command: Command, global: &GlobalArgs) -> Result<Output, Error> {
    let run_stage = |step, conversion| convert(Recipe::of_one(step), conversion, None, global);
    match command {
        Command::Rename { stage, emit_map, conversion } => {
            convert(Recipe::of_one(Step::Rename(stage)), conversion, emit_map, global)
        }
        Command::Quantize { stage, conversion } => run_stage(Step::Quantize(stage), conversion),
        Command::Dequantize { stage, conversion } => run_stage(Step::Dequantize(stage), conversion),
        Command::Cast { stage, conversion } => run_stage(Step::Cast(stage), conversion),
        Command::Merge { stage, conversion } => run_stage(Step::Merge(stage), conversion),
        Command::Hybrid { stage, conversion } => run_stage(Step::Hybrid(stage), conversion),
        Command::Compress { stage, conversion } => run_stage(Step::Compress(stage), conversion),
        Command::Decompress { stage, conversion } => run_stage(Step::Decompress(stage), conversion),
        Command::Run { recipe, set, conversion } => {
            convert(Recipe::from_file(recipe, &set)?, conversion, None, global)
        }
        Command::Batch(args) => batch::run(&args, global),
        Command::Inspect { src, all } => {
            let found = pipeline::inspect(src)?;
            Ok(Output::new(&found, inspection::lines(&found, all), &found.warnings, global))
        }
        Command::Verify { dst, checks } => {
            let options = global.options();
            let report =
                with_progress(global, |progress| pipeline::verify(dst, &checks, &options, progress))?;
            let lines = summary::verification(&report);
            Ok(Output::of_check(&report, lines, &report.warnings, &report.problems, global))
        }
        Command::Diff { a, b, choice } => {
            let options = global.options();
            let diff = with_progress(global, |progress| pipeline::diff(&a, &b, &choice, &options, progress))?;
            Ok(Output::of_check(
                &diff,
                comparison::diff(&diff),
                &diff.warnings,
                &comparison::problems(&diff),
                global,
            ))
        }
        Command::InferMap { a, b, file } => {
            let options = file.options(global);
            let file = file.output.as_deref();
            let inference =
                with_progress(global, |progress| pipeline::infer_map(&a, &b, file, &options, progress))?;
            let output =
                Output::new(&inference, comparison::inference(&inference, file), &inference.warnings, global);
            Ok(if file.is_none() { output.printing(&inference.map, global) } else { output })
        }
        Command::Tier { survey, selection } => {
            let file = survey.file.output.as_deref();
            let tier = pipeline::tier(&survey.src, file, &selection, &survey.file.options(global))?;
            Ok(Output::of_survey(&tier, file, global))
        }
        Command::Score { survey, importance, allow_unmatched } => {
            let file = survey.file.output.as_deref();
            let options = survey.file.options(global);
            let scores = with_progress(global, |progress| {
                pipeline::score(&survey.src, importance.as_deref(), allow_unmatched, file, &options, progress)
            })?;
            Ok(Output::of_survey(&scores, file, global))
        }
        Command::Apply { base, overlay, dst, settings, flags } => {
            let options = flags.options(global);
            let report = with_progress(global, |progress| {
                pipeline::apply(&base, &overlay, &dst, settings, &options, progress)
            })?;
            let lines = summary::conversion(&report, Some(&dst));
            Ok(Output::new(&report, lines, &report.warnings, global))
        }
        Command::GpuCheck { official_ptx, no_timing } => {
            let ptx = official_ptx.as_deref();
            let report = with_progress(global, |progress| pipeline::gpu_check(ptx, !no_timing, progress))?;
            let lines = gpu_summary::lines(&report);
            Ok(Output::with_failure(&report, lines, &report.warnings, gpu_summary::failure(&report), global))
        }
        Command::Maps { name } => {
            let maps = pipeline::maps(name.as_deref())?;
            let body = json!({"maps": maps, "warnings": []});
            Ok(Output::new(&body, summary::maps(&maps), &[], global))
        }
        Command::Finish { dst } => {
            let output = pipeline::finish(&dst)?;
            let body = json!({"output": output, "warnings": []});
            Ok(Output::new(&body, summary::finished(output, &dst), &[], global))
        }
        Command::Completions { shell } => Ok(completions(shell, global)),
        Command::Demo { dir, output } => {
            let options = output.flags.options(global);
            let demo = with_progress(global, |progress| {
                pipeline::demo(dir.as_deref(), output.settings, &options, progress)
            })?;
            Ok(Output::new(&demo, summary::demo(&demo), &demo.report.warnings, global))
        }
    }
}

fn convert(
    recipe: Recipe,
    args: ConversionArgs,
    emit_map: Option<PathBuf>,
    global: &GlobalArgs,
) -> Result<Output, Error> {
    let ConversionArgs { src, dst, part, output } = args;
    let recipe = recipe.with(output.settings);
    let mut options = output.flags.options(global);
    options.part = part;
    options.emit_map = emit_map;
    let report =
        with_progress(global, |progress| pipeline::convert(&src, &dst, &recipe, &options, progress))?;
    let lines = summary::conversion(&report, Some(&dst));
    Ok(Output::new(&report, lines, &report.warnings, global))
}

fn completions(shell: clap_complete::Shell, global: &GlobalArgs) -> Output {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut help::command(), "ckptforge", &mut script);
    let script = String::from_utf8_lossy(&script);
    let lines = script.lines().map(str::to_owned).collect();
    Output::new(&json!({"script": script, "warnings": []}), lines, &[], global)
}
