//! A file of a model's folder that holds no tensors, such as its tokenizer.

use std::path::{Path, PathBuf};

use ckptforge_store::Config;

use crate::error::Result;

#[derive(Clone, Debug)]
pub enum SideFile {
    /// The file at this path, byte for byte.
    Copied(PathBuf),
    Text(String),
}

impl SideFile {
    /// The name of a model's card.
    pub const CARD: &str = "README.md";

    /// Reads the file as a JSON object. `name` stands for it in errors if it has no path.
    pub fn read_object(&self, name: &str) -> Result<Config> {
        match self {
            SideFile::Copied(path) => Ok(Config::read(path)?),
            SideFile::Text(text) => Ok(Config::parse(text).map_err(|fault| fault.at(Path::new(name)))?),
        }
    }

    pub fn path(&self) -> Option<&PathBuf> {
        match self {
            SideFile::Copied(path) => Some(path),
            SideFile::Text(_) => None,
        }
    }
}
