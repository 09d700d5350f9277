//! Times whole ckptforge processes against `cp`, in interleaved pairs. Run it with `cargo bench`.

mod jobs;
mod model;

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use clap::Parser;
use wait4::Wait4;

use crate::jobs::Job;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const MIN_SOURCE_BYTES: u64 = 500_000_000;
const MAX_RSS_MIB: f64 = 128.0;

/// Memory that has lain free is slow to touch again, so the first pairs do not count.
const WARM_UP_PAIRS: usize = 2;

#[derive(Parser)]
struct Arguments {
    /// Run only the jobs whose names contain this
    filter: Option<String>,
    /// A folder with a BF16 Llama of 500 MB or more [default: a generated one]
    #[arg(long)]
    model: Option<PathBuf>,
    /// A folder with a BF16 Granite mixture of experts [default: a generated one]
    #[arg(long)]
    moe: Option<PathBuf>,
    /// Where to work; a tmpfs
    #[arg(long, default_value = "/dev/shm")]
    dir: PathBuf,
    #[arg(long, default_value_t = 2)]
    threads: usize,
    #[arg(long, default_value_t = 15)]
    pairs: usize,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

struct Timing {
    seconds: f64,
    rss_mib: f64,
}

fn main() -> Result<ExitCode> {
    let arguments = Arguments::parse();
    if !arguments.bench {
        println!("skipped: the benchmark runs under `cargo bench`");
        return Ok(ExitCode::SUCCESS);
    }
    let scratch = tempfile::tempdir_in(&arguments.dir)?;
    let folder = scratch.path();
    for (name, given, shapes) in
        [(jobs::SOURCE, &arguments.model, model::llama()), (jobs::MOE, &arguments.moe, model::granite())]
    {
        model::provide(given.as_deref(), shapes, &folder.join(name))?;
        match size_of_folder(&folder.join(name))? {
            bytes @ ..MIN_SOURCE_BYTES => {
                return Err(format!("`{name}` has {bytes} bytes, too few to time").into());
            }
            bytes => println!("{name}: {} MB", bytes / 1_000_000),
        }
    }
    jobs::write_maps(folder)?;

    println!("{} threads, {} pairs\n", arguments.threads, arguments.pairs);
    println!("| job | time over cp | at most | best over best | seconds | cp seconds | peak RSS, MiB |");
    println!("|---|---|---|---|---|---|---|");
    let mut all_met = true;
    for job in jobs::JOBS
        .iter()
        .filter(|job| arguments.filter.as_ref().is_none_or(|filter| job.name.contains(filter)))
    {
        all_met &= measure(job, folder, &arguments)?;
    }
    Ok(if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Prints the job's row, and returns whether it met its limits.
fn measure(job: &Job, folder: &Path, arguments: &Arguments) -> Result<bool> {
    let run = |line: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ckptforge"));
        time(
            command
                .args(line.split(' '))
                .args(["--quiet", "--threads", &arguments.threads.to_string()])
                .current_dir(folder),
        )
    };
    let remove = |name: &str| fs::remove_dir_all(folder.join(name)).ok();
    job.setup.map(run).transpose()?;
    let source = job.command.split(' ').nth(1).ok_or("a job needs a source")?;

    // cp copies the source, or the output where that is larger.
    run(job.command)?;
    let size = |name: &str| size_of_folder(&folder.join(name)).unwrap_or(0);
    let copied = if size(jobs::OUTPUT) > size(source) {
        fs::rename(folder.join(jobs::OUTPUT), folder.join("larger")).map(|()| "larger")?
    } else {
        source
    };

    let mut pairs = Vec::new();
    for _ in 0..WARM_UP_PAIRS + arguments.pairs {
        remove(jobs::OUTPUT);
        let copy = time(Command::new("cp").args(["-r", copied, jobs::OUTPUT]).current_dir(folder))?;
        remove(jobs::OUTPUT);
        pairs.push((run(job.command)?, copy));
    }
    for name in [jobs::OUTPUT, jobs::PREPARED, "larger"] {
        remove(name);
    }

    let median = |figure: fn(&(Timing, Timing)) -> f64| {
        let mut figures: Vec<f64> = pairs[WARM_UP_PAIRS..].iter().map(figure).collect();
        figures.sort_by(f64::total_cmp);
        figures[figures.len() / 2]
    };
    let (ratio, ours, copy) = (
        median(|(ours, copy)| ours.seconds / copy.seconds),
        median(|pair| pair.0.seconds),
        median(|pair| pair.1.seconds),
    );
    let rss = pairs.iter().map(|(ours, _)| ours.rss_mib).fold(0.0, f64::max);
    let is_met = ratio <= job.limit && rss < MAX_RSS_MIB;
    // Noise only ever adds time, and adds more to cp, so this ratio is the harsher one.
    let best =
        |seconds: fn(&(Timing, Timing)) -> f64| pairs.iter().map(seconds).fold(f64::INFINITY, f64::min);
    let (best, verdict) =
        (best(|pair| pair.0.seconds) / best(|pair| pair.1.seconds), if is_met { "" } else { " MISSED" });
    println!(
        "| {} | {ratio:.2} | {:.2} | {best:.2} | {ours:.2} | {copy:.2} | {rss:.0} |{verdict}",
        job.name, job.limit
    );
    Ok(is_met)
}

fn time(command: &mut Command) -> Result<Timing> {
    let start = Instant::now();
    let finished = command.stderr(Stdio::null()).spawn()?.wait4()?;
    let timing = Timing {
        seconds: start.elapsed().as_secs_f64(),
        rss_mib: finished.rusage.maxrss as f64 / f64::from(1 << 20),
    };
    if finished.status.success() { Ok(timing) } else { Err(format!("{command:?} failed").into()) }
}

fn size_of_folder(folder: &Path) -> Result<u64> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.metadata()?.len())).sum()
}
