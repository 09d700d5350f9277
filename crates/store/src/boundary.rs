//! Keeps what a file names inside that file's folder.

use std::fs;
use std::path::{Component, Path, PathBuf};

use crate::error::{Fault, Result, unreadable};
use crate::location::is_on_hub;

/// The longest file name that common file systems take.
const FILE_NAME_BYTES: usize = 255;

/// Whether `name` can be joined to a folder without leaving it, links aside.
pub fn stays_inside(name: &str) -> bool {
    let is_inner = |part| match part {
        Component::Normal(part) => part.len() <= FILE_NAME_BYTES,
        other => other == Component::CurDir,
    };
    let path = Path::new(name);
    !name.contains('\0') && path.file_name().is_some() && path.components().all(is_inner)
}

/// Whether `name` is that of a file directly in a folder, on any system.
pub fn is_plain_name(name: &str) -> bool {
    stays_inside(name) && !name.contains(['/', '\\', ':']) && !name.starts_with('.')
}

/// Where the links in a folder may lead.
pub struct Boundary {
    /// With links resolved. `None` on the Hub, which has no links.
    roots: Option<Vec<PathBuf>>,
}

impl Boundary {
    /// The folder itself, and for a snapshot in a Hugging Face cache, the blobs of its model and of the cache.
    pub fn of(folder: &Path) -> Result<Boundary> {
        if is_on_hub(folder) {
            return Ok(Boundary { roots: None });
        }
        let folder = fs::canonicalize(folder).map_err(unreadable(folder))?;
        let snapshots = folder.ancestors().skip(1).filter(|outer| outer.ends_with("snapshots"));
        let stores = snapshots.flat_map(|snapshots| snapshots.ancestors().skip(1).take(2));
        let roots = stores.map(|store| store.join("blobs")).chain([folder.clone()]).collect();
        Ok(Boundary { roots: Some(roots) })
    }

    /// Fails unless `path` leads to a regular file within the boundary.
    pub fn check(&self, path: &Path) -> Result<()> {
        let Some(roots) = &self.roots else { return Ok(()) };
        let target = fs::canonicalize(path).map_err(unreadable(path))?;
        if !roots.iter().any(|root| target.starts_with(root)) && !is_cached_blob(&target) {
            return Err(Fault::LinkOutside.at(path));
        }
        if target.is_file() { Ok(()) } else { Err(Fault::NotAFile.at(path)) }
    }

    /// The file `name` of `folder`, if it is within the boundary.
    pub fn file_in(folder: &Path, name: &str) -> Result<PathBuf> {
        let path = folder.join(name);
        Boundary::of(folder)?.check(&path).map(|()| path)
    }
}

/// huggingface_hub has also linked to these from folders outside its cache.
fn is_cached_blob(path: &Path) -> bool {
    let model = path.parent().filter(|folder| folder.ends_with("blobs")).and_then(Path::parent);
    model.and_then(Path::file_name).is_some_and(|name| name.as_encoded_bytes().starts_with(b"models--"))
}
