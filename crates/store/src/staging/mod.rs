//! Output that is whole or absent: written in `DST.partial`, synced, then renamed.
//!
//! A kill may come between any two steps, so their order matters: a record is written after the file
//! that it vouches for and removed before it, and the fingerprint is written first and removed last.

mod commit;
mod lock;

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use walkdir::WalkDir;

use self::commit::{move_files, replace_folder, sync_folder};
pub use self::lock::Lock;
use crate::boundary::stays_inside;
use crate::destination::Destination;
use crate::error::{Fault, Result, failed};
use crate::file::InputFile;
use crate::output::{OutputFile, Stream};

pub(crate) const PARTIAL_SUFFIX: &str = ".partial";

/// Marks `DST.partial` as ours. A whole run locks it alone, and parts share it. From the start of the
/// commit it holds a receipt, since it is the last file to go.
const LOCK: &str = "ckptforge.lock";
/// Locked while a run finds out what is there.
const DOOR: &str = "door.lock";
/// Of the source and the recipe that the files are from.
const FINGERPRINT: &str = "fingerprint";
/// Where a later format of this folder names its version, so that its work is not taken for stale and cleared.
const FORMAT: &str = "format.json";
const NEW: &str = "new";
const RECORDS: &str = "records";
const REPLACED: &str = "replaced";

const COPY_BYTES: u64 = 1 << 20;

/// What a run does at `DST.partial`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role<'a> {
    /// Writes all that is missing of the output with this fingerprint, and commits.
    Whole(&'a str),
    /// Writes some files of it, beside other parts.
    Part(&'a str),
    /// Commits what parts wrote.
    Finish,
}

/// What an earlier run had left.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PreviousRun {
    /// Nothing, or files of this same output.
    Usable,
    /// Files of another output, which are gone now.
    Discarded,
    /// This output, in place, with the receipt that was given to [`Staging::commit`]. Only tidying is left.
    Committed(String),
}

/// A locked `DST.partial`. Dropping it leaves it on disk; nothing is committed implicitly.
pub struct Staging<'a> {
    destination: &'a Destination,
    partial: PathBuf,
    lock: Lock,
    fingerprint: String,
}

impl<'a> Staging<'a> {
    /// Takes `DST.partial`, and clears it unless it holds the same output.
    pub fn begin(destination: &'a Destination, role: Role) -> Result<(Staging<'a>, PreviousRun)> {
        let partial = destination.partial();
        crate::format::check_file(&partial, FORMAT)?;
        if is_foreign(&partial) {
            return Err(
                Fault::Unsuitable("is in the way, and ckptforge did not write it; move it").at(&partial)
            );
        }
        let has_receipt = has_note(&receipt_beside(&partial));
        if role == Role::Finish && !partial.exists() && !has_receipt {
            return Err(Fault::NothingToFinish.at(&partial));
        }
        fs::create_dir_all(&partial).map_err(failed("create", &partial))?;
        if has_receipt && !partial.join(LOCK).exists() {
            // This fails if the run that put it there has removed it since, and then all is done.
            let _ = fs::rename(receipt_beside(&partial), partial.join(LOCK));
        }
        let is_part = matches!(role, Role::Part(_));
        let lock = Lock::open(partial.join(LOCK), is_part)?;
        let door = Lock::open(partial.join(DOOR), is_part)?;
        door.wait()?;
        let mut staging = Staging { destination, partial, lock, fingerprint: String::new() };
        let earlier = staging.enter(role)?;
        drop(door);
        // The destination could not tell whether what is there came from a commit that was cut short.
        if role != Role::Finish
            && !matches!(earlier, PreviousRun::Committed(_))
            && let Err(taken) = destination.check_is_free()
        {
            return if is_part { Ok(()) } else { staging.discard() }.and(Err(taken));
        }
        Ok((staging, earlier))
    }

