//! The one version that all of ckptforge's own stored formats share.

use std::path::Path;

use serde_json::Value;

use crate::boundary::Boundary;
use crate::document;
use crate::error::{Fault, Result};

/// The version that this build writes, and the latest that it reads. A document that names none is version 1.
pub const VERSION: u64 = 1;

/// Refuses a document in a later format. Call it before parsing, which would only complain of unknown keys.
pub fn check(document: &Value, path: &Path) -> Result<()> {
    let version = ["format_version", "format-version"].into_iter().find_map(|key| document[key].as_u64());
    match version {
        Some(version) if version > VERSION => Err(Fault::FromTheFuture(version).at(path)),
        _ => Ok(()),
    }
}

/// As [`check`], for a JSON file of `folder`. An absent or damaged file passes, since its reader reports that.
pub fn check_file(folder: &Path, name: &str) -> Result<()> {
    let text =
        Boundary::file_in(folder, name).and_then(|path| document::read_text(&path)).unwrap_or_default();
    check(&serde_json::from_str(&text).unwrap_or_default(), &folder.join(name))
}
