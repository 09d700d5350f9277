//! The work under the prefix `DST.partial` of an object store, which has no locks and cannot rename.
//!
//! Files and records lie beneath their output's fingerprint, so runs of two outputs never mix their files. The commit
//! copies the files. It first notes which objects at the destination are its own to replace, so that the next run can
//! finish a commit that was cut short.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::mode::{PreviousRun, StagingMode};
use crate::bucket::{Object, ObjectInfo};
use crate::bystanders::is_bystander;
use crate::destination::Destination;
use crate::error::{Fault, Result, failed};
use crate::format;
use crate::gguf::splits::{is_head_of, splits_of};
use crate::naming::is_index;
use crate::output::OutputFile;
use crate::partial::{COMMIT, FINGERPRINT, FORMAT, NEW, RECORDS};
use crate::paths::stays_inside;
use crate::remote::in_parallel;

pub(super) struct BucketStaging<'a> {
    destination: &'a Destination,
    partial: Object,
    fingerprint: String,
    /// What was beneath `partial` at the start, and what this run has put there since.
    objects: Mutex<BTreeMap<String, ObjectInfo>>,
    /// The files that are not uploaded yet. They have no names on disk, so not even a kill leaves one behind.
    local: Mutex<BTreeMap<String, File>>,
}

#[derive(Default, Serialize, Deserialize)]
struct CommitNote {
    fingerprint: String,
    /// The objects at the destination that the commit may replace or remove: the old output's, and its own.
    ours: BTreeSet<String>,
    /// What the next run is told. It is set once the output is whole.
    receipt: Option<String>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn is_fingerprint(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// The fingerprint that the object `name` of `DST.partial` lies beneath.
fn owner(name: &str) -> Option<&str> {
    name.split_once('/').map(|(first, _)| first).filter(|first| is_fingerprint(first))
}

impl<'a> BucketStaging<'a> {
    pub fn begin(
        destination: &'a Destination,
        mode: StagingMode,
    ) -> Result<(BucketStaging<'a>, PreviousRun)> {
        let partial = Object::at(&destination.partial)?.expect("a destination in a bucket");
        let mut objects = partial.list()?;
        if objects.contains_key(FORMAT) {
            format::check_file(&destination.partial, FORMAT)?;
        }
        let is_ours = |name: &String| owner(name).is_some() || [FINGERPRINT, COMMIT].contains(&name.as_str());
        objects.retain(|name, _| is_ours(name) || !is_bystander(name));
        if !objects.keys().all(is_ours) {
            return Err(Fault::ForeignPartial.at(&destination.partial));
        }
        let stored =
            String::from_utf8(partial.join(FINGERPRINT)?.get()?.unwrap_or_default()).unwrap_or_default();
        let mut staging = BucketStaging {
            destination,
            partial,
            fingerprint: stored.clone(),
            objects: objects.into(),
            local: Mutex::default(),
        };
        let note = staging.commit_note()?;
        if let StagingMode::Whole(wanted) | StagingMode::Part(wanted) = mode {
            staging.fingerprint = wanted.into();
        }
        if let Some(CommitNote { fingerprint, receipt: Some(receipt), .. }) = &note {
            if mode == StagingMode::Finish || *fingerprint == staging.fingerprint {
                return Ok((staging, PreviousRun::Committed(receipt.clone())));
            }
            // That commit is whole, so its output is replaced only as any other is.
            staging.partial.join(COMMIT)?.remove()?;
        }
        if mode == StagingMode::Finish {
            return if is_fingerprint(&stored) {
                Ok((staging, PreviousRun::Usable))
            } else {
                Err(Fault::NothingToFinish.at(&destination.partial))
            };
        }
        if note.is_none_or(|note| note.receipt.is_some()) {
            destination.check_is_free()?;
        }
        if stored == staging.fingerprint {
            return Ok((staging, PreviousRun::Usable));
        }
        staging.partial.join(FINGERPRINT)?.put(staging.fingerprint.clone().into())?;
        staging.clear(|fingerprint| fingerprint != staging.fingerprint)?;
        Ok((staging, if stored.is_empty() { PreviousRun::Usable } else { PreviousRun::Discarded }))
    }

    fn commit_note(&self) -> Result<Option<CommitNote>> {
        Ok(self.partial.join(COMMIT)?.get()?.map(|bytes| serde_json::from_slice(&bytes).unwrap_or_default()))
    }

    /// Removes the files and records of the outputs whose fingerprints are `unwanted`.
    fn clear(&self, unwanted: impl Fn(&str) -> bool) -> Result<()> {
        let mut names: Vec<String> = self.partial.list()?.into_keys().collect();
        names.retain(|name| owner(name).is_some_and(&unwanted));
        in_parallel(&names, |name| self.partial.join(name)?.remove()).map(drop)
    }

    /// The name beneath `DST.partial` of `name` in this output's `folder`. It may come from an edited record.
    fn key(&self, folder: &str, name: &str) -> Result<String> {
        if !stays_inside(name) {
            return Err(Fault::UnusableOutputName.at(name.as_ref()));
        }
        Ok(format!("{}/{folder}/{name}", self.fingerprint))
    }

    pub fn output(&self) -> PathBuf {
        let folder = self.partial.path.join(&self.fingerprint).join(NEW);
        self.destination.file_name().map_or(folder.clone(), |name| folder.join(name))
    }

    pub fn path_of(&self, name: &str) -> Result<PathBuf> {
        Ok(self.partial.path.join(self.key(NEW, name)?))
    }

    pub fn create(&self, name: &str) -> Result<OutputFile> {
        let folder = std::env::temp_dir();
        let file = tempfile::tempfile_in(&folder).map_err(failed("create a file in", &folder))?;
        locked(&self.local)
            .insert(name.into(), file.try_clone().map_err(failed("create a file in", &folder))?);
        Ok(OutputFile::scratch(file, folder.join(name)))
    }

    pub fn publish(&self, name: &str) -> Result<()> {
        let file = locked(&self.local).remove(name).expect("a file that was created");
        let key = self.key(NEW, name)?;
        let object = self.partial.join(&key)?;
        object.upload(&file)?;
        let info = object.info()?;
        locked(&self.objects).extend(info.map(|info| (key, info)));
        Ok(())
    }

    pub fn stamp_of(&self, name: &str) -> Option<String> {
        Some(locked(&self.objects).get(&self.key(NEW, name).ok()?)?.stamp.clone())
    }

    pub fn record<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let key = self.key(RECORDS, key)?;
        if !locked(&self.objects).contains_key(&key) {
            return Ok(None);
        }
        Ok(self.partial.join(&key)?.get()?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    pub fn keep_record(&self, key: &str, value: &impl Serialize) -> Result<()> {
        self.partial.join(&self.key(RECORDS, key)?)?.put(serde_json::to_vec(value).expect("only string keys"))
    }

    pub fn remove_record(&self, key: &str) -> Result<()> {
        self.remove(&self.key(RECORDS, key)?)
    }

    pub fn remove_file(&self, name: &str) -> Result<()> {
        self.remove(&self.key(NEW, name)?)
    }

    fn remove(&self, key: &str) -> Result<()> {
        let is_known = locked(&self.objects).remove(key).is_some();
        if is_known { self.partial.join(key)?.remove() } else { Ok(()) }
    }

    pub fn commit(self, receipt: &str, last: &[String]) -> Result<()> {
        let destination = self.destination;
        let mut note = match self.commit_note()? {
            Some(note) => note,
            None => destination.check_is_free().map(|()| CommitNote::default())?,
        };
        let new = self.partial.join(&self.fingerprint)?.join(NEW)?;
        let staged = new.list()?;
        // Another run, of another output, may have cleared this one's files.
        let prefix = format!("{}/{NEW}/", self.fingerprint);
        let is_lost = |key: &String| key.strip_prefix(&prefix).is_some_and(|name| !staged.contains_key(name));
        if locked(&self.objects).keys().any(is_lost) {
            return Err(Fault::Busy.at(&destination.partial));
        }
        let file_name = destination.file_name();
        let folder =
            if file_name.is_some() { destination.path.parent() } else { Some(destination.path.as_path()) };
        let target = folder.map(Object::at).transpose()?.flatten().expect("a destination in a bucket");
        let is_head = |name: &&String| file_name.as_ref().is_some_and(|whole| is_head_of(name, whole));
        let last: Vec<String> = staged.keys().filter(is_head).chain(last).cloned().collect();

        note.fingerprint = self.fingerprint.clone();
        note.ours.extend(destination.ours.iter().chain(staged.keys()).cloned());
        note.ours.retain(|name| stays_inside(name));
        self.keep_commit_note(&note)?;
        if destination.file_stem().is_none() {
            // What makes the folder a model goes first, so that no loader meets old and new files together.
            let there: Vec<String> =
                target.list()?.into_keys().filter(|name| note.ours.contains(name)).collect();
            let (marks, others): (Vec<_>, Vec<_>) =
                there.into_iter().partition(|name| last.contains(name) || is_index(name));
            for names in [marks, others] {
                in_parallel(&names, |name| target.join(name)?.remove())?;
            }
        }
        // An old GGUF's first split goes first, so that no loader meets old and new splits together.
        let is_split =
            destination.is_gguf() && file_name.as_ref().is_some_and(|whole| !staged.contains_key(whole));
        for old in splits_of(&destination.path)?.iter().chain(is_split.then_some(&destination.path)) {
            Object::at(old)?.expect("a destination in a bucket").remove()?;
        }
        let copy = |name: &&String| new.join(name)?.copy(&staged[*name], &target.join(name)?);
        let first: Vec<&String> = staged.keys().filter(|name| !last.contains(name)).collect();
        // An object that is too large to copy goes through memory, so those go one at a time.
        let (small, large): (Vec<_>, Vec<_>) =
            first.into_iter().partition(|name| staged[*name].can_be_copied());
        in_parallel(&small, copy)?;
        large
            .into_iter()
            .chain(last.iter().filter(|name| staged.contains_key(*name)))
            .try_for_each(|name| copy(&name))?;
        self.keep_commit_note(&CommitNote { receipt: Some(receipt.into()), ..note })?;
        self.discard()
    }

    fn keep_commit_note(&self, note: &CommitNote) -> Result<()> {
        self.partial.join(COMMIT)?.put(serde_json::to_vec(note).expect("only string keys"))
    }

    pub fn bound_for(self, destination: &Destination) -> BucketStaging<'_> {
        let BucketStaging { partial, fingerprint, objects, local, .. } = self;
        BucketStaging { destination, partial, fingerprint, objects, local }
    }

    pub fn discard(self) -> Result<()> {
        self.clear(|fingerprint| fingerprint == self.fingerprint || self.fingerprint.is_empty())?;
        self.partial.join(FINGERPRINT)?.remove()?;
        // The note of a commit that is not whole is all that lets a later run replace what it left.
        if self.commit_note()?.is_some_and(|note| note.receipt.is_some()) {
            self.partial.join(COMMIT)?.remove()?;
        }
        Ok(())
    }
}