    fn enter(&mut self, role: Role) -> Result<PreviousRun> {
        let stored = fs::read_to_string(self.partial.join(FINGERPRINT)).unwrap_or_default();
        self.fingerprint = match role {
            Role::Whole(wanted) | Role::Part(wanted) => wanted.into(),
            Role::Finish => stored.clone(),
        };
        let busy = || Fault::Busy.at(&self.partial);
        if !self.lock.take()? {
            let may_join = role == Role::Part(&stored) && self.lock.take_shared()?;
            return if may_join { Ok(PreviousRun::Usable) } else { Err(busy()) };
        }
        if let Some((fingerprint, receipt)) = self.lock.note()?.split_once('\n') {
            if self.has_landed() && (role == Role::Finish || fingerprint == self.fingerprint) {
                return Ok(PreviousRun::Committed(receipt.into()));
            }
            self.lock.set_note("")?;
        }
        let is_other = stored != self.fingerprint;
        if is_other {
            self.clear()?;
            write_atomically(&self.partial.join(FINGERPRINT), |stream| {
                stream.write_all(self.fingerprint.as_bytes())
            })?;
        }
        for folder in [NEW, RECORDS] {
            fs::create_dir_all(self.partial.join(folder)).map_err(failed("create", &self.partial))?;
        }
        if matches!(role, Role::Part(_)) {
            self.lock.release()?;
            self.lock.take_shared()?.then_some(()).ok_or_else(busy)?;
        }
        Ok(if is_other && !stored.is_empty() { PreviousRun::Discarded } else { PreviousRun::Usable })
    }

    /// Whether the last rename of a commit has happened.
    fn has_landed(&self) -> bool {
        self.destination.path.exists() && !self.output().exists()
    }

    /// The output so far: the folder, or the single file.
    pub fn output(&self) -> PathBuf {
        let file = self.destination.file_stem().and(self.destination.path.file_name());
        self.partial.join(NEW).join(file.unwrap_or_default())
    }

    /// The path of the output file `name`, which may come from a record that anybody wrote.
    fn path_of(&self, name: &str) -> Result<PathBuf> {
        if !stays_inside(name) {
            let fault = Fault::Unsuitable("is no usable name for a file of the output");
            return Err(fault.at(name.as_ref()));
        }
        Ok(self.partial.join(NEW).join(self.destination.name_on_disk(name)))
    }

    /// As [`path_of`](Self::path_of), with its folder made.
    fn prepare(&self, name: &str) -> Result<PathBuf> {
        let path = self.path_of(name)?;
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

    /// Indented, and never whole in memory.
    pub fn write_json(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let file = self.create(name)?;
        file.stream(|stream| {
            serde_json::to_writer_pretty(&mut *stream, value)?;
            writeln!(stream)
        })?;
        file.sync()
    }

    /// Copies contents only: a cache's read-only mode is not the output's.
    pub fn copy(&self, name: &str, from: &Path) -> Result<()> {
        let (input, output, mut bytes) = (InputFile::open(from)?, self.create(name)?, Vec::new());
        for offset in (0..input.size()).step_by(COPY_BYTES as usize) {
            bytes.resize(COPY_BYTES.min(input.size() - offset) as usize, 0);
            input.read_at(offset, &mut bytes)?;
            output.write_at(offset, &bytes)?;
        }
        output.sync()
    }

    /// The size of the output file `name`, if it is there.
    pub fn size_of(&self, name: &str) -> Option<u64> {
        fs::metadata(self.path_of(name).ok()?).ok().map(|metadata| metadata.len())
    }

    /// What was kept under `key`, if it is a `T`.
    pub fn record<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        let file = fs::File::open(self.partial.join(RECORDS).join(key)).ok()?;
        serde_json::from_reader(io::BufReader::new(file)).ok()
    }

    /// Keeps `value` for later runs.
    pub fn keep_record(&self, key: &str, value: &impl Serialize) -> Result<()> {
        write_atomically(&self.partial.join(RECORDS).join(key), |stream| {
            Ok(serde_json::to_writer(stream, value)?)
        })
    }

    /// Removes a record, and the output file that it is about.
    pub fn forget(&self, key: &str, name: &str) -> Result<()> {
        [self.partial.join(RECORDS).join(key), self.path_of(name)?].iter().try_for_each(|path| remove(path))
    }

    /// The sole right among parts to write what is recorded under `key`; `None` while another has it.
    pub fn claim(&self, key: &str) -> Result<Option<Lock>> {
        let lock = Lock::open(self.partial.join(RECORDS).join(format!("{key}.lock")), true)?;
        Ok(lock.take()?.then_some(lock))
    }

