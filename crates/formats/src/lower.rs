//! From a model of weights to the tensors, config and side files that store it.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use ckptforge_engine::{
    Checkpoint, Contents, Error, Result, StoredWeights, Tensor, check_tensor_count, names,
    release_freed_memory,
};

use crate::conventions;
use crate::error::FormatError;
use crate::model::Model;
use crate::weight::Weight;
use crate::{embedded_config, homes, tied_map};

/// Lowers `model` for a folder, or with a `stem` for the single file `stem.safetensors`.
/// A model that no stage has changed gives the checkpoint that it was lifted from.
pub fn lower(mut model: Model, stem: Option<&str>) -> Result<Contents> {
    let mut contents = Contents::default();
    for convention in conventions::ALL {
        convention.lower(&mut model, stem, &mut contents.beside);
    }
    tied_map::lower(&mut model);
    let embeds_config = model.embeds_config();
    let Model { weights, config, side_files, metadata, naming, declarations, .. } = model;
    let mut tensors = Vec::with_capacity(weights.len().saturating_sub(declarations.described.quantized));
    contents.weights = StoredWeights::with_capacity(declarations.described.quantized);
    for (name, weight) in weights {
        if let Some(shape) = weight.quantized().and_then(|weight| weight.unpacked_shape.as_ref()) {
            contents.shapes.insert(names::module_of(&name).into(), shape.to_vec());
        }
        if let Weight::Plain(tensor) | Weight::Auxiliary(tensor) = weight {
            tensor.check_limits(&name)?;
            tensors.push((name, tensor));
            continue;
        }
        let layout = weight.layout_name().expect("only a plain or auxiliary weight has none");
        let pieces = weight.into_tensors(&name);
        pieces.iter().try_for_each(|(name, tensor)| tensor.check_limits(name))?;
        contents.weights.push(name, layout, pieces);
    }
    release_freed_memory();
    check_names(&contents.weights, &tensors)?;
    let tensors = BTreeMap::from_iter(tensors);
    contents.checkpoint =
        Checkpoint { tensors, config, side_files, metadata, naming, ..Checkpoint::default() };
    homes::put(&mut contents.checkpoint, &declarations.found, declarations.blocks)?;
    embedded_config::lower(&mut contents.checkpoint, embeds_config);

    Ok(contents)
}

/// Fails if the tensors could not be read again: if there are too many, or two have one name.
fn check_names(weights: &StoredWeights, lone: &[(String, Tensor)]) -> Result<()> {
    let names = || {
        let pieces = weights.iter().flat_map(|weight| weight.tensors()).map(|(name, _)| name);
        pieces.chain(lone.iter().map(|(name, _)| name.as_str().into()))
    };
    // Sorting the names themselves would be the slowest step of a large plan.
    let state = RandomState::new();
    let mut whole = String::new();
    let mut hashes = Vec::with_capacity(names().count());
    for name in names() {
        whole.clear();
        whole.extend([name.stem, name.ending]);
        hashes.push(state.hash_one(&whole));
    }
    hashes.sort_unstable();
    if hashes.windows(2).any(|pair| pair[0] == pair[1]) {
        let mut names = Vec::from_iter(names());
        names.sort_unstable();
        if let Some(pair) = names.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(Error::rejected(FormatError::NameShared(pair[0].to_string())));
        }
    }
    check_tensor_count(hashes.len())
}
