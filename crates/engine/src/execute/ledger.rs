//! What `DST.partial` remembers: the files that are finished, and what the commit adds to them.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_store::{Index, Staging};

use serde::{Deserialize, Serialize};

use super::Written;
use super::shard::Record;
use crate::error::Result;
use crate::manifest::Manifest;
use crate::plan::Plan;

pub(super) fn to_text(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("only string keys")
}

/// A weights file that is whole, and on the disk.
#[derive(Serialize, Deserialize)]
pub(super) struct Finished<'a> {
    pub size: u64,
    pub tensors: Vec<Record<'a>>,
}

impl Finished<'_> {
    /// `None` unless file number `index` was finished, and is still there.
    pub fn find(staging: &Staging, index: usize, name: &str) -> Option<Finished<'static>> {
        staging
            .record(&index.to_string())
            .filter(|found: &Finished| staging.size_of(name) == Some(found.size))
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
            staging.write_json(index, &Index::new(files, written.bytes))?;
        }
        if let Some(manifest) = self.manifest {
            let records = finished.iter().flat_map(|file| &file.tensors);
            let sums = records.map(|record| (&*record.name, record.checksum));
            staging.write_json(Manifest::FILE, &manifest.with_checksums(sums))?;
        }
        Ok(written)
    }
}
