//! Which weights to quantise.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::quanto_map::{NONE, QuantoMap};
use ckptforge_engine::roles::{self, Role};
use ckptforge_engine::tier::Tier;
use ckptforge_engine::{Checkpoint, Input, Patterns, PlanContext, Result, layout, names};
use serde::Deserialize;

use crate::encode::Choice;
use crate::error::QuantError;
use crate::options::{Qtype, Quantize};
use crate::scheme::Scheme;

/// The modules that a map or tier lists, each with what it is to become.
type Listed = BTreeMap<String, Scheme>;

/// What a checkpoint offers: every weight by name, a tied head included, with its shape.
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

pub fn select(
    options: &Quantize,
    scheme: Scheme,
    checkpoint: &Checkpoint,
    context: &mut PlanContext,
) -> Result<Vec<Choice>> {
    let (include, exclude) = (Patterns::new(&options.include)?, Patterns::new(&options.exclude)?);
    let mut candidates = Candidates(layout::logical_shapes(&checkpoint.tensors));
    if let Some((_, embedding)) = roles::tied_embedding(checkpoint) {
        candidates.0.insert(names::weight_of(roles::head_module()), embedding.spec.shape.clone());
    }
    let listed = match (&options.map, &options.tier) {
        (Some(map), _) => Some(listed_by_map(map, &candidates, &exclude, context)?),
        (_, Some(tier)) => Some(
            listed_by_tier(tier, &candidates, checkpoint, context)?
                .into_iter()
                .map(|module| (module, scheme))
                .collect(),
        ),
        _ => None,
    };

    // Why each weight is outside the set that patterns start from; `None` if it is inside.
    let is_stack = |name: &str, shape: &[usize]| roles::stack(name, shape, &checkpoint.config).is_some();
    let standing = |name: &str, shape: &[usize]| match (names::module_of_weight(name), &listed) {
        (module, Some(listed))
            if (module.is_some() || is_stack(name, shape)) && listed.contains_key(module.unwrap_or(name)) =>
        {
            None
        }
        (_, None) if is_stack(name, shape) => None,
        (Some(_), Some(_)) if shape.len() == 2 => Some("not listed"),
        (Some(module), None) if shape.len() == 2 => {
            Some(Role::of(module, &checkpoint.config)).filter(|role| *role != Role::Linear).map(Role::name)
        }
        _ if shape.len() > 2 => Some("more than two dimensions"),
        _ => Some("no weight matrix"),
    };
    let standings: Vec<_> =
        candidates.0.iter().map(|(name, shape)| (name, shape, standing(name, shape))).collect();

    // A pattern that matches inside that set narrows it. One that does not adds the weights it names.
    let (mut narrowed, mut added) = (BTreeSet::new(), BTreeSet::new());
    for pattern in &include.0 {
        let (mut inside, mut outside) = (Vec::new(), Vec::new());
        for (name, shape, standing) in &standings {
            if (standing.is_none() || shape.len() >= 2 && name.ends_with(".weight"))
                && pattern.matches(name)?
            {
                if standing.is_none() { &mut inside } else { &mut outside }.push(*name);
            }
        }

        if inside.is_empty() { added.extend(outside) } else { narrowed.extend(inside) }
    }
    let is_narrowed = !narrowed.is_empty() || (added.is_empty() && !include.0.is_empty());

    let mut choices = Vec::new();
    for (name, _, standing) in standings {
        let is_included = narrowed.contains(name) || added.contains(name);
        let why_not = standing.or(is_narrowed.then_some("not included")).filter(|_| !is_included);
        let is_excluded = exclude.matches(name)?;
        match why_not.or(is_excluded.then_some("excluded")) {
            None => {
                let own = listed.as_ref().and_then(|listed| listed.get(names::module_of(name)));
                choices.push(Choice {
                    name: name.clone(),
                    scheme: own.copied().unwrap_or(scheme),
                    is_named: is_included || listed.is_some(),
                });
            }
            Some(why) if checkpoint.tensors.contains_key(name) => context.left_alone(why, name),
            Some(_) => {}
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
    let (mut listed, mut dead, mut calibrated) = (Listed::new(), Vec::new(), Vec::new());
    let mut unknown: BTreeMap<&String, Vec<&String>> = BTreeMap::new();
    for (module, entry) in &map {
        let weight = names::weight_of(module);
        if !candidates.0.contains_key(&weight) {
            dead.push(module);
        } else if exclude.matches(&weight)? {
            // Listed only so that the summary calls it excluded.
            listed.insert(module.clone(), Scheme::quanto(Qtype::default()));
        } else if entry.activations != NONE {
            calibrated.push(module);
        } else if let Ok(qtype) = Qtype::deserialize(serde_json::Value::from(entry.weights.as_str())) {
            listed.insert(module.clone(), Scheme::quanto(qtype));
        } else if entry.weights != NONE {
            unknown.entry(&entry.weights).or_default().push(module);
        }
    }
    context.unmatched("the quanto map", &dead, &candidates.modules(|_| true));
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
    candidates: &Candidates,
    checkpoint: &Checkpoint,
    context: &mut PlanContext,
) -> Result<BTreeSet<String>> {
    let stacks =
        candidates.0.iter().filter(|(name, shape)| roles::stack(name, shape, &checkpoint.config).is_some());
    let mut modules = candidates.modules(|shape| shape.len() == 2);
    modules.extend(stacks.map(|(name, _)| names::module_of(name)));
    Ok(Tier::read(input, &modules, context)?.into_iter().map(str::to_owned).collect())
}
