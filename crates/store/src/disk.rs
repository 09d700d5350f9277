//! Files and folders on a local disk.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use walkdir::{DirEntry, WalkDir};

use crate::error::{Error, Fault, Result, failed, unreadable};

/// A regular file that many threads read at once, each at its own offset.
pub(crate) struct DiskFile {
    path: PathBuf,
    pub file: File,
    pub size: u64,
    modified: Option<SystemTime>,
}

impl DiskFile {
    pub fn open(path: &Path) -> Result<DiskFile> {
        // Opening a named pipe would block, so the kind of file is checked first.
        if !fs::metadata(path).map_err(unreadable(path))?.is_file() {
            return Err(Fault::NotAFile.at(path));
        }
        let file = File::open(path).map_err(unreadable(path))?;
        let metadata = file.metadata().map_err(unreadable(path))?;
        Ok(DiskFile { path: path.to_owned(), file, size: metadata.len(), modified: metadata.modified().ok() })
    }

    /// The file's size, modification time and real path.
    pub fn stamp(&self) -> String {
        let path = fs::canonicalize(&self.path).unwrap_or_else(|_| self.path.clone());
        let time = self.modified.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        format!("{} {} {}", self.size, time.unwrap_or_default().as_nanos(), path.display())
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        positioned::read(&self.file, offset, out).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => self.changed(),
            _ => failed("read", &self.path)(error),
        })
    }

    /// Fails if the file was written to since it was opened.
    pub fn check_unchanged(&self) -> Result<()> {
        let now = self.file.metadata().map_err(failed("read", &self.path))?;
        if now.len() == self.size && now.modified().ok() == self.modified {
            Ok(())
        } else {
            Err(self.changed())
        }
    }

    fn changed(&self) -> Error {
        failed("read", &self.path)(io::Error::other("it changed during the conversion"))
    }
}

/// Every file beneath `folder` that `skip` does not prune, by its relative name with `/` as the separator.
/// Links are not followed, and count as files.
pub(crate) fn files_beneath(
    folder: &Path,
    skip: impl Fn(&DirEntry) -> bool,
) -> Result<BTreeMap<String, PathBuf>> {
    let mut files = BTreeMap::new();
    for entry in WalkDir::new(folder).min_depth(1).into_iter().filter_entry(|entry| !skip(entry)) {
        let entry = entry.map_err(|error| failed("list", folder)(error.into()))?;
        if !entry.file_type().is_dir() {
            let segments = entry.path().strip_prefix(folder).unwrap_or(entry.path()).iter();
            let name = segments.map(|segment| segment.to_string_lossy()).collect::<Vec<_>>().join("/");
            files.insert(name, entry.into_path());
        }
    }
    Ok(files)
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
