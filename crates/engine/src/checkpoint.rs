//! A checkpoint as a value.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ckptforge_store::header::Metadata;
use ckptforge_store::{Config, InputFile, Naming, Source, clipped, format, limits};
use serde_json::{Map, Value};

use crate::error::{Error, ErrorKind, Result};
use crate::manifest::Manifest;
use crate::overlay::{self, OverlayError};
use crate::packer::Packer;
use crate::quanto_map::{self, QuantoMap};
use crate::tensor::Tensor;

/// The key in a file's metadata for the records of the packed groups in it.
pub(crate) const GROUPS_KEY: &str = "ckptforge.groups";

#[derive(Clone, Default)]
pub struct Checkpoint {
    pub tensors: BTreeMap<String, Tensor>,
    /// Groups to be packed on the way out. Their members are no longer in `tensors`.
    pub packers: Vec<Arc<dyn Packer>>,
    /// What the headers say of the groups that were packed on the way in.
    pub group_records: Map<String, Value>,
    pub metadata: Metadata,
    pub config: Config,
    pub side_files: BTreeMap<String, PathBuf>,
    /// Side files that a stage has written anew, by name.
    pub rewritten: BTreeMap<String, String>,
    pub naming: Naming,
    /// The source's quanto map, for what the tensors cannot tell, such as activations.
    pub quanto_map: QuantoMap,
    /// The modules of the tier file, if one is to be written anew.
    pub tier: Option<BTreeSet<String>>,
    /// Whether a stage changed which weights are quantised, so the config must say it anew.
    pub is_requantised: bool,
    pub is_renamed: bool,
}

/// Where a checkpoint was read from.
#[derive(Default)]
pub struct Origin {
    /// Absent for a lone file.
    pub folder: Option<PathBuf>,
    pub files: Vec<Arc<InputFile>>,
    /// What the folder holds that is neither this checkpoint nor a side file.
    pub left_out: Vec<String>,
    /// Never carried into another output.
    pub manifest: Option<Manifest>,
    pub warnings: Vec<String>,
    /// Where the index disagrees with the shards, though they can be read.
    pub index_faults: Vec<String>,
}

impl Checkpoint {
    /// Reads the headers of a file, an index or a folder.
    pub fn open(path: &Path) -> Result<(Checkpoint, Origin)> {
        Checkpoint::read(path).or_else(|error| match error.kind() {
            // A later format explains whatever else is wrong with the input.
            ErrorKind::Input => Manifest::check_version_in(path).and(Err(error)),
            _ => Err(error),
        })
    }

    fn read(path: &Path) -> Result<(Checkpoint, Origin)> {
        if path.join(overlay::FILE).exists() {
            return Err(Error::rejected(OverlayError::NotAModel(path.into())));
        }
        let Source { folder, files, tensors, naming, config, side_files, left_out, warnings, index_faults } =
            Source::open(path)?;
        let tensors = tensors.into_iter().map(|(name, stored)| (name, stored.into())).collect();
        let mut checkpoint = Checkpoint { tensors, naming, config, side_files, ..Checkpoint::default() };
        let mut origin = Origin { folder, left_out, warnings, index_faults, ..Origin::default() };
        for (file, mut metadata) in files {
            let records =
                metadata.remove(GROUPS_KEY).and_then(|text| serde_json::from_str::<Map<_, _>>(&text).ok());
            records.iter().flat_map(Map::values).try_for_each(|record| format::check(record, file.path()))?;
            checkpoint.group_records.extend(records.unwrap_or_default());
            if let Some(text) = metadata.remove(Manifest::KEY) {
                origin.manifest = Some(Manifest::parse(&text, file.path())?);
            }
            metadata.append(&mut checkpoint.metadata);
            checkpoint.metadata = metadata;
            origin.files.push(file);
        }
        if let Some(path) = checkpoint.side_files.remove(Manifest::FILE) {
            origin.manifest = Some(Manifest::read(&path)?);
        }
        checkpoint.quanto_map = quanto_map::take_from_source(&mut checkpoint, path)?;
        for (module, entry) in &mut checkpoint.quanto_map {
            entry.shape = origin.manifest.as_ref().and_then(|manifest| manifest.shapes.get(module).cloned());
        }
        Ok((checkpoint, origin))
    }

    /// Fails for what a stage or an overlay has made, and ckptforge would refuse to read.
    pub fn check_limits(&self) -> Result<()> {
        limits::TENSORS.check(self.tensors.len()).map_err(|limit| Error::beyond("the output", limit))?;
        self.tensors.iter().try_for_each(|(name, tensor)| {
            limits::check_tensor(name, &tensor.spec.shape)
                .map_err(|limit| Error::beyond(format!("tensor `{}`", clipped(name)), limit))
        })
    }

    pub fn remove_side_file(&mut self, name: &str) {
        self.side_files.remove(name);
        self.rewritten.remove(name);
    }

    /// The bytes of tensor data, without the groups to be packed.
    pub fn bytes(&self) -> u64 {
        self.tensors.values().map(|tensor| tensor.spec.bytes()).sum()
    }
}

impl Origin {
    /// The files and the folder, which no output may touch.
    pub fn paths(&self) -> Vec<PathBuf> {
        self.folder.iter().cloned().chain(self.files.iter().map(|file| file.path().to_owned())).collect()
    }
}
