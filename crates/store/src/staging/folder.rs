//! The work in `DST.partial`: taking the folder, writing in it, and committing it.
//!
//! A kill may come between any two steps, so their order matters. A record is written after the file
//! that it describes and removed before it. The fingerprint is written first and removed last.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::commit::{move_files, replace_folder, sync_folder};
use super::lock::Lock;
use super::mode::{PreviousRun, StagingMode};
use crate::bystanders::is_litter;
use crate::destination::Destination;
use crate::disk::version_of;
use crate::error::{Fault, Result, failed};
use crate::format;
use crate::gguf::splits::{first_splits_of, splits_of};
use crate::output::{OutputFile, Stream};
use crate::partial::{
    FINGERPRINT, FORMAT, MOVING, NEW, RECORDS, REPLACED, RUN_LOCK, SETUP_LOCK, has_note, is_foreign,
    note_beside,
};
use crate::paths::stays_inside;

/// A locked `DST.partial`. Dropping it leaves it on disk; nothing is committed implicitly.
pub(super) struct FolderStaging<'a> {
    destination: &'a Destination,
    pub partial: PathBuf,
    lock: Lock,
    fingerprint: String,
}

impl<'a> FolderStaging<'a> {
    /// Takes `DST.partial`, and clears it unless it holds the same output.
    pub fn begin(
        destination: &'a Destination,
        mode: StagingMode,
    ) -> Result<(FolderStaging<'a>, PreviousRun)> {
        let partial = destination.partial.clone();
        format::check_file(&partial, FORMAT)?;
        if is_foreign(&partial) {
            return Err(Fault::ForeignPartial.at(&partial));
        }
        let has_commit_note = has_note(&note_beside(&partial));
        if mode == StagingMode::Finish && !partial.exists() && !has_commit_note {
            return Err(Fault::NothingToFinish.at(&partial));
        }
        fs::create_dir_all(&partial).map_err(failed("create", &partial))?;
        if has_commit_note && !partial.join(RUN_LOCK).exists() {
            // The rename fails only if the run that left the note has just removed it, which ends its commit.
            let _ = fs::rename(note_beside(&partial), partial.join(RUN_LOCK));
        }
        let is_part = matches!(mode, StagingMode::Part(_));
        let lock = Lock::open(partial.join(RUN_LOCK), is_part)?;
        let mut staging = FolderStaging { destination, partial, lock, fingerprint: String::new() };
        let previous = {
            let setup_lock = Lock::open(staging.partial.join(SETUP_LOCK), is_part)?;
            setup_lock.wait()?;
            staging.enter(mode)?
        };
        // `Destination::new` skips this check after an interrupted commit, whose output may be this run's own.
        if mode != StagingMode::Finish
            && !matches!(previous, PreviousRun::Committed(_))
            && let Err(taken) = destination.check_is_free()
        {
            if !is_part {
                staging.discard()?;
            }
            return Err(taken);
        }
        Ok((staging, previous))
    }

