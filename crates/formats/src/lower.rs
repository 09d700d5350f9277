//! From a model of weights to the tensors, config and side files that store it.

use std::collections::BTreeMap;

use ckptforge_engine::{Checkpoint, Contents, Result, StoredWeight, names};

use crate::conventions;
use crate::homes;
use crate::model::Model;
use crate::weight::Weight;

/// Lowers `model` for a folder, or with a `stem` for the single file `stem.safetensors`.
/// A model that no stage has changed gives the checkpoint that it was lifted from.
pub fn lower(mut model: Model, stem: Option<&str>) -> Result<Contents> {
    let mut contents = Contents::default();
    for convention in conventions::ALL {
        convention.lower(&mut model, stem, &mut contents.beside);
    }
    let Model { weights, config, side_files, metadata, naming, declarations } = model;
    let mut tensors = Vec::new();
    for (name, weight) in weights {
        if let Some(shape) = weight.quantized().and_then(|weight| weight.unpacked_shape.as_ref()) {
            contents.shapes.insert(names::module_of(&name).into(), shape.to_vec());
        }
        match (weight.layout_name(), weight) {
            (_, Weight::Plain(tensor) | Weight::Auxiliary(tensor)) => tensors.push((name, tensor)),
            (layout, weight) => {
                let own = weight.into_tensors(&name);
                let names = own.iter().map(|(name, _)| name.clone()).collect();
                contents.weights.push(StoredWeight {
                    name,
                    layout: layout.unwrap_or_default(),
                    tensors: names,
                });
                tensors.extend(own);
            }
        }
    }
    let count = tensors.len();
    let tensors = BTreeMap::from_iter(tensors);
    assert_eq!(tensors.len(), count, "stages refuse to give two tensors one name");
    contents.checkpoint =
        Checkpoint { tensors, config, side_files, metadata, naming, ..Checkpoint::default() };
    homes::put(&mut contents.checkpoint, &declarations.found, declarations.blocks)?;
    contents.checkpoint.check_limits()?;
    Ok(contents)
}
