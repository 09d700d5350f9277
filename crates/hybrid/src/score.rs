//! A ranking of experts from the weights alone. It is a heuristic: it cannot see which experts the router uses.

use std::collections::BTreeMap;

use ckptforge_codec::grouped::{Grouped, Nf3Rule, nf3_loss};
use ckptforge_codec::{Isa, Loss};
use ckptforge_engine::{Executor, Result, Tensor};
use ckptforge_formats::Model;
use ckptforge_formats::encode::refuse_to_encode;
use rayon::prelude::*;

use crate::experts::{Layer, layers};

/// The description of the scores that goes with them in every message and file.
pub const HEURISTIC: &str = "a heuristic from the weights alone, not a calibrated ranking: the error that NF3 would add to each expert's output";

/// The block size is fixed, because it affects how sums round, and the scores decide the output's bytes.
pub(crate) const BLOCK_BYTES: u64 = 256 << 10;

/// For each layer, a number for each expert. The highest are kept.
pub type Scores = BTreeMap<u32, Vec<f64>>;

/// Scores the experts of a normalised model, on the current pool.
pub fn score(model: &Model, executor: Executor) -> Result<Scores> {
    score_layers(&layers(model)?, model, executor)
}

pub(crate) fn score_layers(layers: &[Layer], model: &Model, executor: Executor) -> Result<Scores> {
    let ranked: Vec<(u32, &Layer)> = layers.iter().filter_map(|layer| Some((layer.number?, layer))).collect();
    let weights = ranked.iter().flat_map(|(_, layer)| layer.experts.iter().flatten());
    executor.progress.expect(weights.map(|name| model.weights[name].bytes()).sum());
    let expert = |weights: &Vec<String>| {
        let losses = weights
            .iter()
            .map(|name| loss(name, model.weights[name].tensors()[0], executor))
            .collect::<Result<Vec<_>>>()?;
        // An expert's output is a product of its three weights, so their relative errors add and their sizes multiply.
        let size: f64 = losses.iter().map(|loss| loss.squared_original).product();
        if size == 0.0 {
            return Ok(0.0);
        }
        let relative_error: f64 = losses.iter().map(|loss| loss.squared_error / loss.squared_original).sum();
        Ok((size * relative_error).sqrt())
    };
    // The layers go last to first, so that the writer starts with those that are still in the page cache.
    ranked
        .par_iter()
        .rev()
        .map(|(number, layer)| Ok((*number, layer.experts.par_iter().map(expert).collect::<Result<_>>()?)))
        .collect()
}

/// The loss of a weight in NF3. It is zero if NF3 cannot take the weight's type.
fn loss(name: &str, tensor: &Tensor, executor: Executor) -> Result<Loss> {
    let mut total = Loss::default();
    let Some(float) = tensor.spec.float() else { return Ok(total) };
    let group = Grouped::Nf3(Nf3Rule::Absmax).group() as u64;
    let prepared = executor.prepare(tensor)?;
    let executor = Executor { block_bytes: BLOCK_BYTES, ..executor };
    let blocks = executor.survey(tensor.spec.values() / group * group, float.size() as u64, |values| {
        nf3_loss(Isa::current(), float, &prepared.read_values(values)?)
            .map_err(|why| refuse_to_encode(name, why))
    })?;
    for block in blocks {
        total += block;
    }
    Ok(total)
}
