//! The files of a model folder that are not its weights: tokenizer, generation config, code.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::boundary::Boundary;
use crate::error::{Error, Fault, Result, some_of};
use crate::location::files_beneath;
use crate::naming::{Naming, is_safetensors_file, weights_stem};
use crate::partial::PARTIAL_SUFFIX;
use crate::process;
use crate::selection::is_torch_weights;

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
pub(crate) fn is_weights(name: &str) -> bool {
    if name.rsplit('/').next() == Some(OVERLAY_FILE) {
        return true;
    }
    let name = name.split(".index.").next().unwrap_or(name);
    let extension = name.rsplit_once('.').map(|(_, extension)| extension.to_ascii_lowercase());
    weights_stem(name).is_some()
        || extension.is_some_and(|extension| WEIGHT_EXTENSIONS.contains(&&*extension))
}

/// The files of a model folder, without hidden ones, caches and unfinished output.
pub(crate) fn model_files(folder: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let is_ignored = |name: &str| {
        name.starts_with('.')
            || name.ends_with(PARTIAL_SUFFIX)
            || ["__pycache__", "lost+found"].contains(&name)
    };
    let mut files = files_beneath(folder, is_ignored)?;
    if process::follows_links() {
        // Links to folders are followed once, so that one to its own parent comes to an end.
        for (name, link) in files.extract_if(.., |_, path| path.is_dir()).collect::<Vec<_>>() {
            let inner = files_beneath(&link, is_ignored)?.into_iter();
            files.extend(inner.map(|(inner, path)| (format!("{name}/{inner}"), path)));
        }
    }
    Ok(files)
}

/// Warns of the files among `others` whose tensors the checkpoint of that `naming` may lack. A copy of it for
/// PyTorch or for another runtime is none of those.
pub(crate) fn warn_of_other_weights(
    others: &BTreeMap<String, PathBuf>,
    naming: &Naming,
    warnings: &mut Vec<String>,
) {
    let may_add_tensors = |name: &&String| {
        let file_name = name.rsplit('/').next().unwrap_or(name);
        is_safetensors_file(name) || (is_torch_weights(file_name) && Naming::of(name) != *naming)
    };
    let left: Vec<&String> = others.keys().filter(may_add_tensors).collect();
    if !left.is_empty() {
        warnings.push(format!(
            "these files hold tensors too, and are left behind; to convert one, name it or its folder: {}",
            some_of(&left)
        ));
    }
}

/// A folder's files, sorted into those to copy and those to leave.
pub struct SideFiles {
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
    let mut dangling = Vec::new();
    files.retain(|name, path| {
        let Err(error) = boundary.check(path) else { return true };
        match error {
            Error::Refused { fault: Fault::LinkOutside, .. } => leading_out.push(name.clone()),
            _ if path.is_symlink() => dangling.push(name.clone()),
            _ => {}
        }
        left_out.insert(name.clone());
        false
    });
    if !leading_out.is_empty() {
        warnings.push(format!(
            "links that lead out of the folder are not followed without --follow-links: {}",
            some_of(&leading_out)
        ));
    }
    if !dangling.is_empty() {
        warnings.push(format!("links that lead to no file are not copied: {}", some_of(&dangling)));
    }
    SideFiles { copied: files, left_out: left_out.into_iter().collect() }
}
