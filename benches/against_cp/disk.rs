//! Jobs on a disk, from a cold source to a synced output, against `cp` and `sync`.

use std::fs;
use std::path::Path;

use crate::jobs::{self, PREPARED, SOURCE};
use crate::timing::{Bench, OUTPUT, median, print_head, print_row};
use crate::{Result, model};

const LIMIT: f64 = 1.2;

/// Once, and what readahead and the file system's own blocks add.
const MOST_READS: f64 = 1.05;

const JOBS: [(&str, &str, &str); 5] = [
    ("rename", SOURCE, "rename source output --map key_map.json"),
    ("quanto e4m3", SOURCE, "quantize source output"),
    ("nvfp4", SOURCE, "quantize source output --format nvfp4"),
    ("DF11 compress", SOURCE, "compress source output --patterns patterns.json"),
    ("DF11 decompress", PREPARED, "decompress prepared output"),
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
    for (name, input, command) in JOBS.into_iter().filter(|(name, ..)| bench.wants(name)) {
        let mut reads = Vec::new();
        let [copy, ours] = bench.interleave(bench.pairs.min(5), |which| {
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
        let (ratio, reads, ours, copy) = (ours.over(&copy), median(reads), ours.seconds(), copy.seconds());
        // Under one read, the source was not cold, and the row says nothing.
        let is_met = ratio <= LIMIT && (0.99..=MOST_READS).contains(&reads);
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

/// By this process, and by the children that it has waited for.
fn bytes_from_disk() -> Result<u64> {
    let counters = fs::read_to_string("/proc/self/io")?;
    Ok(counters.lines().find_map(|line| line.strip_prefix("read_bytes: ")).ok_or("no counter")?.parse()?)
}
