//! What a checkpoint, an overlay or a pipeline holds, from its headers.

use std::collections::BTreeMap;
use std::path::Path;

use ckptforge_engine::Unapplied;
use ckptforge_rename::ranks;
use ckptforge_store::PipelineFolder;

use crate::describe::{Inspection, OverlayInfo, describe};
use crate::error::Error;
use crate::report::Totals;
use crate::{gguf, pipelines};

/// Describes a weights file, an index, a model folder, a pipeline or an overlay, on disk or on the Hub. Reads no tensor data.
pub fn inspect(source: impl AsRef<Path>) -> Result<Inspection, Error> {
    let path = source.as_ref();
    let _pin = ckptforge_store::Pin::new(path).map_err(Error::new)?;
    if Unapplied::is_at(path) {
        return inspect_overlay(Unapplied::open(path).map_err(Error::new)?);
    }
    if let Some(opened) = ckptforge_gguf::open(path).map_err(Error::new)? {
        return Ok(gguf::inspect(opened));
    }
    if let Some(pipeline) = PipelineFolder::open(path)? {
        return pipelines::inspect(&pipeline).map_err(Error::new);
    }
    ranks::open(path, &[]).and_then(|(checkpoint, origin)| describe(checkpoint, origin)).map_err(Error::new)
}

fn inspect_overlay(overlay: Unapplied) -> Result<Inspection, Error> {
    let Unapplied { checkpoint, origin, unchanged, rearranged, has_other_source, .. } = overlay;
    let mut base = Totals::default();
    for spec in &overlay.base {
        base.add(spec);
    }
    let recipe = origin.manifest.as_ref().map(|manifest| manifest.recipe.clone()).unwrap_or_default();
    let overlay = Some(OverlayInfo { base, unchanged, rearranged, has_other_source, recipe });
    // Its tensors are only a part of a model, so nothing follows from them about families, loaders or missing scales.
    let part = describe(checkpoint, origin).map_err(Error::new)?;
    Ok(Inspection { overlay, family: None, compatibility: BTreeMap::new(), warnings: Vec::new(), ..part })
}
