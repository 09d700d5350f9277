//! A path of the form `hf://org/model/...`.

use std::path::Path;
use std::sync::Arc;

use super::address::Address;
use super::repository::Repository;
use crate::boundary::Boundary;
use crate::disk::DiskFile;
use crate::error::{Fault, HubFault, Result};
use crate::paths::HUB_PREFIX;

/// A file or folder of a model. Its revision stays at one commit for as long as this lives.
pub(crate) struct HubPath {
    pub(super) repository: Arc<Repository>,
    /// The path within the repository. Empty for its top folder.
    pub(super) name: String,
}

impl HubPath {
    /// Lists the repository that `path` names. `None` for a path on disk.
    pub fn find(path: &Path) -> Result<Option<HubPath>> {
        let Some(text) = path.to_str().and_then(|path| path.strip_prefix(HUB_PREFIX)) else {
            return Ok(None);
        };
        let address = Address::parse(text).ok_or_else(|| Fault::Hub(HubFault::Address).at(path))?;
        let repository = Repository::open(&address).map_err(|failure| failure.at(path))?;
        Ok(Some(HubPath { repository, name: address.name }))
    }

    /// The file's size, or `None` if the path is not a file.
    pub fn size(&self) -> Option<u64> {
        self.repository.files.get(&self.name).map(|file| file.resolver.size)
    }

    /// The file's copy in the local cache, if that has a whole one.
    pub fn cached(&self) -> Option<DiskFile> {
        let copy = Boundary::file_in(&self.repository.snapshot, &self.name).ok()?;
        DiskFile::open(&copy).ok().filter(|cached| Some(cached.size) == self.size())
    }

    /// The file's hash and name. They are the same on every machine, whether or not the file is in its cache.
    pub fn stamp(&self) -> String {
        format!("{} {}", self.repository.files[&self.name].oid, self.name)
    }

    /// Fills `out` from `offset` of the file, which errors call `path`.
    pub fn read(&self, offset: u64, out: &mut [u8], path: &Path) -> Result<()> {
        let Repository { connection, files, .. } = &*self.repository;
        let url = self.repository.url(&self.name);
        let read = url.and_then(|url| files[&self.name].resolver.read(connection, &url, offset, out));
        read.map_err(|failure| failure.at(path))
    }

    pub fn is_folder(&self, path: &Path) -> Result<bool> {
        match self.size() {
            Some(_) => Ok(false),
            None if self.name.is_empty() || self.files_beneath().next().is_some() => Ok(true),
            None => Err(Fault::NotFound.at(path)),
        }
    }

    /// The relative names of the files in this folder, at any depth.
    pub fn files_beneath(&self) -> impl Iterator<Item = &str> {
        self.repository.files.keys().filter_map(|name| match self.name.as_str() {
            "" => Some(name.as_str()),
            folder => name.strip_prefix(folder)?.strip_prefix('/'),
        })
    }
}
