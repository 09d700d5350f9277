//! Tells quantised weights from other tensors, by names, dtypes and shapes together.

use std::collections::{BTreeMap, HashSet};

use ckptforge_engine::Tensor;

use crate::companions;
use crate::conventions;
use crate::layout::{Layout, Purpose};
use crate::model::Model;
use crate::scheme::{Element, Granularity, is_grid_of};
use crate::weight::{Cause, Opaque, Piece, Quantized, Weight};

/// The blocks of MX formats, which some files have under the names of other blocks.
pub(crate) const MX_BLOCK: [usize; 2] = [1, 32];

/// Adds `tensors` to `model` as weights. `is_parameter` says which of them are known to be the model's
/// own, so that they are not mistaken for an unknown part of the weight beside them.
pub(crate) fn adopt(
    model: &mut Model,
    mut tensors: BTreeMap<String, Tensor>,
    is_parameter: &dyn Fn(&str) -> bool,
) {
    let layouts: Vec<&'static Layout> = conventions::layouts().collect();
    let block_sizes = block_sizes(model);
    let candidates = tensors.iter().filter(|(_, tensor)| tensor.spec.float().is_none());
    let candidates: Vec<String> = candidates.map(|(name, _)| name.clone()).collect();
    let mut weights = Vec::new();
    let mut taken = HashSet::new();
    for codes in candidates {
        let Some(found) = layouts.iter().find_map(|layout| Match::find(layout, &codes, &tensors)) else {
            continue;
        };
        // Of two weights with one name, the second is left to be the first's companion.
        if !model.weights.contains_key(&found.weight) && taken.insert(found.weight.clone()) {
            weights.push(found.take(&mut tensors, &block_sizes));
        }
    }
    drop(taken);
    model.weights.append(&mut weights.into_iter().collect());

    companions::attach(model, &mut tensors, is_parameter);
    companions::gather_strays(model, &mut tensors, &layouts);
    model
        .weights
        .append(&mut tensors.into_iter().map(|(name, tensor)| (name, Weight::Plain(tensor))).collect());
    for convention in conventions::ALL {
        convention.refine(model);
    }
}

/// The sizes that the model's scale blocks may have, the likeliest first. The scales' shape alone does
/// not tell: 192 rows have two blocks of 128, or two of 96.
fn block_sizes(model: &Model) -> Vec<[usize; 2]> {
    let readings = model.declarations.blocks.iter().filter_map(conventions::read);
    let schemes = readings.flat_map(|(_, reading)| reading.schemes);
    let mut sizes: Vec<_> = schemes.filter_map(|scheme| scheme.granularity.block()).collect();
    if sizes.is_empty() {
        sizes.push(Granularity::DEFAULT_BLOCK);
    }
    sizes.push(MX_BLOCK);
    sizes
}

/// Tensors that fit a layout.
struct Match {
    layout: &'static Layout,
    weight: String,
    shape: Vec<usize>,
    tensors: Vec<(Purpose, String)>,
}

impl Match {
    /// Matches if the tensor `codes` can be the layout's codes, and the other tensors are there and fit.
    fn find(layout: &'static Layout, codes: &str, tensors: &BTreeMap<String, Tensor>) -> Option<Match> {
        let stored = tensors.get(codes).filter(|tensor| layout.slots[0].admits(tensor))?;
        let weight = layout.slots[0].spelling.weight_for(codes)?;
        let shape = layout.scheme.element.weight_shape(&stored.spec.shape)?;
        let mut found = vec![(Purpose::Codes, codes.to_owned())];
        for slot in &layout.slots[1..] {
            let name = slot.spelling.name_for(&weight);
            let tensor =
                name.as_ref().and_then(|name| tensors.get(name)).filter(|tensor| slot.admits(tensor));
            let fits = |tensor: &Tensor| {
                slot.purpose != Purpose::Scales
                    || layout.scheme.granularity.admits(&shape, &tensor.spec.shape)
            };
            match name.filter(|_| tensor.is_some_and(fits)) {
                Some(name) => found.push((slot.purpose, name)),
                None if slot.is_required => return None,
                None => {}
            }
        }
        Some(Match { layout, weight, shape, tensors: found })
    }

    /// Moves the matched tensors out of `tensors` into a weight.
    fn take(self, tensors: &mut BTreeMap<String, Tensor>, block_sizes: &[[usize; 2]]) -> (String, Weight) {
        let Match { layout, weight: name, shape, tensors: found } = self;
        if layout.scheme.element == Element::Foreign {
            let tensors = found.iter().filter_map(|(_, name)| tensors.remove_entry(name)).collect();
            let opaque = Opaque { layout: Some(layout), shape, tensors, cause: Cause::Foreign };
            return (name, Weight::Opaque(opaque.into()));
        }
        let mut pieces = Vec::with_capacity(found.len());
        for (purpose, name) in found {
            pieces.extend(tensors.remove(&name).map(|tensor| Piece { purpose, tensor }));
        }
        let mut weight = Quantized { layout, scheme: layout.scheme, shape, unpacked_shape: None, pieces };
        if let Granularity::Block(size) = &mut weight.scheme.granularity {
            let scales = &weight.pieces[1].tensor.spec.shape;
            *size = *block_sizes
                .iter()
                .find(|size| is_grid_of(**size, &weight.shape, scales))
                .unwrap_or(&block_sizes[0]);
        }
        (name, Weight::Quantized(weight))
    }
}
