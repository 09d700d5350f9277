//! Whether a model's config tells a loader enough, and in words that the loader acts on.

use std::cell::LazyCell;
use std::collections::{BTreeSet, HashSet};

use ckptforge_engine::{Dtype, RegexBudget, names};
use fancy_regex::Regex;
use serde_json::Value;

use super::objection::Judge;
use super::profile::{Builds, DtypeRule};
use crate::block::{EXCLUSION_KEYS, Object};
use crate::config;
use crate::conventions::compressed_tensors;
use crate::layout::Layout;
use crate::modules::{is_representative, known_role};
use crate::roles::Role;
use crate::stacks;
use crate::unquantized::{self, Matching};

/// A list of modules as compressed-tensors reads it: whole names, and after `re:` regexes for a name's start.
struct List<'a> {
    names: HashSet<&'a str>,
    regexes: Vec<Regex>,
}

impl<'a> List<'a> {
    /// Returns `None` if a regex cannot be used, since then nothing can be said of the list.
    fn new(lists: impl Iterator<Item = &'a Value>) -> Option<List<'a>> {
        let mut list = List { names: HashSet::new(), regexes: Vec::new() };
        let mut budget = RegexBudget::default();
        for entry in lists.filter_map(Value::as_array).flatten().filter_map(Value::as_str) {
            match entry.strip_prefix("re:") {
                Some(regex) => list.regexes.push(budget.compile(&format!("^(?:{regex})")).ok()?),
                None => {
                    list.names.insert(entry);
                }
            }
        }
        const MOST_REGEXES: usize = 256;
        (list.regexes.len() <= MOST_REGEXES).then_some(list)
    }

    fn has(&self, module: &str) -> bool {
        self.names.contains(module) || self.regexes.iter().any(|regex| regex.is_match(module).unwrap_or(true))
    }
}

/// The two lists of a block.
struct Lists<'a> {
    ignore: List<'a>,
    targets: List<'a>,
}

impl<'a> Lists<'a> {
    fn of(block: &'a Object) -> Option<Lists<'a>> {
        let groups = block
            .get("config_groups")
            .and_then(Value::as_object)
            .into_iter()
            .flat_map(|groups| groups.values());
        Some(Lists {
            ignore: List::new(EXCLUSION_KEYS.iter().filter_map(|key| block.get(*key)))?,
            targets: List::new(groups.map(|group| &group["targets"]))?,
        })
    }

    /// Whether transformers gives a Linear of this name a quantised weight.
    fn quantizes(&self, module: &str) -> bool {
        !self.ignore.has(module) && (self.targets.names.contains("Linear") || self.targets.has(module))
    }
}

impl Judge<'_> {
    /// Whether the loader builds its model from the config, and this config says enough for that.
    pub fn can_build(&self) -> bool {
        self.profile.builds_models()
            && self.model.config.get("model_type").is_some()
            && self.missing_sizes().is_empty()
    }

    /// Whether the default selection should suit this loader, though the user has not named it.
    pub fn is_likely(&self, layout: &Layout) -> bool {
        let is_for_model = match &self.profile.config_key {
            Some(key) => self.model.config.get(key).is_some(),
            None => self.profile.diffusion.is_some(),
        };
        self.can_build() || (is_for_model && self.takes(layout.key()).is_some())
    }

    /// Whether the loader's config block names the plain layers by the last segment of their names.
    pub fn lists_last_segments(&self) -> bool {
        self.profile.diffusion.as_ref().is_some_and(|takes| takes.by_last_segment)
    }

    /// The keys that the config lacks, and without which the loader builds no model, or another.
    pub(super) fn missing_keys(&self) -> Vec<&str> {
        let config = &self.model.config.values;
        let is_missing = |key: &&String| {
            config.get(*key).is_none_or(Value::is_null)
                && !config.values().any(|part| part.get(key).is_some())
        };
        let in_vllm = self.modules.in_vllm.iter().filter(|_| self.profile.builds == Builds::Vllm);
        let mut keys = self.missing_sizes();
        keys.extend(in_vllm.flat_map(|class| &class.needs_keys).filter(is_missing).map(String::as_str));
        keys
    }

