//! A ranking of experts by how much each adds to the model's output, on the text that an imatrix was made from.

use std::collections::BTreeMap;

use ckptforge_engine::{Error, Executor, PlanContext, Result, Tensor, names, some_of};
use ckptforge_formats::imatrix::{ExpertSizes, Imatrix};
use ckptforge_formats::{Model, roles};
use rayon::prelude::*;

use crate::error::HybridError;
use crate::experts::{Layer, down_projection, layers};
use crate::score::{BLOCK_BYTES, Scores, score_layers};

/// The description of these scores that goes with them in their file.
pub const ENERGY: &str = "each expert's output energy, from the activation statistics of an imatrix";

/// Scores the experts of a normalised model. A layer that `imatrix` lacks gets the heuristic.
pub fn score_by_energy(
    model: &Model,
    imatrix: &Imatrix,
    executor: Executor,
    context: &mut PlanContext,
) -> Result<Scores> {
    let layers = layers(model)?;
    let downs = |layer: &Layer| -> Option<Vec<(&String, &Tensor)>> {
        let down = |expert: &Vec<String>| model.weights.get_key_value(down_projection(expert)?);
        layer
            .experts
            .iter()
            .map(|expert| down(expert).map(|(name, weight)| (name, weight.tensors()[0])))
            .collect()
    };
    // An MTP layer keeps all its experts, but an imatrix may have statistics for it.
    let mut by_number = BTreeMap::new();
    for layer in &layers {
        let downs = downs(layer)
            .filter(|downs| downs.iter().all(|(_, down)| down.spec.shape == downs[0].1.spec.shape));
        let downs =
            downs.ok_or_else(|| Error::rejected(HybridError::UnlikeExperts(layer.experts[0][0].clone())))?;
        if let Some(number) = layer.number {
            by_number.insert(number, downs);
        } else if let Some(number) = roles::layer_of(downs[0].0) {
            by_number.entry(number).or_insert(downs);
        }
    }
    let sizes = |downs: &Vec<(&String, &Tensor)>| {
        let shape = &downs[0].1.spec.shape;
        ExpertSizes { count: downs.len(), hidden: shape[0], width: shape[1] }
    };
    imatrix.check_experts(&by_number.iter().map(|(number, downs)| (*number, sizes(downs))).collect())?;

    let known = imatrix.expert_layers();
    let ranked = layers.into_iter().filter(|layer| layer.number.is_some());
    let (measured, lacking): (Vec<Layer>, Vec<Layer>) =
        ranked.partition(|layer| layer.number.is_some_and(|number| known.contains(&number)));
    let mut scores = score_layers(&lacking, model, executor)?;
    if !scores.is_empty() {
        let numbers: Vec<String> = scores.keys().map(u32::to_string).collect();
        context.warn(format!(
            "the imatrix lacks the experts of these layers, which get the heuristic: {}",
            some_of(&numbers)
        ));
    }
    let mut unreached = Vec::new();
    for number in measured.iter().filter_map(|layer| layer.number) {
        let downs = &by_number[&number];
        executor.progress.expect(downs.iter().map(|(_, down)| down.spec.bytes()).sum());
        let energies = downs.par_iter().enumerate().map(|(expert, (name, down))| {
            energy(name, down, &imatrix.down_sums(number, expert)?.unwrap_or_default(), executor)
        });
        let energies: Vec<f64> = energies.collect::<Result<_>>()?;
        let idle = downs.iter().zip(&energies).filter(|(_, energy)| **energy == 0.0);
        unreached.extend(idle.filter_map(|((name, _), _)| names::parent(names::module_of(name))));
        scores.insert(number, energies);
    }
    if !unreached.is_empty() {
        let shown = some_of(&names::fold(&unreached));
        context.warn(format!(
            "experts that had no output on the imatrix's text rank last ({}): {shown}",
            unreached.len()
        ));
    }
    Ok(scores)
}

/// The sum, over the columns of `down`, of each one's squared norm times its input's sum of squares.
fn energy(name: &str, down: &Tensor, sums: &[f32], executor: Executor) -> Result<f64> {
    let unfit = || Error::rejected(HybridError::NoEnergy(name.into()));
    let float = down.spec.float().ok_or_else(unfit)?;
    let prepared = executor.prepare(down)?;
    let executor = Executor { block_bytes: BLOCK_BYTES, ..executor };
    let blocks = executor.survey(down.spec.values(), float.size() as u64, |values| {
        let columns = sums.iter().cycle().skip(values.start as usize % sums.len());
        let weights = float.load(&prepared.read_values(values)?);
        Ok(weights
            .iter()
            .zip(columns)
            .map(|(weight, sum)| f64::from(*weight).powi(2) * f64::from(*sum))
            .sum::<f64>())
    })?;
    Some(blocks.into_iter().sum::<f64>()).filter(|energy| energy.is_finite()).ok_or_else(unfit)
}
