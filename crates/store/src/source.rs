//! Finds the files of a checkpoint, and reads their headers.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::Dtype;

use crate::config::Config;
use crate::error::{Fault, Result, some_of};
use crate::file::InputFile;
use crate::header::{Header, Metadata};
use crate::hub::HubPath;
use crate::index::read_index;
use crate::naming::{EXTENSION, Naming, as_safetensors, is_index, is_torch_index, shard_parts};
use crate::{location, side_files, torch};

/// What the transformers Trainer saves beside the weights.
const TRAINING_STATE: [&str; 5] = ["training_args", "optimizer", "scheduler", "scaler", "rng_state"];

/// A tensor in a file.
#[derive(Debug)]
pub struct StoredTensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub file: Arc<InputFile>,
    pub offset: u64,
}

/// A checkpoint, of which only the headers have been read.
#[derive(Debug, Default)]
pub struct Source {
    /// Absent for a lone file.
    pub folder: Option<PathBuf>,
    pub files: Vec<(Arc<InputFile>, Metadata)>,
    pub tensors: BTreeMap<String, StoredTensor>,
    pub naming: Naming,
    pub config: Config,
    /// Paths by relative name, without the config.
    pub side_files: BTreeMap<String, PathBuf>,
    /// What the folder holds that is neither this checkpoint nor a side file.
    pub left_out: Vec<String>,
    pub warnings: Vec<String>,
    /// Where the index disagrees with the shards, though they can be read.
    pub index_faults: Vec<String>,
}

/// The weights files of a folder, and the index that lists them, if any.
struct Selection {
    index: Option<String>,
    files: BTreeSet<String>,
}

impl Source {
    /// Opens a `.safetensors` file, a PyTorch file, an index or a model folder, on disk or on the Hub.
    pub fn open(path: &Path) -> Result<Source> {
        // Keeps the revision at one commit until the files are open, which then do so themselves.
        let _pin = HubPath::find(path)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if location::is_folder(path)? {
            return Source::open_folder(path, None);
        }
        if name.ends_with(".json") {
            let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty());
            return Source::open_folder(folder.unwrap_or(Path::new(".")), Some(name.into_owned()));
        }
        if name.ends_with(".pkl") {
            return Err(Fault::Pickles.at(path));
        }
        let mut source = Source { naming: Naming::of(&name), ..Source::default() };
        source.add_file(path, |_| true)?;
        if let Some((_, _, count @ 2..)) = shard_parts(&as_safetensors(&name)) {
            source
                .warnings
                .push(format!("{name} is one shard of {count}; name its folder to take the whole model"));
        }
        Ok(source)
    }

    fn open_folder(folder: &Path, index: Option<String>) -> Result<Source> {
        let mut present = side_files::model_files(folder)?;
        let config =
            present.remove(Config::FILE).map(|path| Config::read(&path)).transpose()?.unwrap_or_default();
        let takes_all = config.get("dfloat11_config").is_some();
        let Selection { index, mut files } =
            select(&present, index, takes_all).map_err(|fault| fault.at(folder))?;

        let naming =
            index.as_ref().or_else(|| main_file(&files)).map(|name| Naming::of(name)).unwrap_or_default();
        let mut source = Source { folder: Some(folder.to_owned()), naming, config, ..Source::default() };
        let listed =
            index.as_ref().map(|index| read_index(&folder.join(index))).transpose()?.unwrap_or_default();
        files.extend(listed.values().cloned());
        for name in &files {
            // Where a tensor is in two shards, the index decides.
            source.add_file(&folder.join(name), |tensor| {
                listed.get(tensor).is_none_or(|shard| shard == name)
            })?;
        }
        if let Some(index) = &index {
            source.compare_with_index(&folder.join(index), &listed)?;
        }
        present.retain(|name, _| !files.contains(name) && Some(name) != index.as_ref());
        (source.side_files, source.left_out) = side_files::select(present);
        Ok(source)
    }

    fn add_file(&mut self, path: &Path, belongs: impl Fn(&str) -> bool) -> Result<()> {
        let file = Arc::new(InputFile::open(path)?);
        let (tensors, metadata) = if torch::has_extension(&path.to_string_lossy()) {
            (torch::read(&file, &mut self.warnings)?, [("format".into(), "pt".into())].into())
        } else {
            read_safetensors(&file)?
        };
        for (name, tensor) in tensors.into_iter().filter(|(name, _)| belongs(name)) {
            if let Some(first) = self.tensors.get(&name) {
                return Err(Fault::InTwoFiles {
                    tensor: name,
                    other: first.file.path().display().to_string(),
                }
                .at(path));
            }
            self.tensors.insert(name, tensor);
        }
        self.files.push((file, metadata));
        Ok(())
    }

    fn compare_with_index(&mut self, index: &Path, listed: &BTreeMap<String, String>) -> Result<()> {
        if let Some((tensor, shard)) = listed.iter().find(|(tensor, _)| !self.tensors.contains_key(*tensor)) {
            return Err(Fault::NotInShard { tensor: tensor.clone(), shard: shard.clone() }.at(index));
        }
        let unlisted: Vec<&String> =
            self.tensors.keys().filter(|tensor| !listed.contains_key(*tensor)).collect();
        if !unlisted.is_empty() {
            self.index_faults
                .push(format!("the index omits tensors that the shards hold: {}", some_of(&unlisted)));
            self.warnings.extend(self.index_faults.last().cloned());
        }
        Ok(())
    }
}

