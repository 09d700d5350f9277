//! Times jobs at ten times the bytes, and at ten times the tensors.

use crate::error::Result;
use crate::jobs::{PREPARED, SOURCE};
use crate::model;
use crate::timing::{Bench, MAX_RSS_MIB, OUTPUT, Series, print_head, print_row};

const GROWTH: usize = 10;
const MAX_PLAN_MIB: f64 = 256.0;
const RUNS: usize = 2;

struct Job {
    name: &'static str,
    /// A command that makes the job's source. It is not timed.
    setup: Option<&'static str>,
    command: &'static str,
}

const fn job(name: &'static str, command: &'static str) -> Job {
    Job { name, setup: None, command }
}

const QUANTO: Job = job("quanto e4m3", "quantize source output");
const RENAME: Job = job("rename", "rename source output --sub mlp ffn");
const NVFP4: Job = job("nvfp4", "quantize source output --format nvfp4");
const DF11: Job = job("DF11 compress", "compress source output --for storage");
const MXFP8: Job = job("mxfp8", "quantize source output --format mxfp8");
const HYBRID: Job = job("hybrid", "hybrid source output --keep-experts 64");
const VERIFY: Job = Job {
    name: "verify mxfp8",
    setup: Some("quantize source prepared --format mxfp8"),
    command: "verify prepared --against source",
};

/// Returns whether every limit was met.
pub fn table(bench: &Bench) -> Result<bool> {
    print_head("model | job | seconds at a tenth | seconds | growth | peak RSS, MiB | at most");
    let large = [RENAME, QUANTO, NVFP4, DF11];
    let many = [RENAME, QUANTO, MXFP8, NVFP4, HYBRID, DF11, VERIFY];
    Ok(rows(bench, "one tensor of 8 GB", model::one_tensor, &large, MAX_RSS_MIB)?
        & rows(bench, "150,000 tensors of 32 KiB", model::many_tensors, &many, MAX_RSS_MIB + MAX_PLAN_MIB)?)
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
    let time = |job: &&Job| {
        if let Some(setup) = job.setup {
            bench.forge(setup)?;
        }
        let run = |_| bench.forge(job.command).inspect(|_| bench.remove(OUTPUT));
        let series = Series((0..RUNS).map(run).collect::<Result<_>>()?);
        bench.remove(PREPARED);
        Ok(series)
    };
    let at_size = |tenths: usize| -> Result<Vec<Series>> {
        bench.remove(SOURCE);
        model::provide(None, shapes(tenths), &bench.path(SOURCE))?;
        jobs.iter().map(time).collect()
    };
    let mut all_met = true;
    for ((Job { name, .. }, small), large) in jobs.iter().zip(at_size(1)?).zip(at_size(GROWTH)?) {
        // The two sizes cannot be interleaved in the memory at hand, so the fastest runs are compared.
        let rss = large.rss_mib();
        let small = small.best();
        let large = large.best();
        let growth = large / small;
        let cells =
            format!("{model} | {name} | {small:.2} | {large:.2} | {growth:.1} | {rss:.0} | {max_mib}");
        all_met &= print_row(&cells, growth <= GROWTH as f64 && rss <= max_mib);
    }
    Ok(all_met)
}
