//! The scales of a quantised KV cache. Several conventions store them under the same names, and only a
//! config block gives them a meaning.

use std::collections::BTreeMap;

use ckptforge_engine::{PlanContext, Tensor, names};

use super::quark;
use crate::block::{is_kv_cache_key, is_unset};
use crate::model::Model;
use crate::weight::Weight;

const NAMES: [&str; 9] = [
    "k_scale",
    "v_scale",
    "kv_scale",
    "q_scale",
    "prob_scale",
    "k_zero_point",
    "v_zero_point",
    "q_zero_point",
    "prob_output_scale",
];

/// Mistral's scales, which are the state of a module, and the shifts of ModelOpt's affine cache.
const ENDINGS: [&str; 4] = ["_fake_quantizer.qscale_act", ".k_proj.k_bias", ".v_proj.v_bias", OUTPUT_SCALE];

/// Quark stores the cache's scales as those of the projections' outputs. Under quanto, this is a piece of a weight.
const OUTPUT_SCALE: &str = "_proj.output_scale";

fn is_named_so(name: &str) -> bool {
    NAMES.contains(&names::split_last(name).1) || ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// Moves the scales from `tensors` into `model`. Some models have parameters of these names, so unless
/// a block declares a quantised cache, only a single number counts.
pub(crate) fn lift(
    tensors: &mut BTreeMap<String, Tensor>,
    model: &mut Model,
    is_parameter: &dyn Fn(&str) -> bool,
) {
    if !model.has_block() {
        return;
    }
    let mut settings = model.declarations.blocks.iter().flat_map(|block| &block.object);
    let is_declared = settings.any(|(key, value)| is_kv_cache_key(key) && !is_unset(value));
    let is_quark = model.quant_method() == Some(quark::NAME);
    let scales = tensors.extract_if(.., |name, tensor| {
        let is_scale = is_named_so(name) && (is_quark || !name.ends_with(OUTPUT_SCALE));
        is_scale && (is_declared || (tensor.spec.values() == 1 && !is_parameter(name)))
    });
    model.weights.extend(scales.map(|(name, tensor)| (name, Weight::Auxiliary(tensor))));
}

/// The scales that `model` has, by name.
pub fn scales(model: &Model) -> impl Iterator<Item = (&String, &Weight)> {
    model.weights.iter().filter(|(name, weight)| matches!(weight, Weight::Auxiliary(_)) && is_named_so(name))
}

pub(crate) fn remove_scales(model: &mut Model, context: &mut PlanContext) {
    let names: Vec<String> = scales(model).map(|(name, _)| name.clone()).collect();
    for name in names {
        model.weights.remove(&name);
        context.changed(REMOVED, name);
    }
}

/// How a summary says that scales were removed.
pub const REMOVED: &str = "KV-cache scales removed, with the config block that explained them";
