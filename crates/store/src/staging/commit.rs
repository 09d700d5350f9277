//! The renames that put a finished output in place.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::disk::sync;
use crate::gguf::splits::{is_head_of, is_split_of};
use crate::naming::safetensors_stem;

/// Moves a single file's companions first, so that the file itself never appears without them. A GGUF's splits go
/// alike, with the first one last. `old_splits` are those of the GGUF that is being replaced, in order.
pub(super) fn move_files(new: &Path, target: &Path, old_splits: &[PathBuf]) -> io::Result<()> {
    let mut names = fs::read_dir(new)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    let whole = target.file_name().unwrap_or_default().to_string_lossy();
    let prefix = format!("{}_", safetensors_stem(&whole).unwrap_or(&whole));
    let is_companion = |name: &str| name.starts_with(&prefix) && name.ends_with(".json");
    // Any other file in the staging folder could replace an unrelated file beside the target.
    names.retain(|name| {
        let text = name.to_string_lossy();
        Some(name.as_os_str()) == target.file_name() || is_companion(&text) || is_split_of(&text, &whole)
    });
    names.sort_by_key(|name| is_head_of(&name.to_string_lossy(), &whole));
    old_splits.iter().try_for_each(fs::remove_file)?;
    if names.iter().any(|name| Some(name.as_os_str()) == target.file_name()) {
        keep_mode(target, &new.join(target.file_name().unwrap_or_default()))?;
    } else if fs::symlink_metadata(target).is_ok() {
        fs::remove_file(target)?;
    }
    names.iter().try_for_each(|name| fs::rename(new.join(name), target.with_file_name(name)))
}

/// Gives `new` the mode of `old`, if that is there and is no link.
fn keep_mode(old: &Path, new: &Path) -> io::Result<()> {
    match fs::symlink_metadata(old) {
        Ok(old) if !old.is_symlink() => fs::set_permissions(new, old.permissions()),
        _ => Ok(()),
    }
}

/// The files in `kept` are carried over. They are linked or copied, so that a kill loses none.
pub(super) fn replace_folder(new: &Path, target: &Path, aside: &Path, kept: &[String]) -> io::Result<()> {
    if !target.exists() {
        return fs::rename(new, target);
    }
    for name in kept {
        let (old, new) = (target.join(name), new.join(name));
        // An earlier try at this commit may have left it.
        let _ = fs::remove_file(&new);
        fs::hard_link(&old, &new).or_else(|_| fs::copy(&old, &new).map(drop))?;
    }
    keep_mode(target, new)?;
    if aside.exists() {
        fs::remove_dir_all(aside)?;
    }
    fs::rename(target, aside)?;
    fs::rename(new, target).or_else(|error| fs::rename(aside, target).and(Err(error)))
}

/// Makes a folder's entries durable, where the system has a way to.
pub(super) fn sync_folder(folder: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    match File::open(folder).and_then(|folder| sync(&folder)) {
        Err(error) if [InvalidInput, PermissionDenied, Unsupported].contains(&error.kind()) => Ok(()),
        synced => synced,
    }
}
