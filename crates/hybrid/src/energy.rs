//! A ranking of experts by how much each adds to the model's output, on the text that an imatrix was made from.

use ckptforge_codec::Isa;
use ckptforge_codec::grouped::Importance;
use ckptforge_engine::{Error, Executor, PlanContext, Result, Tensor, names, some_of};
use ckptforge_formats::Model;
use ckptforge_formats::imatrix::{Lacking, Statistics};
use rayon::prelude::*;
use serde_json::{Value, json};

use crate::error::HybridError;
use crate::experts::{Experts, Layer, down_projection, layers};
use crate::score::{BLOCK_BYTES, Scores, score_layers};

/// The description of these scores that goes with them in their file.
const ENERGY: &str = "each expert's output energy, from the activation statistics of an imatrix";

/// The key by which a scores file says that `--fit` may keep more experts in one layer than in another.
pub(crate) const ACROSS_LAYERS: &str = "across_layers";

/// The contents of a scores file for a normalised model. A layer that `statistics` lacks gets the heuristic.
pub fn score_by_energy(model: &Model, statistics: &Statistics, context: &mut PlanContext) -> Result<Value> {
    let experts = Experts { layers: &layers(model)?, model, statistics: Some(statistics) };
    score_experts(&experts, statistics, context)
}

pub(crate) fn score_experts(
    experts: &Experts,
    statistics: &Statistics,
    context: &mut PlanContext,
) -> Result<Value> {
    let progress = context.progress.clone();
    let executor = Executor::new(&progress);
    let mut scores = Scores::new();
    let mut lacking = Vec::new();
    let mut unreached = Vec::new();
    for layer in experts.layers {
        let Some(number) = layer.number else { continue };
        let Some(energies) = energies(layer, experts.model, statistics, executor)? else {
            lacking.push(layer.clone());
            continue;
        };
        let idle = layer.experts.iter().zip(&energies).filter(|(_, energy)| **energy == 0.0);
        unreached.extend(idle.filter_map(|(weights, _)| names::parent(names::module_of(&weights[0]))));
        scores.insert(number, energies);
    }
    if scores.is_empty() {
        return Err(Error::rejected(HybridError::NoExpertStatistics(statistics.imatrix.path().into())));
    }
    if !statistics.imatrix.has_counts() {
        context.warn(
            "llama.cpp's older imatrix format does not say how often each expert is used, so they rank by their \
             output for one token; an imatrix in GGUF ranks them better",
        );
    }
    if !unreached.is_empty() {
        let shown = some_of(&names::fold(&unreached));
        context.warn(format!(
            "experts that had no output on the imatrix's text rank last ({}): {shown}",
            unreached.len()
        ));
    }
    if !lacking.is_empty() {
        let guessed = score_layers(&lacking, experts.model, executor)?;
        let numbers: Vec<String> = guessed.keys().map(u32::to_string).collect();
        context.warn(format!(
            "the imatrix lacks the experts of these layers, which get the heuristic: {}",
            some_of(&numbers)
        ));
        scores.extend(guessed);
    }
    let is_comparable = lacking.is_empty() && statistics.imatrix.has_counts();
    Ok(json!({"importance": ENERGY, ACROSS_LAYERS: is_comparable, "scores": scores}))
}

/// Returns `None` if `statistics` lacks the layer.
fn energies(
    layer: &Layer,
    model: &Model,
    statistics: &Statistics,
    executor: Executor,
) -> Result<Option<Vec<f64>>> {
    let mut downs = Vec::new();
    for weights in &layer.experts {
        let name = down_projection(weights)
            .ok_or_else(|| Error::rejected(HybridError::NoDownProjection(weights[0].clone())))?;
        let down = model.weights[name].tensors()[0];
        match statistics.columns(name, &down.spec.shape)? {
            Err(Lacking::Entry) => return Ok(None),
            columns => downs.push((name, down, columns.ok())),
        }
    }
    let reached = downs.iter().filter(|(_, _, columns)| columns.is_some());
    executor.progress.expect(reached.map(|(_, down, _)| down.spec.bytes()).sum());
    let energies = downs.par_iter().map(|(name, down, columns)| match columns {
        Some(columns) => energy(name, down, &columns.sums()?, executor),
        None => Ok(0.0),
    });
    energies.collect::<Result<_>>().map(Some)
}

/// The sum, over the columns of `down`, of each one's squared norm times its input's sum of squares.
fn energy(name: &str, down: &Tensor, sums: &[f32], executor: Executor) -> Result<f64> {
    let unfit = || Error::rejected(HybridError::NoEnergy(name.into()));
    let float = down.spec.float().ok_or_else(unfit)?;
    let prepared = executor.prepare(down)?;
    let executor = Executor { block_bytes: BLOCK_BYTES, ..executor };
    let blocks = executor.survey(down.spec.values(), float.size() as u64, |values| {
        let importance = Importance { columns: sums, first: values.start as usize % sums.len() };
        Ok(importance.energy(Isa::current(), float, &prepared.read_values(values)?))
    })?;
    Some(blocks.into_iter().sum::<f64>()).filter(|energy| energy.is_finite()).ok_or_else(unfit)
}
