//! A scratch folder, and the timing of processes that run in it.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use wait4::Wait4;

use crate::error::Result;

/// The folder that every timed command writes.
pub const OUTPUT: &str = "output";

/// The most memory that a job may use on two threads, not counting its plan.
pub const MAX_RSS_MIB: f64 = 128.0;

#[derive(Clone, Copy)]
pub struct Timing {
    pub seconds: f64,
    pub rss_mib: f64,
}

/// The timings of one command, one for each round.
#[derive(Clone, Default)]
pub struct Series(pub Vec<Timing>);

impl Series {
    /// The second fastest time. Noise adds time, and more of it to `cp`, so a median would flatter us. The
    /// very fastest can be a fluke.
    pub fn seconds(&self) -> f64 {
        let mut seconds: Vec<f64> = self.0.iter().map(|timing| timing.seconds).collect();
        seconds.sort_by(f64::total_cmp);
        seconds[1.min(seconds.len() - 1)]
    }

    pub fn best(&self) -> f64 {
        self.0.iter().map(|timing| timing.seconds).fold(f64::INFINITY, f64::min)
    }

    pub fn rss_mib(&self) -> f64 {
        self.0.iter().map(|timing| timing.rss_mib).fold(0.0, f64::max)
    }

    pub fn over(&self, other: &Series) -> f64 {
        self.seconds() / other.seconds()
    }
}

pub struct Bench {
    folder: tempfile::TempDir,
    binary: PathBuf,
    pub threads: usize,
    pub rounds: usize,
    filters: Vec<String>,
}

impl Bench {
    pub fn new(
        parent: &Path,
        binary: &Path,
        threads: usize,
        rounds: usize,
        filters: &[String],
    ) -> Result<Bench> {
        Ok(Bench {
            folder: tempfile::tempdir_in(parent)?,
            binary: binary.into(),
            threads,
            rounds,
            filters: filters.into(),
        })
    }

    pub fn wants(&self, row: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|filter| row.contains(filter))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn remove(&self, folder: &str) {
        fs::remove_dir_all(self.path(folder)).ok();
    }

    /// Returns the total size of a folder's files, or zero if there is no such folder.
    pub fn size_of(&self, folder: &str) -> u64 {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten();
        entries.filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len())).sum()
    }

    /// Runs ckptforge with arguments that are split at spaces.
    pub fn forge(&self, line: &str) -> Result<Timing> {
        self.time(&self.binary, &format!("{line} --quiet --threads {}", self.threads))
    }

    pub fn copy(&self, folder: &str) -> Result<Timing> {
        self.time("cp", &format!("-r {folder} {OUTPUT}"))
    }

    pub fn time(&self, program: impl AsRef<OsStr>, line: &str) -> Result<Timing> {
        self.time_command(Command::new(program).args(line.split(' ')))
    }

    pub fn time_command(&self, command: &mut Command) -> Result<Timing> {
        let log = self.path("stderr");
        command.current_dir(self.path("")).stdout(Stdio::null()).stderr(fs::File::create(&log)?);
        // On Linux a child's peak RSS starts at its parent's, and this lowers that to what is in use now.
        fs::write("/proc/self/clear_refs", "5").ok();
        let start = Instant::now();
        let finished = command.spawn()?.wait4()?;
        let seconds = start.elapsed().as_secs_f64();
        if !finished.status.success() {
            return Err(format!("{command:?} failed: {}", fs::read_to_string(log)?).into());
        }
        Ok(Timing { seconds, rss_mib: finished.rusage.maxrss as f64 / f64::from(1 << 20) })
    }

    /// Runs `N` commands in turn, round after round, so that a slow period affects them all alike.
    pub fn interleave<const N: usize>(
        &self,
        rounds: usize,
        mut run: impl FnMut(usize) -> Result<Timing>,
    ) -> Result<[Series; N]> {
        let mut all = std::array::from_fn(|_| Series::default());
        for _ in 0..rounds {
            for (which, series) in all.iter_mut().enumerate() {
                self.remove(OUTPUT);
                series.0.push(run(which)?);
            }
        }
        self.remove(OUTPUT);
        Ok(all)
    }
}

/// Starts a table in Markdown; `columns` are separated by bars.
pub fn print_head(columns: &str) {
    println!("\n| {columns} |\n|{}", "---|".repeat(columns.split('|').count()));
}

/// Prints a row of the table, marked if it missed its limit. Returns `is_met`.
pub fn print_row(cells: &str, is_met: bool) -> bool {
    println!("| {cells} |{}", if is_met { "" } else { " MISSED" });
    is_met
}
