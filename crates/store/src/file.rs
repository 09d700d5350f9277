//! Files that many threads read or write at once, each at its own offset.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::error::{Fault, Result, failed, unreadable};

use crate::staging::PARTIAL_SUFFIX;

const CHANGED: &str = "it changed during the conversion";

/// A file that is only ever read.
#[derive(Debug)]
pub struct InputFile {
    path: PathBuf,
    file: File,
    size: u64,
    modified: Option<SystemTime>,
}

impl InputFile {
    pub fn open(path: &Path) -> Result<InputFile> {
        // Asked before opening, which would block on a named pipe.
        if !fs::metadata(path).map_err(unreadable(path))?.is_file() {
            return Err(Fault::NotAFile.at(path));
        }
        let file = File::open(path).map_err(unreadable(path))?;
        let metadata = file.metadata().map_err(unreadable(path))?;
        Ok(InputFile {
            path: path.to_owned(),
            file,
            size: metadata.len(),
            modified: metadata.modified().ok(),
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        positioned::read(&self.file, offset, out)
            .map_err(|error| {
                if error.kind() == io::ErrorKind::UnexpectedEof { io::Error::other(CHANGED) } else { error }
            })
            .map_err(failed("read", &self.path))
    }

    /// Maps `len` bytes, which the file must hold, from `offset`.
    #[allow(unsafe_code)]
    pub(crate) fn map(&self, offset: u64, len: usize) -> Result<memmap2::Mmap> {
        // SAFETY: the mapping is read-only and lives only while a header is parsed. Another process
        // that rewrites the file in that moment is beyond our reach, as with any mapping.
        unsafe { memmap2::MmapOptions::new().offset(offset).len(len).map(&self.file) }
            .map_err(failed("map", &self.path))
    }

    /// Fails if the file was written to since it was opened.
    pub fn check_unchanged(&self) -> Result<()> {
        let now = self.file.metadata().map_err(failed("read", &self.path))?;
        if (now.len(), now.modified().ok()) == (self.size, self.modified) {
            return Ok(());
        }
        Err(failed("read", &self.path)(io::Error::other(CHANGED)))
    }
}

/// A new, empty file.
pub struct OutputFile {
    path: PathBuf,
    file: File,
}

impl OutputFile {
    pub(crate) fn create(path: PathBuf) -> Result<OutputFile> {
        let file = File::create(&path).map_err(failed("create", &path))?;
        Ok(OutputFile { path, file })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn set_size(&self, size: u64) -> Result<()> {
        self.file.set_len(size).map_err(failed("write", &self.path))
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        positioned::write(&self.file, offset, bytes).map_err(failed("write", &self.path))
    }

    /// Waits until the data is on the disk.
    pub fn sync(&self) -> Result<()> {
        self.file.sync_all().map_err(failed("write", &self.path))
    }
}

/// Writes a small file that is whole or absent, in place of any that is there.
pub fn write_whole(path: &Path, text: &str) -> Result<()> {
    let mut partial = path.as_os_str().to_owned();
    partial.push(format!(".{}{PARTIAL_SUFFIX}", std::process::id()));
    let written = fs::write(&partial, text).and_then(|()| fs::rename(&partial, path));
    written.inspect_err(|_| drop(fs::remove_file(&partial))).map_err(failed("write", path))
}

#[cfg(unix)]
mod positioned {
    use std::os::unix::fs::FileExt;

    use super::{File, io};

    pub fn read(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
        file.read_exact_at(out, offset)
    }

    pub fn write(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
        file.write_all_at(bytes, offset)
    }
}

#[cfg(windows)]
mod positioned {
    use std::os::windows::fs::FileExt;

    use super::{File, io};

    fn repeat(len: usize, mut step: impl FnMut(usize) -> io::Result<usize>) -> io::Result<()> {
        let mut done = 0;
        while done < len {
            match step(done)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                moved => done += moved,
            }
        }
        Ok(())
    }

    pub fn read(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
        repeat(out.len(), |done| file.seek_read(&mut out[done..], offset + done as u64))
    }

    pub fn write(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
        repeat(bytes.len(), |done| file.seek_write(&bytes[done..], offset + done as u64))
    }
}
