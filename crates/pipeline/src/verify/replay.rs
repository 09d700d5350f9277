//! The source's values under the output's names, by the recorded recipe.
//!
//! The recipe runs twice, lazily. One run skips the lossy stages, and gives the values that the output
//! should be close to. The other gives the dtypes of the plain tensors, and the values that a later
//! stage decoded. Which weights are quantised, and how, is read from the output, since a later release
//! may have other defaults.

use std::collections::BTreeSet;

use ckptforge_codec::compare::Precision;
use ckptforge_engine::{PlanContext, Result};
use ckptforge_formats::{Model, Stage, Weight};
use ckptforge_hybrid::normalize;
use ckptforge_quant::mirror;

use crate::recipe::Recipe;
use crate::step::Step;

/// What a quantize stage takes where a later stage hides its choice, as dequantize does.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Selection {
    /// What the options select today.
    Default,
    Nothing,
    Everything,
}

/// What an output should hold.
pub(super) struct Expected {
    /// The values to compare with.
    pub original: Model,
    /// The recipe's result, but for its last quantisation. Absent if there is no recipe.
    pub planned: Option<Model>,
    /// The types that the recipe casts to, in turn.
    pub casts: Vec<Precision>,
    /// Whether a weight that is quantised on both sides must have kept its numbers, as it does under any recipe.
    pub keeps_numbers: bool,
    /// Whether the output may have quantised weights that `original` has plain.
    pub may_quantize: bool,
    /// The weights to which another tool is said to have added an adapter.
    pub merged_elsewhere: BTreeSet<String>,
}

impl Expected {
    /// For another tool's output, of which nothing is known but its source.
    pub fn without_recipe(mut original: Model, output: &Model) -> Expected {
        mirror(&mut original, output);
        Expected {
            original,
            planned: None,
            casts: Vec::new(),
            keeps_numbers: false,
            may_quantize: true,
            merged_elsewhere: BTreeSet::new(),
        }
    }

    pub fn by_recipe(
        recipe: &Recipe,
        source: Model,
        selection: Selection,
        output: &Model,
    ) -> Result<Expected> {
        let mut original = source.clone();
        let mut planned = source;
        let mut casts = Vec::new();
        let mut may_quantize = false;
        for (index, step) in recipe.steps.iter().enumerate() {
            let reads_weights = |step: &Step| {
                matches!(step, Step::Rename(_) | Step::Dequantize(_) | Step::Hybrid(_) | Step::Merge(_))
            };
            let is_needed = recipe.steps[index + 1..].iter().any(reads_weights);
            // After a quantisation, what a pattern matches depends on the selection.
            let allow_unmatched = recipe.settings.allow_unmatched || may_quantize;
            match step {
                Step::Rename(rename) => {
                    run(rename, &mut planned, allow_unmatched)?;
                    run(rename, &mut original, allow_unmatched)?;
                }
                Step::Cast(cast) => {
                    run(cast, &mut planned, allow_unmatched)?;
                    casts.extend(cast.precision());
                }
                Step::Quantize(quantize) => {
                    may_quantize = true;
                    match selection {
                        Selection::Default if is_needed => run(quantize, &mut planned, true)?,
                        Selection::Everything if is_needed => {
                            run(&quantize.on_every_weight(), &mut planned, true)?
                        }
                        _ => continue,
                    }
                    mirror(&mut original, &planned);
                }
                Step::Dequantize(dequantize) => {
                    decode(&mut planned, &mut original, |model| run(dequantize, model, allow_unmatched))?
                }
                Step::Hybrid(hybrid) => {
                    may_quantize = true;
                    if planned.quantized().next().is_some() || !planned.unscaled().is_empty() {
                        let to_bf16 = ckptforge_quant::Dequantize::to_bf16();
                        decode(&mut planned.clone(), &mut original, |model| run(&to_bf16, model, true))?;
                    }
                    normalize(&mut original, &mut PlanContext::default())?;
                    if is_needed {
                        run(hybrid, &mut planned, true)?;
                    } else {
                        normalize(&mut planned, &mut PlanContext::default())?;
                    }
                }
                Step::Merge(merge) => {
                    // As after decoding, whatever an earlier stage lost, the sums are from then on the values to keep.
                    let changed = merge.run(&mut planned, &mut PlanContext::default())?;
                    original.replace(
                        changed
                            .into_iter()
                            .map(|name| (name.clone(), planned.weights[&name].clone()))
                            .collect(),
                    );
                    original.config = planned.config.clone();
                }
                Step::Compress(_) | Step::Decompress(_) => {}
            }
        }
        mirror(&mut original, output);
        mirror(&mut planned, output);
        Ok(Expected {
            original,
            planned: Some(planned),
            casts,
            keeps_numbers: true,
            may_quantize,
            merged_elsewhere: BTreeSet::new(),
        })
    }
}

/// Runs `dequantize` on `planned`. Whatever an earlier stage lost, the decoded values are from then on
/// the ones to keep, so `original` gets them too.
fn decode(
    planned: &mut Model,
    original: &mut Model,
    dequantize: impl FnOnce(&mut Model) -> Result<()>,
) -> Result<()> {
    let coded: Vec<String> =
        planned.quantized().map(|(name, _)| name).chain(planned.unscaled()).cloned().collect();
    dequantize(planned)?;
    let decoded = coded.into_iter().filter_map(|name| {
        let tensor = planned.tensor(&name).filter(|tensor| tensor.spec.float().is_some())?;
        Some((name, Weight::Plain(tensor.clone())))
    });
    original.replace(decoded.collect());
    Ok(())
}

fn run(stage: &dyn Stage, model: &mut Model, allow_unmatched: bool) -> Result<()> {
    let mut context = PlanContext::default();
    context.allow_unmatched = allow_unmatched;
    model.run(stage, &mut context)
}
