//! `DST.partial`, whether it is on disk or in an object store.

use std::io::{self, Write};
use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::bucket::BucketStaging;
use super::folder::FolderStaging;
use super::lock::Lock;
use super::mode::{PreviousRun, StagingMode};
use crate::destination::Destination;
use crate::error::{Result, failed};
use crate::output::OutputFile;
use crate::process::Writing;

/// An unfinished output. Dropping it leaves it where it is; nothing is committed implicitly.
pub struct Staging<'a>(Place<'a>, Writing);

enum Place<'a> {
    Folder(FolderStaging<'a>),
    Bucket(BucketStaging<'a>),
}

/// The right to write one file, until it is dropped.
pub struct Claim {
    _lock: Option<Lock>,
}

/// Evaluates `$body` for whichever kind of staging `$place` is.
macro_rules! either {
    ($place:expr, $staging:ident => $body:expr) => {
        match $place {
            Place::Folder($staging) => $body,
            Place::Bucket($staging) => $body,
        }
    };
}

impl<'a> Staging<'a> {
    /// Takes `DST.partial`, and clears it unless it holds the same output.
    pub fn begin(destination: &'a Destination, mode: StagingMode) -> Result<(Staging<'a>, PreviousRun)> {
        let writing = Writing::begin();
        if destination.is_in_bucket() {
            let (staging, previous) = BucketStaging::begin(destination, mode)?;
            return Ok((Staging(Place::Bucket(staging), writing), previous));
        }
        let (staging, previous) = FolderStaging::begin(destination, mode)?;
        Ok((Staging(Place::Folder(staging), writing), previous))
    }

    /// Whether a file takes local disk only until [`Staging::publish`] has sent it away.
    pub fn uploads(&self) -> bool {
        matches!(self.0, Place::Bucket(_))
    }

    /// The output so far: the folder, or the single file.
    pub fn output(&self) -> PathBuf {
        either!(&self.0, staging => staging.output())
    }

    /// Where the output file `name` can be read, once it is published.
    pub fn path_of(&self, name: &str) -> Result<PathBuf> {
        either!(&self.0, staging => staging.path_of(name))
    }

    pub fn create(&self, name: &str) -> Result<OutputFile> {
        either!(&self.0, staging => staging.create(name))
    }

    /// Makes the file that was last created as `name`, and is finished, a part of the staged output.
    pub fn publish(&self, name: &str) -> Result<()> {
        match &self.0 {
            Place::Folder(_) => Ok(()),
            Place::Bucket(staging) => staging.publish(name),
        }
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        let file = self.create(name)?;
        file.write_at(0, contents.as_ref())?;
        file.sync()?;
        self.publish(name)
    }

    /// Streams `value` as indented JSON, so that the text is never whole in memory.
    pub fn write_json(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let file = self.create(name)?;
        file.stream(|stream| {
            serde_json::to_writer_pretty(&mut *stream, value)?;
            writeln!(stream)
        })?;
        file.sync()?;
        self.publish(name)
    }

    /// Text that changes with the output file `name`, if that is there.
    pub fn stamp_of(&self, name: &str) -> Option<String> {
        either!(&self.0, staging => staging.stamp_of(name))
    }

    /// The record under `key`, if there is one that parses as a `T`.
    pub fn record<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        match &self.0 {
            Place::Folder(staging) => Ok(staging.record(key)),
            Place::Bucket(staging) => staging.record(key),
        }
    }

    /// Keeps `value` for later runs.
    pub fn keep_record(&self, key: &str, value: &impl Serialize) -> Result<()> {
        either!(&self.0, staging => staging.keep_record(key, value))
    }

    /// Removes a record, and the output file that it is about.
    pub fn forget(&self, key: &str, name: &str) -> Result<()> {
        either!(&self.0, staging => staging.remove_record(key))?;
        self.remove(name)
    }

    /// Removes the output file `name`, if it is there.
    pub fn remove(&self, name: &str) -> Result<()> {
        either!(&self.0, staging => staging.remove_file(name))
    }

    /// Makes sure that only one part writes the file that `key` stands for. `None` while another has it.
    pub fn claim(&self, key: &str) -> Result<Option<Claim>> {
        match &self.0 {
            Place::Folder(staging) => Ok(staging.claim(key)?.map(|lock| Claim { _lock: Some(lock) })),
            // An object appears whole, and two parts that write one write the same bytes.
            Place::Bucket(_) => Ok(Some(Claim { _lock: None })),
        }
    }

    /// Fails unless there is room for files of these `sizes`.
    pub fn check_room(&self, sizes: &[u64]) -> Result<()> {
        let (folder, needed) = match &self.0 {
            Place::Folder(staging) => (staging.partial.clone(), sizes.iter().sum()),
            Place::Bucket(_) => {
                // One file is written while the one before it is uploaded.
                let pairs = sizes.windows(2).map(|pair| pair[0] + pair[1]);
                (std::env::temp_dir(), pairs.chain(sizes.iter().copied()).max().unwrap_or(0))
            }
        };
        // Some file systems, such as mounts of object stores, report no size at all.
        let known = fs4::statvfs(&folder).ok().filter(|disk| disk.total_space() > 0);
        let Some(free) = known.map(|disk| disk.available_space()).filter(|free| *free < needed) else {
            return Ok(());
        };
        let needed = needed.div_ceil(1_000_000);
        let free = free.div_ceil(1_000_000);
        let advice = if self.uploads() {
            "that is for two shards, so lower --max-shard-size, or name a larger disk in TMPDIR"
        } else {
            "make room, and run the same command again"
        };
        let why = format!("{needed} MB are needed and {free} MB are free; {advice}");
        Err(failed("write", &folder)(io::Error::new(io::ErrorKind::StorageFull, why)))
    }

    /// Puts the output in place, with the files in `last` after all others and in that order. If this is cut short
    /// once the output is there, the next run is given `note`.
    pub fn commit(self, note: &str, last: &[String]) -> Result<()> {
        match self.0 {
            Place::Folder(staging) => staging.commit(note),
            Place::Bucket(staging) => staging.commit(note, last),
        }
    }

    /// Swaps in another `destination` at the same path, whose `--force` then governs the commit.
    pub fn bound_for(self, destination: &Destination) -> Staging<'_> {
        let place = match self.0 {
            Place::Folder(staging) => Place::Folder(staging.bound_for(destination)),
            Place::Bucket(staging) => Place::Bucket(staging.bound_for(destination)),
        };
        Staging(place, self.1)
    }

    /// Removes `DST.partial`.
    pub fn discard(self) -> Result<()> {
        either!(self.0, staging => staging.discard())
    }
}
