//! A ranking of experts from the weights alone. It is a heuristic: it cannot see which experts the router uses.

use std::collections::BTreeMap;

use ckptforge_codec::Isa;
use ckptforge_codec::grouped::{Grouped, Nf3Rule, nf3_loss};
use ckptforge_engine::{Checkpoint, Executor, Result, Tensor};
use ckptforge_quant::refuse_to_encode;
use rayon::prelude::*;

use crate::experts::{Layer, layers};

/// What the scores are, for wherever they show.
pub const HEURISTIC: &str = "a heuristic from the weights alone, not a calibrated ranking: the error that NF3 would add to each expert's output";

/// Sums round differently in blocks of another size, and scores reach the output, so their blocks are fixed.
const BLOCK_BYTES: u64 = 256 << 10;

/// For each layer, a number for each expert. The highest are kept.
pub type Scores = BTreeMap<u32, Vec<f64>>;

/// Scores the experts of a normalised checkpoint, on the current pool.
pub fn score(checkpoint: &Checkpoint, executor: Executor) -> Result<Scores> {
    score_layers(&layers(checkpoint)?, checkpoint, executor)
}

pub(crate) fn score_layers(layers: &[Layer], checkpoint: &Checkpoint, executor: Executor) -> Result<Scores> {
    let ranked: Vec<(u32, &Layer)> = layers.iter().filter_map(|layer| Some((layer.number?, layer))).collect();
    let weights = ranked.iter().flat_map(|(_, layer)| layer.experts.iter().flatten());
    executor.progress.expect(weights.map(|name| checkpoint.tensors[name].spec.bytes()).sum());
    let expert = |weights: &Vec<String>| {
        let losses = weights
            .iter()
            .map(|name| loss(name, &checkpoint.tensors[name], executor))
            .collect::<Result<Vec<_>>>()?;
        // The output is a product of the three, so their relative errors add, and their sizes multiply.
        let size: f64 = losses.iter().map(|[_, size]| size).product();
        Ok(if size == 0.0 {
            0.0
        } else {
            (size * losses.iter().map(|[error, size]| error / size).sum::<f64>()).sqrt()
        })
    };
    ranked
        .par_iter()
        .map(|(number, layer)| Ok((*number, layer.experts.par_iter().map(expert).collect::<Result<_>>()?)))
        .collect()
}

/// The squared error of a weight in NF3, and its own sum of squares. Both are 0 if NF3 cannot take its type.
fn loss(name: &str, tensor: &Tensor, executor: Executor) -> Result<[f64; 2]> {
    let (format, Some(float)) = (Grouped::Nf3(Nf3Rule::Absmax), tensor.spec.float()) else {
        return Ok([0.0; 2]);
    };
    let (group, size) = (format.group() as u64, float.size() as u64);
    executor.prepare(tensor)?;
    let executor = Executor { block_bytes: BLOCK_BYTES, ..executor };
    let blocks = executor.survey(tensor.spec.values() / group * group, size, |values| {
        let bytes = tensor.read(values.start * size..values.end * size)?;
        nf3_loss(Isa::current(), float, &bytes).map_err(|why| refuse_to_encode(name, why))
    })?;
    Ok(blocks
        .into_iter()
        .fold([0.0; 2], |[error, size], block| [error + block.squared_error, size + block.squared_original]))
}
