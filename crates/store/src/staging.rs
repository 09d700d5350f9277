//! Output that is whole or absent: written in `DST.partial`, synced, then renamed.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use crate::destination::Destination;
use crate::error::{Fault, Result, failed, unreadable};
use crate::file::OutputFile;

pub(crate) const PARTIAL_SUFFIX: &str = ".partial";

/// Marks `DST.partial` as ours, and is locked while a run writes there.
const LOCK: &str = "ckptforge.lock";
const NEW: &str = "new";
const REPLACED: &str = "replaced";

/// A locked `DST.partial`. Dropping it leaves it on disk; nothing is committed implicitly.
pub struct Staging<'a> {
    destination: &'a Destination,
    partial: PathBuf,
    lock: File,
}

impl<'a> Staging<'a> {
    /// Takes `DST.partial`, and clears what an earlier run left there.
    pub fn begin(destination: &'a Destination) -> Result<Staging<'a>> {
        let partial = destination.partial();
        let is_empty = || fs::read_dir(&partial).is_ok_and(|mut entries| entries.next().is_none());
        if partial.is_symlink() || (partial.exists() && !is_empty() && !partial.join(LOCK).is_file()) {
            return Err(
                Fault::Unsuitable("is in the way, and ckptforge did not write it; move it").at(&partial)
            );
        }
        fs::create_dir_all(&partial).map_err(failed("create", &partial))?;
        let lock = File::options()
            .append(true)
            .create(true)
            .open(partial.join(LOCK))
            .map_err(failed("create", &partial))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Err(Fault::Busy.at(&partial)),
            // Some network file systems have no locks; that must not stop a lone run.
            Ok(()) | Err(TryLockError::Error(_)) => {}
        }
        let staging = Staging { destination, partial, lock };
        staging.clear()?;
        fs::create_dir(staging.partial.join(NEW)).map_err(failed("create", &staging.partial))?;
        Ok(staging)
    }

    /// The output so far: the folder, or the single file.
    pub fn output(&self) -> PathBuf {
        let file = self.destination.file_stem().and(self.destination.path.file_name());
        self.partial.join(NEW).join(file.unwrap_or_default())
    }

    /// The path of the output file `name`, with its folder made.
    fn prepare(&self, name: &str) -> Result<PathBuf> {
        let path = self.partial.join(NEW).join(name);
        path.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed("create", &path))?;
        Ok(path)
    }

    pub fn create(&self, name: &str) -> Result<OutputFile> {
        OutputFile::create(self.prepare(name)?)
    }

    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        let file = self.create(name)?;
        file.write_at(0, text.as_bytes())?;
        file.sync()
    }

    /// Copies contents only: a cache's read-only mode is not the output's.
    pub fn copy(&self, name: &str, from: &Path) -> Result<()> {
        let (mut input, path) = (File::open(from).map_err(unreadable(from))?, self.prepare(name)?);
        let copied = File::create(&path)
            .and_then(|mut output| io::copy(&mut input, &mut output).and_then(|_| output.sync_all()));
        copied.map_err(failed("write", &path))
    }

    /// Puts the output in place.
    pub fn commit(self) -> Result<()> {
        if let Err(taken) = self.destination.check_is_free() {
            self.discard()?;
            return Err(taken);
        }
        let (new, target) = (self.partial.join(NEW), &self.destination.path);
        match self.destination.file_stem() {
            Some(_) => move_files(&new, target),
            None => {
                sync_folder(&new).and_then(|()| replace_folder(&new, target, &self.partial.join(REPLACED)))
            }
        }
        .and_then(|()| target.parent().map_or(Ok(()), sync_folder))
        .map_err(failed("move the output to", target))?;
        self.discard()
    }

    /// Removes `DST.partial`.
    pub fn discard(self) -> Result<()> {
        self.clear()?;
        let removed = fs::remove_file(self.partial.join(LOCK));
        // Closed before the folder goes, since NFS keeps a placeholder for an open file.
        drop(self.lock);
        removed.and_then(|()| fs::remove_dir(&self.partial)).map_err(failed("remove", &self.partial))
    }

    fn clear(&self) -> Result<()> {
        let folders = [NEW, REPLACED].map(|name| self.partial.join(name));
        folders
            .iter()
            .filter(|folder| folder.exists())
            .try_for_each(|folder| fs::remove_dir_all(folder).map_err(failed("remove", folder)))
    }
}

/// Moves a single file's companions, and then the file, whose arrival says that all is there.
fn move_files(new: &Path, target: &Path) -> io::Result<()> {
    let mut names = fs::read_dir(new)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.sort_by_key(|name| Some(name.as_os_str()) == target.file_name());
    names.iter().try_for_each(|name| fs::rename(new.join(name), target.with_file_name(name)))
}

fn replace_folder(new: &Path, target: &Path, aside: &Path) -> io::Result<()> {
    if !target.exists() {
        return fs::rename(new, target);
    }
    fs::rename(target, aside)?;
    fs::rename(new, target).or_else(|error| fs::rename(aside, target).and(Err(error)))
}

/// Makes a folder's entries durable, where the system has a way to.
fn sync_folder(folder: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        Err(error) if [InvalidInput, PermissionDenied, Unsupported].contains(&error.kind()) => Ok(()),
        synced => synced,
    }
}
