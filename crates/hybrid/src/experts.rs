//! The routed experts of a model, layer by layer.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::{Checkpoint, Error, Result, roles};

use crate::error::HybridError;

/// The names of the weights of each expert.
type ByNumber = BTreeMap<u32, Vec<String>>;

pub struct Layer {
    /// Its key in a bit map; `None` for an MTP layer, which is all kept and is in no map.
    pub number: Option<u32>,
    /// The names of each expert's three weights.
    pub experts: Vec<Vec<String>>,
}

/// In the order of their numbers.
pub fn layers(checkpoint: &Checkpoint) -> Result<Vec<Layer>> {
    let mut found: BTreeMap<(Option<u32>, &str), ByNumber> = BTreeMap::new();
    for (name, _) in checkpoint.tensors.iter().filter(|(_, tensor)| tensor.spec.shape.len() == 2) {
        if let Some(expert) = name.strip_suffix(".weight").and_then(roles::expert) {
            found
                .entry((expert.layer, expert.scope))
                .or_default()
                .entry(expert.number)
                .or_default()
                .push(name.clone());
        }
    }
    let scopes: Vec<_> = found.keys().copied().collect();
    if let Some(pair) = scopes.windows(2).find(|pair| pair[0].0.is_some() && pair[0].0 == pair[1].0) {
        return Err(Error::rejected(HybridError::TwoStacksOfLayers(pair[0].1.into(), pair[1].1.into())));
    }
    let config = &checkpoint.config;
    let depth = config
        .get("num_hidden_layers")
        .or_else(|| config.get("text_config")?.get("num_hidden_layers"))
        .and_then(|depth| depth.as_u64());
    let marked: BTreeSet<u32> = checkpoint
        .tensors
        .keys()
        .filter(|name| roles::marks_mtp(name))
        .filter_map(|name| roles::layer_of(name))
        .collect();
    let is_main =
        |number: &u32| !marked.contains(number) && depth.is_none_or(|depth| u64::from(*number) < depth);

    let layer = |((number, scope), experts): ((Option<u32>, &str), ByNumber)| {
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
