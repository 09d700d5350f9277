//! The files of a model folder that are not its weights: tokenizer, generation config, code.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::boundary::Boundary;
use crate::disk::files_beneath;
use crate::error::{Error, Fault, Result, some_of};
use crate::hub::HubPath;
use crate::partial::PARTIAL_SUFFIX;

const WEIGHT_EXTENSIONS: [&str; 19] = [
    "bin",
    "ckpt",
    "distcp",
    "engine",
    "ggml",
    "gguf",
    "h5",
    "keras",
    "msgpack",
    "nemo",
    "onnx",
    "onnx_data",
    "ot",
    "overlay",
    "pkl",
    "pt",
    "pth",
    "safetensors",
    "tflite",
];

/// The file that makes a folder an overlay.
pub const OVERLAY_FILE: &str = "ckptforge-overlay.json";

/// Whether a file holds weights, in any format, or is the index of such files, or describes an overlay.
fn is_weights(name: &str) -> bool {
    if name.rsplit('/').next() == Some(OVERLAY_FILE) {
        return true;
    }
    let name = name.split(".index.").next().unwrap_or(name);
    name.rsplit_once('.').is_some_and(|(_, extension)| WEIGHT_EXTENSIONS.contains(&extension))
}

/// The files of a model folder, without hidden ones, caches and unfinished output.
pub(crate) fn model_files(folder: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let is_ignored = |name: &str| {
        name.starts_with('.')
            || name.ends_with(PARTIAL_SUFFIX)
            || ["__pycache__", "lost+found"].contains(&name)
    };
    let Some(remote) = HubPath::find(folder)? else {
        return files_beneath(folder, |entry| is_ignored(&entry.file_name().to_string_lossy()));
    };
    let names = remote.files_beneath().filter(|name| !name.split('/').any(is_ignored));
    Ok(names.map(|name| (name.to_owned(), folder.join(name))).collect())
}

pub(crate) struct SideFiles {
    /// The files to copy, by relative name.
    pub copied: BTreeMap<String, PathBuf>,
    pub left_out: Vec<String>,
}

/// Picks the side files among `files`. It leaves out weights, folders that hold weights (as a rule another
/// copy of the model), and links that lead outside or to no file.
pub(crate) fn select(
    mut files: BTreeMap<String, PathBuf>,
    boundary: &Boundary,
    warnings: &mut Vec<String>,
) -> SideFiles {
    let top = |name: &str| name.split_inclusive('/').next().unwrap_or(name).to_owned();
    let mut left_out: BTreeSet<String> =
        files.keys().filter(|name| is_weights(name)).map(|name| top(name)).collect();
    files.retain(|name, _| !left_out.contains(&top(name)));
    let mut leading_out = Vec::new();
    files.retain(|name, path| {
        let Err(error) = boundary.check(path) else { return true };
        if matches!(error, Error::Refused { fault: Fault::LinkOutside, .. }) {
            leading_out.push(name.clone());
        }
        left_out.insert(name.clone());
        false
    });
    if !leading_out.is_empty() {
        warnings
            .push(format!("links that lead out of the folder are not followed: {}", some_of(&leading_out)));
    }
    SideFiles { copied: files, left_out: left_out.into_iter().collect() }
}
