//! The locks that keep runs at one `DST` apart. The system frees them when a process dies.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use crate::disk::sync;
use crate::error::{Fault, Result, failed};

/// A file that can be locked, and can hold a note.
pub(super) struct Lock {
    file: File,
    path: PathBuf,
    /// Some network file systems have no locks. Parts need them, but a lone run can go on without.
    is_required: bool,
}

impl Lock {
    pub(super) fn open(path: PathBuf, is_required: bool) -> Result<Lock> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        Ok(Lock { file: file.map_err(failed("create", &path))?, path, is_required })
    }

    pub(super) fn wait(&self) -> Result<()> {
        self.outcome(self.file.lock().map_err(TryLockError::Error))?;
        Ok(())
    }

    /// Takes the lock exclusively without waiting. False if another run holds it.
    pub(super) fn take(&self) -> Result<bool> {
        self.outcome(self.file.try_lock())
    }

    pub(super) fn take_shared(&self) -> Result<bool> {
        self.outcome(self.file.try_lock_shared())
    }

    pub(super) fn release(&self) -> Result<()> {
        self.outcome(self.file.unlock().map_err(TryLockError::Error))?;
        Ok(())
    }

    fn outcome(&self, locked: Result<(), TryLockError>) -> Result<bool> {
        let folder = self.path.parent().unwrap_or(Path::new(""));
        match locked {
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(_)) if self.is_required => Err(Fault::NoLocks.at(folder)),
            // A run that was ending removed the file after we opened it, so this lock excludes nobody.
            _ if self.file.metadata().is_ok_and(|metadata| is_removed(&metadata)) => {
                Err(Fault::Busy.at(folder))
            }
            _ => Ok(true),
        }
    }

    pub(super) fn note(&self) -> Result<String> {
        let mut file = &self.file;
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut bytes)).map_err(failed("read", &self.path))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    pub(super) fn set_note(&self, note: &str) -> Result<()> {
        let write = |mut file: &File| -> io::Result<()> {
            file.set_len(0)?;
            file.rewind()?;
            file.write_all(note.as_bytes())?;
            sync(file)
        };
        write(&self.file).map_err(failed("write", &self.path))
    }
}

#[cfg(unix)]
fn is_removed(metadata: &fs::Metadata) -> bool {
    std::os::unix::fs::MetadataExt::nlink(metadata) == 0
}

#[cfg(not(unix))]
fn is_removed(_: &fs::Metadata) -> bool {
    false
}
