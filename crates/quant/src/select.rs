//! Which weights to quantise.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::{Input, Patterns, PlanContext, Result, names};
use ckptforge_formats::conventions::modelopt::tier::Tier;
use ckptforge_formats::conventions::quanto::{NONE, QuantoMap};
use ckptforge_formats::encode::Encoding;
use ckptforge_formats::roles::Role;
use ckptforge_formats::{Model, stacks};
use serde::Deserialize;

use crate::defaults::{Left, OTHER_COMPONENT};
use crate::encodings;
use crate::error::QuantError;
use crate::options::{Qtype, Quantize};
use crate::weights::Choice;

/// The modules that a map or tier lists, each with what it is to become.
type Listed = BTreeMap<String, Encoding>;

/// The set that patterns start from.
enum Start {
    /// What makers' releases quantise, where the user names nothing.
    Default(Left),
    /// Every Linear by the general rules, which `--include` narrows.
    Linears,
    Listed(Listed),
}

/// What a model offers: every weight by name, a tied head included, with its shape.
struct Candidates(BTreeMap<String, Vec<usize>>);

impl Candidates {
    fn modules(&self, wanted: impl Fn(&[usize]) -> bool) -> Vec<&str> {
        self.0
            .iter()
            .filter(|(_, shape)| wanted(shape))
            .filter_map(|(name, _)| names::module_of_weight(name))
            .collect()
    }
}

/// Why a weight is outside the set that patterns start from, or `None` if it is inside.
fn reason_to_skip<'a>(name: &str, shape: &[usize], start: &'a Start, model: &Model) -> Option<&'a str> {
    let module = names::module_of_weight(name);
    let is_stack = stacks::stack(name, shape, &model.config).is_some();
    let is_matrix = module.is_some() && shape.len() == 2;
    match (module, start) {
        (_, Start::Default(_) | Start::Linears) if !model.weights.contains_key(name) => {
            Some(Role::Head.name())
        }
        (_, Start::Default(left)) if is_stack || is_matrix => left.reason(name),
        (_, Start::Listed(listed))
            if (module.is_some() || is_stack) && listed.contains_key(module.unwrap_or(name)) =>
        {
            None
        }
        (_, Start::Linears) if is_stack => None,
        (_, Start::Listed(_)) if is_matrix => Some("not listed"),

        (Some(module), Start::Linears) if is_matrix => match Role::of(module, &model.config) {
            Role::Linear => None,
            role => Some(role.name()),
        },
        _ if shape.len() > 2 => Some("more than two dimensions"),
        _ => Some("no weight matrix"),
    }
}

