//! What the default selection leaves alone, where the user has named nothing to quantise.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_formats::encode::Encoding;
use ckptforge_formats::loaders::{Judge, Loader, Weights};
use ckptforge_formats::{Model, Modules, representative, roles, stacks};

/// The reason to leave each weight that is left. One expert stands for all of its layer.
#[derive(Default)]
pub struct Left(BTreeMap<String, String>);

/// Whether a side of a matrix is shorter than a block.
fn is_thin(shape: &[usize], encoding: Encoding) -> bool {
    encoding.layout.scheme.granularity.block().is_some_and(|block| shape[0] < block[0] || shape[1] < block[1])
}

/// The matrices and stacks of `model`, with one expert for each layer.
fn weights(model: &Model) -> Weights<'_> {
    let shapes = model.weights.iter().map(|(name, weight)| (name.as_str(), weight.shape()));
    let is_weight = |(name, shape): &(&str, &[usize])| {
        (shape.len() == 2 && name.ends_with(".weight")) || stacks::stack(name, shape, &model.config).is_some()
    };
    shapes.filter(is_weight).filter(|(name, _)| representative(name) == *name).collect()
}

impl Left {
    /// `excluded` has the weights that the user's patterns leave out.
    pub fn new(model: &Model, encoding: Encoding, excluded: &BTreeSet<&str>) -> Left {
        let modules = Modules::of(&model.config);
        let mut chosen = weights(model);
        let mut left = Left::by_role(&chosen, &modules, encoding);
        chosen.retain(|name, _| !left.0.contains_key(*name) && !excluded.contains(name));
        chosen.retain(|name, _| model.tensor(name).is_some());

        for loader in Loader::all().filter(|loader| model.loader.is_none_or(|named| named == *loader)) {
            let is_named = model.loader.is_some();
            let judge = Judge::new(loader, model, &modules);
            // Nothing is given up for a loader that could not build the model in any case.
            if !is_named && !judge.can_build() {
                continue;
            }
            // Without a loader, an exclusion is taken to the letter, and the result says whom that costs.
            let mut plain: Vec<&str> = left.0.keys().map(String::as_str).collect();
            if is_named {
                plain.extend(excluded);
            }
            let fit = judge.fit(&chosen, &plain, encoding.layout);
            // Experts are most of a model, so they stay plain only for a loader that the user has named.
            let is_worth_leaving =
                |name: &str| (is_named && fit.is_good) || (fit.costs_little && !fit.experts.contains(&name));
            for (name, why) in fit.rejected.iter().filter(|(name, _)| is_worth_leaving(name)) {
                chosen.remove(name);
                left.0.insert(name.to_string(), why.clone());
            }
        }
        left
    }

    fn by_role(weights: &Weights, modules: &Modules, encoding: Encoding) -> Left {
        let mut left = Left::default();
        for (name, shape) in weights.iter().filter(|(_, shape)| shape.len() == 2) {
            left.0.extend(modules.reason_to_keep(name, shape).map(|why| (name.to_string(), why.into())));
        }
        left.add_unless_all(weights, "in a vision or audio tower", |name, _| modules.is_in_tower(name));
        left.add_unless_all(weights, "thinner than a block", |name, shape| {
            shape.len() == 2 && roles::expert(name).is_none() && is_thin(shape, encoding)
        });
        left
    }

    /// A tower with nothing beside it is the model itself, and so are layers that are all thin.
    fn add_unless_all(&mut self, weights: &Weights, why: &str, is_left: impl Fn(&str, &[usize]) -> bool) {
        let remaining = weights.iter().filter(|(name, _)| !self.0.contains_key(**name));
        let (left, others): (Vec<_>, Vec<_>) = remaining.partition(|(name, shape)| is_left(name, shape));
        if !others.is_empty() {
            self.0.extend(left.into_iter().map(|(name, _)| (name.to_string(), why.into())));
        }
    }

    pub fn reason(&self, weight: &str) -> Option<&str> {
        self.0.get(representative(weight).as_ref()).map(String::as_str)
    }
}
