//! What a batch remembers of a job, in a hidden file beside its output.
//!
//! It cannot go inside: it depends on the source's path and time, and the output must not.

use std::fs;
use std::path::{Path, PathBuf};

use ckptforge_engine::{self as engine, Checkpoint, Manifest, digest};
use serde::{Deserialize, Serialize};

use crate::report::{Report, Totals};

/// The default says only that a batch set out to write here.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Receipt {
    /// Of the source, the recipe and the maps.
    fingerprint: String,
    /// Of what was written, so that output that was changed or damaged since is made again.
    output: Option<String>,
    tensors: usize,
    bytes: u64,
}

impl Receipt {
    pub fn new(plan: &Report, written: Totals, destination: &Path) -> Receipt {
        let Totals { tensors, bytes, .. } = written;
        Receipt { fingerprint: plan.fingerprint.clone(), output: output_digest(destination), tensors, bytes }
    }

    /// `None` unless a batch wrote, or set out to write, what is at `destination`.
    pub fn find(destination: &Path) -> Option<Receipt> {
        let receipt = serde_json::from_slice(&fs::read(path_beside(destination)).ok()?).unwrap_or_default();
        // In a folder, the manifest guards other people's files. A single file has to show its own.
        (destination.is_dir() || output_digest(destination).is_some()).then_some(receipt)
    }

    /// The totals of the output, if `plan` would write just what is at `destination`.
    pub fn vouches_for(&self, plan: &Report, destination: &Path) -> Option<Totals> {
        let is_same = self.fingerprint == plan.fingerprint
            && self.output.is_some()
            && self.output == output_digest(destination);
        // A single file's plan lists a companion only when that is missing or wrong.
        let is_whole = destination.is_dir() || plan.files.len() == 1;
        (is_same && is_whole).then_some(Totals { tensors: self.tensors, bytes: self.bytes, estimate: false })
    }

    pub fn save(&self, destination: &Path) -> engine::Result<()> {
        let path = path_beside(destination);
        let text = serde_json::to_string(self).expect("only string keys");
        let made = path.parent().map_or(Ok(()), fs::create_dir_all);
        made.map_err(|source| ckptforge_store::Error::Io { action: "write", path: path.clone(), source })?;
        // A rename replaces a link that is there, where a write would follow it.
        Ok(ckptforge_store::write_whole(&path, &text)?)
    }

    /// After a job failed and left no output. A receipt that stays does no harm.
    pub fn remove(destination: &Path) {
        let _ = fs::remove_file(path_beside(destination));
    }
}

fn path_beside(destination: &Path) -> PathBuf {
    let name = destination.file_name().unwrap_or_default().to_string_lossy();
    destination.with_file_name(format!(".{name}.ckptforge"))
}

/// Of the manifest and the files' sizes, so no tensor data is read. `None` for what we did not write.
fn output_digest(destination: &Path) -> Option<String> {
    if !destination.is_dir() {
        return Some(digest(&Checkpoint::open(destination).ok()?.1.manifest?));
    }
    let size = |name: &String| fs::metadata(destination.join(name)).ok().map(|file| file.len());
    let sizes: Vec<_> = Manifest::files_in(destination).iter().map(size).collect();
    Some(digest(&(fs::read_to_string(destination.join(Manifest::FILE)).ok()?, sizes)))
}
