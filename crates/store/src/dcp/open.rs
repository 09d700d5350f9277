//! Opens the model of a distributed checkpoint, as far as the headers of its shards.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use super::joined::Joined;
use super::metadata::{Metadata, ShardedTensor};
use super::model::{self, ModelTensor};
use super::shards::{self, Wanted, byte_size};
use super::tiling::{Tile, Tiling};
use super::wrappers;
use crate::boundary::Boundary;
use crate::error::{DcpFault, Error, Fault, Result, ShardFault, TensorFault, TorchFault};
use crate::file::{InputFile, StoredTensor};
use crate::header::is_usable_name;
use crate::naming::DCP_METADATA;
use crate::weights_file::WeightsFile;
use crate::{limits, torch};

pub(crate) struct Opened {
    /// The model, with `.metadata` as its file.
    pub model: WeightsFile,
    /// The files that hold the model's shards.
    pub files: Vec<Arc<InputFile>>,
    /// The names of all files that `.metadata` lists, the optimiser's too.
    pub listed: BTreeSet<String>,
}

/// The model as `.metadata` describes it.
#[derive(Default)]
struct Described<'a> {
    /// By their names in the model.
    tensors: BTreeMap<String, (&'a str, ShardedTensor<'a>)>,
    /// The tensors that a user can get past by dropping them.
    unreadable: Vec<(String, DcpFault)>,
    warnings: Vec<String>,
}

pub(crate) fn open(folder: &Path, boundary: &Boundary) -> Result<Opened> {
    let path = folder.join(DCP_METADATA);
    let refuse = |fault: Fault| fault.at(&path);
    boundary.check(&path)?;
    let file = Arc::new(InputFile::open(&path)?);
    let pickle = torch::read_pickle(&file, limits::DCP_PICKLE_BYTES).map_err(|error| match error {
        Error::Refused { fault: Fault::Torch(TorchFault::Damaged(why)), .. } => {
            refuse(DcpFault::Damaged(why).into())
        }
        other => other,
    })?;
    let mut metadata = Metadata::read(&pickle).map_err(|fault| refuse(fault.into()))?;
    let Described { tensors, unreadable, warnings } = describe(&mut metadata).map_err(refuse)?;

    let mut wanted = Vec::new();
    let mut tilings = Vec::new();
    for (key, tensor) in tensors.values() {
        let numbered = tensor.shards.iter().zip(wanted.len()..);
        let mut tiles: Vec<Tile> =
            numbered.map(|(shard, number)| Tile { region: &shard.region, number }).collect();
        let tiling = Tiling::of(&tensor.shape, byte_size(tensor.dtype, &[]), &mut tiles)
            .map_err(|problem| refuse(DcpFault::tensor(key, problem).into()))?;
        tilings.push((byte_size(tensor.dtype, &tensor.shape), tiling));
        wanted.extend(tensor.shards.iter().map(|shard| Wanted { key, tensor, shard }));
    }
    let files = shards::open_files(folder, boundary, &wanted, &metadata.files)?;
    let shards = shards::locate(&wanted, &files)?;
    let files: Vec<Arc<InputFile>> = files.into_values().collect();
    let sizes = || tilings.iter().map(|(size, _)| *size);
    let stored = files.iter().map(|file| file.size()).fold(0, u64::saturating_add);
    limits::check_expansion(sizes(), stored).map_err(|limit| refuse(limit.into()))?;

    let size = sizes().sum();
    let inputs = [&file].into_iter().chain(&files).cloned().collect();
    let joined = Joined { tiling: Tiling::end_to_end(tilings), shards };
    let joined = Arc::new(InputFile::derived(&path, inputs, joined, size));
    let model = WeightsFile {
        file,
        tensors: place(tensors, &joined).map_err(refuse)?,
        metadata: [("format".into(), "pt".into())].into(),
        unreadable: unreadable.into_iter().map(|(name, fault)| (name, refuse(fault.into()))).collect(),
        warnings: warnings.iter().map(|warning| format!("{}: {warning}", folder.display())).collect(),
    };
    Ok(Opened { model, files, listed: metadata.files.keys().map(|name| name.to_string()).collect() })
}

fn describe<'a>(metadata: &mut Metadata<'a>) -> Result<Described<'a>, Fault> {
    let mut described = Described::default();
    let selected = model::select(&metadata.entries, &mut described.warnings)?;
    let names: Vec<&str> = selected.iter().map(|tensor| tensor.name.as_str()).collect();
    if let Some(hint) = wrappers::hint(&names) {
        described.warnings.push(hint);
    }
    for ModelTensor { name, key, tensor } in selected {
        if !is_usable_name(&name) {
            return Err(Fault::tensor(key, TensorFault::ReservedName));
        }
        if name.rsplit('.').next() == Some("_flat_param") {
            return Err(DcpFault::tensor(key, ShardFault::Flattened).into());
        }
        let tensor = match metadata.describe(key, tensor) {
            Err(DcpFault::Tensor { problem: problem @ ShardFault::Dtype(_), .. }) => {
                let fault = DcpFault::tensor(&name, problem);
                described.unreadable.push((name, fault));
                continue;
            }
            other => other?,
        };
        limits::check_tensor(&name, &tensor.shape)
            .map_err(|limit| Fault::tensor(key, TensorFault::Limit(limit)))?;
        if described.tensors.insert(name, (key, tensor)).is_some() {
            return Err(Fault::tensor(key, TensorFault::ListedTwice));
        }
    }
    Ok(described)
}

/// Gives each of `tensors` its place in `joined`, where they lie end to end.
fn place(
    tensors: BTreeMap<String, (&str, ShardedTensor)>,
    joined: &Arc<InputFile>,
) -> Result<Vec<(String, StoredTensor)>, Fault> {
    let mut placed = Vec::new();
    let mut offset = 0;
    for (name, (key, ShardedTensor { dtype, shape, .. })) in tensors {
        let size = byte_size(dtype, &shape);
        let tensor = StoredTensor { dtype, shape, file: joined.clone(), offset };
        placed.push((name, torch::count_fp4_values(tensor).map_err(|problem| Fault::tensor(key, problem))?));
        offset += size;
    }
    Ok(placed)
}
