//! The record of how an output was made, with the checksums of its tensors.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use ckptforge_store::{Boundary, clipped, document, format, is_file, stays_inside};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::checksum::Checksum;
use crate::checksum_table::ChecksumTable;
use crate::error::{Error, Result};
use crate::input::parse_value;

/// A manifest holds no time and no path, so the same input gives the same bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub format_version: u64,
    pub tool_version: String,
    /// The recipe that made the output, with the contents of its maps in place of their names.
    pub recipe: Value,
    /// The quantised weights and packed groups of each layout, folded.
    pub layouts: BTreeMap<String, Vec<String>>,
    /// The shapes of the weights whose stored tensors do not reveal the shape, by module.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub shapes: BTreeMap<String, Vec<usize>>,
    /// The other files of a folder. Empty for a single file.
    pub files: BTreeSet<String>,
    /// The checksums of those `files` that hold no tensors. The first release did not record them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub file_crc32: BTreeMap<String, Checksum>,
    /// The checksum of each tensor, by [`Manifest::keyed`]. [`Manifest::with_checksums`] writes this field.
    #[serde(default, skip_serializing)]
    pub crc32: ChecksumTable,
}

#[derive(Debug, thiserror::Error)]
#[error("{}: damaged ckptforge manifest: {problem}", path.display())]
struct Damaged {
    path: PathBuf,
    problem: String,
}

impl Manifest {
    /// The manifest's name in a folder.
    pub const FILE: &str = "ckptforge.json";
    /// The manifest's key in a single file's metadata.
    pub const KEY: &str = ckptforge_store::MANIFEST_KEY;

    pub(crate) fn new(recipe: Value) -> Manifest {
        Manifest {
            format_version: format::VERSION,
            tool_version: env!("CARGO_PKG_VERSION").into(),
            recipe,
            layouts: BTreeMap::new(),
            shapes: BTreeMap::new(),
            files: BTreeSet::new(),
            file_crc32: BTreeMap::new(),
            crc32: ChecksumTable::default(),
        }
    }

    pub(crate) fn read(path: &Path) -> Result<Manifest> {
        Manifest::parse(&document::read_text(path)?, path)
    }

    pub(crate) fn read_in(folder: &Path) -> Result<Manifest> {
        Manifest::read(&Boundary::file_in(folder, Manifest::FILE)?)
    }

    /// The manifest of `folder`, if it has one.
    pub fn find_in(folder: &Path) -> Result<Option<Manifest>> {
        is_file(&folder.join(Manifest::FILE)).then(|| Manifest::read_in(folder)).transpose()
    }

    /// `path` is the file that holds `text`.
    pub fn parse(text: &str, path: &Path) -> Result<Manifest> {
        let damaged = |problem: String| Error::rejected(Damaged { path: path.into(), problem });
        // A tree of values takes several times the memory, so one is built only to say what is wrong.
        let manifest = match serde_json::from_str::<Manifest>(text) {
            Ok(manifest) if manifest.format_version <= format::VERSION => manifest,
            _ => {
                let value: Value = serde_json::from_str(text).map_err(|error| damaged(error.to_string()))?;
                format::check(&value, path)?;
                parse_value(&value).map_err(|error| damaged(error.to_string()))?
            }
        };
        match manifest.files.iter().find(|name| !stays_inside(name)) {
            Some(name) => Err(damaged(format!("the file `{}` lies outside its folder", clipped(name)))),
            None => Ok(manifest),
        }
    }

    /// Refuses a folder in a later format. It reads only the manifest's version, since all else may differ.
    pub fn check_version_in(folder: &Path) -> Result<()> {
        Ok(format::check_file(folder, Manifest::FILE)?)
    }

    /// The files that ckptforge wrote in `folder`; none if it has no manifest that can be read.
    pub fn files_in(folder: &Path) -> BTreeSet<String> {
        Manifest::read_in(folder)
            .map(|manifest| manifest.files.into_iter().chain([Manifest::FILE.into()]).collect())
            .unwrap_or_default()
    }

    /// Gives each tensor of `files` its key. That is its name, or `name@2` if it is in the file of rank 2 and an
    /// earlier rank has that name too.
    pub fn keyed<'a, T>(
        files: impl IntoIterator<Item = impl IntoIterator<Item = (&'a str, T)>>,
    ) -> BTreeMap<Cow<'a, str>, T> {
        let mut keyed = BTreeMap::new();
        for (rank, tensors) in files.into_iter().enumerate() {
            for (name, value) in tensors {
                let key = if keyed.contains_key(name) {
                    format!("{name}@{rank}").into()
                } else {
                    Cow::Borrowed(name)
                };
                keyed.insert(key, value);
            }
        }
        keyed
    }

    /// The manifest as it is written. `crc32` is a map that is sorted by its keys.
    pub(crate) fn with_checksums(&self, crc32: impl Serialize) -> impl Serialize {
        #[derive(Serialize)]
        struct Whole<'a, C> {
            #[serde(flatten)]
            manifest: &'a Manifest,
            crc32: C,
        }
        Whole { manifest: self, crc32 }
    }
}
