//! The floor of a job: a process that reads the job's input and writes as many bytes, and computes nothing.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::Result;
use crate::timing::{Bench, OUTPUT, Timing};

const BLOCK_BYTES: u64 = 256 << 10;
const PAGE_BYTES: u64 = 4096;

/// What a job reads and writes.
pub struct Traffic {
    /// The folders that it reads.
    pub inputs: Vec<&'static str>,
    pub output_bytes: u64,
}

impl Traffic {
    /// Times the floor. The benchmark runs itself for that, so that a whole process is timed here too.
    pub fn time(&self, bench: &Bench) -> Result<Timing> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--threads", &bench.threads.to_string()]);
        command.args(["--floor-writes", &self.output_bytes.to_string()]);
        command.args(["--floor-reads", &self.inputs.join(",")]);
        bench.time_command(&mut command)
    }
}

/// Reads every file of `folders`, and meanwhile writes `output_bytes` to one file.
pub fn run(folders: &[PathBuf], output_bytes: u64, threads: usize) -> Result<()> {
    let mut blocks = Vec::new();
    let mut files = Vec::new();
    for folder in folders {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let metadata = entry.metadata()?;
            // A subfolder holds only side files.
            if metadata.is_dir() {
                continue;
            }
            let count = metadata.len().div_ceil(BLOCK_BYTES);
            blocks.extend((0..count).map(|block| (files.len(), block * BLOCK_BYTES)));
            files.push(entry.path());
        }
    }
    fs::create_dir(OUTPUT)?;
    let output = Path::new(OUTPUT).join("floor");
    File::create(&output)?;

    // Each block read is followed by its share of the output, in whole pages.
    let count = blocks.len() as u64;
    let edge = |block: u64| output_bytes / PAGE_BYTES * block / count * PAGE_BYTES;
    let next = AtomicU64::new(0);
    let work = || -> io::Result<()> {
        let mut inputs = files.iter().map(File::open).collect::<io::Result<Vec<_>>>()?;
        let mut output = File::options().write(true).open(&output)?;
        let mut buffer = vec![0; BLOCK_BYTES.max(edge(1) + PAGE_BYTES) as usize];
        loop {
            let block = next.fetch_add(1, Relaxed);
            let Some(&(file, offset)) = blocks.get(block as usize) else { return Ok(()) };
            inputs[file].seek(SeekFrom::Start(offset))?;
            let _read = inputs[file].read(&mut buffer[..BLOCK_BYTES as usize])?;
            output.seek(SeekFrom::Start(edge(block)))?;
            output.write_all(&buffer[..(edge(block + 1) - edge(block)) as usize])?;
        }
    };
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| Ok(worker.join().map_err(|_| "a thread panicked")??))
    })
}
