//! Times the Python tools that do the same jobs, on the same model. `peers.py` runs them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::error::Result;
use crate::jobs::PREPARED;
use crate::timing::{Bench, OUTPUT, Series, Timing, print_head, print_row};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// How many times as long as ckptforge's whole process a peer must take.
enum Bar {
    /// The peer's whole process is timed.
    Process(f64),
    /// The peer's start-up is left out.
    OwnWork(f64),
}

struct PeerRun {
    process: Timing,
    /// The seconds that the peer spent on the job itself, without its start-up.
    own_seconds: f64,
}

struct Peer {
    name: &'static str,
    /// The name of the job in `peers.py`.
    job: &'static str,
    ours: &'static str,
    runs: usize,
    bar: Bar,
}

const fn peer(name: &'static str, job: &'static str, ours: &'static str) -> Peer {
    Peer { name, job, ours, runs: 2, bar: Bar::Process(25.0) }
}

const PEERS: [Peer; 7] = [
    peer("optimum-quanto", "quanto", "quantize source output"),
    peer("llm-compressor, FP8", "FP8_DYNAMIC", "quantize source output --format fp8-channel"),
    peer("llm-compressor, MXFP8", "MXFP8A16", "quantize source output --format mxfp8"),
    peer("llm-compressor, NVFP4", "NVFP4A16", "quantize source output --format nvfp4"),
    // dfloat11 takes minutes, so it runs once.
    Peer { runs: 1, ..peer("dfloat11", "dfloat11", "compress source output --patterns patterns.json") },
    Peer { bar: Bar::OwnWork(1.0), ..peer("ZipNN, compress", "zip", "compress source output --for storage") },
    Peer { bar: Bar::OwnWork(1.0), ..peer("ZipNN, decompress", "unzip", "decompress prepared output") },
];

/// Returns whether every bar was met.
pub fn table(bench: &Bench) -> Result<bool> {
    let python = environment(bench)?;
    let run = |job: &str| {
        bench.remove(OUTPUT);
        let mut command = Command::new(&python);
        command
            .arg(Path::new(ROOT).join("benches/against_cp/peers.py"))
            .args([job, &bench.threads.to_string()]);
        let process = bench.time_command(&mut command)?;
        let own_seconds = fs::read_to_string(bench.path("own-seconds"))?.parse()?;
        Result::Ok(PeerRun { process, own_seconds })
    };
    // The rows for decompression need a compressed model from each tool.
    run("zip")?;
    fs::rename(bench.path(OUTPUT), bench.path("zipped"))?;
    bench.forge("compress source prepared --for storage")?;

    print_head(
        "peer | seconds | without start-up | peak RSS, MiB | ckptforge seconds | peak RSS, MiB | times faster | without start-up",
    );
    let mut all_met = true;
    for Peer { name, job, ours, runs, bar } in PEERS.into_iter().filter(|peer| bench.wants(peer.name)) {
        let mut theirs = Series::default();
        let mut own_work = f64::INFINITY;
        let mut forge = Series::default();
        for _ in 0..runs {
            let peer_run = run(job)?;
            theirs.0.push(peer_run.process);
            own_work = own_work.min(peer_run.own_seconds);
            let [series] = bench.interleave(3, |_| bench.forge(ours))?;
            forge.0.extend(series.0);
        }
        // The peer's best time is compared with our second best, so that noise does not flatter us.
        let whole = theirs.best();
        let ours = forge.seconds();
        let is_met = match bar {
            Bar::Process(times) => whole >= times * ours,
            Bar::OwnWork(times) => own_work >= times * ours,
        };
        let their_rss = theirs.rss_mib();
        let our_rss = forge.rss_mib();
        let times = whole / ours;
        let own_times = own_work / ours;
        let cells = format!(
            "{name} | {whole:.1} | {own_work:.2} | {their_rss:.0} | {ours:.2} | {our_rss:.0} | {times:.0} | {own_times:.1}"
        );
        all_met &= print_row(&cells, is_met);
    }
    bench.remove(PREPARED);
    bench.remove("zipped");
    Ok(all_met)
}

/// Adds ZipNN to the tests' pinned environment, and returns the path of its Python.
fn environment(bench: &Bench) -> Result<PathBuf> {
    let made = Command::new(Path::new(ROOT).join("tests/interop/environment")).output()?;
    if !made.status.success() {
        return Err(String::from_utf8_lossy(&made.stderr).into());
    }
    let programs = Path::new(String::from_utf8(made.stdout)?.trim_end()).join("bin");
    let python = programs.join("python");
    let install = "pip install --native-tls --no-deps zipnn==0.5.4 --python".split(' ');
    bench.time_command(Command::new(programs.join("uv")).args(install).arg(&python))?;
    Ok(python)
}
