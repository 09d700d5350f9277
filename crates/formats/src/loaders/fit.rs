//! Which weights to leave plain so that a loader opens the rest, and which format suits it.

use std::collections::{BTreeMap, HashMap};

use super::objection::{Candidate, Judge};
use super::profile::{Builds, Takes};
use crate::conventions;
use crate::layout::Layout;
use crate::stacks::{self, Stack};

/// The shapes of weights by their names. Of routed experts, only the first need be there.
pub type Weights<'a> = BTreeMap<&'a str, &'a [usize]>;

/// What a loader makes of some weights in one layout.
#[derive(Default)]
pub struct Fit<'a> {
    /// The weights that it cannot take, each with the reason. Experts are among them only if no format would do.
    pub rejected: BTreeMap<&'a str, String>,
    /// The experts among those.
    pub experts: Vec<&'a str>,
    /// Whether it takes this layout for the experts, if it takes any, and for most of the rest.
    pub is_good: bool,
    /// Whether the rejected weights are at most half of those that are not experts.
    pub costs_little: bool,
}

impl Judge<'_> {
    /// `left` has the weights that stay plain in any case, and so keep their fused siblings plain.
    pub fn fit<'w>(&self, chosen: &Weights<'w>, left: &[&str], layout: &'static Layout) -> Fit<'w> {
        let mut fit = Fit::default();
        if self.takes(layout.key()).is_none() {
            return fit;
        }
        let mut takes_experts = true;
        let mut dense = Weights::new();
        let mut in_every_format = Vec::new();
        for (&name, &shape) in chosen {
            let mut weight = Candidate { name, shape, layout, scheme: layout.scheme };
            let first_part = match stacks::stack(name, shape, &self.model.config) {
                Some(Stack::Divisible(division)) => division.weights(0).next().zip(division.shape(shape)),
                _ => None,
            };
            if let Some((name, shape)) = &first_part {
                weight = Candidate { name, shape, ..weight };
            }
            match self.objection(weight) {
                Some(objection) if weight.is_expert() && !objection.in_every_format => takes_experts = false,
                Some(objection) => {
                    fit.rejected.insert(name, format!("{} {}", self.profile.title, objection.text));
                    if weight.is_expert() {
                        fit.experts.push(name);
                    } else if objection.in_every_format {
                        in_every_format.push(name);
                    }
                }
                None => {}
            }
            if !weight.is_expert() {
                dense.insert(name, shape);
            }
        }
        if self.profile.builds == Builds::Vllm {
            self.reject_siblings(&dense, left, &mut fit.rejected);
        }

        let values = |shape: &[usize]| shape.iter().map(|side| *side as f64).product::<f64>();
        let sum = |names: &mut dyn Iterator<Item = &&str>| {
            names.filter_map(|name| dense.get(name)).map(|shape| values(shape)).sum::<f64>()
        };
        let all = sum(&mut dense.keys());
        let lost = sum(&mut fit.rejected.keys());
        let never = sum(&mut in_every_format.iter());
        fit.costs_little = lost <= all / 2.0;
        // What no format could hold does not count against this one.
        let is_anything_left = fit.rejected.len() < chosen.len();
        fit.is_good = takes_experts && is_anything_left && lost - never <= (all - never) / 2.0;
        fit
    }

    /// The parts of a fused matrix have one format, so one that stays plain keeps the others plain.
    fn reject_siblings<'w>(
        &self,
        chosen: &Weights<'w>,
        left: &[&str],
        rejected: &mut BTreeMap<&'w str, String>,
    ) {
        let reason = format!("{} fuses these with a module that stays plain", self.profile.title);
        let group = |name: &str| Some(self.modules.fused(name)?.group);
        let mut plain: HashMap<String, String> = HashMap::new();
        plain.extend(left.iter().filter_map(|name| Some((group(name)?, reason.clone()))));
        plain.extend(rejected.iter().filter_map(|(name, why)| Some((group(name)?, why.clone()))));
        if plain.is_empty() {
            return;
        }
        for name in chosen.keys() {
            if let Some(why) = group(name).and_then(|group| plain.get(&group)) {
                rejected.insert(name, why.clone());
            }
        }
    }

    /// The loader's first layout that suits `chosen`, among those that `is_wanted` admits.
    pub fn best(&self, chosen: &Weights, is_wanted: impl Fn(&Takes) -> bool) -> Option<&'static Takes> {
        let has_interleaved = stacks::has_interleaved(chosen, &self.model.config);
        let mut written =
            self.profile.layouts.iter().filter(|(_, takes)| takes.format.is_some() && is_wanted(takes));
        let suits = |key: &str| match conventions::layout_by_key(key) {
            Some(layout) if *layout == conventions::gpt_oss::MXFP4 => has_interleaved,
            Some(layout) => self.fit(chosen, &[], layout).is_good,
            None => false,
        };
        written.find(|(key, _)| suits(key)).map(|(_, takes)| takes)
    }
}
