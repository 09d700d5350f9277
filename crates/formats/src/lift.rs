//! From a checkpoint as it is stored to a model of weights.

use std::path::Path;

use ckptforge_engine::{Checkpoint, Manifest, Origin, Result};

use crate::conventions::{self, kv_cache};
use crate::model::{Declarations, Model};
use crate::{df11, embedded_config, homes, recognise};

/// Recognises the weights of `checkpoint`, which was read from `origin`. Of tensor data it reads only markers, and it
/// refuses nothing for being unknown: see [`Model::unknowns`].
pub fn lift(mut checkpoint: Checkpoint, origin: &Origin) -> Result<Model> {
    embedded_config::lift(&mut checkpoint);
    let blocks = homes::take(&mut checkpoint)?;
    let Checkpoint { mut tensors, config, side_files, metadata, naming, .. } = checkpoint;
    let declarations = Declarations {
        found: blocks.clone(),
        blocks,
        is_own_output: origin.manifest.is_some(),
        ..Declarations::default()
    };
    let mut model = Model {
        config,
        side_files,
        metadata,
        naming,
        declarations,
        is_decoded: origin.is_decoded,
        ..Model::default()
    };

    // ckptforge quantises only what it understands, so whatever it wrote beside its codes was a parameter.
    let own = origin.manifest.as_ref().filter(|manifest| has_quantized(manifest));
    let is_parameter = |name: &str| {
        own.is_some_and(|manifest| manifest.crc32.contains(name) || manifest.layouts.contains_key(df11::NAME))
    };
    kv_cache::lift(&mut tensors, &mut model, &is_parameter);
    for convention in conventions::ALL {
        convention.lift(&mut tensors, &mut model, origin)?;
    }
    recognise::adopt(&mut model, tensors, &is_parameter)?;
    conventions::modelopt::tier::lift(&mut model);
    model.declarations.described = model.census();
    model.declarations.lifted = model.declarations.described.clone();
    Ok(model)
}

/// Opens and lifts the file, index or folder at `path`.
pub fn open(path: &Path) -> Result<Model> {
    let (checkpoint, origin) = Checkpoint::open(path)?;
    lift(checkpoint, &origin)
}

/// Whether the recorded recipe has a stage that quantises.
fn has_quantized(manifest: &Manifest) -> bool {
    let mut stages = manifest.recipe["stage"].as_array().into_iter().flatten();
    stages.any(|stage| stage["kind"] == "quantize" || stage["kind"] == "hybrid")
}
