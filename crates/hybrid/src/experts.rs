//! The routed experts of a model, layer by layer.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::{Error, Result};
use ckptforge_formats::imatrix::Statistics;
use ckptforge_formats::{Model, config, roles};

use crate::error::HybridError;

/// The names of the weights of each expert.
type ByNumber = BTreeMap<u32, Vec<String>>;

#[derive(Clone)]
pub struct Layer {
    /// The layer's key in a bit map. It is `None` for an MTP layer, which keeps all its experts and is in no map.
    pub number: Option<u32>,
    /// The names of each expert's three weights.
    pub experts: Vec<Vec<String>>,
}

/// The experts to choose from, and what is known of them.
pub struct Experts<'a> {
    pub layers: &'a [Layer],
    pub model: &'a Model,
    pub statistics: Option<&'a Statistics>,
}

/// Where a layer's experts are in the model. Places sort by the layer's number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place<'a> {
    number: Option<u32>,
    /// The module that the experts lie beneath.
    scope: &'a str,
}

/// Which of an expert's `weights` is its down projection.
pub fn down_projection(weights: &[String]) -> Option<&String> {
    weights.iter().find(|name| name.ends_with("down_proj.weight") || name.ends_with("w2.weight"))
}

/// The layers that have routed experts, in the order of their numbers.
pub fn layers(model: &Model) -> Result<Vec<Layer>> {
    let mut found: BTreeMap<Place, ByNumber> = BTreeMap::new();
    for (name, _) in model.plain().filter(|(_, tensor)| tensor.spec.shape.len() == 2) {
        if let Some(expert) = name.strip_suffix(".weight").and_then(roles::expert) {
            let experts = found.entry(Place { number: expert.layer(), scope: expert.scope }).or_default();
            experts.entry(expert.number).or_default().push(name.clone());
        }
    }
    for (first, second) in found.keys().zip(found.keys().skip(1)) {
        if first.number.is_some() && first.number == second.number {
            return Err(Error::rejected(HybridError::TwoStacksOfLayers(
                first.scope.into(),
                second.scope.into(),
            )));
        }
    }
    let depth = config::stated(&model.config, "num_hidden_layers").and_then(|depth| depth.as_u64());
    let marked: BTreeSet<u32> = model
        .weights
        .keys()
        .filter(|name| roles::marks_mtp(name))
        .filter_map(|name| roles::layer_of(name))
        .collect();
    let is_main =
        |number: &u32| !marked.contains(number) && depth.is_none_or(|depth| u64::from(*number) < depth);

    let layer = |(Place { number, scope }, experts): (Place, ByNumber)| {
        let is_whole = experts
            .iter()
            .zip(0..)
            .all(|((number, weights), expected)| *number == expected && weights.len() == 3);
        let layer = Layer { number: number.filter(is_main), experts: experts.into_values().collect() };
        if is_whole { Ok(layer) } else { Err(Error::rejected(HybridError::Incomplete(scope.into()))) }
    };
    let layers: Vec<Layer> = found.into_iter().map(layer).collect::<Result<_>>()?;
    if layers.iter().any(|layer| layer.number.is_some()) {
        Ok(layers)
    } else {
        Err(Error::rejected(HybridError::NoExperts))
    }
}
