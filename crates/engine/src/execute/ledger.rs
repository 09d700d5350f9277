//! The records in `DST.partial`: which files are finished, and what the commit must add to them.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use ckptforge_store::{Index, Staging};

use serde::{Deserialize, Serialize};

use crate::checksum::Checksum;
use crate::error::Result;
use crate::manifest::Manifest;
use crate::plan::Plan;

pub(super) fn to_text(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("only string keys")
}

/// What the index and the manifest need to know about a tensor that was written.
#[derive(Serialize, Deserialize)]
pub(super) struct Record<'a> {
    pub name: Cow<'a, str>,
    pub bytes: u64,
    pub checksum: Checksum,
}

/// A weights file that is completely written and synced to disk.
#[derive(Serialize, Deserialize)]
pub(super) struct Finished<'a> {
    pub size: u64,
    /// The bytes that it shares with the source.
    #[serde(default)]
    pub cloned: u64,
    pub tensors: Vec<Record<'a>>,
}

impl Finished<'_> {
    /// The record of file number `index`, if an earlier run finished that file and it is still there.
    pub fn find(staging: &Staging, index: usize, name: &str) -> Option<Finished<'static>> {
        staging
            .record(&index.to_string())
            .filter(|found: &Finished| staging.size_of(name) == Some(found.size))
    }
}

/// The totals of what a run finished.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Written {
    pub tensors: usize,
    pub bytes: u64,
    /// How many of `bytes` are reflinks, which take no room on disk.
    #[serde(default)]
    pub cloned: u64,
    /// How many weights files an earlier run had finished.
    pub resumed: usize,
    /// Whether unfinished output of another source or recipe was there, and was removed.
    pub has_discarded: bool,
}

impl Written {
    pub(super) fn of(finished: &[Finished]) -> Written {
        let all = || finished.iter().flat_map(|file| &file.tensors);
        Written {
            tensors: all().count(),
            bytes: all().map(|record| record.bytes).sum(),
            cloned: finished.iter().map(|file| file.cloned).sum(),
            ..Written::default()
        }
    }

    /// Tidies up after a run that was killed when its output was already in place.
    pub(super) fn after_commit(staging: Staging, receipt: &str, files: usize) -> Result<Written> {
        staging.discard()?;
        Ok(Written { resumed: files, ..serde_json::from_str(receipt).unwrap_or_default() })
    }
}

/// What the commit needs from a plan. It is recorded, so that `finish` does not need the source.
#[derive(Serialize, Deserialize)]
pub(super) struct Outline {
    pub shards: Vec<String>,
    index: Option<String>,
    /// A folder's manifest, without the checksums that the commit adds. `None` for a single file.
    manifest: Option<Manifest>,
}

impl Outline {
    pub fn of(plan: &Plan) -> Outline {
        let files: BTreeSet<String> =
            plan.files().into_iter().filter(|name| name != Manifest::FILE).collect();
        Outline {
            shards: plan.shards.iter().map(|shard| shard.name.clone()).collect(),
            index: plan.index.clone(),
            manifest: (!plan.is_single_file).then(|| Manifest { files, ..plan.manifest.clone() }),
        }
    }

    /// Writes the index and the manifest, given every file in order.
    pub fn conclude(self, staging: &Staging, finished: Vec<Finished>) -> Result<Written> {
        let written = Written::of(&finished);
        if let Some(index) = &self.index {
            let placed = self.shards.iter().zip(&finished);
            let files: BTreeMap<&str, &str> = placed
                .flat_map(|(shard, file)| file.tensors.iter().map(|record| (&*record.name, &**shard)))
                .collect();
            staging.write_json(index, &Index::new(files, written.bytes))?;
        }
        if let Some(mut manifest) = self.manifest {
            let shards: BTreeSet<&String> = self.shards.iter().collect();
            for name in manifest.files.iter().filter(|name| !shards.contains(name)) {
                manifest.file_crc32.insert(name.clone(), Checksum::of_file(&staging.output().join(name))?);
            }
            let sums = finished
                .iter()
                .map(|file| file.tensors.iter().map(|record| (&*record.name, record.checksum)));
            staging.write_json(Manifest::FILE, &manifest.with_checksums(sums))?;
        }
        Ok(written)
    }
}
