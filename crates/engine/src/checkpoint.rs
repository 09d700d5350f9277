//! A checkpoint as it is stored: tensors, a config and side files, with no knowledge of what they mean.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ckptforge_store::header::Metadata;
use ckptforge_store::{
    Config, Dtype, InputFile, Naming, Source, StoredTensor, Unreadable, clipped, format, is_file,
    is_rank_file, limits,
};
use serde_json::{Map, Value};

use crate::error::{Error, ErrorKind, Result};
use crate::manifest::Manifest;
use crate::overlay::{self, OverlayError};
use crate::packer::Packer;
use crate::rearrange;
use crate::side_file::SideFile;
use crate::spec::Spec;
use crate::tensor::Tensor;

/// The key in a file's metadata for the records of the packed groups in it.
pub(crate) const GROUPS_KEY: &str = "ckptforge.groups";

#[derive(Clone, Default)]
pub struct Checkpoint {
    pub tensors: BTreeMap<String, Tensor>,
    /// Groups to be packed on the way out. Their members are no longer in `tensors`.
    pub packers: Vec<Arc<dyn Packer>>,
    /// The records that the source's headers hold for its packed groups, by group name.
    pub group_records: Map<String, Value>,
    pub metadata: Metadata,
    pub config: Config,
    /// The side files, by their names within the folder.
    pub side_files: BTreeMap<String, SideFile>,
    pub naming: Naming,
}

/// Where a checkpoint was read from.
#[derive(Default)]
pub struct Origin {
    /// The file, index or folder that the user named.
    pub path: PathBuf,
    /// The checkpoint's folder, or `None` for a lone file.
    pub folder: Option<PathBuf>,
    pub files: Vec<Arc<InputFile>>,
    /// The tensors of each tensor-parallel rank, as they are stored. Empty for any other checkpoint.
    pub ranks: Vec<BTreeMap<String, Tensor>>,
    /// Whether the checkpoint is a lone file that holds one rank of several.
    pub is_one_rank: bool,
    /// Whether the checkpoint's tensors were decoded from the files' blocks as it was opened.
    pub is_decoded: bool,
    /// The entries of the folder that are neither this checkpoint nor a side file.
    pub left_out: Vec<String>,
    /// The source's own manifest. It is never copied into another output.
    pub manifest: Option<Manifest>,
    pub warnings: Vec<String>,
    /// The disagreements between the index and the shards that do not prevent reading.
    pub index_faults: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("{}: holds a file for each tensor-parallel rank; merge them first, with `ckptforge rename SRC DST`", .0.display())]
struct Unmerged(PathBuf);

impl Checkpoint {
    /// Reads the headers of a file, an index or a folder.
    pub fn open(path: &Path) -> Result<(Checkpoint, Origin)> {
        let (checkpoint, origin) = Checkpoint::open_unmerged(path)?;
        if origin.ranks.is_empty() {
            Ok((checkpoint, origin))
        } else {
            Err(Error::rejected(Unmerged(path.into())))
        }
    }

    /// As [`Checkpoint::open`], but a folder of ranks gives no tensors. The caller merges [`Origin::ranks`].
    pub fn open_unmerged(path: &Path) -> Result<(Checkpoint, Origin)> {
        Checkpoint::open_without(path, &|_| false)
    }

    /// As [`Checkpoint::open_unmerged`]. A tensor that cannot be read is no error if it `is_dropped`: it is then
    /// there as an empty one, for the stage that drops it to find.
    pub fn open_without(path: &Path, is_dropped: &dyn Fn(&str) -> bool) -> Result<(Checkpoint, Origin)> {
        Checkpoint::read(path, is_dropped).or_else(|error| match error.kind() {
            // If a later release wrote the input, that is the likely cause, so it is reported instead.
            ErrorKind::Input => Manifest::check_version_in(path).and(Err(error)),
            _ => Err(error),
        })
    }