    /// Fails unless there is room for `needed` more bytes.
    pub fn check_room(&self, needed: u64) -> Result<()> {
        // Some file systems, such as mounts of object stores, report no size at all.
        let known = fs4::statvfs(&self.partial).ok().filter(|disk| disk.total_space() > 0);
        let Some(free) = known.map(|disk| disk.available_space()).filter(|free| *free < needed) else {
            return Ok(());
        };
        let [needed, free] = [needed, free].map(|bytes| bytes.div_ceil(1_000_000));
        let why = format!(
            "{needed} MB are needed and {free} MB are free; make room, and run the same command again"
        );
        Err(failed("write", &self.destination.path)(io::Error::new(io::ErrorKind::StorageFull, why)))
    }

    /// Puts the output in place. If this is cut short once it is there, the next run is given `receipt`.
    pub fn commit(self, receipt: &str) -> Result<()> {
        if let Err(taken) = self.destination.check_is_free() {
            self.discard()?;
            return Err(taken);
        }
        self.lock.set_note(&format!("{}\n{receipt}", self.fingerprint))?;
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

    /// Lets a commit replace what `destination` may. It must be at the same path.
    pub fn bound_for(self, destination: &Destination) -> Staging<'_> {
        Staging { destination, partial: self.partial, lock: self.lock, fingerprint: self.fingerprint }
    }

    /// Removes `DST.partial`.
    pub fn discard(self) -> Result<()> {
        self.clear()?;
        remove(&self.partial.join(DOOR))?;
        let (lock, receipt) = (self.partial.join(LOCK), receipt_beside(&self.partial));
        let is_moved = has_note(&lock) && fs::rename(&lock, &receipt).is_ok();
        let removed = if is_moved { Ok(()) } else { remove(&lock) };
        // Closed before the folder goes, since NFS keeps a placeholder for an open file.
        drop(self.lock);
        removed.and_then(|()| match fs::remove_dir(&self.partial) {
            // Another run has just arrived, and the folder is its own now.
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(()),
            removed => removed.map_err(failed("remove", &self.partial)),
        })?;
        if has_note(&receipt) { remove(&receipt) } else { Ok(()) }
    }

    fn clear(&self) -> Result<()> {
        let fingerprint = self.partial.join(FINGERPRINT);
        let folders = [RECORDS, NEW, REPLACED].map(|name| self.partial.join(name));
        folders.iter().chain([&draft(&fingerprint), &fingerprint]).try_for_each(|path| remove(path))
    }
}

/// Whether a run was cut short during its commit, so that what is at its destination may be its own.
pub(crate) fn was_committing(partial: &Path) -> bool {
    has_note(&partial.join(LOCK)) || has_note(&receipt_beside(partial))
}

fn has_note(lock: &Path) -> bool {
    fs::symlink_metadata(lock).is_ok_and(|lock| lock.is_file() && lock.len() > 0)
}

/// Where the lock waits with its receipt while `DST.partial` is removed, which has to be empty for that.
fn receipt_beside(partial: &Path) -> PathBuf {
    partial.with_extension("ckptforge-receipt.partial")
}

/// Whether `partial` is somebody else's. Ours has no link, which a write would follow out of it.
fn is_foreign(partial: &Path) -> bool {
    let mut entries = WalkDir::new(partial)
        .follow_root_links(false)
        .into_iter()
        .filter_entry(|entry| entry.path().parent() != Some(&partial.join(REPLACED)))
        .flatten();
    let is_empty = || fs::read_dir(partial).is_ok_and(|mut entries| entries.next().is_none());
    entries.any(|entry| !entry.file_type().is_dir() && !entry.file_type().is_file())
        || (partial.exists() && !is_empty() && !partial.join(LOCK).is_file())
}

fn draft(path: &Path) -> PathBuf {
    path.with_added_extension("draft")
}

/// Not synced: after a power cut, a record that is missing or empty only costs its file being written again.
fn write_atomically(path: &Path, write: impl FnOnce(&mut Stream) -> io::Result<()>) -> Result<()> {
    OutputFile::create(draft(path))?.stream(write)?;
    fs::rename(draft(path), path).map_err(failed("write", path))
}

fn remove(path: &Path) -> Result<()> {
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(failed("remove", path)(error)),
        _ => Ok(()),
    }
}
