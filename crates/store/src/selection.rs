//! Which of a folder's files hold its checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use crate::error::Fault;
use crate::gguf::splits::SplitName;
use crate::limits;
use crate::naming::{
    Naming, PIPELINE_INDEX, ShardName, as_safetensors, gguf_stem, is_dcp_file, is_index, is_safetensors_file,
    is_torch_file, is_torch_index,
};
use crate::ranks::in_rank_order;

/// What the transformers Trainer saves beside the weights.
const TRAINING_STATE: [&str; 5] = ["training_args", "optimizer", "scheduler", "scaler", "rng_state"];

/// The weights files of a folder, and the index that lists them, if any.
pub(crate) enum Selection {
    Shards {
        index: Option<String>,
        files: BTreeSet<String>,
    },
    /// A file for each tensor-parallel rank, in order.
    Ranks(Vec<String>),
}

/// Picks the weights files among `present`. PyTorch files count only if there is no safetensors file.
///
/// With `takes_all`, every safetensors file belongs, as in a DF11 folder.
pub(crate) fn select(
    present: &BTreeMap<String, PathBuf>,
    index: Option<String>,
    takes_all: bool,
) -> Result<Selection, Fault> {
    let named = |wanted: fn(&str) -> bool| {
        present.keys().filter(move |name| !name.contains('/') && wanted(name)).cloned()
    };
    // DFloat11 0.1.0 kept most weights in pickles, so a safetensors file beside them is not the whole model.
    if named(|name| name.ends_with(".pkl")).next().is_some() && present.contains_key("decode.ptx") {
        return Err(Fault::Pickles);
    }
    let mut weights: BTreeSet<String> = named(is_safetensors_file).collect();
    let mut indexes: Vec<String> = index.map_or_else(|| named(is_index).collect(), |index| vec![index]);
    if indexes.is_empty() && weights.is_empty() {
        indexes = named(is_torch_index).collect();
    }
    if indexes.len() > 1 {
        return Err(Fault::SeveralCandidates(indexes));
    }
    let index = indexes.pop();
    if takes_all && !weights.is_empty() {
        return Ok(Selection::Shards { index, files: weights });
    }
    if index.is_some() {
        return Ok(Selection::Shards { index, files: BTreeSet::new() });
    }

    let torch_weights: BTreeSet<String> = named(is_torch_weights).collect();
    if let Some(files) = in_rank_order(if weights.is_empty() { &torch_weights } else { &weights })? {
        return Ok(Selection::Ranks(files));
    }

    let is_pipeline = present.contains_key(PIPELINE_INDEX);
    if (weights.len() == 1 || are_shards_of_one_model(&weights)) && !is_pipeline {
        check_no_shard_is_missing(&weights)?;
        return Ok(Selection::Shards { index, files: weights });
    }
    if weights.is_empty() {
        weights = torch_weights;
        let is_whole =
            |name: &String| ShardName::parse(&as_safetensors(name)).is_none_or(|shard| shard.count == 1);
        match weights.first() {
            Some(only) if weights.len() == 1 && is_whole(only) && !is_pipeline => {
                return Ok(Selection::Shards { index, files: weights });
            }
            _ if !weights.iter().all(is_whole) => {
                return Err(Fault::NoTorchIndex);
            }
            _ => {}
        }
    }
    let beneath = present.keys().filter_map(|name| name.rsplit_once('/'));
    let beneath =
        beneath.filter(|(_, name)| is_safetensors_file(name) || is_torch_weights(name) || is_dcp_file(name));
    let candidates: BTreeSet<String> =
        beneath.map(|(folder, _)| format!("{folder}/")).chain(weights).collect();
    let is_head = |name: &&String| {
        gguf_stem(name).is_some() && SplitName::parse(name).is_none_or(|split| split.number == 1)
    };
    let ggufs: Vec<String> = present.keys().filter(is_head).cloned().collect();
    Err(match candidates.len() {
        0 if present.keys().any(|name| name.ends_with(".pkl")) => Fault::Pickles,
        0 if !ggufs.is_empty() => Fault::OnlyGguf(ggufs),
        0 => Fault::NoWeights,
        _ => Fault::SeveralCandidates(candidates.into_iter().collect()),
    })
}

/// Takes the variants of a pipeline's component, such as `model.fp16.safetensors`, out of `present` if it also has the
/// weights that diffusers loads by default. Returns what it took.
pub(crate) fn take_variants(present: &mut BTreeMap<String, PathBuf>) -> BTreeMap<String, PathBuf> {
    let is_own = |name: &str| !name.contains('/') && (is_safetensors_file(name) || is_index(name));
    if !present.keys().any(|name| is_own(name) && !Naming::of(name).has_variant()) {
        return BTreeMap::new();
    }
    present.extract_if(.., |name, _| is_own(name) && Naming::of(name).has_variant()).collect()
}

pub(crate) fn is_torch_weights(name: &str) -> bool {
    is_torch_file(name) && !TRAINING_STATE.iter().any(|state| name.starts_with(state))
}

fn are_shards_of_one_model(files: &BTreeSet<String>) -> bool {
    let models: BTreeSet<_> =
        files.iter().map(|name| ShardName::parse(name).map(|shard| (shard.stem, shard.count))).collect();
    models.len() == 1 && !models.contains(&None)
}

fn check_no_shard_is_missing(files: &BTreeSet<String>) -> Result<(), Fault> {
    let numbers: BTreeSet<usize> =
        files.iter().filter_map(|name| Some(ShardName::parse(name)?.number)).collect();
    let Some(first) = files.first() else { return Ok(()) };
    let Some(ShardName { count, .. }) = ShardName::parse(first) else { return Ok(()) };
    limits::SHARDS.check(count)?;
    let naming = Naming::of(first);
    let missing: Vec<String> =
        (0..count).filter(|at| !numbers.contains(&(at + 1))).map(|at| naming.shard(at, count)).collect();
    if missing.is_empty() { Ok(()) } else { Err(Fault::MissingShards(missing)) }
}

/// The whole file that lies beside `index`, as two calls of `save_pretrained` leave one.
pub(crate) fn whole_beside<'a>(index: &str, present: &'a BTreeMap<String, PathBuf>) -> Option<&'a String> {
    let whole = Naming::of(index).shard(0, 1);
    let is_whole =
        |name: &&String| is_torch_file(name) == is_torch_index(index) && as_safetensors(name) == whole;
    present.keys().find(is_whole)
}

/// The shards among `present` that are numbered as those that an index lists are, and that it omits.
pub(crate) fn omitted_shards(listed: &BTreeSet<String>, present: &BTreeMap<String, PathBuf>) -> Vec<String> {
    let series = |name: &String| {
        ShardName::parse(&as_safetensors(name))
            .map(|shard| (shard.stem.to_owned(), shard.count, is_torch_file(name)))
    };
    let known: BTreeSet<_> = listed.iter().filter_map(series).collect();
    let is_omitted =
        |name: &&String| !listed.contains(*name) && series(name).is_some_and(|own| known.contains(&own));
    present.keys().filter(is_omitted).cloned().collect()
}

/// The file that the model is named after. A DF11 folder may also have one for each group.
pub(crate) fn main_file(files: &BTreeSet<String>) -> Option<&String> {
    if files.len() == 1 || are_shards_of_one_model(files) {
        return files.first();
    }
    files.iter().find(|name| name.starts_with("diffusion_pytorch_model"))
}