fn read_safetensors(file: &Arc<InputFile>) -> Result<(Vec<(String, StoredTensor)>, Metadata)> {
    let (header, data_start) = Header::read(file)?;
    let tensors = header.tensors.into_iter().map(|(name, info)| {
        let offset = data_start + info.data_offsets.0 as u64;
        (name, StoredTensor { dtype: info.dtype, shape: info.shape, file: file.clone(), offset })
    });
    Ok((tensors.collect(), header.metadata))
}

/// Decides which of a folder's files hold the checkpoint. PyTorch files count only where there are no others.
fn select(
    present: &BTreeMap<String, PathBuf>,
    index: Option<String>,
    takes_all: bool,
) -> Result<Selection, Fault> {
    let named = |wanted: fn(&str) -> bool| {
        present.keys().filter(move |name| !name.contains('/') && wanted(name)).cloned()
    };
    // Beside such pickles, a safetensors file would hold only a part of the model.
    if named(|name| name.ends_with(".pkl")).next().is_some() && present.contains_key("decode.ptx") {
        return Err(Fault::Pickles);
    }
    let mut weights: BTreeSet<String> = named(|name| name.ends_with(EXTENSION)).collect();
    let mut indexes: Vec<String> = index.map_or_else(|| named(is_index).collect(), |index| vec![index]);
    if indexes.is_empty() && weights.is_empty() {
        indexes = named(is_torch_index).collect();
    }
    if indexes.len() > 1 {
        return Err(Fault::SeveralCandidates(indexes));
    }
    let index = indexes.pop();
    if takes_all && !weights.is_empty() {
        return Ok(Selection { index, files: weights });
    }
    if index.is_some() {
        return Ok(Selection { index, files: BTreeSet::new() });
    }

    let is_pipeline = present.contains_key("model_index.json");
    if (weights.len() == 1 || are_shards_of_one_model(&weights)) && !is_pipeline {
        check_no_shard_is_missing(&weights)?;
        return Ok(Selection { index, files: weights });
    }
    if weights.is_empty() {
        weights = named(is_torch_weights).collect();
        let is_whole = |name: &String| shard_parts(&as_safetensors(name)).is_none_or(|parts| parts.2 == 1);
        match weights.first() {
            Some(only) if weights.len() == 1 && is_whole(only) && !is_pipeline => {
                return Ok(Selection { index, files: weights });
            }
            _ if !weights.iter().all(is_whole) => {
                return Err(Fault::Unsuitable("holds PyTorch shards without their index; download it too"));
            }
            _ => {}
        }
    }
    let beneath = present.keys().filter_map(|name| name.rsplit_once('/'));
    let beneath = beneath.filter(|(_, name)| name.ends_with(EXTENSION) || is_torch_weights(name));
    let candidates: BTreeSet<String> =
        beneath.map(|(folder, _)| format!("{folder}/")).chain(weights).collect();
    Err(match candidates.len() {
        0 if present.keys().any(|name| name.ends_with(".pkl")) => Fault::Pickles,
        0 => Fault::NoWeights,
        _ => Fault::SeveralCandidates(candidates.into_iter().collect()),
    })
}

fn is_torch_weights(name: &str) -> bool {
    torch::has_extension(name) && !TRAINING_STATE.iter().any(|state| name.starts_with(state))
}

fn are_shards_of_one_model(files: &BTreeSet<String>) -> bool {
    let models: BTreeSet<_> =
        files.iter().map(|name| shard_parts(name).map(|(stem, _, count)| (stem, count))).collect();
    models.len() == 1 && !models.contains(&None)
}

fn check_no_shard_is_missing(files: &BTreeSet<String>) -> Result<(), Fault> {
    let numbers: BTreeSet<usize> = files.iter().filter_map(|name| Some(shard_parts(name)?.1)).collect();
    let Some((first, (_, _, count))) = files.first().and_then(|name| Some((name, shard_parts(name)?))) else {
        return Ok(());
    };
    let naming = Naming::of(first);
    let missing: Vec<String> =
        (0..count).filter(|at| !numbers.contains(&(at + 1))).map(|at| naming.shard(at, count)).collect();
    if missing.is_empty() { Ok(()) } else { Err(Fault::MissingShards(missing)) }
}

/// The file that the model is named after. A DF11 folder may also have one for each group.
fn main_file(files: &BTreeSet<String>) -> Option<&String> {
    if files.len() == 1 || are_shards_of_one_model(files) {
        return files.first();
    }
    files.iter().find(|name| name.starts_with("diffusion_pytorch_model"))
}
