//! Whether a loader knows a model's names, and the key map that gives a bare class of transformers its own.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::names;
use serde_json::{Value, json};

use super::objection::Judge;
use super::profile::Builds;
use crate::architecture::renames::Operation;
use crate::architecture::{self, Architecture};
use crate::conventions::{compressed_tensors, deepseek};
use crate::modules::{is_representative, known_role};
use crate::roles::{self, Role};
use crate::stacks::{self, Stack};
use crate::weight::Quantized;

const EXPERT: &str = "{expert}";

/// Tensors of the file, and the tensors that the class has in their place.
#[derive(Default, PartialEq)]
struct Change {
    /// By their order in the whole. In an expert's names, [`EXPERT`] stands for its number.
    from: BTreeMap<usize, String>,
    to: Vec<String>,
    is_stacked: bool,
    /// Whether the class, or else the file, has the transposed stack.
    transposed: Option<Side>,
    /// Whether no key map can do it.
    is_beyond_maps: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    File,
    Class,
}

impl Judge<'_> {
    fn loaded(&self) -> impl Iterator<Item = (&String, &[usize])> {
        let weights = self
            .model
            .weights
            .iter()
            .filter(|(name, _)| is_representative(name) && !self.modules.is_mtp(name));
        weights.map(|(name, weight)| (name, weight.shape()))
    }

    /// The parameters of transformers' class that the model fills and the class needs, as far as the facts tell.
    pub fn parameters(&self) -> BTreeSet<String> {
        let Some(architecture) = self.architecture() else { return BTreeSet::new() };
        let mut parameters = BTreeSet::new();
        for (name, shape) in self.loaded() {
            let located = architecture.locate(name);
            let is_needed = match (shape.len(), known_role(&located)) {
                (_, Some(Role::Head)) => !self.model.ties_its_head(),
                (0 | 1, _) => located.name.ends_with(".weight") || located.name.ends_with("bias"),
                (_, role) => role.is_some(),
            };
            if is_needed {
                parameters.insert(located.name);
            }
        }
        parameters
    }

    /// The matrices that the architecture's facts do not have, and how many they do have. `more` has those in DF11 groups.
    pub(super) fn strangers<'s>(&'s self, more: &'s [String]) -> (Vec<&'s String>, usize) {
        let mut strangers = Vec::new();
        let mut known = 0;
        let matrices = self.loaded().filter(|(_, shape)| shape.len() == 2).map(|(name, _)| name);
        let compressed = more.iter().filter(|name| is_representative(name) && !self.modules.is_mtp(name));
        for name in matrices.chain(compressed).filter(|name| name.ends_with(".weight")) {
            match self.modules.locate(name) {
                Some(located) if known_role(&located).is_some() => known += 1,
                _ if roles::expert(name).is_some() => {}
                _ => strangers.push(name),
            }
        }
        (strangers, known)
    }

    /// The weights that the loader does not find under these names. `more` has those in DF11 groups.
    pub fn misnamed(&self, more: &[String]) -> Vec<String> {
        let Some(architecture) = self.architecture().filter(|_| self.profile.builds_models()) else {
            return Vec::new();
        };
        let (strangers, known) = self.strangers(more);
        let has_linears = !architecture.entry.linears.is_empty();
        let is_foreign = has_linears && more.is_empty() && strangers.len() > 4 * known;
        let found: Vec<&String> = match self.profile.builds {
            _ if is_foreign => strangers,
            Builds::Bare => {
                let changes = self.changes(architecture, more).into_iter();
                let changed = changes.filter_map(|change| change.from.into_values().next());
                let doubled = self.aliases(more).into_iter().filter(|alias| alias.twin.is_some());
                let doubled = doubled.map(|alias| alias.stored.clone());
                return changed.map(|name| name.replace(EXPERT, "0")).chain(doubled).collect();
            }
            Builds::Vllm => self
                .loaded()
                .filter(|(name, shape)| self.is_unread_by_vllm(name, shape))
                .map(|(name, _)| name)
                .collect(),
            _ => self
                .loaded()
                .filter(|(name, shape)| self.is_unread_plain(architecture, name, shape))
                .map(|(name, _)| name)
                .collect(),
        };
        found.into_iter().cloned().collect()
    }

    /// Whether a rename might remove an obstacle. Besides giving names, one may take stacks apart, and make a
    /// config.json from the config of the model's own code.
    pub fn needs_rename(&self) -> bool {
        let is_pretrained = self.profile.builds == Builds::Pretrained;
        let lacks_config = architecture::model_type(&self.model.config).is_none();
        self.has_other_names()
            || !self.misnamed(&[]).is_empty()
            || (is_pretrained && (lacks_config || self.drops_scales()))
    }

    /// Whether the model has quantised stacks whose scales transformers would drop.
    pub(super) fn drops_scales(&self) -> bool {
        let is_stack =
            |weight: &Quantized| weight.shape.len() > 2 && deepseek::twins_of(weight.layout).is_some();
        self.profile.builds == Builds::Pretrained
            && self.model.quantized().any(|(_, weight)| is_stack(weight))
    }

    fn is_unread_by_vllm(&self, name: &str, shape: &[usize]) -> bool {
        let entry = self.architecture().and_then(Architecture::with_experts);
        let is_unread_expert = |expert: roles::Expert| {
            let (Some(entry), Some(module)) = (entry, names::module_of_weight(expert.rest)) else {
                return false;
            };
            let spellings = &entry.vllm.expert_names;
            let dialect = entry.experts.split_dialect.as_ref().or(entry.experts.dialect.as_ref());
            let is_elsewhere = dialect.is_some_and(|dialect| !roles::is_scope_of(dialect, expert.scope));
            is_elsewhere
                || (!spellings.is_empty() && !spellings.iter().flatten().any(|known| known == module))
        };
        let is_upright = matches!(stacks::stack(name, shape, &self.model.config), Some(Stack::Divisible(division)) if !division.is_transposed);
        self.modules.is_unread_by_vllm(name)
            || roles::expert(name).is_some_and(is_unread_expert)
            || (is_upright && entry.is_some_and(|entry| entry.experts.transposed))
    }

    /// Whether transformers holds a plain weight in another arrangement, and has no rule that leads there.
    fn is_unread_plain(&self, architecture: &Architecture, name: &str, shape: &[usize]) -> bool {
        if self.model.tensor(name).is_none() || shape.len() < 2 {
            return false;
        }
        if self.model.quant_method().is_some_and(|method| self.unstacks_for(method)) {
            return stacks::stack(name, shape, &self.model.config).is_some();
        }
        let is_expert =
            shape.len() == 2 && architecture.with_experts().is_some() && roles::expert(name).is_some();
        let takes_packed = compressed_tensors::takes_experts_for_packed(self.model);
        if !is_expert && !takes_packed {
            return false;
        }
        // Under a packed scheme, its rules that stack or join look only for packed codes.
        let located = architecture.locate(name);
        (is_expert && known_role(&located).is_none())
            || (takes_packed && located.is_joined() && name.ends_with(".weight"))
    }

    /// What stands between the file's tensors and those of the class.
    fn changes(&self, architecture: &Architecture, more: &[String]) -> Vec<Change> {
        let is_prefixed = |name: &String| architecture.in_base(name) != name;
        let has_prefix = architecture.class.prefix.is_some() && self.model.weights.keys().any(is_prefixed);
        let aliases = self.aliases(more);
        let more = more.iter().map(|name| (name, &[][..]));
        let mut changes: BTreeMap<String, Change> = BTreeMap::new();
        for (name, shape) in self.loaded().chain(more) {
            let change = match aliases.iter().find(|alias| alias.stored == name) {
                Some(alias) if alias.twin.is_some() => None,
                Some(alias) => Some((0, Change { to: vec![alias.listed.clone()], ..Change::default() })),
                None => self.change(architecture, name, shape, has_prefix),
            };
            let Some((part, mut change)) = change else { continue };
            // `from_pretrained` makes every other change itself.
            if self.profile.builds == Builds::Pretrained && !self.is_unread_plain(architecture, name, shape) {
                continue;
            }
            let from = match roles::expert(name) {
                Some(expert) => format!("{}.experts.{EXPERT}.{}", expert.scope, expert.rest),
                None => name.clone(),
            };
            if from != *name {
                change.to[0] = change.to[0].replace(".experts.0.", &format!(".experts.{EXPERT}."));
            }
            changes.entry(change.to[0].clone()).or_insert(change).from.insert(part, from);
        }
        changes.into_values().collect()
    }

    /// The change that the tensor `name` takes part in, without its sources, and its place among those.
    fn change(
        &self,
        architecture: &Architecture,
        name: &str,
        shape: &[usize],
        has_prefix: bool,
    ) -> Option<(usize, Change)> {
        let located = architecture.locate(name);
        let Some(conversion) = located.conversion else {
            let stacked = roles::expert(name).filter(|_| shape.len() == 2 && known_role(&located).is_none());
            if let Some((stack, part)) = stacked.and_then(|expert| roles::stack_of(&expert))
                && let Some(entry) = architecture.with_experts()
            {
                let stack = architecture.locate(&stack);
                let is_transposed = entry.experts.transposed && stack.conversion.is_none();
                let transposed = is_transposed.then_some(Side::Class);
                // The rule that is made here would put gate before up, and not in turns with it.
                let is_beyond_maps = entry.experts.interleaved;
                return Some((
                    part,
                    Change {
                        to: vec![stack.name],
                        is_stacked: true,
                        transposed,
                        is_beyond_maps,
                        ..Change::default()
                    },
                ));
            }
            // Beside names that have the base model's prefix, one without it belongs to no module of the class.
            let is_moved = located.name != name && (located.is_renamed || !has_prefix);
            return is_moved.then(|| (0, Change { to: vec![located.name], ..Change::default() }));
        };
        let mut change = Change { to: conversion.names, ..Change::default() };
        match conversion.operation {
            Operation::Stack => change.is_stacked = true,
            Operation::Join | Operation::Split => {}
            Operation::Other => change.is_beyond_maps = true,
            Operation::TransposeStack => match stacks::stack(name, shape, &self.model.config) {
                Some(Stack::Divisible(division)) if division.is_transposed => {
                    change.is_stacked = true;
                    change.transposed = Some(Side::File);
                }
                _ if change.to[0] == name => return None,
                _ => {}
            },
        }
        Some((conversion.part, change))
    }

    /// The options of the renames that may give the loader its names, in the order in which to try them.
    pub fn renames(&self) -> Vec<Value> {
        let Some(architecture) = self.architecture() else { return self.profile.renames.clone() };
        let mut renames = Vec::new();
        let is_vllm = self.profile.builds == Builds::Vllm;
        if is_vllm {
            renames.extend(architecture.entry.vllm.rename.clone());
        }
        if let Some(entry) = architecture.with_experts().filter(|_| self.profile.builds != Builds::Bare) {
            let has_quantized = self.model.quantized().any(|(name, _)| roles::expert(name).is_some());
            let split = entry.experts.split_dialect.iter().filter(|_| has_quantized);
            let to_dialect = |dialect| json!({"map": "experts", "to": dialect, "unmapped": "keep"});
            // transformers drops the scales of a stack, so for it quantised experts stay as they are.
            let dialects = split.chain(&entry.experts.dialect).filter(|_| is_vllm || !has_quantized);
            renames.extend(dialects.map(to_dialect));
        }
        if !is_vllm {
            renames.extend(self.to_names_of_class(architecture));
        }
        renames.extend(self.profile.renames.clone());
        let copies: Vec<String> =
            self.copies().iter().map(|name| format!("re:^{}$", fancy_regex::escape(name))).collect();
        if !copies.is_empty() {
            renames.insert(0, json!({}));
            for rename in &mut renames {
                rename["drop"] = json!(copies);
            }
        }
        renames
    }

    /// A rename by a key map that is made for this model. The recipe's record then holds all that it does.
    fn to_names_of_class(&self, architecture: &Architecture) -> Option<Value> {
        let changes = self.changes(architecture, &[]);
        if changes.is_empty() || changes.iter().any(|change| change.is_beyond_maps) {
            return None;
        }
        // One rule serves all layers, unless the numbers decide the name, as in `mlp.0` and `mlp.2`.
        let mut alike: BTreeMap<String, Vec<&Change>> = BTreeMap::new();
        for change in &changes {
            alike
                .entry(architecture::template(change.from.values().next()?).replace(EXPERT, "*"))
                .or_default()
                .push(change);
        }
        let mut counts: BTreeMap<String, usize> = BTreeMap::new();
        for (name, _) in self.model.weights.iter().filter(|(name, _)| is_representative(name)) {
            *counts.entry(architecture::template(name)).or_default() += 1;
        }
        let mut rules = Vec::new();
        for (template, changes) in alike {
            let general = rule(changes[0], true);
            let is_alike = |change: &&Change| keeps_numbers(change) && rule(change, true) == general;
            if counts.get(&template) == Some(&changes.len()) && changes.iter().all(is_alike) {
                rules.push(general);
            } else {
                rules.extend(changes.iter().map(|change| rule(change, false)));
            }
        }
        let map = json!({"dialect": {"file": {}, "class": {}}, "group": [{"rules": rules}]});
        Some(json!({"map": map, "from": "file", "to": "class", "unmapped": "keep"}))
    }
}

fn keeps_numbers(change: &Change) -> bool {
    let numbers = |name: &String| name.split('.').filter_map(names::number).collect::<Vec<_>>();
    change.from.values().chain(&change.to).all(|name| numbers(name) == numbers(&change.to[0]))
}

/// The rule of a key map that makes `change`, or with `for_any_numbers` the same change in every layer.
fn rule(change: &Change, for_any_numbers: bool) -> Value {
    let spell = |name: &String| {
        let mut count = 0;
        let segments = name.split('.').map(|segment| match names::number(segment) {
            Some(_) if for_any_numbers => {
                count += 1;
                format!("{{n{count}}}")
            }
            _ => segment.into(),
        });
        segments.collect::<Vec<_>>().join(".")
    };
    let cell = |names: Vec<String>, side: Side| match change.transposed == Some(side) {
        true => json!({"name": names, "transpose": true}),
        false => json!(names),
    };
    let mut rule = json!({
        "file": cell(change.from.values().map(spell).collect(), Side::File),
        "class": cell(change.to.iter().map(spell).collect(), Side::Class),
    });
    if change.is_stacked {
        rule["stack"] = "expert".into();
    }
    rule
}
