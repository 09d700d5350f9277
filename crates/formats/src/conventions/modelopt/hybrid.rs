//! The block of a hybrid: routed experts in FP4 or NF3 by a bit map, and a dense tier in MXFP8.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use ckptforge_engine::names;
use serde_json::{Map, Value, json};

use super::layouts::{MXFP4, MXFP8, NAME, NF3, NVFP4};
use crate::block::{METHOD_KEY, Object};
use crate::conventions::foreign::FP8_EARLY_HYBRID;
use crate::model::Model;
use crate::moves::Moves;
use crate::roles;

pub const BIT_MAP_KEY: &str = "hybrid_bit_map";
const KEPT_KEY: &str = "kept_format";
pub(super) const KEPT_MXFP4: &str = "mxfp4_e8m0k32";

/// The bit map's entry for an expert that is kept in FP4.
pub const KEPT_BITS: u8 = 4;
/// The bit map's entry for an expert in NF3.
pub const NF3_BITS: u8 = 3;

/// For each layer that it has, [`KEPT_BITS`] or [`NF3_BITS`] for each expert. Other layers are all NVFP4.
pub type BitMap = BTreeMap<u32, Vec<u8>>;

pub(crate) fn is_hybrid(block: &Object) -> bool {
    block.get(BIT_MAP_KEY).is_some_and(Value::is_object)
}

/// The block of a hybrid whose bit map has `layers`. It keeps the other keys of `base`.
/// Returns `None` if the weights are no such hybrid.
pub(crate) fn describe(
    model: &Model,
    mut base: Map<String, Value>,
    layers: &BTreeSet<u32>,
) -> Option<Object> {
    let experts = Experts::of(model, layers)?;
    base.retain(|key, _| !["exclude_modules", KEPT_KEY, "quantized_layers"].contains(&key.as_str()));
    base.insert(METHOD_KEY.into(), NAME.into());
    base.insert("quant_algo".into(), "NVFP4".into());
    base.insert("group_size".into(), 16.into());
    base.insert("ignore".into(), json!(ignore(&model.matrices())));
    base.insert(BIT_MAP_KEY.into(), json!(experts.bit_map));
    if experts.keeps_mxfp4 {
        base.insert(KEPT_KEY.into(), KEPT_MXFP4.into());
    }
    Some(base)
}

/// Returns `None` unless `block` is a hybrid's, and the model is still a hybrid.
pub(super) fn update(model: &Model, block: Object) -> Option<Object> {
    let layers = layers_of(&block)?;
    describe(model, block, &layers)
}

/// Gives a hybrid's block the bit map of the renamed model, whose layers and experts may have other numbers.
pub(super) fn follow(model: &Model, block: &mut Object, moves: &Moves) -> Option<()> {
    let before = layers_of(block)?;
    let layer_of = |module: &str| roles::expert(module)?.layer();
    let mapped = moves.iter().filter(|(old, _)| layer_of(old).is_some_and(|layer| before.contains(&layer)));
    let after = mapped.filter_map(|(_, new)| layer_of(new)).collect();
    block.insert(BIT_MAP_KEY.into(), json!(Experts::of(model, &after)?.bit_map));
    Some(())
}

fn layers_of(block: &Object) -> Option<BTreeSet<u32>> {
    block.get(BIT_MAP_KEY)?.as_object()?.keys().map(|layer| layer.parse().ok()).collect()
}

/// The formats of a hybrid's routed experts.
struct Experts {
    bit_map: BitMap,
    keeps_mxfp4: bool,
}

impl Experts {
    /// Returns `None` if a hybrid's loaders would take some weight for another format than it has.
    fn of(model: &Model, layers: &BTreeSet<u32>) -> Option<Experts> {
        let mut bits: BTreeMap<u32, BTreeMap<u32, u8>> = BTreeMap::new();
        let mut kept_formats = BTreeSet::new();
        for (name, weight) in model.weights.iter().filter(|(_, weight)| weight.shape().len() == 2) {
            let layout = weight.quantized().map(|weight| weight.layout);
            let Some(expert) = names::module_of_weight(name).and_then(roles::expert) else {
                if layout.is_some_and(|layout| *layout != MXFP8 && *layout != FP8_EARLY_HYBRID) {
                    return None;
                }
                continue;
            };
            let layout = layout?;
            let Some(layer) = expert.layer().filter(|layer| layers.contains(layer)) else {
                if *layout != NVFP4 {
                    return None;
                }
                continue;
            };
            let own = if *layout == NF3 {
                NF3_BITS
            } else if *layout == NVFP4 || *layout == MXFP4 {
                kept_formats.insert(layout.name);
                KEPT_BITS
            } else {
                return None;
            };
            if *bits.entry(layer).or_default().entry(expert.number).or_insert(own) != own {
                return None;
            }
        }
        let is_numbered_from_zero =
            |experts: &BTreeMap<u32, u8>| experts.keys().copied().eq(0..experts.len() as u32);
        if bits.is_empty() || kept_formats.len() > 1 || !bits.values().all(is_numbered_from_zero) {
            return None;
        }
        let bit_map =
            bits.into_iter().map(|(layer, experts)| (layer, experts.into_values().collect())).collect();
        Some(Experts { bit_map, keeps_mxfp4: kept_formats.contains(MXFP4.name) })
    }
}

/// Patterns for every module but the routed experts, those of the MXFP8 tier too.
///
/// They are wildcards, so that they also cover the names that a server gives to fused modules. None
/// ends in a layer's number: entries match as substrings, and `layers.1` would take layer 10's experts.
fn ignore(modules: &[&str]) -> BTreeSet<String> {
    let mut around_experts = HashSet::new();
    let mut inner_names = HashSet::new();
    for module in modules.iter().filter(|module| roles::expert(module).is_some()) {
        let ancestors = std::iter::successors(names::parent(module), |inner| names::parent(inner));
        for outer in ancestors.take_while(|outer| around_experts.insert(*outer)) {
            inner_names.insert(names::split_last(outer).1);
        }
    }
    let pattern = |module: &str| {
        let widest = names::ancestors(module).chain([module]).filter(|outer| !names::is_numbered(outer));
        let block = names::ancestors(module).find(|outer| names::is_numbered(outer))?;
        let widest =
            widest.filter(|outer| outer.len() > block.len()).find(|outer| !around_experts.contains(outer))?;
        let inside = &widest[block.len() + 1..];
        let beneath = if widest == module { "" } else { ".*" };
        // A dense layer's `mlp` has the name that holds the experts of other layers.
        Some(if inner_names.contains(names::split_last(inside).1) {
            format!("{widest}{beneath}")
        } else {
            format!("*.{inside}{beneath}")
        })
    };
    let others = modules.iter().filter(|module| roles::expert(module).is_none());
    others
        .map(|module| pattern(module).unwrap_or_else(|| module.to_string()))
        .chain(modules.iter().filter_map(|module| roles::mtp_head_name(module)))
        .chain([roles::head_module().into()])
        .collect()
}
