//! Times jobs on a disk, from a cold source to a synced output, against `cp` and `sync`.

use std::fs;
use std::path::Path;

use crate::error::Result;
use crate::jobs::{self, PREPARED, SOURCE};
use crate::model;
use crate::timing::{Bench, OUTPUT, print_head, print_row};

const LIMIT: f64 = 1.2;

/// A job may read its source once, plus what readahead and the file system's metadata add.
const MAX_READS: f64 = 1.05;

struct Job {
    name: &'static str,
    /// The folder that the command reads.
    input: &'static str,
    command: &'static str,
}

const JOBS: [Job; 5] = [
    Job { name: "rename", input: SOURCE, command: "rename source output --map key_map.json" },
    Job { name: "quanto e4m3", input: SOURCE, command: "quantize source output" },
    Job { name: "nvfp4", input: SOURCE, command: "quantize source output --format nvfp4" },
    Job { name: "DF11 compress", input: SOURCE, command: "compress source output --patterns patterns.json" },
    Job { name: "DF11 decompress", input: PREPARED, command: "decompress prepared output" },
];

/// Returns whether every limit was met.
pub fn table(bench: &Bench, source: &Path) -> Result<bool> {
    if bytes_from_disk().is_err() {
        println!("\nskipped: the disk table needs Linux");
        return Ok(true);
    }
    model::provide(Some(source), Vec::new(), &bench.path(SOURCE))?;
    jobs::write_maps(bench)?;
    bench.forge("compress source prepared --patterns patterns.json")?;

    print_head("job | time over cp and sync | at most | seconds | cp seconds | reads of the source");
    let mut all_met = true;
    for Job { name, input, command } in JOBS.into_iter().filter(|job| bench.wants(job.name)) {
        let mut reads = Vec::new();
        let [copy, ours] = bench.interleave(bench.rounds.min(7), |which| {
            if which == 0 {
                evict(bench, SOURCE)?;
                let script = format!("cp -r {SOURCE} {OUTPUT} && sync {OUTPUT}/* {OUTPUT}");
                return bench.time_command(std::process::Command::new("sh").args(["-c", &script]));
            }
            evict(bench, input)?;
            let before = bytes_from_disk()?;
            let timing = bench.forge(command)?;
            reads.push((bytes_from_disk()? - before) as f64 / bench.size_of(input) as f64);
            Ok(timing)
        })?;
        let ratio = ours.over(&copy);
        let reads = reads.iter().sum::<f64>() / reads.len() as f64;
        let ours = ours.seconds();
        let copy = copy.seconds();
        // Less than one read means that the source was still cached, so the timing is not valid.
        let is_met = ratio <= LIMIT && (0.99..=MAX_READS).contains(&reads);
        all_met &=
            print_row(&format!("{name} | {ratio:.2} | {LIMIT} | {ours:.2} | {copy:.2} | {reads:.2}"), is_met);
    }
    Ok(all_met)
}

/// Drops a folder's files from the page cache.
fn evict(bench: &Bench, folder: &str) -> Result<()> {
    bench.time("sync", "--file-system .")?;
    for entry in fs::read_dir(bench.path(folder))? {
        bench.time("dd", &format!("if={folder}/{} iflag=nocache count=0", entry?.file_name().display()))?;
    }
    Ok(())
}

/// Returns the bytes that this process and its finished children have read from disk.
fn bytes_from_disk() -> Result<u64> {
    let counters = fs::read_to_string("/proc/self/io")?;
    Ok(counters.lines().find_map(|line| line.strip_prefix("read_bytes: ")).ok_or("no counter")?.parse()?)
}
