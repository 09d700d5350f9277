//! Which weights to quantise.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::quanto_map::{NONE, QuantoMap};
use ckptforge_engine::roles::{self, Role};
use ckptforge_engine::tier::Tier;
use ckptforge_engine::{Checkpoint, Input, Notes, Patterns, Result, layout, names};

use crate::error::QuantError;
use crate::options::Quantize;

const QTYPES: [&str; 2] = ["qfloat8_e4m3fn", "qfloat8"];

/// A weight that was chosen.
pub struct Choice {
    pub name: String,
    /// Whether a map, tier or pattern asked for it, so that it must not be passed over.
    pub is_named: bool,
}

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

pub fn select(options: &Quantize, checkpoint: &Checkpoint, notes: &mut Notes) -> Result<Vec<Choice>> {
    let (include, exclude) = (Patterns::new(&options.include)?, Patterns::new(&options.exclude)?);
    let mut candidates = Candidates(layout::logical_shapes(&checkpoint.tensors));
    if let Some((_, embedding)) = roles::tied_embedding(checkpoint) {
        candidates.0.insert(names::weight_of(roles::head_module()), embedding.spec.shape.clone());
    }
    let listed = match (&options.map, &options.tier) {
        (Some(map), _) => Some(listed_by_map(map, &candidates, &exclude, notes)?),
        (_, Some(tier)) => Some(listed_by_tier(tier, &candidates, notes)?),
        _ => None,
    };

    // Why each weight is outside the set that patterns start from; `None` if it is inside.
    let standing = |name: &str, shape: &[usize]| match (names::module_of_weight(name), &listed) {
        (Some(module), Some(listed)) if listed.contains(module) => None,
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
    let (mut narrowed, mut added, mut dead) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
    for pattern in &include.0 {
        let (mut inside, mut outside) = (Vec::new(), Vec::new());
        for (name, shape, standing) in &standings {
            if (standing.is_none() || shape.len() >= 2 && name.ends_with(".weight"))
                && pattern.matches(name)?
            {
                if standing.is_none() { &mut inside } else { &mut outside }.push(*name);
            }
        }
        dead.extend((!pattern.has_matched()).then_some(&pattern.text));
        if inside.is_empty() { added.extend(outside) } else { narrowed.extend(inside) }
    }
    let is_narrowed = !narrowed.is_empty() || (added.is_empty() && !include.0.is_empty());

    let mut choices = Vec::new();
    for (name, _, standing) in standings {
        let is_included = narrowed.contains(name) || added.contains(name);
        let why_not = standing.or(is_narrowed.then_some("not included")).filter(|_| !is_included);
        let is_excluded = exclude.matches(name)?;
        match why_not.or(is_excluded.then_some("excluded")) {
            None => choices.push(Choice { name: name.clone(), is_named: is_included || listed.is_some() }),
            Some(why) if checkpoint.tensors.contains_key(name) => notes.left_alone(why, name),
            Some(_) => {}
        }
    }
    let modules = candidates.modules(|shape| shape.len() >= 2);
    notes.unmatched("--include", &dead, &modules);
    notes.warnings.extend(names::describe_unmatched("--exclude", &exclude.dead(), &modules));
    Ok(choices)
}

fn listed_by_map(
    input: &Input,
    candidates: &Candidates,
    exclude: &Patterns,
    notes: &mut Notes,
) -> Result<BTreeSet<String>> {
    let expected = r#"a quanto map, {"module": {"weights": "qfloat8_e4m3fn", "activations": "none"}}"#;
    let map: QuantoMap = input.parse(input.contents(notes)?, expected)?;
    let (mut listed, mut dead, mut calibrated) = (BTreeSet::new(), Vec::new(), Vec::new());
    let mut unknown: BTreeMap<&String, Vec<&String>> = BTreeMap::new();
    for (module, entry) in &map {
        let weight = names::weight_of(module);
        if !candidates.0.contains_key(&weight) {
            dead.push(module);
        } else if exclude.matches(&weight)? {
            listed.insert(module.clone());
        } else if entry.activations != NONE {
            calibrated.push(module);
        } else if QTYPES.contains(&entry.weights.as_str()) {
            listed.insert(module.clone());
        } else if entry.weights != NONE {
            unknown.entry(&entry.weights).or_default().push(module);
        }
    }
    notes.unmatched("the quanto map", &dead, &candidates.modules(|_| true));
    if !calibrated.is_empty() {
        notes.problem(QuantError::Activations(names::fold(calibrated)));
    }
    for (qtype, modules) in unknown {
        notes.problem(QuantError::UnknownQtype { qtype: qtype.clone(), modules: names::fold(modules) });
    }
    Ok(listed)
}

fn listed_by_tier(input: &Input, candidates: &Candidates, notes: &mut Notes) -> Result<BTreeSet<String>> {
    let tier: Tier = input
        .parse(input.contents(notes)?, r#"a tier file, {"module_prefixes": ["layers.1.mlp.down_proj"]}"#)?;
    let modules = candidates.modules(|shape| shape.len() == 2);
    let resolved = tier.resolve(&modules);
    notes.unmatched("the tier", &resolved.dead, &modules);
    Ok(resolved.modules.into_iter().map(str::to_owned).collect())
}
