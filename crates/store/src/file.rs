//! Files that many threads read at once, each at its own offset.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use std::{fmt, io};

use crate::error::{Fault, Result, failed, unreadable};
use crate::hub::{HubFile, HubPath};
use crate::staging::PARTIAL_SUFFIX;
use crate::torch::Strided;

const CHANGED: &str = "it changed during the conversion";

/// A file that is only ever read.
pub struct InputFile {
    path: PathBuf,
    size: u64,
    backing: Backing,
}

enum Backing {
    Disk {
        file: File,
        modified: Option<SystemTime>,
    },
    Hub(Arc<HubFile>),
    /// One tensor of another file, put in row order.
    Reordered(Strided),
}

impl fmt::Debug for InputFile {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.path.fmt(formatter)
    }
}

impl InputFile {
    pub fn open(path: &Path) -> Result<InputFile> {
        if let Some(place) = HubPath::find(path)? {
            let file = HubFile::open(place, path)?;
            return Ok(InputFile {
                path: path.to_owned(),
                size: file.size,
                backing: Backing::Hub(file.into()),
            });
        }
        // Asked before opening, which would block on a named pipe.
        if !fs::metadata(path).map_err(unreadable(path))?.is_file() {
            return Err(Fault::NotAFile.at(path));
        }
        let file = File::open(path).map_err(unreadable(path))?;
        let metadata = file.metadata().map_err(unreadable(path))?;
        let backing = Backing::Disk { file, modified: metadata.modified().ok() };
        Ok(InputFile { path: path.to_owned(), size: metadata.len(), backing })
    }

    pub(crate) fn reordered(tensor: Strided, size: u64) -> InputFile {
        InputFile { path: tensor.file.path.clone(), size, backing: Backing::Reordered(tensor) }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Whether reading it takes the network.
    pub(crate) fn is_remote(&self) -> bool {
        matches!(&self.backing, Backing::Hub(file) if file.cached.is_none())
    }

    /// Tells this file from others, and from itself after a change. It holds a path and a time.
    pub fn stamp(&self) -> String {
        match &self.backing {
            Backing::Disk { modified, .. } => {
                let path = fs::canonicalize(&self.path).unwrap_or_else(|_| self.path.clone());
                let time = modified.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
                format!("{} {} {}", self.size, time.unwrap_or_default().as_nanos(), path.display())
            }
            Backing::Hub(file) => file.stamp(),
            Backing::Reordered(tensor) => tensor.file.stamp(),
        }
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        match &self.backing {
            Backing::Disk { file, .. } => positioned::read(file, offset, out)
                .map_err(|error| {
                    if error.kind() == io::ErrorKind::UnexpectedEof {
                        io::Error::other(CHANGED)
                    } else {
                        error
                    }
                })
                .map_err(failed("read", &self.path)),
            Backing::Hub(file) => file.read_at(offset, out),
            Backing::Reordered(tensor) => tensor.read_at(offset, out),
        }
    }

    /// As [`read_at`](Self::read_at), for a header: nothing around it is fetched.
    pub(crate) fn read_only(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        match &self.backing {
            Backing::Hub(file) => file.read_only(offset, out),
            _ => self.read_at(offset, out),
        }
    }

    /// Shows `len` bytes, which the file must hold, from `offset`.
    ///
    /// They are read into an anonymous mapping, which goes back to the system at once. A mapping of the
    /// file itself would kill the process with SIGBUS if the file shrank.
    pub(crate) fn view<T>(&self, offset: u64, len: usize, look: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let mut bytes = memmap2::MmapMut::map_anon(len).map_err(failed("read", &self.path))?;
        self.read_only(offset, &mut bytes).map(|()| look(&bytes))
    }

    /// Fails if the file was written to since it was opened.
    pub fn check_unchanged(&self) -> Result<()> {
        let (file, modified) = match &self.backing {
            Backing::Disk { file, modified } => (file, modified),
            Backing::Hub(file) => return file.cached.as_ref().map_or(Ok(()), InputFile::check_unchanged),
            Backing::Reordered(tensor) => return tensor.file.check_unchanged(),
        };
        let now = file.metadata().map_err(failed("read", &self.path))?;
        if (now.len(), now.modified().ok()) == (self.size, *modified) {
            return Ok(());
        }
        Err(failed("read", &self.path)(io::Error::other(CHANGED)))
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
pub(crate) mod positioned {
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
pub(crate) mod positioned {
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
