//! Tells quantised weights from other tensors, by names, dtypes and shapes together.

use ckptforge_engine::{Result, Tensor};
use indexmap::IndexMap;

use crate::clues::{Clues, Declared, Fit, MX_BLOCK, Tensors};
use crate::companions;
use crate::convention::Convention;
use crate::conventions;
use crate::layout::Layout;
use crate::model::Model;
use crate::scheme::Granularity;
use crate::weight::{Piece, Quantized, Weight};

impl Declared<'_> {
    fn of(model: &Model) -> Declared<'_> {
        let mut declared = Declared::default();
        for block in &model.declarations.blocks {
            if let Some((convention, reading)) = conventions::read(block) {
                declared.blocks.push((convention.name(), &block.object));
                declared.schemes.extend(reading.schemes);
            }
        }
        declared.block_sizes =
            declared.schemes.iter().filter_map(|scheme| scheme.granularity.block()).collect();
        if declared.block_sizes.is_empty() {
            declared.block_sizes.push(Granularity::DEFAULT_BLOCK);
        }
        declared.block_sizes.push(MX_BLOCK);
        declared.schemes.sort();
        declared.schemes.dedup();
        declared
    }
}

/// Adds `tensors` to `model` as weights. `is_parameter` says which of them are known to be the model's
/// own, so that they are not mistaken for an unknown part of the weight beside them.
pub(crate) fn adopt(
    model: &mut Model,
    mut tensors: Tensors,
    is_parameter: &dyn Fn(&str) -> bool,
) -> Result<()> {
    let weights = take_weights(model, &mut tensors)?;
    model.weights.append(&mut weights.into_iter().collect());

    companions::attach(model, &mut tensors, is_parameter);
    companions::gather_strays(model, &mut tensors, &Vec::from_iter(conventions::layouts()));
    model
        .weights
        .append(&mut tensors.into_iter().map(|(name, tensor)| (name, Weight::Plain(tensor))).collect());
    for convention in conventions::ALL {
        convention.refine(model);
    }
    Ok(())
}

/// Moves out of `tensors` those that fit a layout.
fn take_weights(model: &Model, tensors: &mut Tensors) -> Result<IndexMap<String, Weight>> {
    let declared = Declared::of(model);
    let applies =
        |convention: &&&dyn Convention| convention.applies(&Clues { model, tensors, declared: &declared });
    let conventions: Vec<&dyn Convention> = conventions::ALL.iter().filter(applies).copied().collect();
    let mut weights = IndexMap::new();
    for codes in candidates(tensors) {
        let clues = Clues { model, tensors, declared: &declared };
        let Some((name, weight)) = first_fit(&conventions, &codes, &clues)? else { continue };
        // Of two weights with one name, the second is left to be the first's companion.
        if !model.weights.contains_key(&name) && !weights.contains_key(&name) {
            for tensor in weight.tensor_names(&name) {
                tensors.remove(&tensor);
            }
            weights.insert(name, weight);
        }
    }
    Ok(weights)
}

/// The tensors that may be codes. Where a layout's codes pass for floats, its scales give them away.
fn candidates(tensors: &Tensors) -> Vec<String> {
    let disguised: Vec<&Layout> =
        conventions::layouts().filter(|layout| layout.slots[0].dtypes.is_empty()).collect();
    let mut candidates = Vec::new();
    for (name, tensor) in tensors {
        if tensor.spec.float().is_none() {
            candidates.push(name.clone());
        }
        candidates.extend(disguised.iter().filter_map(|layout| layout.slots[1].spelling.weight_for(name)));
    }
    candidates
}

fn first_fit(
    conventions: &[&dyn Convention],
    codes: &str,
    clues: &Clues,
) -> Result<Option<(String, Weight)>> {
    let Some(stored) = clues.tensors.get(codes) else { return Ok(None) };
    for convention in conventions {
        for layout in convention.layouts().iter().filter(|layout| layout.slots[0].admits(stored)) {
            let Some(name) = layout.slots[0].spelling.weight_for(codes) else { continue };
            let Some(pieces) = pieces(layout, &name, stored, clues.tensors) else { continue };
            let mut weight = Quantized::new(layout, &stored.spec.shape, pieces);
            let weight = match convention.recognise(&name, &mut weight, clues)? {
                Fit::No => continue,
                Fit::Yes => Weight::Quantized(weight),
                Fit::Opaque(cause) => {
                    Weight::Opaque(companions::opaque(&name, &Weight::Quantized(weight), cause))
                }
            };
            return Ok(Some((name, weight)));
        }
    }
    Ok(None)
}

/// The tensors that the weight `name` has in `layout`, if all that it needs are there.
fn pieces(layout: &Layout, name: &str, codes: &Tensor, tensors: &Tensors) -> Option<Vec<Piece>> {
    let mut found = Vec::new();
    for slot in &layout.slots[1..] {
        match slot
            .spelling
            .name_for(name)
            .and_then(|name| tensors.get(&name))
            .filter(|tensor| slot.admits(tensor))
        {
            Some(tensor) => found.push((slot.purpose, tensor)),
            None if slot.is_required => return None,
            None => {}
        }
    }
    let all = [(layout.slots[0].purpose, codes)].into_iter().chain(found);
    Some(all.map(|(purpose, tensor)| Piece { purpose, tensor: tensor.clone() }).collect())
}
