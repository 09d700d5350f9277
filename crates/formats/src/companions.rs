//! Tensors that belong to a quantisation which no layout accounts for. Their weights become opaque.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::{Tensor, names};

use crate::layout::{Layout, Spelling};
use crate::model::Model;
use crate::roles::Role;
use crate::weight::{Cause, Opaque, Weight};

type Tensors = BTreeMap<String, Tensor>;

/// A tensor beside some codes is taken for a part of their quantisation if its name has one of these.
const TELLTALE_WORDS: [&str; 9] =
    ["scale", "zero", "quant", "amax", "absmax", "g_idx", "SCB", "codebook", "weight"];

/// What AQLM and HQQ call a weight's codes.
const OTHER_NAMES_OF_CODES: [&str; 2] = ["codes", "W_q"];

/// Endings that show a quantisation even where the weight's codes are missing or look like floats.
const TELLTALE_ENDINGS: [&str; 5] =
    ["_scale_inv", ".scale_weight", ".qweight", ".comfy_quant", ".pre_quant_scale"];

/// Moves into each quantised weight of `model` those of `tensors` that lie beside it unexplained.
pub(crate) fn attach(model: &mut Model, tensors: &mut Tensors, is_parameter: &dyn Fn(&str) -> bool) {
    for (name, weight) in model.weights.iter_mut().filter(|(_, weight)| weight.layout_name().is_some()) {
        // A Linear has a weight and a bias. Other modules, such as routers, have parameters of their own.
        let is_linear = || {
            names::module_of_weight(name)
                .is_some_and(|module| Role::of(module, &model.config) == Role::Linear)
        };
        let is_companion = |(other, rest): &(&String, &str)| {
            let is_unexplained = || is_telltale(rest) || (!rest.ends_with("bias") && is_linear());
            *other == name || (is_unexplained() && !is_parameter(other))
        };
        let found: Vec<String> =
            beside(name, tensors).filter(is_companion).map(|(other, _)| other.clone()).collect();
        if found.is_empty() {
            continue;
        }
        let mut opaque = opaque(name, weight, Cause::Companions(found.clone()));
        opaque.tensors.extend(found.iter().filter_map(|name| tensors.remove_entry(name)));
        *weight = Weight::Opaque(opaque);
    }
}

/// The weight `name` as an opaque one. If it is opaque already, it keeps its first cause.
pub(crate) fn opaque(name: &str, weight: &Weight, cause: Cause) -> Box<Opaque> {
    if let Weight::Opaque(opaque) = weight {
        return opaque.clone();
    }
    let layout = weight.quantized().map(|weight| weight.layout);
    Opaque { layout, shape: weight.shape().to_vec(), tensors: weight.clone().into_tensors(name), cause }
        .into()
}

/// Moves into `model`, as opaque weights, those of `tensors` that show a quantisation and fit no layout.
pub(crate) fn gather_strays(model: &mut Model, tensors: &mut Tensors, layouts: &[&Layout]) {
    let endings = endings(layouts);
    // Most names end in `weight`, and its last letter tells it from nearly all endings.
    let is_part = |name: &str| {
        endings
            .iter()
            .any(|ending| name.as_bytes().last() == ending.as_bytes().last() && name.ends_with(ending))
    };
    let mut leaders = BTreeSet::new();
    for (name, tensor) in tensors.iter() {
        if is_part(name) {
            let weight =
                name.rfind(".weight").map(|at| &name[..at]).or(names::parent(name)).map(names::weight_of);
            leaders.extend(weight.filter(|weight| tensors.contains_key(weight)));
            leaders.insert(name.clone());
        } else if holds_codes(name, tensor) {
            leaders.insert(name.clone());
        }
    }
    // Codes go first, so that they take their scales along.
    let (parts, codes): (Vec<String>, Vec<String>) = leaders.into_iter().partition(|name| is_part(name));
    for leader in codes.into_iter().chain(parts) {
        let others = beside(&leader, tensors).filter(|(name, rest)| **name != leader && is_telltale(rest));
        let others: Vec<String> = others.map(|(name, _)| name.clone()).collect();
        if !tensors.contains_key(&leader) || (others.is_empty() && !is_part(&leader)) {
            continue;
        }
        let all = || [&leader].into_iter().chain(&others);
        let parts: Vec<String> =
            all().filter(|name| is_part(name) || name.ends_with(".scale")).cloned().collect();
        let group: Vec<_> = all().filter_map(|name| tensors.remove_entry(name)).collect();
        let cause = if parts.is_empty() { Cause::Companions(others) } else { Cause::Incomplete(parts) };
        let opaque = Opaque { layout: None, shape: group[0].1.spec.shape.clone(), tensors: group, cause };
        model.weights.insert(leader, Weight::Opaque(opaque.into()));
    }
}

/// The endings of the tensors that no layout is whole without.
fn endings(layouts: &[&Layout]) -> Vec<String> {
    let required = layouts.iter().flat_map(|layout| layout.slots).filter(|slot| slot.is_required);
    let suffixes = required.filter_map(|slot| match slot.spelling {
        Spelling::Suffix(suffix) if !suffix.is_empty() => Some(format!(".weight{suffix}")),
        _ => None,
    });
    BTreeSet::from_iter(suffixes.chain(TELLTALE_ENDINGS.map(String::from))).into_iter().collect()
}

/// Whether a tensor looks like the codes of a weight. Tables of positions and masks are integers too,
/// so integers count only under a weight's name.
fn holds_codes(name: &str, tensor: &Tensor) -> bool {
    let spec = &tensor.spec;
    let is_narrow = spec.float().is_none() && spec.dtype.bitsize() <= 32;
    spec.shape.len() > 1 && (spec.is_fp8() || (is_narrow && is_named_as_weight(name)))
}

fn is_named_as_weight(name: &str) -> bool {
    let (_, last) = names::split_last(name);
    last.contains("weight") || OTHER_NAMES_OF_CODES.contains(&last)
}

fn is_telltale(rest: &str) -> bool {
    TELLTALE_WORDS.iter().any(|word| rest.contains(word))
}

/// The tensors that could be parts of the weight `name`, each with what its name adds to theirs in common.
///
/// For `P.weight`, those are the other tensors of the module `P`. For a stack, `P.up_proj`, they are
/// those whose names go on from it, as `P.up_proj_weight_scale` does.
fn beside<'a>(name: &'a str, tensors: &'a Tensors) -> impl Iterator<Item = (&'a String, &'a str)> {
    let (module, _) = names::split_last(name);
    let is_in_module = is_named_as_weight(name) && !module.is_empty() && !name.ends_with("_proj_weight");
    let prefix = if is_in_module { module } else { name };
    let range = (std::ops::Bound::Included(prefix), std::ops::Bound::Unbounded);
    let named = tensors
        .range::<str, _>(range)
        .map_while(move |(other, _)| Some((other, other.strip_prefix(prefix)?)));
    named.filter(move |(_, rest)| match rest.split_once('.') {
        _ if !is_in_module => rest.is_empty() || rest.starts_with(['_', '.']),
        // A submodule has weights of its own, unless it is a quantiser's state.
        Some((inner, _)) => inner == "weight" || inner.ends_with("quantizer"),
        None => true,
    })
}
