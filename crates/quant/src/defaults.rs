//! What the default selection leaves alone, where the user has named nothing to quantise.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_formats::conventions::comfy;
use ckptforge_formats::conventions::quanto::in_diffusers::last_segment;
use ckptforge_formats::diffusion::{Diffusion, is_denoiser};
use ckptforge_formats::encode::Encoding;
use ckptforge_formats::loaders::{Judge, Loader, Weights};
use ckptforge_formats::roles::Role;
use ckptforge_formats::{Model, Modules, is_representative, representative, roles, stacks};

pub(crate) const OTHER_COMPONENT: &str = "in another component";
const OUTSIDE_BLOCKS: &str = "outside the numbered blocks";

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
    shapes.filter(is_weight).filter(|(name, _)| is_representative(name)).collect()
}

impl Left {
    /// `excluded` has the weights that the user's patterns leave out.
    pub fn new(model: &Model, encoding: Encoding, excluded: &BTreeSet<&str>) -> Left {
        let modules = Modules::of(&model.config);
        let mut chosen = weights(model);
        let diffusion = Diffusion::of(model);
        let mut left = Left::by_component(&chosen, model);
        chosen.retain(|name, _| !left.0.contains_key(*name));
        left.add_by_role(&chosen, &modules, encoding);
        let is_for_denoisers = encoding.layout.convention == comfy::NAME && !modules.has_facts();
        left.add_unless_all(&chosen, OUTSIDE_BLOCKS, |name, _| {
            diffusion.is_outside_blocks(name, is_for_denoisers)
        });
        for name in chosen.keys().filter(|name| diffusion.is_bare(name)) {
            left.0.insert(name.to_string(), "a bare parameter, and no Linear".into());
        }
        chosen.retain(|name, _| !left.0.contains_key(*name) && !excluded.contains(name));
        chosen.retain(|name, _| model.tensor(name).is_some());

        for loader in Loader::all().filter(|loader| model.loader.is_none_or(|named| named == *loader)) {
            let is_named = model.loader.is_some();
            let judge = Judge::new(loader, model, &modules);
            // Nothing is given up for a loader that could not build the model in any case.
            if !is_named && !judge.is_likely(encoding.layout) {
                continue;
            }
            if judge.lists_last_segments() {
                let taken_back = left.take_back_namesakes(&chosen);
                let is_free = |name: &&str| taken_back.contains(*name) && !excluded.contains(name);
                chosen.extend(weights(model).into_iter().filter(|(name, _)| is_free(name)));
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
            if is_named && judge.lists_last_segments() {
                left.add_namesakes(&chosen, &diffusion);
            }
        }
        left
    }

    /// Of an all-in-one file, only the denoiser is taken unless the user has named components.
    fn by_component(weights: &Weights, model: &Model) -> Left {
        let denoiser = model.components().into_iter().find(|component| is_denoiser(&component.name));
        let is_left = |name: &str| match &denoiser {
            Some(denoiser) if model.chosen.is_empty() => !name.starts_with(&denoiser.prefix),
            _ => model.is_in_other_component(name),
        };
        Left(
            weights
                .keys()
                .filter(|name| is_left(name))
                .map(|name| (name.to_string(), OTHER_COMPONENT.into()))
                .collect(),
        )
    }

    /// A list of last segments cannot keep a model's final `proj_out` plain and quantise those in its blocks. The few
    /// outside the blocks are quantised too, since leaving the others would cost far more.
    fn take_back_namesakes(&mut self, chosen: &Weights) -> BTreeSet<String> {
        let taken: BTreeSet<&str> = chosen.keys().map(|name| last_segment(name)).collect();
        let is_linear = |why: &str| [OUTSIDE_BLOCKS, Role::Head.name()].contains(&why);
        let namesakes =
            self.0.extract_if(.., |name, why| is_linear(why) && taken.contains(last_segment(name)));
        namesakes.map(|(name, _)| name).collect()
    }

    /// Leaves the weights that such a list cannot tell from one that must stay plain.
    fn add_namesakes(&mut self, chosen: &Weights, diffusion: &Diffusion) {
        let linears = self.0.keys().filter(|name| !diffusion.is_bare(name));
        let plain: BTreeSet<String> = linears.map(|name| last_segment(name).to_owned()).collect();
        self.add_unless_all(chosen, "named like a layer that stays plain", |name, _| {
            plain.contains(last_segment(name))
        });
    }

    fn add_by_role(&mut self, weights: &Weights, modules: &Modules, encoding: Encoding) {
        for (name, shape) in weights.iter().filter(|(_, shape)| shape.len() == 2) {
            self.0.extend(modules.reason_to_keep(name, shape).map(|why| (name.to_string(), why.into())));
        }
        self.add_unless_all(weights, "in a vision or audio tower", |name, _| modules.is_in_tower(name));
        self.add_unless_all(weights, "thinner than a block", |name, shape| {
            shape.len() == 2 && roles::expert(name).is_none() && is_thin(shape, encoding)
        });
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
