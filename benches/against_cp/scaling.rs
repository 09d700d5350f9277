//! Times jobs at ten times the bytes, and at ten times the tensors.
//!
//! One run on the whole model is compared with ten on a tenth, whose outputs are all kept. Both sides then take as
//! much fresh memory. A single small run would reuse the pages that the last one freed, which on a virtual machine
//! are much faster to touch.

use std::fs;

use crate::error::Result;
use crate::model;
use crate::timing::{Bench, MAX_RSS_MIB, OUTPUT, Timing, print_head, print_row};

const GROWTH: usize = 10;
const MAX_RSS_WITH_PLAN_MIB: f64 = 160.0;
/// `verify` holds two models, and a result for each weight.
const MAX_RSS_WITH_TWO_MODELS_MIB: f64 = 192.0;
const ROUNDS: usize = 3;

/// How much more than tenfold a time may seem to grow, since runs vary by that much.
const NOISE: f64 = 1.15;

struct Job {
    name: &'static str,
    /// A command that makes the job's source. It is not timed.
    setup: Option<&'static str>,
    command: &'static str,
    /// In place of the model's limit.
    max_mib: Option<f64>,
}

const fn job(name: &'static str, command: &'static str) -> Job {
    Job { name, setup: None, command, max_mib: None }
}

const QUANTO: Job = job("quanto e4m3", "quantize {source} {output}");
const RENAME: Job = job("rename", "rename {source} {output} --sub mlp ffn");
const NVFP4: Job = job("nvfp4", "quantize {source} {output} --format nvfp4");
const DF11: Job = job("DF11 compress", "compress {source} {output} --for storage");
const MXFP8: Job = job("mxfp8", "quantize {source} {output} --format mxfp8");
const HYBRID: Job = job("hybrid", "hybrid {source} {output} --keep-experts 64");
const VERIFY: Job = Job {
    name: "verify mxfp8",
    setup: Some("quantize {source} {source}-prepared --format mxfp8"),
    command: "verify {source}-prepared --against {source}",
    max_mib: Some(MAX_RSS_WITH_TWO_MODELS_MIB),
};

/// Returns whether every limit was met.
pub fn table(bench: &Bench) -> Result<bool> {
    print_head("model | job | seconds at a tenth | seconds | growth | at most | peak RSS, MiB | at most");
    let large = [RENAME, QUANTO, NVFP4, DF11];
    let many = [RENAME, QUANTO, MXFP8, NVFP4, HYBRID, DF11, VERIFY];
    Ok(rows(bench, "one tensor of 8 GB", model::one_tensor, &large, MAX_RSS_MIB)?
        & rows(bench, "150,000 tensors of 32 KiB", model::many_tensors, &many, MAX_RSS_WITH_PLAN_MIB)?)
}

fn rows(
    bench: &Bench,
    model: &str,
    shapes: fn(usize) -> model::Shapes,
    jobs: &[Job],
    max_mib: f64,
) -> Result<bool> {
    let jobs: Vec<&Job> = jobs.iter().filter(|job| bench.wants(&format!("{model} {}", job.name))).collect();
    if jobs.is_empty() {
        return Ok(true);
    }
    model::provide(None, shapes(1), &bench.path("tenth"))?;
    model::provide(None, shapes(GROWTH), &bench.path("whole"))?;
    let mut all_met = true;
    for Job { name, setup, command, max_mib: own_max_mib } in jobs {
        let max_mib = own_max_mib.unwrap_or(max_mib);
        if let Some(setup) = setup {
            run(bench, setup, "tenth", 1)?;
            run(bench, setup, "whole", 1)?;
        }
        let [tenths, whole] = bench.interleave(ROUNDS, |which| match which {
            0 => run(bench, command, "tenth", GROWTH),
            _ => run(bench, command, "whole", 1),
        })?;
        bench.remove("tenth-prepared");
        bench.remove("whole-prepared");

        let rss = whole.rss_mib();
        let small = tenths.best() / GROWTH as f64;
        let large = whole.best();
        let growth = large / small;
        let limit = GROWTH as f64 * NOISE;
        let cells = format!(
            "{model} | {name} | {small:.2} | {large:.2} | {growth:.1} | {limit:.1} | {rss:.0} | {max_mib}"
        );
        all_met &= print_row(&cells, growth <= limit && rss <= max_mib);
    }
    bench.remove("tenth");
    bench.remove("whole");
    Ok(all_met)
}

/// Runs `command` on `source` so many `times`, each into a folder of its own, and adds up the seconds.
fn run(bench: &Bench, command: &str, source: &str, times: usize) -> Result<Timing> {
    fs::create_dir_all(bench.path(OUTPUT))?;
    let mut total = Timing { seconds: 0.0, rss_mib: 0.0 };
    for time in 0..times {
        let line = command.replace("{source}", source).replace("{output}", &format!("{OUTPUT}/{time}"));
        let timing = bench.forge(&line)?;
        total.seconds += timing.seconds;
        total.rss_mib = total.rss_mib.max(timing.rss_mib);
    }
    Ok(total)
}