    /// The sizes that the config does not state, and whose defaults do not fit the tensors.
    fn missing_sizes(&self) -> Vec<&str> {
        let Some(architecture) = self.architecture() else { return Vec::new() };
        let all = LazyCell::new(|| {
            Vec::from_iter(self.model.weights.iter().filter(|(name, _)| is_representative(name)))
        });
        let weights = || all.iter();
        let has_side = |side: usize| weights().any(|(_, weight)| weight.shape().contains(&side));
        let has_layer = |layer: u32| {
            let first_number = |name: &String| name.split('.').find_map(names::number);
            weights().any(|(name, _)| first_number(name) == Some(layer))
        };
        let mut missing = Vec::new();
        for size in &architecture.entry.sizes {
            let part = size.part.as_ref().and_then(|part| self.model.config.get(part));
            // Older configs of multimodal models have the text model's sizes at their top.
            let is_stated =
                |key: &String| self.model.config.get(key).or(part.and_then(|part| part.get(key))).is_some();
            let is_of_other_type =
                size.part.as_ref().and_then(|key| architecture.entry.parts.get(key)).is_some_and(|usual| {
                    part.and_then(|part| part.get("model_type"))
                        .is_some_and(|chosen| *chosen != usual.model_type)
                });
            let fits = || {
                size.side.is_none_or(has_side)
                    && size.depth.is_none_or(|depth| has_layer(depth.saturating_sub(1)))
            };
            if !size.keys.iter().any(is_stated) && !is_of_other_type && !fits() {
                missing.push(size.keys[0].as_str());
            }
        }
        missing
    }

    /// The dtype that the config must state for the loader to run the model's layouts, if it states another.
    pub fn needed_dtype(&self) -> Option<Dtype> {
        if !self.can_build() {
            return None;
        }
        let stated = config::stated_dtype(&self.model.config);
        let of_weights = || {
            let mut dtypes = self.model.plain().map(|(_, tensor)| tensor.spec.dtype);
            dtypes.find(|dtype| config::dtype_name(*dtype).is_some())
        };
        let mut weights = self.model.quantized().filter(|(name, _)| is_representative(name));
        weights.find_map(|(_, weight)| match self.takes(weight.layout.key())?.dtype? {
            DtypeRule::Bfloat16 => (stated.or_else(of_weights) != Some(Dtype::BF16)).then_some(Dtype::BF16),
            DtypeRule::Any => stated.is_none().then(|| of_weights().unwrap_or(Dtype::BF16)),
            DtypeRule::OfScales => {
                Some(weight.scales().spec.dtype).filter(|scales| stated.unwrap_or(Dtype::F32) != *scales)
            }
        })
    }

    /// The modules whose format the block misstates, under the names that the loader has for them.
    pub(super) fn misdeclared(&self) -> Vec<String> {
        let Some(block) = self.model.declarations.blocks.first() else { return Vec::new() };
        let Some(lists) = Lists::of(&block.object) else { return Vec::new() };
        let is_whole = self.model.quant_method() == Some(compressed_tensors::NAME);
        match self.profile.builds {
            Builds::Pretrained if is_whole => self.misdeclared_in_transformers(&lists),
            Builds::Vllm => self.misdeclared_in_vllm(&lists, is_whole),
            _ => Vec::new(),
        }
    }

    fn misdeclared_in_transformers(&self, lists: &Lists) -> Vec<String> {
        let Some(architecture) = self.architecture() else { return Vec::new() };
        let mut wrong = Vec::new();
        let mut absent_heads: BTreeSet<&str> = architecture.class.tied.keys().map(String::as_str).collect();
        for (name, weight) in &self.model.weights {
            if weight.shape().len() != 2 || !is_representative(name) || self.modules.is_mtp(name) {
                continue;
            }
            let located = architecture.locate(name);
            if matches!(known_role(&located), Some(Role::Linear | Role::Head))
                && located.name.ends_with(".weight")
            {
                for module in located.modules() {
                    absent_heads.remove(module);
                    if lists.quantizes(module) == weight.plain().is_some() {
                        wrong.push(module.to_owned());
                    }
                }
            }
        }
        wrong.extend(absent_heads.into_iter().filter(|head| lists.quantizes(head)).map(Into::into));
        wrong
    }

    fn misdeclared_in_vllm(&self, lists: &Lists, is_whole: bool) -> Vec<String> {
        // vLLM renames a pattern along with the weights, so only a list of plain names can be judged here.
        let has_patterns =
            !lists.ignore.regexes.is_empty() || lists.ignore.names.iter().any(|name| name.contains('*'));
        let takes_every_linear = !is_whole || lists.targets.names.contains("Linear");
        let matching = if is_whole { Matching::Whole } else { Matching::Partial };
        let mut wrong = Vec::new();
        for (name, weight) in self.model.weights.iter().filter(|(name, _)| is_representative(name)) {
            let shape = weight.shape();
            let module = names::module_of(name);
            if weight.plain().is_none() {
                if is_whole
                    && shape.len() == 2
                    && self.modules.role(name, shape) == Role::Head
                    && !lists.targets.has(module)
                {
                    wrong.push(module.to_owned());
                }
            } else if takes_every_linear && !has_patterns {
                let needed = match stacks::stack(name, shape, &self.model.config) {
                    Some(stack) => unquantized::names_of_stack(self.modules, name, &stack, matching),
                    None if shape.len() == 2 && !name.contains(".experts.") => {
                        unquantized::names_in_vllm(self.modules, name)
                    }
                    None => Vec::new(),
                };
                wrong.extend(needed.into_iter().filter(|name| !lists.ignore.has(name)));
            }
        }
        wrong
    }
}
