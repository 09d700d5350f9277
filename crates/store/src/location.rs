//! Questions about a path that may be on disk or on the Hub.

use std::fs;
use std::path::Path;

use crate::error::{Result, unreadable};
use crate::hub::HubPath;

pub fn is_file(path: &Path) -> bool {
    match HubPath::find(path) {
        Ok(None) => path.is_file(),
        Ok(Some(remote)) => remote.size().is_some(),
        Err(_) => false,
    }
}

/// Whether `path` is a folder rather than a file. Fails if it is neither.
pub(crate) fn is_folder(path: &Path) -> Result<bool> {
    match HubPath::find(path)? {
        Some(remote) => remote.is_folder(path),
        None => Ok(fs::metadata(path).map_err(unreadable(path))?.is_dir()),
    }
}
