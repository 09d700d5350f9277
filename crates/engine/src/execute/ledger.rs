//! What `DST.partial` remembers: the files that are finished, and what the commit adds to them.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_store::{Staging, render_index};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Written;
use super::shard::Record;
use crate::error::Result;
use crate::manifest::Manifest;
use crate::plan::Plan;

pub(super) fn read<T: DeserializeOwned>(staging: &Staging, key: &str) -> Option<T> {
    serde_json::from_str(&staging.record(key)?).ok()
}

pub(super) fn keep(staging: &Staging, key: &str, value: &impl Serialize) -> Result<()> {
    Ok(staging.keep_record(key, &to_text(value))?)
}

pub(super) fn to_text(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("only string keys")
}

/// A weights file that is whole, and on the disk.
#[derive(Serialize, Deserialize)]
pub(super) struct Finished {
    pub size: u64,
    pub tensors: Vec<Record>,
}

impl Finished {
    /// `None` unless file number `index` was finished, and is still there.
    pub fn find(staging: &Staging, index: usize, name: &str) -> Option<Finished> {
        read(staging, &index.to_string()).filter(|found: &Finished| staging.size_of(name) == Some(found.size))
    }
}

/// As much of a plan as the commit needs, so that `finish` does without the source.
#[derive(Serialize, Deserialize)]
pub(super) struct Outline {
    pub shards: Vec<String>,
    index: Option<String>,
    /// For a folder; still without checksums.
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
            staging.write(index, &render_index(&files, written.bytes))?;
        }
        if let Some(manifest) = self.manifest {
            let records = finished.into_iter().flat_map(|file| file.tensors);
            let crc32 = records.map(|record| (record.name, record.checksum)).collect();
            staging.write(Manifest::FILE, &Manifest { crc32, ..manifest }.render(true))?;
        }
        Ok(written)
    }
}
