//! A file that many threads write at once, each at its own offset.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::cloning::clone_range;
use crate::disk::{positioned, sync};
use crate::error::{Result, failed};
use crate::file::InputFile;

/// A write of fewer bytes than this costs less than setting up a mapping.
const LEAST_MAPPED_BYTES: usize = 48 << 10;

/// Writeback is started each time this many bytes are written, so that the last sync has little to wait for.
const WRITEBACK_BYTES: u64 = 16 << 20;

const STREAM_BYTES: usize = 256 << 10;

/// A file of the output, which starts empty.
pub struct OutputFile {
    path: PathBuf,
    file: File,
    size: AtomicU64,
    written: AtomicU64,
    is_in_memory: bool,
    is_durable: bool,
    is_being_written: AtomicBool,
}

impl OutputFile {
    pub(crate) fn create(path: PathBuf) -> Result<OutputFile> {
        let file = File::options().read(true).write(true).create(true).truncate(true).open(&path);
        Ok(OutputFile::of(file.map_err(failed("create", &path))?, path))
    }

    /// An empty file that is only uploaded, and so need never reach the disk. Errors call it `path`.
    pub(crate) fn scratch(file: File, path: PathBuf) -> OutputFile {
        OutputFile { is_durable: false, ..OutputFile::of(file, path) }
    }

    fn of(file: File, path: PathBuf) -> OutputFile {
        let is_in_memory = system::is_in_memory(&file);
        OutputFile {
            path,
            file,
            size: 0.into(),
            written: 0.into(),
            is_in_memory,
            is_durable: true,
            is_being_written: false.into(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Must not be called during a write: a mapped write to a file that shrinks raises SIGBUS.
    pub fn set_size(&self, size: u64) -> Result<()> {
        self.file.set_len(size).map_err(failed("write", &self.path))?;
        self.size.store(size, Relaxed);
        Ok(())
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let written = if self.is_in_memory {
            self.write_to_memory(offset, bytes)
        } else {
            self.write_to_disk(offset, bytes)
        };
        written.map_err(failed("write", &self.path))
    }

    /// Takes `len` bytes from `source` as a reflink. If this returns `false`, the caller must write them.
    pub fn clone_from(&self, source: &InputFile, source_offset: u64, offset: u64, len: u64) -> bool {
        source.on_disk().is_some_and(|source| clone_range(&source, source_offset, &self.file, offset, len))
    }

    fn write_to_disk(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        positioned::write(&self.file, offset, bytes)?;
        let before = self.written.fetch_add(bytes.len() as u64, Relaxed);
        if self.is_durable && before / WRITEBACK_BYTES != (before + bytes.len() as u64) / WRITEBACK_BYTES {
            system::start_writeback(&self.file);
        }
        Ok(())
    }

    /// The kernel lets only one thread at a time write to a file. On tmpfs the other threads use a mapping,
    /// which is slower than a write but faster than waiting for one.
    fn write_to_memory(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let write = || positioned::write(&self.file, offset, bytes);
        if bytes.len() < LEAST_MAPPED_BYTES || offset + bytes.len() as u64 > self.size.load(Relaxed) {
            return write();
        }
        if self.is_being_written.swap(true, Relaxed) {
            // If the mapping fails, as on a full disk, the plain write reports the cause.
            return system::write_mapped(&self.file, offset, bytes).or_else(|_| write());
        }
        let written = write();
        self.is_being_written.store(false, Relaxed);
        written
    }

    /// Lets `write` fill the file from its start, without holding all of that in memory.
    pub fn stream(&self, write: impl FnOnce(&mut Stream) -> io::Result<()>) -> Result<()> {
        let mut stream = BufWriter::with_capacity(STREAM_BYTES, Cursor { file: &self.file, offset: 0 });
        write(&mut stream).and_then(|()| stream.flush()).map_err(failed("write", &self.path))
    }

    /// Waits until the data is on the disk.
    pub fn sync(&self) -> Result<()> {
        if !self.is_durable {
            return Ok(());
        }
        sync(&self.file).map_err(failed("write", &self.path))
    }
}

pub type Stream<'a> = BufWriter<Cursor<'a>>;

pub struct Cursor<'a> {
    file: &'a File,
    offset: u64,
}

impl Write for Cursor<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        positioned::write(self.file, self.offset, bytes)?;
        self.offset += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::os::fd::AsRawFd;

    use memmap2::{Advice, MmapOptions};

    use super::{File, io};

    const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;

    /// Only tmpfs is safe to map. On a disk, a page may need new space at any writeback, and SIGBUS follows
    /// if there is none.
    pub fn is_in_memory(file: &File) -> bool {
        rustix::fs::fstatfs(file).is_ok_and(|system| system.f_type == TMPFS_MAGIC)
    }

    #[allow(unsafe_code)]
    pub fn write_mapped(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
        // SAFETY: the range is inside the file, which is in a locked folder, and no other thread has it.
        let mut pages = unsafe { MmapOptions::new().offset(offset).len(bytes.len()).map_mut(file) }?;
        // Allocate the pages first, so that a full tmpfs gives an error here rather than SIGBUS in the copy.
        pages.advise(Advice::PopulateWrite)?;
        pages.copy_from_slice(bytes);
        Ok(())
    }

    /// Starts writing dirty pages without waiting. If the disk fails, the next sync reports it.
    #[allow(unsafe_code)]
    pub fn start_writeback(file: &File) {
        // SAFETY: a system call that takes no pointer, on a file that is open.
        unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::{File, io};

    pub fn is_in_memory(_: &File) -> bool {
        false
    }

    pub fn write_mapped(_: &File, _: u64, _: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn start_writeback(_: &File) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_beside_another_lands_at_any_offset_and_past_the_end() {
        let Ok(folder) = tempfile::tempdir_in("/dev/shm") else {
            // The harness hides what a passing test prints with `eprintln!`, but not what it writes to the stream.
            let line = b"SKIPPED: mapped writes need the tmpfs /dev/shm\n";
            return std::io::Write::write_all(&mut std::io::stderr(), line).unwrap();
        };
        let file = OutputFile::create(folder.path().join("file")).unwrap();
        let mut expected = vec![0; 5 * LEAST_MAPPED_BYTES + 15];
        fastrand::Rng::with_seed(1).fill(&mut expected);
        file.set_size(expected.len() as u64 - 9).unwrap();
        file.is_being_written.store(true, Relaxed);
        for (index, piece) in expected.chunks(LEAST_MAPPED_BYTES + 3).enumerate().rev() {
            file.write_at((index * piece.len()) as u64, piece).unwrap();
        }
        assert!(std::fs::read(file.path()).unwrap() == expected);
    }
}