pub fn select(
    options: &Quantize,
    encoding: Encoding,
    model: &Model,
    context: &mut PlanContext,
) -> Result<Vec<Choice>> {
    let include = Patterns::new(&options.include)?;
    let exclude = Patterns::new(&options.exclude)?;
    let mut candidates = Candidates(model.shapes());
    if let Some(head) = model.tied_head() {
        candidates.0.insert(head.weight, model.weights[head.embedding].shape().to_vec());
    }
    for (name, _) in candidates.0.extract_if(.., |name, _| model.is_in_other_component(name)) {
        context.left_alone(OTHER_COMPONENT, name);
    }
    let mut excluded = BTreeSet::new();
    for name in candidates.0.keys() {
        if exclude.matches(name)? {
            excluded.insert(name.as_str());
        }
    }
    let start = match (&options.map, &options.tier) {
        (Some(map), _) => Start::Listed(listed_by_map(map, &candidates, &exclude, context)?),
        (_, Some(tier)) => Start::Listed(listed_by_tier(tier, encoding, &candidates, model, context)?),
        _ if include.is_empty() => Start::Default(Left::new(model, encoding, &excluded)),
        _ => Start::Linears,
    };
    let listed = match &start {
        Start::Listed(listed) => Some(listed),
        _ => None,
    };
    let weights: Vec<_> = candidates
        .0
        .iter()
        .map(|(name, shape)| (name, shape, reason_to_skip(name, shape, &start, model)))
        .collect();

    // A pattern that matches inside the starting set narrows it. One that does not adds the weights it names.
    let mut narrowed = BTreeSet::new();
    let mut narrowing = BTreeSet::new();
    for (name, ..) in weights.iter().filter(|(.., reason)| reason.is_none() && !include.is_empty()) {
        for pattern in include.matching(name)? {
            narrowed.insert(*name);
            narrowing.insert(pattern);
        }
    }
    let mut added = BTreeSet::new();
    for (name, shape, reason) in &weights {
        let can_be_added = reason.is_some() && shape.len() >= 2 && name.ends_with(".weight");
        if can_be_added && include.matching(name)?.iter().any(|pattern| !narrowing.contains(pattern)) {
            added.insert(*name);
        }
    }
    let is_narrowed = !narrowed.is_empty() || (added.is_empty() && !include.is_empty());

    let mut choices = Vec::new();
    for (name, _, reason) in weights {
        let is_included = narrowed.contains(name) || added.contains(name);

        let why_not = match reason {
            Some(reason) if !is_included => reason,
            None if is_narrowed && !is_included => "not included",
            _ if excluded.contains(name.as_str()) => "excluded",
            _ => {
                let own = listed.and_then(|listed| listed.get(names::module_of(name)));
                let encoding = own.copied().unwrap_or(encoding);
                choices.push(Choice {
                    name: name.clone(),
                    encoding,
                    is_named: is_included || listed.is_some(),
                });
                continue;
            }
        };
        if model.weights.contains_key(name) {
            context.left_alone(why_not, name);
        }
    }
    context.dead_patterns(&include, &exclude, &candidates.modules(|shape| shape.len() >= 2));
    Ok(choices)
}

fn listed_by_map(
    input: &Input,
    candidates: &Candidates,
    exclude: &Patterns,
    context: &mut PlanContext,
) -> Result<Listed> {
    let expected = r#"a quanto map, {"module": {"weights": "qfloat8_e4m3fn", "activations": "none"}}"#;
    let map: QuantoMap = input.parse(input.contents(context)?, expected)?;
    let mut listed = Listed::new();
    let mut dead = Vec::new();
    let mut calibrated = Vec::new();
    let mut unknown: BTreeMap<&String, Vec<&String>> = BTreeMap::new();
    for (module, entry) in &map {
        let weight = names::weight_of(module);
        if !candidates.0.contains_key(&weight) {
            dead.push(module);
        } else if exclude.matches(&weight)? {
            // Listed only so that the summary calls it excluded.
            listed.insert(module.clone(), encodings::quanto(Qtype::default()));
        } else if entry.activations != NONE {
            calibrated.push(module);
        } else if let Ok(qtype) = Qtype::deserialize(serde_json::Value::from(entry.weights.as_str())) {
            listed.insert(module.clone(), encodings::quanto(qtype));
        } else if entry.weights != NONE {
            unknown.entry(&entry.weights).or_default().push(module);
        }
    }
    let real = candidates.modules(|_| true);
    context.mismatch(names::describe_unmatched("the quanto map", &dead, Some(map.len()), &real));
    if !calibrated.is_empty() {
        context.problem(QuantError::Activations(names::fold(calibrated)));
    }
    for (qtype, modules) in unknown {
        context.problem(QuantError::UnknownQtype { qtype: qtype.clone(), modules: names::fold(modules) });
    }
    Ok(listed)
}

fn listed_by_tier(
    input: &Input,
    encoding: Encoding,
    candidates: &Candidates,
    model: &Model,
    context: &mut PlanContext,
) -> Result<Listed> {
    let stacks =
        candidates.0.iter().filter(|(name, shape)| stacks::stack(name, shape, &model.config).is_some());
    let mut modules = candidates.modules(|shape| shape.len() == 2);
    modules.extend(stacks.map(|(name, _)| names::module_of(name)));
    Ok(Tier::read(input, &modules, context)?
        .into_iter()
        .map(|module| (module.to_owned(), encoding))
        .collect())
}
