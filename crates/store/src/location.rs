//! Questions about a path that may be on disk or on the Hub.

use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{Result, unreadable};
use crate::hub::{self, HubPath};

/// Whether `path` is of the form `hf://...`.
pub fn is_on_hub(path: &Path) -> bool {
    path.to_str().is_some_and(|path| path.starts_with(hub::SCHEME))
}

/// `name`, counted from `folder` unless it is absolute or on the Hub.
pub fn relative_to(folder: &Path, name: impl AsRef<Path>) -> PathBuf {
    if is_on_hub(name.as_ref()) { name.as_ref().to_owned() } else { folder.join(name) }
}

pub fn is_file(path: &Path) -> bool {
    match HubPath::find(path) {
        Ok(None) => path.is_file(),
        found => found.is_ok_and(|found| found.is_some_and(|found| found.size().is_some())),
    }
}

/// Fails if nothing is there.
pub(crate) fn is_folder(path: &Path) -> Result<bool> {
    match HubPath::find(path)? {
        Some(found) => found.is_folder(path),
        None => Ok(fs::metadata(path).map_err(unreadable(path))?.is_dir()),
    }
}
