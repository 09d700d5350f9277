//! Times GGUF's K mixes against llama-quantize, which starts from a BF16 GGUF that is already there.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::error::Result;
use crate::jobs::{PREPARED, WIDE};
use crate::timing::{Bench, MAX_RSS_MIB, OUTPUT, Series, print_head, print_row};

const MIXES: [&str; 6] = ["Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K"];

/// How many times as long as ckptforge llama-quantize must take.
const BAR: f64 = 5.0;

const RUNS: usize = 2;

/// Returns whether every bar was met.
pub fn table(bench: &Bench) -> Result<bool> {
    let mixes: Vec<&str> = MIXES.into_iter().filter(|mix| bench.wants(&format!("GGUF, {mix}"))).collect();
    if mixes.is_empty() {
        return Ok(true);
    }
    let Some(program) = llama_quantize()? else {
        println!("\nskipped: the rows against llama-quantize need micromamba to install it");
        return Ok(true);
    };
    bench.forge(&format!("cast {WIDE} {PREPARED}/model.gguf --dtype bf16"))?;

    print_head(
        "mix | llama-quantize seconds | peak RSS, MiB | ckptforge seconds | peak RSS, MiB | times faster | at least",
    );
    let mut all_met = true;
    for mix in mixes {
        let mut theirs = Series::default();
        let mut forge = Series::default();
        for _ in 0..RUNS {
            fs::create_dir_all(bench.path(OUTPUT))?;
            let line = format!("{PREPARED}/model.gguf {OUTPUT}/model.gguf {mix} {}", bench.threads);
            theirs.0.push(bench.time(&program, &line)?);
            let line = format!("quantize {WIDE} {OUTPUT}/model.gguf --format {mix}");
            let [series] = bench.interleave(3, |_| bench.forge(&line))?;
            forge.0.extend(series.0);
        }
        // llama-quantize's best time is compared with our second best, so that noise does not flatter us.
        let their_seconds = theirs.best();
        let their_rss = theirs.rss_mib();
        let ours = forge.seconds();
        let rss = forge.rss_mib();
        let times = their_seconds / ours;
        let cells = format!(
            "GGUF, {mix} | {their_seconds:.1} | {their_rss:.0} | {ours:.2} | {rss:.0} | {times:.1} | {BAR:.0}"
        );
        all_met &= print_row(&cells, times >= BAR && rss < MAX_RSS_MIB);
    }
    bench.remove(PREPARED);
    Ok(all_met)
}

/// Installs the llama.cpp that the tests use, if there is a way to.
fn llama_quantize() -> Result<Option<PathBuf>> {
    let installer = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/interop/conda-tool");
    let done = Command::new(installer).args(["llama.cpp", "llama.cpp=9222=cpu*"]).output()?;
    if !done.status.success() {
        return Err(String::from_utf8_lossy(&done.stderr).into());
    }
    let folder = String::from_utf8(done.stdout)?;
    Ok((!folder.trim_end().is_empty()).then(|| Path::new(folder.trim_end()).join("llama-quantize")))
}
