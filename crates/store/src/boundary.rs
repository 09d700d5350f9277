//! Keeps the links in a model's folder from leading to files outside it.

use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{Fault, Result, unreadable};
use crate::paths::is_remote;
use crate::process;

/// Where the links in a folder may lead.
pub struct Boundary {
    /// The allowed folders, with links resolved. `None` on a server, which has no links.
    roots: Option<Vec<PathBuf>>,
}

impl Boundary {
    /// Links may lead within `folder`. From a Hugging Face cache snapshot, they may also lead to its blobs.
    pub fn of(folder: &Path) -> Result<Boundary> {
        if is_remote(folder) {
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
        let is_inside = roots.iter().any(|root| target.starts_with(root)) || is_cached_blob(&target);
        if !is_inside && !process::follows_links() {
            return Err(Fault::LinkOutside.at(path));
        }
        if target.is_file() { Ok(()) } else { Err(Fault::NotAFile.at(path)) }
    }

    /// The file `name` of `folder`, if it is within the boundary.
    pub fn file_in(folder: &Path, name: &str) -> Result<PathBuf> {
        let path = folder.join(name);
        Boundary::of(folder)?.check(&path)?;
        Ok(path)
    }
}

/// Whether `path` is a blob of any Hugging Face cache. Older `hf download --local-dir` runs link to those.
fn is_cached_blob(path: &Path) -> bool {
    let model = path.parent().filter(|folder| folder.ends_with("blobs")).and_then(Path::parent);
    model.and_then(Path::file_name).is_some_and(|name| name.as_encoded_bytes().starts_with(b"models--"))
}