    /// Takes the run lock, and clears the folder if it holds another output.
    fn enter(&mut self, mode: StagingMode) -> Result<PreviousRun> {
        let stored = fs::read_to_string(self.partial.join(FINGERPRINT)).unwrap_or_default();
        self.fingerprint = match mode {
            StagingMode::Whole(wanted) | StagingMode::Part(wanted) => wanted.into(),
            StagingMode::Finish => stored.clone(),
        };
        let busy = || Fault::Busy.at(&self.partial);
        if !self.lock.take()? {
            let may_join = mode == StagingMode::Part(&stored) && self.lock.take_shared()?;
            return if may_join { Ok(PreviousRun::Usable) } else { Err(busy()) };
        }
        if let Some((fingerprint, note)) = self.lock.note()?.split_once('\n') {
            if self.is_committed() && (mode == StagingMode::Finish || fingerprint == self.fingerprint) {
                return Ok(PreviousRun::Committed(note.into()));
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
        if matches!(mode, StagingMode::Part(_)) {
            self.lock.release()?;
            if !self.lock.take_shared()? {
                return Err(busy());
            }
        }
        Ok(if is_other && !stored.is_empty() { PreviousRun::Discarded } else { PreviousRun::Usable })
    }

    /// Whether the last rename of a commit has happened.
    fn is_committed(&self) -> bool {
        let is_there =
            |path: &Path| path.exists() || first_splits_of(path).is_ok_and(|splits| !splits.is_empty());
        is_there(&self.destination.path) && !is_there(&self.output())
    }

    /// The output so far: the folder, or the single file.
    pub fn output(&self) -> PathBuf {
        let file = self.destination.file_stem().and(self.destination.path.file_name());
        self.partial.join(NEW).join(file.unwrap_or_default())
    }

    /// The path of the output file `name`, which is checked because it may come from an edited record.
    pub fn path_of(&self, name: &str) -> Result<PathBuf> {
        if !stays_inside(name) {
            return Err(Fault::UnusableOutputName.at(name.as_ref()));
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

    /// Text that changes with the output file `name`, if that is there.
    pub fn stamp_of(&self, name: &str) -> Option<String> {
        fs::metadata(self.path_of(name).ok()?).ok().map(|metadata| version_of(&metadata))
    }

    /// The record under `key`, if there is one that parses as a `T`.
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

    pub fn remove_record(&self, key: &str) -> Result<()> {
        remove(&self.partial.join(RECORDS).join(key))
    }

    pub fn remove_file(&self, name: &str) -> Result<()> {
        remove(&self.path_of(name)?)
    }

    /// Locks `key`, so that only one part writes the file that it stands for. `None` while another has it.
    pub fn claim(&self, key: &str) -> Result<Option<Lock>> {
        let lock = Lock::open(self.partial.join(RECORDS).join(format!("{key}.lock")), true)?;
        Ok(lock.take()?.then_some(lock))
    }

    /// Puts the output in place. If this is cut short once it is there, the next run is given `note`.
    pub fn commit(self, note: &str) -> Result<()> {
        if let Err(taken) = self.destination.check_is_free() {
            self.discard()?;
            return Err(taken);
        }
        self.lock.set_note(&format!("{}\n{note}", self.fingerprint))?;
        let new = self.partial.join(NEW);
        let target = &self.destination.path;
        let kept = if target.is_dir() { self.destination.bystanders()? } else { Vec::new() };
        let old_splits = splits_of(target)?;
        if self.destination.is_gguf() {
            self.keep_record(MOVING, &true)?;
        }
        let move_into_place = || {
            if self.destination.file_stem().is_some() {
                move_files(&new, target, &old_splits)?;
            } else {
                sync_folder(&new)?;
                replace_folder(&new, target, &self.partial.join(REPLACED), &kept)?;
            }
            target.parent().map_or(Ok(()), sync_folder)
        };
        move_into_place().map_err(failed("move the output to", target))?;
        self.discard()
    }

    /// Swaps in another `destination` at the same path, whose `--force` then governs the commit.
    pub fn bound_for(self, destination: &Destination) -> FolderStaging<'_> {
        FolderStaging { destination, partial: self.partial, lock: self.lock, fingerprint: self.fingerprint }
    }

    /// Removes `DST.partial`.
    pub fn discard(self) -> Result<()> {
        self.clear()?;
        remove(&self.partial.join(SETUP_LOCK))?;
        for entry in fs::read_dir(&self.partial).into_iter().flatten().flatten() {
            if is_litter(&entry.file_name().to_string_lossy()) && entry.path().is_file() {
                remove(&entry.path())?;
            }
        }
        let lock = self.partial.join(RUN_LOCK);
        let note = note_beside(&self.partial);
        let is_moved = has_note(&lock) && fs::rename(&lock, &note).is_ok();
        let removed = if is_moved { Ok(()) } else { remove(&lock) };
        // The lock is closed before the folder is removed, since NFS keeps a placeholder for an open file.
        drop(self.lock);
        removed.and_then(|()| match fs::remove_dir(&self.partial) {
            // Another run has just arrived, and the folder is its own now. Or somebody has put a file there.
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(()),
            removed => removed.map_err(failed("remove", &self.partial)),
        })?;
        if has_note(&note) { remove(&note) } else { Ok(()) }
    }

    fn clear(&self) -> Result<()> {
        let fingerprint = self.partial.join(FINGERPRINT);
        let folders = [RECORDS, NEW, REPLACED].map(|name| self.partial.join(name));
        folders.iter().chain([&draft(&fingerprint), &fingerprint]).try_for_each(|path| remove(path))
    }
}

fn draft(path: &Path) -> PathBuf {
    path.with_added_extension("draft")
}

/// Writes a record without a sync. If a power cut loses it, the only cost is that its file is written again.
fn write_atomically(path: &Path, write: impl FnOnce(&mut Stream) -> io::Result<()>) -> Result<()> {
    OutputFile::create(draft(path))?.stream(write)?;
    fs::rename(draft(path), path).map_err(failed("write", path))
}

fn remove(path: &Path) -> Result<()> {
    let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    match removed {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(failed("remove", path)(error)),
        _ => Ok(()),
    }
}
