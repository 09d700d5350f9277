//! Whether a loader reads a model's layouts, each quantised weight, and the weights that it fuses.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::names;

use super::objection::{Candidate, Judge, Objection, shown};
use super::profile::Builds;
use super::verdict::{Cause, Obstacle, PLAIN, Storage, none_of, obstacle};
use crate::conventions::{comfy, modelopt};
use crate::layout::Purpose;
use crate::modules::is_representative;
use crate::weight::{Quantized, Weight};
use crate::{architecture, df11};

impl Judge<'_> {
    /// Returns the keys of the model's layouts.
    pub(super) fn check_layouts(&self, storage: &Storage) -> Result<Vec<&'static str>, Obstacle> {
        if let Some(refusal) = &self.profile.refusal {
            return Err(obstacle(Cause::Unrelated, refusal));
        }
        if matches!(self.profile.builds, Builds::Pretrained | Builds::Vllm) && self.diffusion.has_denoiser() {
            return Err(obstacle(Cause::Unrelated, "loads no diffusion model"));
        }
        let key = |(name, weight): (&String, &Weight)| {
            weight
                .quantized()
                .map(|weight| comfy::as_marked(self.model, name, weight).key())
                .or(weight.layout_name())
        };
        let mut layouts: BTreeSet<&str> = self.model.weights.iter().filter_map(key).collect();
        if storage.is_compressed {
            layouts.insert(df11::NAME);
        }
        if layouts.is_empty() {
            layouts.insert(PLAIN);
        }
        let layouts = Vec::from_iter(layouts);
        let unread: Vec<&str> = layouts.iter().copied().filter(|key| self.takes(key).is_none()).collect();
        if unread.is_empty() {
            return Ok(layouts);
        }
        let advice = match unread[..] {
            [PLAIN] if self.takes(df11::NAME).is_some() => Some("`compress` writes what it reads".into()),
            _ if unread.contains(&df11::NAME) => Some("run `ckptforge decompress` first".into()),
            _ if layouts.contains(&modelopt::NF3.key()) => None,
            _ => self.advise_format(),
        };
        let text = match unread[..] {
            [PLAIN] => "reads no model that is neither quantised nor compressed".into(),
            _ => format!("does not read {}", unread.join(" or ")),
        };
        Err(obstacle(Cause::Unrelated, text).advising(advice))
    }

    pub(super) fn check_weights(&self) -> Result<(), Obstacle> {
        let mut objected: BTreeMap<Objection, Vec<String>> = BTreeMap::new();
        for (name, weight) in self.quantized() {
            let layout = comfy::as_marked(self.model, name, weight);
            let candidate = Candidate { name, shape: weight.full_shape(), layout, scheme: weight.scheme };
            if let Some(objection) = self.objection(candidate) {
                objected.entry(objection).or_default().push(shown(name));
            }
        }
        if let Some((objection, names)) = objected.pop_last() {
            let unstack = self
                .drops_scales()
                .then(|| format!("`--loader {}` gives each expert its own tensors", self.loader));
            let advice = unstack.or_else(|| self.advise_leaving(&objection)).or_else(|| self.advise_format());
            // An objection to every weight is one to the model, and a list would add nothing.
            let names = if names.len() == self.quantized().count() { Vec::new() } else { names::fold(names) };
            return Err(Obstacle { names, advice, ..Obstacle::new(objection.text) });
        }
        if matches!(self.profile.builds, Builds::Pretrained | Builds::Vllm) {
            let advice = "give whole layers to --include and --exclude".to_owned();
            none_of(
                self.mixed_experts(),
                "takes all of a layer's experts in one format, and these are mixed",
            )
            .map_err(|found| found.advising(advice))?;
        }
        if self.profile.builds == Builds::Vllm {
            let advice = "quantise them in one stage".to_owned();
            none_of(
                self.split_siblings(),
                "makes one matrix of modules that differ in format or global scale",
            )
            .map_err(|found| found.advising(advice))?;
        }
        Ok(())
    }

    /// The modules of routed experts that hold weights in several formats.
    fn mixed_experts(&self) -> Vec<&str> {
        let mut formats: BTreeMap<&str, BTreeSet<_>> = BTreeMap::new();
        for (name, weight) in self.model.weights.iter().filter(|(_, weight)| weight.shape().len() > 1) {
            if let Some(at) = name.find(".experts.").filter(|_| !name.ends_with("bias")) {
                formats.entry(&name[..at + ".experts".len()]).or_default().insert(weight.layout_name());
            }
        }
        formats.into_iter().filter(|(_, formats)| formats.len() > 1).map(|(scope, _)| scope).collect()
    }

    /// The modules that vLLM fuses with one in another format, or with another global scale.
    pub fn split_siblings(&self) -> Vec<&str> {
        if self.model.quantized().next().is_none() {
            return Vec::new();
        }
        let mut groups: BTreeMap<String, Vec<(&String, Option<&Quantized>)>> = BTreeMap::new();
        for (name, weight) in self
            .model
            .weights
            .iter()
            .filter(|(name, weight)| weight.shape().len() == 2 && is_representative(name))
        {
            if let Some(fused) = names::module_of_weight(name).and_then(|_| self.modules.fused(name)) {
                let quantized = weight.quantized().filter(|weight| !self.decodes(name, weight.layout));
                groups.entry(fused.group).or_default().push((name, quantized));
            }
        }
        let format =
            |weight: &Quantized| (weight.layout.name, weight.scheme.element, weight.codes().spec.dtype);
        // Stored scales must be read to be compared, so one group of each kind stands for the others.
        let mut compared = BTreeSet::new();
        let mut split = Vec::new();
        for (group, members) in groups {
            let first = members[0].1;
            let scales: Vec<_> =
                members.iter().filter_map(|(_, weight)| (*weight)?.piece(Purpose::GlobalScale)).collect();
            let differs_in_format = members.iter().any(|(_, weight)| weight.map(format) != first.map(format));
            let is_first_of_kind = scales.len() > 1 && compared.insert(architecture::template(&group));
            if differs_in_format
                || (is_first_of_kind && !scales[1..].iter().all(|scale| scale.is_known_to_equal(scales[0])))
            {
                split.extend(members.iter().map(|(name, _)| names::module_of(name)));
            }
        }
        split
    }
}
