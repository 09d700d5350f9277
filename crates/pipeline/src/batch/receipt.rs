//! What a batch remembers of a job, in a hidden file beside its output.
//!
//! The receipt cannot go inside the output: it depends on the source's path and time, and the output must not.
//! It outlives the output that it describes, so it counts only while that output's manifest is there.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use ckptforge_engine::{Checkpoint, Manifest, digest};
use ckptforge_store::{
    self as store, Fault, SmallFile, Source, document, exists, file_size, gguf_stem, is_file,
    safetensors_stem,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::report::{Report, Totals};

/// The default is the receipt of a path that no batch has written to.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Receipt {
    /// The digest of the source, the recipe and the maps.
    fingerprint: String,
    /// The digest of the recipe and the maps alone, which tells what has changed.
    recipe: Option<String>,
    /// What the run warned of, for the batches that skip it to repeat.
    pub warnings: Vec<String>,
    /// The digest of the output's manifest, which holds a checksum of every tensor and so identifies the model.
    manifest: Option<String>,
    /// The same for an output whose commit had begun, and may have finished.
    staged_manifest: Option<String>,
    /// The digest of the manifest and the sizes of the files, so that a damaged output is made again.
    output: Option<String>,
    /// The files that a batch wrote beside a single-file output, such as `X_map.json`.
    companions: BTreeSet<String>,
    tensors: usize,
    bytes: u64,
}

impl Receipt {
    pub fn path_beside(destination: &Path) -> PathBuf {
        let name = destination.file_name().unwrap_or_default().to_string_lossy();
        destination.with_file_name(format!(".{name}.ckptforge"))
    }

    /// The receipt beside `destination`, or the default if it is absent or damaged.
    pub fn read(destination: &Path) -> Receipt {
        let text = read_if_there(&Receipt::path_beside(destination)).unwrap_or_default();
        serde_json::from_str(&text).unwrap_or_default()
    }

    pub fn save(&self, file: &SmallFile) -> store::Result<()> {
        file.write(&serde_json::to_string(self).expect("only string keys"))
    }

    /// This receipt, extended to the output at `staged`, which is about to be moved to `destination`.
    pub fn before_commit(&self, staged: &Path, plan: &Report, destination: &Path) -> Receipt {
        let mut receipt = self.clone();
        // An earlier run may have been killed after its commit. Its output stays ours until this one is in place.
        let current = manifest_digest(destination);
        if current.is_some() && current == self.staged_manifest {
            receipt.manifest = current;
            let totals = stored_totals(destination).unwrap_or_default();
            receipt.tensors = totals.tensors;
            receipt.bytes = totals.bytes;
        }
        receipt.staged_manifest = manifest_digest(staged);
        receipt.companions.extend(companions(plan, destination).cloned());
        receipt
    }

    /// The receipt of the output that is now at `destination`.
    pub fn after_commit(&self, plan: &Report, run: &Report, destination: &Path) -> Receipt {
        Receipt {
            recipe: Some(plan.recipe_digest.clone()),
            warnings: run.warnings.clone(),
            fingerprint: plan.fingerprint.clone(),
            manifest: manifest_digest(destination),
            staged_manifest: None,
            output: output_digest(destination),
            companions: self.companions.iter().chain(companions(plan, destination)).cloned().collect(),
            tensors: run.output.tensors,
            bytes: run.output.bytes,
        }
    }

    /// Whether a batch wrote the model that is at `destination` now, and so may replace it without `--force`.
    pub fn owns(&self, destination: &Path) -> bool {
        let Some(manifest) = manifest_digest(destination) else { return false };
        // The receipts of ckptforge 0.1.0 have only `output`.
        if self.staged_manifest.as_ref() == Some(&manifest) || self.is_intact(destination) {
            return true;
        }
        // A damaged output is still ours. Sound weights of another size were copied into its folder by hand.
        let is_same_size = |found: Totals| found.tensors == self.tensors && found.bytes == self.bytes;
        self.manifest == Some(manifest) && stored_totals(destination).is_none_or(is_same_size)
    }

    fn is_intact(&self, destination: &Path) -> bool {
        self.output.is_some() && self.output == output_digest(destination)
    }

    /// The totals of the output, if `plan` would write just what is at `destination`, and otherwise why it would not.
    pub fn unchanged_output(&self, plan: &Report, destination: &Path) -> Result<Totals, &'static str> {
        // A plan lists a companion only if that file is missing or wrong.
        let is_whole = companions(plan, destination).next().is_none();
        match &self.recipe {
            Some(recipe) if *recipe != plan.recipe_digest => {
                return Err("its recipe, or a file that it names, has changed");
            }
            Some(_) if self.fingerprint != plan.fingerprint => {
                return Err("its source, or ckptforge, has changed");
            }
            None if self.fingerprint != plan.fingerprint => {
                return Err("its source or its recipe may have changed");
            }
            _ if !is_whole || !self.is_intact(destination) => return Err("its output is damaged"),
            _ => {}
        }
        Ok(Totals { tensors: self.tensors, bytes: self.bytes, estimate: false })
    }

    /// Fails if `plan` would replace a file beside `destination` that no batch wrote.
    pub fn check_companions(&self, plan: &Report, destination: &Path) -> store::Result<()> {
        let foreign = companions(plan, destination).filter(|name| !self.companions.contains(*name));
        match foreign.map(|name| destination.with_file_name(name)).find(|path| exists(path)) {
            Some(path) => Err(Fault::Exists.at(&path)),
            None => Ok(()),
        }
    }
}

/// The files that `plan` writes beside a single-file `destination`. A folder has none.
fn companions<'a>(plan: &'a Report, destination: &Path) -> impl Iterator<Item = &'a String> {
    let is_single_file = safetensors_stem(&destination.to_string_lossy()).is_some();
    plan.files.iter().filter(move |name| is_single_file && safetensors_stem(name).is_none())
}

/// The text of a regular file. A pipe would block, and a destination on the Hub is not to be fetched.
fn read_if_there(path: &Path) -> Option<String> {
    if !store::is_on_hub(path) && is_file(path) { document::read_text(path).ok() } else { None }
}

/// The manifest as it is stored, with its checksums. `None` for what ckptforge did not write.
fn manifest_text(output: &Path) -> Option<String> {
    if gguf_stem(&output.to_string_lossy()).is_some() {
        let manifest = ckptforge_gguf::open(output).ok()??.origin.manifest?;
        return Some(json!([&manifest, manifest.crc32]).to_string());
    }
    if safetensors_stem(&output.to_string_lossy()).is_none() {
        return read_if_there(&output.join(Manifest::FILE));
    }
    let (_, mut metadata) = Source::open(output).ok()?.files.pop()?;
    metadata.remove(Manifest::KEY)
}

fn manifest_digest(output: &Path) -> Option<String> {
    manifest_text(output).map(|text| digest(&text))
}

/// The digest of the manifest and of the sizes of a folder's files. No tensor data is read.
fn output_digest(output: &Path) -> Option<String> {
    let manifest = manifest_text(output)?;
    let size = |name: &String| file_size(&output.join(name)).ok().flatten();
    let sizes: Vec<_> = Manifest::files_in(output).iter().map(size).collect();
    Some(digest(&(manifest, sizes)))
}

/// `None` if the checkpoint is damaged, or is an overlay.
fn stored_totals(output: &Path) -> Option<Totals> {
    let (checkpoint, origin) = Checkpoint::open_unmerged(output).ok()?;
    Some(Totals::as_stored(&checkpoint, &origin))
}
