//! A file of a model's folder that holds no tensors, such as its tokenizer.

use std::path::{Path, PathBuf};

use ckptforge_store::{Config, document};

use crate::error::Result;

#[derive(Clone, Debug)]
pub enum SideFile {
    /// The file at this path, byte for byte.
    Copied(PathBuf),
    Text(String),
    Bytes(Vec<u8>),
}

impl SideFile {
    /// The name of a model's card.
    pub const CARD: &str = "README.md";

    /// Reads the file as text.
    pub fn read_text(&self) -> Result<String, ckptforge_store::Error> {
        match self {
            SideFile::Copied(path) => document::read_text(path),
            SideFile::Text(text) => Ok(text.clone()),
            SideFile::Bytes(bytes) => Ok(String::from_utf8_lossy(bytes).into()),
        }
    }

    /// Reads the file as prose, which may be empty. A file on disk gets `\n` for each line end.
    pub fn read_prose(&self) -> Result<String, ckptforge_store::Error> {
        self.path().map_or_else(|| self.read_text(), |path| document::read_prose(path))
    }

    /// Reads the file as a JSON object. `name` stands for it in errors if it has no path.
    pub fn read_object(&self, name: &str) -> Result<Config> {
        let path = self.path().map_or(Path::new(name), PathBuf::as_path);
        Ok(Config::parse(&self.read_text()?).map_err(|fault| fault.at(path))?)
    }

    pub fn path(&self) -> Option<&PathBuf> {
        match self {
            SideFile::Copied(path) => Some(path),
            SideFile::Text(_) | SideFile::Bytes(_) => None,
        }
    }
}
