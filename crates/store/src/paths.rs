//! What a path says by its spelling, and where it leads on disk.

use std::fs;
use std::path::{Component, Path, PathBuf};

use crate::error::{Fault, Result};

pub(crate) const HUB_PREFIX: &str = "hf://";

/// The longest file name that common file systems take.
const FILE_NAME_BYTES: usize = 255;

/// Whether `path` is of the form `hf://...`.
pub fn is_on_hub(path: &Path) -> bool {
    path.to_str().is_some_and(|path| path.starts_with(HUB_PREFIX))
}

/// Whether `path` is of the form `s3://...` or `gs://...`.
pub(crate) fn is_in_bucket(path: &Path) -> bool {
    path.to_str().is_some_and(|path| path.starts_with("s3://") || path.starts_with("gs://"))
}

/// Whether `path` is on the Hub or in an object store.
pub fn is_remote(path: &Path) -> bool {
    is_on_hub(path) || is_in_bucket(path)
}

/// The `s3` of `s3://bucket/key`. A single letter is a Windows drive, and not a scheme.
pub(crate) fn scheme(path: &Path) -> Option<String> {
    let text = path.to_string_lossy();
    let (scheme, _) = text.split_once("://")?;
    let is_allowed = |character: char| character.is_ascii_alphanumeric() || "+-._".contains(character);
    let starts_with_letter = scheme.starts_with(|first: char| first.is_ascii_alphabetic());
    (scheme.len() > 1 && starts_with_letter && scheme.chars().all(is_allowed)).then(|| scheme.to_owned())
}

/// `name`, counted from `folder` unless it is absolute or has a scheme.
pub fn relative_to(folder: &Path, name: impl AsRef<Path>) -> PathBuf {
    let name = name.as_ref();
    if scheme(name).is_some() { name.to_owned() } else { folder.join(name) }
}

/// Whether `name` can be joined to a folder without leaving it. Links are not looked at.
pub fn stays_inside(name: &str) -> bool {
    let is_inner = |component| match component {
        Component::Normal(segment) => segment.len() <= FILE_NAME_BYTES,
        other => other == Component::CurDir,
    };
    let path = Path::new(name);
    !name.contains('\0') && path.file_name().is_some() && path.components().all(is_inner)
}

/// Whether `name` is that of a file directly in a folder, on any system.
pub fn is_plain_name(name: &str) -> bool {
    stays_inside(name) && !name.contains(['/', '\\', ':']) && !name.starts_with('.')
}

/// The absolute form of `path`, with links resolved as far as it exists.
pub fn resolve(path: &Path) -> Result<PathBuf> {
    if is_remote(path) {
        return Ok(path.to_string_lossy().trim_end_matches('/').into());
    }
    let absolute = std::path::absolute(path).map_err(|_| Fault::UnusablePath.at(path))?;
    let mut resolved = PathBuf::new();
    for component in absolute.components() {
        match component {
            Component::ParentDir => drop(resolved.pop()),
            // A bare `X:` means the current folder of that drive, and not its root.
            Component::Prefix(_) => resolved.push(component),
            _ => {
                resolved.push(component);
                resolved = fs::canonicalize(&resolved).unwrap_or(resolved);
            }
        }
    }
    Ok(resolved)
}

/// As [`resolve`], but a link at the very end stays a link.
pub(crate) fn resolve_parent(path: &Path) -> Result<PathBuf> {
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) if !is_remote(path) => {
            Ok(resolve(&Path::new(".").join(parent))?.join(name))
        }
        _ => resolve(path),
    }
}