    fn read(path: &Path, is_dropped: &dyn Fn(&str) -> bool) -> Result<(Checkpoint, Origin)> {
        let _pin = ckptforge_store::Pin::new(path)?;
        if is_file(&path.join(overlay::FILE)) {
            return Err(Error::rejected(OverlayError::NotAModel(path.into())));
        }
        let Source {
            folder,
            files,
            tensors,
            ranks,
            is_one_rank,
            naming,
            config,
            mut side_files,
            left_out,
            warnings,
            index_faults,
            unreadable,
        } = Source::open(path)?;
        let lazy = |tensors: BTreeMap<String, StoredTensor>| {
            tensors.into_iter().map(|(name, stored)| (name, tensor_of(stored))).collect()
        };
        let mut tensors: BTreeMap<String, Tensor> = lazy(tensors);
        for Unreadable { tensor, cause } in unreadable {
            if !is_dropped(&tensor) {
                return Err(cause.into());
            }
            tensors.insert(tensor, Tensor::inline(Spec::new(Dtype::U8, [0]), []));
        }
        let ranks = ranks.into_iter().map(lazy).collect();
        let manifest_file = side_files.remove(Manifest::FILE);
        let side_files = side_files.into_iter().map(|(name, path)| (name, SideFile::Copied(path))).collect();
        let mut checkpoint = Checkpoint { tensors, naming, config, side_files, ..Checkpoint::default() };
        let mut origin = Origin {
            path: path.into(),
            folder,
            ranks,
            is_one_rank,
            left_out,
            warnings,
            index_faults,
            ..Origin::default()
        };
        for (file, mut metadata) in files {
            let records =
                metadata.remove(GROUPS_KEY).and_then(|text| serde_json::from_str::<Map<_, _>>(&text).ok());
            for record in records.iter().flat_map(Map::values) {
                format::check(record, file.path())?;
            }
            checkpoint.group_records.extend(records.unwrap_or_default());
            if let Some(text) = metadata.remove(Manifest::KEY) {
                origin.manifest = Some(Manifest::parse(&text, file.path())?);
            }
            metadata.append(&mut checkpoint.metadata);
            checkpoint.metadata = metadata;
            origin.files.push(file);
        }
        if let Some(path) = manifest_file {
            origin.manifest = Some(Manifest::read(&path)?);
        }
        Ok((checkpoint, origin))
    }

    /// Fails if a stage or an overlay has made a checkpoint that ckptforge would refuse to read.
    pub fn check_limits(&self) -> Result<()> {
        check_tensor_count(self.tensors.len())?;
        self.tensors.iter().try_for_each(|(name, tensor)| tensor.check_limits(name))
    }

    /// The bytes of tensor data, without the groups to be packed.
    pub fn bytes(&self) -> u64 {
        self.tensors.values().map(|tensor| tensor.spec.bytes()).sum()
    }
}

impl Origin {
    /// Whether the checkpoint is one file whose name the first of several ranks would have too.
    pub fn may_be_first_rank(&self) -> bool {
        matches!(&self.files[..], [file] if is_rank_file(file.path()))
    }

    /// The files and the folder, which no output may touch.
    pub fn paths(&self) -> Vec<PathBuf> {
        self.folder.iter().cloned().chain(self.files.iter().map(|file| file.path().to_owned())).collect()
    }
}

/// A transposed view becomes a transpose, which the executor takes in tiles. Its file gathers a value at a time.
fn tensor_of(stored: StoredTensor) -> Tensor {
    stored.untransposed().map_or_else(|| stored.into(), |matrix| rearrange::transpose(&matrix.into()))
}

/// Fails if an output with `count` tensors could not be read again.
pub fn check_tensor_count(count: usize) -> Result<()> {
    limits::TENSORS.check(count).map_err(|limit| Error::beyond("the output", limit))
}

impl Tensor {
    /// Fails if a tensor of this name and shape could not be read again.
    pub fn check_limits(&self, name: &str) -> Result<()> {
        limits::check_tensor(name, &self.spec.shape)
            .map_err(|limit| Error::beyond(format!("tensor `{}`", clipped(name)), limit))
    }
}
