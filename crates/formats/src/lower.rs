//! From a model of weights to the tensors, config and side files that store it.

use std::collections::BTreeMap;

use ckptforge_engine::{
    Checkpoint, Contents, Error, Result, StoredWeight, Tensor, check_tensor_count, names,
};

use crate::conventions;
use crate::error::FormatError;
use crate::model::Model;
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
    let mut tensors = Vec::new();
    contents.weights.reserve_exact(declarations.described.quantized);
    for (name, weight) in weights {
        if let Some(shape) = weight.quantized().and_then(|weight| weight.unpacked_shape.as_ref()) {
            contents.shapes.insert(names::module_of(&name).into(), shape.to_vec());
        }
        match weight.layout_name() {
            Some(layout) => {
                contents.weights.push(StoredWeight { layout, tensors: weight.into_tensors(&name), name })
            }
            None => tensors.extend(weight.into_tensors(&name)),
        }
    }
    check_tensors(contents.weights.iter().flat_map(|weight| &weight.tensors).chain(&tensors))?;
    let tensors = BTreeMap::from_iter(tensors);
    contents.checkpoint =
        Checkpoint { tensors, config, side_files, metadata, naming, ..Checkpoint::default() };
    homes::put(&mut contents.checkpoint, &declarations.found, declarations.blocks)?;
    embedded_config::lower(&mut contents.checkpoint, embeds_config);

    Ok(contents)
}

/// Fails if the tensors could not be read again: if they pass a limit, or two have one name.
fn check_tensors<'a>(tensors: impl Iterator<Item = &'a (String, Tensor)>) -> Result<()> {
    let mut names = Vec::new();
    for (name, tensor) in tensors {
        tensor.check_limits(name)?;
        names.push(name);
    }
    names.sort_unstable();
    match names.windows(2).find(|pair| pair[0] == pair[1]) {
        Some(pair) => Err(Error::rejected(FormatError::NameShared(pair[0].clone()))),
        None => check_tensor_count(names.len()),
    }
}
