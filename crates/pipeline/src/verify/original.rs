//! The source's values under the output's names.
//!
//! The recipe runs twice, lazily. One run gives the names and shapes that the output should have.
//! The other skips every lossy stage, and gives the values that the output should be close to.

use ckptforge_codec::Float;
use ckptforge_df11::Decompress;
use ckptforge_engine::{Checkpoint, Input, Origin, PlanContext, Result, Stage, layout};
use ckptforge_quant::mirror;
use ckptforge_rename::Rename;

use super::structure::compare_lists;
use crate::convert::prepare;
use crate::recipe::Recipe;
use crate::step::Step;

pub(super) struct Expected {
    pub original: Checkpoint,
    /// How the output's names and shapes differ from those that the recipe makes, if there is one.
    pub unplanned: Option<Vec<String>>,
    /// The types that the recipe casts to, in turn.
    pub casts: Vec<Float>,
}

/// Also decompresses `output`. The inner error is the output's fault; the outer one is not.
pub(super) fn expect(
    mut source: Checkpoint,
    map: Option<Input>,
    origin: &Origin,
    output: &mut Checkpoint,
    context: &mut PlanContext,
) -> Result<Result<Expected>> {
    let recorded = origin
        .manifest
        .as_ref()
        .filter(|_| map.is_none())
        .map(|manifest| &manifest.recipe)
        .filter(|recipe| recipe["stage"].is_array());
    if let Some(recipe) = recorded {
        // If the recipe does not fit this source, the output was not made from it.
        return Ok(decompress(output, None)
            .and_then(|()| replay(Recipe::from_record(recipe, context)?, source, output)));
    }
    decompress(&mut source, Some(output))?;
    if let Err(damage) = decompress(output, Some(&source)) {
        return Ok(Err(damage));
    }
    if let Some(map) = map {
        let rename = Rename::towards(map, output, context)?;
        apply(&rename, &mut source, false)?;
    }
    mirror(&mut source, output);
    Ok(Ok(Expected { original: source, unplanned: None, casts: Vec::new() }))
}

fn decompress(checkpoint: &mut Checkpoint, donor: Option<&Checkpoint>) -> Result<()> {
    if layout::df11_groups(&checkpoint.tensors).is_empty() {
        return Ok(());
    }
    let shapes = donor.map(|donor| layout::logical_shapes(&donor.tensors)).unwrap_or_default();
    apply(&Decompress::with_shapes(&shapes), checkpoint, false)
}

fn apply(stage: &dyn Stage, checkpoint: &mut Checkpoint, allow_unmatched: bool) -> Result<()> {
    let mut context = PlanContext::default();
    context.allow_unmatched = allow_unmatched;
    stage
        .apply(checkpoint, &mut context)
        .and_then(|()| context.check())
        .and_then(|()| checkpoint.check_limits())
}

fn replay(mut recipe: Recipe, mut planned: Checkpoint, output: &Checkpoint) -> Result<Expected> {
    prepare(&mut recipe, &mut planned, &mut PlanContext::default())?;
    if layout::df11_groups(&planned.tensors).is_empty() {
        // After a round trip, the source to compare with is the model that was compressed.
        recipe.steps.retain(|step| !matches!(step, Step::Decompress(_)));
    }
    let (mut original, mut casts) = (planned.clone(), Vec::new());
    for step in recipe.steps.iter_mut().filter(|step| !matches!(step, Step::Compress(_))) {
        let quantised = layout::recognise(&planned.tensors);
        apply(step.stage(), &mut planned, recipe.settings.allow_unmatched)?;
        match step {
            Step::Cast(cast) => casts.extend(cast.float()),
            Step::Hybrid(_) => ckptforge_hybrid::normalise(&mut original, &mut PlanContext::default())?,
            Step::Quantize(_) => mirror(&mut original, &planned),
            // What names a quantised weight's parts may match nothing here.
            _ => apply(step.stage(), &mut original, true)?,
        }
        if let Step::Dequantize(_) = step {
            // Whatever an earlier stage lost, these values are now the ones to keep.
            let plain = quantised
                .into_iter()
                .filter_map(|weight| planned.tensors.get_key_value(&weight.name))
                .filter(|(_, tensor)| tensor.spec.float().is_some());
            original.tensors.extend(plain.map(|(name, tensor)| (name.clone(), tensor.clone())));
        }
    }
    Ok(Expected {
        original,
        unplanned: Some(compare_lists(&output.tensors, &planned.tensors, |a, b| a.spec == b.spec)),
        casts,
    })
}
