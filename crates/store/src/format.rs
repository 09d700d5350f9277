//! The one version that all of ckptforge's own stored formats share.

use std::path::Path;

use serde_json::Value;

use crate::boundary::Boundary;
use crate::document;
use crate::error::{Fault, Result};

/// The latest that this build reads, and the one that it writes. A document that names none is in the first.
pub const VERSION: u64 = 1;

/// Refuses a document in a later format. Call it before parsing, which would only complain of unknown keys.
pub fn check(document: &Value, path: &Path) -> Result<()> {
    let version = ["format_version", "format-version"].into_iter().find_map(|key| document[key].as_u64());
    match version {
        Some(version) if version > VERSION => Err(Fault::FromTheFuture(version).at(path)),
        _ => Ok(()),
    }
}

/// As [`check`], for a JSON file of `folder`. One that is absent or damaged passes: that is for its reader to say.
pub fn check_file(folder: &Path, name: &str) -> Result<()> {
    let text =
        Boundary::file_in(folder, name).and_then(|path| document::read_text(&path)).unwrap_or_default();
    check(&serde_json::from_str(&text).unwrap_or_default(), &folder.join(name))
}
