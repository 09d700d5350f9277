//! The files of a model folder that are not its weights: tokenizer, generation config, code.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use crate::boundary::Boundary;
use crate::error::{Error, Fault, Result, failed, some_of};
use crate::hub::HubPath;
use crate::staging::PARTIAL_SUFFIX;

const WEIGHT_EXTENSIONS: [&str; 18] = [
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
    "pkl",
    "pt",
    "pth",
    "safetensors",
    "tflite",
];

/// Whether a file holds weights, in any format, or is the index of such files.
fn is_weights(name: &str) -> bool {
    let name = name.split(".index.").next().unwrap_or(name);
    name.rsplit_once('.').is_some_and(|(_, extension)| WEIGHT_EXTENSIONS.contains(&extension))
}

/// Every file beneath `folder`, by its relative name with `/` in it, unless `skip` prunes it.
/// Links are not followed, and count as files.
pub(crate) fn files_beneath(
    folder: &Path,
    skip: impl Fn(&DirEntry) -> bool,
) -> Result<BTreeMap<String, PathBuf>> {
    let mut files = BTreeMap::new();
    for entry in WalkDir::new(folder).min_depth(1).into_iter().filter_entry(|entry| !skip(entry)) {
        let entry = entry.map_err(|error| failed("list", folder)(error.into()))?;
        if !entry.file_type().is_dir() {
            let parts = entry.path().strip_prefix(folder).unwrap_or(entry.path()).iter();
            let name = parts.map(|part| part.to_string_lossy()).collect::<Vec<_>>().join("/");
            files.insert(name, entry.into_path());
        }
    }
    Ok(files)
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

/// Sorts `files` into those to copy and the names of those left out: weights, folders with
/// weights in them (another copy of the model, as a rule), and links that lead out or to no file.
pub(crate) fn select(
    mut files: BTreeMap<String, PathBuf>,
    boundary: &Boundary,
    warnings: &mut Vec<String>,
) -> (BTreeMap<String, PathBuf>, Vec<String>) {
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
    (files, left_out.into_iter().collect())
}
