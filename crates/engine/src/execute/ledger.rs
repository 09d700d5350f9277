//! The records in `DST.partial`: which files are finished, and what the commit must add to them.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_store::{Config, Container, Index, Staging};

use serde::{Deserialize, Serialize};

use super::Executor;
use super::records::{Records, Sorted};
use crate::checksum::Checksum;
use crate::error::Result;
use crate::manifest::Manifest;
use crate::plan::Outline;
use crate::streamed;
use crate::tensor::Tensor;

/// The checksums of files, by their names.
pub(super) type Checksums = BTreeMap<String, Checksum>;

pub(super) fn to_text(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("only string keys")
}

/// A weights file that is completely written and synced to disk.
#[derive(Serialize, Deserialize)]
pub(super) struct Finished<'a> {
    pub size: u64,
    /// The bytes that it shares with the source.
    #[serde(default)]
    pub cloned: u64,
    /// The file's stamp when it was finished.
    #[serde(default)]
    pub stamp: Option<String>,
    pub tensors: Records<'a>,
}

impl Finished<'_> {
    /// The record of file number `index`, if an earlier run finished that file and it is still sound.
    /// A file that has been touched since is read, to compare it with its checksums.
    pub fn find(
        staging: &Staging,
        index: usize,
        name: &str,
        executor: Executor,
    ) -> Result<Option<Finished<'static>>> {
        let Some(stamp) = staging.stamp_of(name) else { return Ok(None) };
        let Some(found) = staging.record::<Finished>(&index.to_string())? else { return Ok(None) };
        let mut tensors = match Container::tensors_in(&staging.path_of(name)?) {
            Err(ckptforge_store::Error::Refused { .. }) => return Ok(None),
            opened => opened?,
        };
        let is_touched = found.stamp != Some(stamp);
        if is_touched {
            executor.progress.expect(found.size);
        }
        for record in found.tensors.iter() {
            let Some(tensor) = tensors.remove(&*record.name.whole()).map(Tensor::from) else {
                return Ok(None);
            };
            if tensor.spec.bytes() != record.bytes
                || (is_touched && executor.checksum(&tensor)? != record.checksum)
            {
                return Ok(None);
            }
        }
        Ok(tensors.is_empty().then_some(found))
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
        let all = || finished.iter().flat_map(|file| file.tensors.iter());
        Written {
            tensors: all().count(),
            bytes: all().map(|record| record.bytes).sum(),
            cloned: finished.iter().map(|file| file.cloned).sum(),
            ..Written::default()
        }
    }

    /// The totals of a run that was killed when its output of so many `files` was already in place.
    pub(super) fn of_receipt(receipt: &str, files: usize) -> Written {
        Written { resumed: files, ..serde_json::from_str(receipt).unwrap_or_default() }
    }
}

impl Outline {
    /// The files that make a folder a model, in the order in which they are to appear.
    pub(super) fn last_files(&self) -> Vec<String> {
        let Some(manifest) = &self.manifest else { return Vec::new() };
        // Whatever lies beside the subfolders says what they are, so it follows them.
        let beside = manifest.files.iter().filter(|name| !self.nested.is_empty() && !name.contains('/'));
        let beside = beside.filter(|name| *name != Config::FILE);
        self.index
            .iter()
            .chain(beside)
            .cloned()
            .chain([Config::FILE, Manifest::FILE].map(String::from))
            .collect()
    }

    /// Makes `names` the side files. The parts may have seen different ones, and the first part's count.
    pub(super) fn set_side_files(&mut self, names: &[&String]) {
        let mut files =
            BTreeSet::from_iter(self.shards.iter().chain(&self.index).chain(names.iter().copied()).cloned());
        for (prefix, outline) in &mut self.nested {
            let own: Vec<String> =
                names.iter().filter_map(|name| Some(name.strip_prefix(&*prefix)?.into())).collect();
            outline.set_side_files(&Vec::from_iter(&own));
            files.extend(outline.added_files(prefix));
        }
        if let Some(manifest) = &mut self.manifest {
            manifest.files = files;
        }
    }

    /// Writes the indexes and the manifests, given every weights file in order, and the checksums of the side files.
    pub(super) fn conclude(
        mut self,
        staging: &Staging,
        finished: Vec<Finished>,
        known: &Checksums,
    ) -> Result<Written> {
        let mut rest = &finished[..];
        for (prefix, outline) in std::mem::take(&mut self.nested) {
            let (own, later) = rest.split_at(outline.shards.len().min(rest.len()));
            outline.conclude_folder(&prefix, staging, own, known)?;
            rest = later;
        }
        self.conclude_folder("", staging, rest, known)?;
        Ok(Written::of(&finished))
    }

    fn conclude_folder(
        self,
        prefix: &str,
        staging: &Staging,
        finished: &[Finished],
        known: &Checksums,
    ) -> Result<()> {
        let within = |name: &str| format!("{prefix}{name}");
        let Some(mut manifest) = self.manifest else { return Ok(()) };
        let files = finished.iter().map(|file| (&file.tensors.listing, &file.tensors.checksums[..]));
        let sorted = Sorted::of(files.collect());
        if let Some(index) = &self.index {
            let files = streamed::Map(sorted.iter().map(|(name, file, _)| (name, &self.shards[file])));
            staging.write_json(&within(index), &Index::new(files, Written::of(finished).bytes))?;
        }
        let shards: BTreeSet<&String> = self.shards.iter().collect();
        for name in manifest.files.iter().filter(|name| !shards.contains(name)) {
            let checksum = match known.get(&within(name)) {
                Some(checksum) => *checksum,
                None => Checksum::of_file(&staging.path_of(&within(name))?)?,
            };
            manifest.file_crc32.insert(name.clone(), checksum);
        }
        Ok(staging.write_json(&within(Manifest::FILE), &manifest.with_checksums(&sorted))?)
    }
}
