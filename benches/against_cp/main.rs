//! Times whole ckptforge processes against `cp` and against the peers. Run it with `cargo bench`.

mod adapter;
mod disk;
mod distributed;
mod error;
mod floor;
mod gguf;
mod imatrix;
mod jobs;
mod model;
mod peers;
mod plot;
mod published;
mod recipe;
mod scaling;
mod timing;
mod transpose;
mod wide;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, ValueEnum};

use crate::error::Result;
use crate::timing::Bench;

const MIN_SOURCE_BYTES: u64 = 500_000_000;

#[derive(Parser)]
struct Arguments {
    /// Run only the rows whose names contain one of these
    filters: Vec<String>,
    /// Run only these tables [default: all]
    #[arg(long, value_delimiter = ',')]
    only: Vec<Table>,
    /// A folder with a BF16 Llama of 500 MB or more; the peers need one [default: a generated one]
    #[arg(long)]
    model: Option<PathBuf>,
    /// A folder with a BF16 Granite mixture of experts [default: a generated one]
    #[arg(long)]
    moe: Option<PathBuf>,
    /// Where to work: a tmpfs with 19 GB free, or 9 GB without the scaling table
    #[arg(long, default_value = "/dev/shm")]
    dir: PathBuf,
    /// Where to work for the disk table
    #[arg(long, default_value = env!("CARGO_TARGET_TMPDIR"))]
    disk: PathBuf,
    /// Draw the jobs table in this SVG file
    #[arg(long)]
    plot: Option<PathBuf>,
    /// The ckptforge to time
    #[arg(long, default_value = env!("CARGO_BIN_EXE_ckptforge"))]
    binary: PathBuf,
    #[arg(long, default_value_t = 2)]
    threads: usize,
    /// How many times each command is timed
    #[arg(long, default_value_t = 15, alias = "pairs")]
    rounds: usize,
    /// Makes this process a floor, which reads these folders
    #[arg(long, hide = true, value_delimiter = ',')]
    floor_reads: Vec<PathBuf>,
    #[arg(long, hide = true, default_value_t = 0)]
    floor_writes: u64,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Table {
    Jobs,
    Recipe,
    Gguf,
    Peers,
    Disk,
    Scaling,
}

fn main() -> Result<ExitCode> {
    let arguments = Arguments::parse();
    if !arguments.floor_reads.is_empty() {
        floor::run(&arguments.floor_reads, arguments.floor_writes, arguments.threads)?;
        return Ok(ExitCode::SUCCESS);
    }
    if !arguments.bench {
        println!("skipped: the benchmark runs under `cargo bench`");
        return Ok(ExitCode::SUCCESS);
    }
    let wants = |table| arguments.only.is_empty() || arguments.only.contains(&table);
    let binary = std::path::absolute(&arguments.binary)?;
    let bench_in =
        |parent| Bench::new(parent, &binary, arguments.threads, arguments.rounds, &arguments.filters);
    let isa = ckptforge_codec::Isa::current().name();
    println!("{} threads, {} rounds, {isa}", arguments.threads, arguments.rounds);

    let bench = bench_in(&arguments.dir)?;
    let sources = [
        (jobs::SOURCE, &arguments.model, model::llama()),
        (jobs::MOE, &arguments.moe, model::granite()),
        (jobs::V4, &None, model::deepseek_v4()),
    ];
    for (name, given, shapes) in sources {
        model::provide(given.as_deref(), shapes, &bench.path(name))?;
        match bench.size_of(name) {
            bytes @ ..MIN_SOURCE_BYTES => {
                return Err(format!("`{name}` has {bytes} bytes, too few to time").into());
            }
            bytes => println!("{name}: {} MB", bytes / 1_000_000),
        }
    }
    wide::generate(&bench.path(jobs::WIDE))?;
    println!("{}: {} MB", jobs::WIDE, bench.size_of(jobs::WIDE) / 1_000_000);
    jobs::write_maps(&bench)?;

    let mut all_met = true;
    if wants(Table::Jobs) {
        let rows = jobs::table(&bench)?;
        all_met &= rows.iter().all(|row| row.is_met);
        if let Some(path) = &arguments.plot {
            plot::draw(&rows, path)?;
        }
    }
    if wants(Table::Recipe) {
        all_met &= recipe::table(&bench)?;
    }
    if wants(Table::Gguf) {
        all_met &= gguf::table(&bench)?;
    }
    match (wants(Table::Peers), &arguments.model) {
        (true, Some(_)) => all_met &= peers::table(&bench)?,
        (true, None) => println!("\nskipped: the peers need a real model, by --model"),
        (false, _) => {}
    }
    if wants(Table::Disk) {
        all_met &= disk::table(&bench_in(&arguments.disk)?, &bench.path(jobs::SOURCE))?;
    }
    drop(bench);
    if wants(Table::Scaling) {
        all_met &= scaling::table(&bench_in(&arguments.dir)?)?;
    }
    Ok(if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
