//! Questions about a path that may be on disk, on the Hub or in an object store.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::bucket::Object;
use crate::disk;
use crate::error::{Fault, Result, unreadable};
use crate::hub::HubPath;
use crate::paths::is_remote;

/// While this lives, a revision on the Hub stays at one commit and is not listed again.
pub struct Pin {
    _place: Option<HubPath>,
}

impl Pin {
    pub fn new(path: &Path) -> Result<Pin> {
        Ok(Pin { _place: HubPath::find(path)? })
    }
}

/// Returns `None` unless `path` is a regular file. It fails only if a server cannot be asked.
pub fn file_size(path: &Path) -> Result<Option<u64>> {
    if let Some(remote) = HubPath::find(path)? {
        Ok(remote.size())
    } else if let Some(object) = Object::at(path)? {
        Ok(object.info()?.map(|info| info.size))
    } else {
        Ok(fs::metadata(path).ok().filter(fs::Metadata::is_file).map(|metadata| metadata.len()))
    }
}

pub fn is_file(path: &Path) -> bool {
    file_size(path).is_ok_and(|size| size.is_some())
}

/// Whether there is a file or a folder at `path`.
pub fn exists(path: &Path) -> bool {
    is_folder(path).is_ok()
}

/// Whether `path` is a folder rather than a file. Fails if it is neither.
pub(crate) fn is_folder(path: &Path) -> Result<bool> {
    if let Some(remote) = HubPath::find(path)? {
        return remote.is_folder(path);
    }
    let Some(object) = Object::at(path)? else {
        return Ok(fs::metadata(path).map_err(unreadable(path))?.is_dir());
    };
    // Some stores answer for a folder as for an empty object.
    let size = object.info()?.map(|info| info.size);
    if size.is_none_or(|size| size == 0) && !object.list()?.is_empty() {
        return Ok(true);
    }
    size.map(|_| false).ok_or_else(|| Fault::NotFound.at(path))
}

/// The names directly in `folder`, in order. None if it is not there.
pub(crate) fn names_in(folder: &Path) -> Result<BTreeSet<String>> {
    if is_remote(folder) {
        return Ok(files_beneath(folder, |_| false)?
            .into_keys()
            .filter(|name| !name.contains('/'))
            .collect());
    }
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    Ok(entries.map(|entry| entry.file_name().to_string_lossy().into()).collect())
}

/// Every file beneath `folder`, by its relative name, but for those with a segment that `is_ignored`.
pub(crate) fn files_beneath(
    folder: &Path,
    is_ignored: fn(&str) -> bool,
) -> Result<BTreeMap<String, PathBuf>> {
    let names: Vec<String> = if let Some(remote) = HubPath::find(folder)? {
        remote.files_beneath().map(str::to_owned).collect()
    } else if let Some(prefix) = Object::at(folder)? {
        prefix.list()?.into_keys().collect()
    } else {
        return disk::files_beneath(folder, |entry| is_ignored(&entry.file_name().to_string_lossy()));
    };
    let names = names.into_iter().filter(|name| !name.split('/').any(is_ignored));
    Ok(names.map(|name| (name.clone(), folder.join(name))).collect())
}
