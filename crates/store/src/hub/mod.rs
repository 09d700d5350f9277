//! Models on the Hugging Face Hub, read in place by range requests.
//!
//! `hf://org/model/config.json` is a path like any other to the rest of ckptforge: it can be listed,
//! opened and read, so a model on the Hub is found by the rules that hold for a folder.

mod address;
mod chunks;
mod client;
mod error;
mod file;
mod repository;
mod settings;

use std::path::Path;
use std::sync::Arc;

use self::address::Address;
pub use self::error::HubFault;
pub(crate) use self::file::HubFile;
use self::repository::Repository;
use crate::error::{Fault, Result};

pub(crate) const SCHEME: &str = "hf://";

/// A file or folder of a model. Its revision stays at one commit for as long as this lives.
pub(crate) struct HubPath {
    repository: Arc<Repository>,
    /// Within the repository; empty for its top.
    name: String,
}

impl HubPath {
    /// `None` for a path on disk.
    pub fn find(path: &Path) -> Result<Option<HubPath>> {
        let Some(text) = path.to_str().and_then(|path| path.strip_prefix(SCHEME)) else { return Ok(None) };
        let address = Address::parse(text).ok_or_else(|| Fault::Hub(HubFault::Address).at(path))?;
        let repository = Repository::open(&address).map_err(|failure| failure.at(path))?;
        Ok(Some(HubPath { repository, name: address.name }))
    }

    /// `None` unless it is a file.
    pub fn size(&self) -> Option<u64> {
        self.repository.files.get(&self.name).copied()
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
