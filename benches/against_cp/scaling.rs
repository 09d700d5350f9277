//! Jobs at ten times the bytes, and at ten times the tensors.

use crate::jobs::{PREPARED, SOURCE};
use crate::timing::{Bench, MAX_RSS_MIB, OUTPUT, Series, print_head, print_row};
use crate::{Result, model};

const GROWTH: usize = 10;
const MAX_PLAN_MIB: f64 = 256.0;
const RUNS: usize = 2;

/// A job with the command that makes its source, if it needs one.
type Job = (&'static str, Option<&'static str>, &'static str);

const QUANTO: Job = ("quanto e4m3", None, "quantize source output");
const RENAME: Job = ("rename", None, "rename source output --sub mlp ffn");
const NVFP4: Job = ("nvfp4", None, "quantize source output --format nvfp4");
const DF11: Job = ("DF11 compress", None, "compress source output --for storage");
const MXFP8: Job = ("mxfp8", None, "quantize source output --format mxfp8");
const HYBRID: Job = ("hybrid", None, "hybrid source output --keep-experts 64");
const VERIFY: Job =
    ("verify mxfp8", Some("quantize source prepared --format mxfp8"), "verify prepared --against source");

/// Returns whether every limit was met.
pub fn table(bench: &Bench) -> Result<bool> {
    print_head("model | job | seconds at a tenth | seconds | growth | peak RSS, MiB | at most");
    let (large, many) = ([RENAME, QUANTO, NVFP4, DF11], [RENAME, QUANTO, MXFP8, NVFP4, HYBRID, DF11, VERIFY]);
    Ok(rows(bench, "one tensor of 8 GB", model::one_tensor, &large, MAX_RSS_MIB)?
        & rows(bench, "150,000 tensors of 32 KiB", model::many_tensors, &many, MAX_RSS_MIB + MAX_PLAN_MIB)?)
}

fn rows(
    bench: &Bench,
    model: &str,
    shapes: fn(usize) -> model::Shapes,
    jobs: &[Job],
    most_mib: f64,
) -> Result<bool> {
    let jobs: Vec<&Job> = jobs.iter().filter(|(name, ..)| bench.wants(&format!("{model} {name}"))).collect();
    if jobs.is_empty() {
        return Ok(true);
    }
    let time = |(_, setup, command): &&Job| {
        setup.map(|line| bench.forge(line)).transpose()?;
        let run = |_| bench.forge(command).inspect(|_| bench.remove(OUTPUT));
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
    for (((name, ..), small), large) in jobs.iter().zip(at_size(1)?).zip(at_size(GROWTH)?) {
        // The two sizes cannot be interleaved in the memory at hand, so the fastest runs are compared.
        let (small, rss, large) = (small.best(), large.rss_mib(), large.best());
        let growth = large / small;
        let cells =
            format!("{model} | {name} | {small:.2} | {large:.2} | {growth:.1} | {rss:.0} | {most_mib}");
        all_met &= print_row(&cells, growth <= GROWTH as f64 && rss <= most_mib);
    }
    Ok(all_met)
}
