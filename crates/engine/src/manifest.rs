//! The record of how an output was made, and of what its tensors sum to.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use ckptforge_store::{Boundary, clipped, document, stays_inside};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Error, Result};
use crate::input::parse_value;

/// The CRC-32 of a tensor's bytes, as zlib computes it. Written as eight hex digits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Checksum(pub u32);

impl Checksum {
    /// The share of `bytes` in the checksum of a whole that has `following` bytes after them.
    /// The shares of all pieces XOR to that checksum, in any order and however it was cut.
    pub fn share(bytes: &[u8], following: u64) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(bytes);
        hasher.combine(&crc32fast::Hasher::new_with_initial_len(0, following));
        hasher.finalize()
    }
}

impl fmt::Display for Checksum {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:08x}", self.0)
    }
}

impl From<Checksum> for String {
    fn from(checksum: Checksum) -> String {
        checksum.to_string()
    }
}

impl TryFrom<String> for Checksum {
    type Error = std::num::ParseIntError;

    fn try_from(digits: String) -> Result<Checksum, Self::Error> {
        u32::from_str_radix(&digits, 16).map(Checksum)
    }
}

/// Holds no time and no path: the same input gives the same bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub format_version: u64,
    pub tool_version: String,
    /// With the contents of its maps in place of their names.
    pub recipe: Value,
    /// The quantised weights and packed groups of each layout, folded.
    pub layouts: BTreeMap<String, Vec<String>>,
    /// The shapes of the weights whose tensors do not tell them, by module.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub shapes: BTreeMap<String, Vec<usize>>,
    /// The other files of a folder. Empty for a single file.
    pub files: BTreeSet<String>,
    /// Written by [`Manifest::with_checksums`].
    #[serde(default, skip_serializing)]
    pub crc32: BTreeMap<String, Checksum>,
}

#[derive(Debug, thiserror::Error)]
enum BadManifest {
    #[error("{}: written by a later ckptforge, in format version {version}; upgrade ckptforge", path.display())]
    FromTheFuture { path: PathBuf, version: u64 },
    #[error("{}: damaged ckptforge manifest: {problem}", path.display())]
    Damaged { path: PathBuf, problem: String },
}

impl Manifest {
    /// Its name in a folder.
    pub const FILE: &str = "ckptforge.json";
    /// Its key in a single file's metadata.
    pub const KEY: &str = "ckptforge";

    const FORMAT_VERSION: u64 = 1;

    pub(crate) fn new(recipe: Value) -> Manifest {
        Manifest {
            format_version: Manifest::FORMAT_VERSION,
            tool_version: env!("CARGO_PKG_VERSION").into(),
            recipe,
            layouts: BTreeMap::new(),
            shapes: BTreeMap::new(),
            files: BTreeSet::new(),
            crc32: BTreeMap::new(),
        }
    }

    pub(crate) fn read(path: &Path) -> Result<Manifest> {
        Manifest::parse(&document::read_text(path)?, path)
    }

    pub(crate) fn read_in(folder: &Path) -> Result<Manifest> {
        Manifest::read(&Boundary::file_in(folder, Manifest::FILE)?)
    }

    pub(crate) fn parse(text: &str, path: &Path) -> Result<Manifest> {
        let damaged = |problem: String| Error::rejected(BadManifest::Damaged { path: path.into(), problem });
        let value: Value = serde_json::from_str(text).map_err(|error| damaged(error.to_string()))?;
        let manifest: Manifest = match value["format_version"].as_u64() {
            Some(version) if version > Manifest::FORMAT_VERSION => {
                Err(Error::rejected(BadManifest::FromTheFuture { path: path.into(), version }))
            }
            _ => parse_value(&value).map_err(damaged),
        }?;
        match manifest.files.iter().find(|name| !stays_inside(name)) {
            Some(name) => Err(damaged(format!("the file `{}` lies outside its folder", clipped(name)))),
            None => Ok(manifest),
        }
    }

    /// The files that ckptforge wrote in `folder`; none if it has no manifest that can be read.
    pub fn files_in(folder: &Path) -> BTreeSet<String> {
        Manifest::read_in(folder)
            .map(|manifest| manifest.files.into_iter().chain([Manifest::FILE.into()]).collect())
            .unwrap_or_default()
    }

    /// The manifest as it is written. It borrows the names, of which there may be a million.
    pub(crate) fn with_checksums<'a>(
        &'a self,
        sums: impl Iterator<Item = (&'a str, Checksum)>,
    ) -> impl Serialize {
        #[derive(Serialize)]
        struct Whole<'a> {
            #[serde(flatten)]
            manifest: &'a Manifest,
            crc32: BTreeMap<&'a str, Checksum>,
        }
        Whole { manifest: self, crc32: sums.collect() }
    }
}
