//! The layout of `DST.partial`, the folder in which an output is written before its commit.

use std::fs;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::bystanders::is_bystander;

pub(crate) const PARTIAL_SUFFIX: &str = ".partial";

/// Marks `DST.partial` as ours. A whole run locks this file exclusively, and parts share the lock.
/// During the commit it also holds the commit note, because it is the last file to be removed.
pub(crate) const RUN_LOCK: &str = "ckptforge.lock";
/// Locked while a run inspects the folder and sets it up. Every release must use this same file name.
pub(crate) const SETUP_LOCK: &str = "door.lock";
/// Holds the fingerprint of the source and the recipe that the files were made from.
pub(crate) const FINGERPRINT: &str = "fingerprint";
/// A later release names its format version here, so that this one does not clear its work as stale.
pub(crate) const FORMAT: &str = "format.json";
/// The output so far.
pub(crate) const NEW: &str = "new";
/// One record for each finished file of the output.
pub(crate) const RECORDS: &str = "records";
/// Among the records, the mark that a commit has begun to move splits, so that those at the destination are its own.
pub(crate) const MOVING: &str = "moving";
/// In an object store, the note that a commit has begun.
pub(crate) const COMMIT: &str = "commit.json";
/// The folder that the commit has moved out of the way.
pub(crate) const REPLACED: &str = "replaced";

/// `DST.partial` for `destination`.
pub(crate) fn folder_for(destination: &Path) -> PathBuf {
    let mut path = destination.as_os_str().to_owned();
    path.push(PARTIAL_SUFFIX);
    path.into()
}

/// Whether a run was cut short during its commit, so that the output at its destination may be its own.
pub(crate) fn was_committing(partial: &Path) -> bool {
    has_note(&partial.join(RUN_LOCK)) || has_note(&note_beside(partial))
}

pub(crate) fn has_note(lock: &Path) -> bool {
    fs::symlink_metadata(lock).is_ok_and(|lock| lock.is_file() && lock.len() > 0)
}

/// A folder must be empty to be removed, so the lock file and its commit note move here for that last step.
pub(crate) fn note_beside(partial: &Path) -> PathBuf {
    partial.with_extension("ckptforge-receipt.partial")
}

/// Whether somebody else made `partial`. Ours never holds a link, since a write would follow it outside.
pub(crate) fn is_foreign(partial: &Path) -> bool {
    let replaced = partial.join(REPLACED);
    let walk = WalkDir::new(partial).follow_root_links(false).into_iter();
    let mut entries = walk.filter_entry(|entry| entry.path().parent() != Some(&replaced)).flatten();
    if entries.any(|entry| !entry.file_type().is_dir() && !entry.file_type().is_file()) {
        return true;
    }
    let is_harmless =
        |entry: fs::DirEntry| entry.path().is_file() && is_bystander(&entry.file_name().to_string_lossy());
    let is_empty = fs::read_dir(partial).is_ok_and(|entries| entries.flatten().all(is_harmless));
    partial.exists() && !is_empty && !partial.join(RUN_LOCK).is_file()
}
