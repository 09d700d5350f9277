//! compressed-tensors, which llm-compressor writes, and transformers and vLLM read.

mod floats;
mod groups;
pub mod integers;

use std::collections::BTreeMap;

use ckptforge_engine::{Result, names};
use indexmap::IndexSet;
use serde_json::{Value, json};

pub use self::floats::{FP8_BLOCK, FP8_CHANNEL, MXFP4, MXFP8, NAME, NVFP4};
use self::groups::{FORMATS, can_describe, describe_group, read_groups};
use super::foreign::FP8_TENSOR;
use crate::architecture::is_unnumbered;
use crate::block::{Block, Object, is_unset, object};
use crate::clues::{Clues, Fit};
use crate::convention::{Convention, Made, Reading};
use crate::layout::Layout;
use crate::model::Model;
use crate::weight::Quantized;

use crate::modules::{Modules, is_representative};
use crate::roles::{self, Role};
use crate::unquantized::{self, Matching};

static LAYOUTS: [&Layout; 7] =
    [&MXFP8, &FP8_CHANNEL, &FP8_BLOCK, &MXFP4, &NVFP4, &integers::PACKED, &integers::INT8];

const KEYS: &str = "format quantization_status config_groups kv_cache_scheme global_compression_ratio version \
    sparsity_config moe_sparsity_config run_compressed dequantize use_optimized_inference";

/// With this key, transformers decodes the weights as it loads them, and not at the first `forward`.
pub(crate) const DECODE_AT_LOAD: &str = "dequantize";

/// The target by which transformers finds the group of the routed experts, which it holds in no Linear.
const EXPERTS: &str = r"re:.*\.experts\.\d+\..*";

pub(crate) struct CompressedTensors;

impl Convention for CompressedTensors {
    fn name(&self) -> &'static str {
        NAME
    }

    fn layouts(&self) -> &'static [&'static Layout] {
        &LAYOUTS
    }

    fn recognise(&self, _: &str, weight: &mut Quantized, clues: &Clues) -> Result<Fit> {
        match weight.layout {
            layout if *layout == integers::PACKED => integers::fit_packed(weight, clues),
            layout if *layout == integers::INT8 => Ok(integers::fit_bytes(weight, clues)),
            _ => Ok(clues.fit_plain_rows(weight)),
        }
    }

    fn pack(&self, weight: &mut Quantized) {
        if *weight.layout == integers::PACKED {
            integers::pack(weight);
        }
    }

    fn complete(&self, weight: &mut Quantized, _: Made) {
        if *weight.layout == integers::PACKED {
            integers::complete(weight);
        }
    }

    fn read_block(&self, block: &Block) -> Option<Reading> {
        let object = &block.object;
        let is_ours = match block.method() {
            Some(method) => [NAME, "compressed_tensors", "sparseml"].contains(&method),
            None => object.contains_key("config_groups") && !object.contains_key("quant_algo"),
        };
        if !is_ours {
            return None;
        }
        let mut reading = Reading::default();
        reading.allow_keys(object, KEYS);
        reading.allow_values(object, "format", FORMATS);
        // Weights that are only sparse, and stored dense, mean what they seem to.
        for key in ["sparsity_config", "moe_sparsity_config"] {
            if object.get(key).is_some_and(|sparsity| !is_unset(sparsity) && sparsity["format"] != "dense") {
                reading.unknown.push(key.into());
            }
        }
        read_groups(object, &mut reading);
        Some(reading)
    }

    fn describe(&self, model: &Model, _: Option<&Object>) -> Option<Object> {
        let mut groups: BTreeMap<_, (Object, Vec<&str>)> = BTreeMap::new();
        for (name, weight) in model.quantized() {
            if !(LAYOUTS.contains(&weight.layout) || *weight.layout == FP8_TENSOR) || !can_describe(weight) {
                return None;
            }
            let key = (weight.layout.name, weight.scheme, weight.is_calibrated());
            let describe =
                || (describe_group(weight.layout, weight.scheme, weight.is_calibrated()), Vec::new());
            groups.entry(key).or_insert_with(describe).1.push(name);
        }
        let facts = Modules::of(&model.config);
        let is_uniform = groups.len() == 1;
        let has_experts = |weights: &[&str]| weights.iter().any(|name| roles::expert(name).is_some());
        let experts_share_a_group = groups.values().filter(|(_, weights)| has_experts(weights)).count() == 1;
        let mut format = json!("mixed-precision");
        let mut rendered = Object::new();
        for (index, (mut group, weights)) in groups.into_values().enumerate() {
            if is_uniform {
                format = group["format"].clone();
                group["targets"] = json!(every_linear(model, &facts));
            } else {
                let mut targets = by_name(&weights, &facts);
                if experts_share_a_group && has_experts(&weights) {
                    targets.push(EXPERTS.into());
                }
                group["targets"] = json!(targets);
            }
            rendered.insert(format!("group_{index}"), group.into());
        }
        let block = object(json!({
            "quant_method": NAME,
            "format": format,
            "quantization_status": "compressed",
            "config_groups": rendered,
        }));
        Some(complete(block, model, &facts))
    }

    fn update(&self, model: &Model, mut block: Object) -> Option<Object> {
        retarget(&mut block, model)?;
        Some(complete(block, model, &Modules::of(&model.config)))
    }
}

/// The targets of a group that takes all that is not ignored. In vLLM a head is no Linear, so it is named.
fn every_linear(model: &Model, facts: &Modules) -> Vec<String> {
    let heads = model.quantized().filter(|(name, weight)| {
        is_unnumbered(name) && weight.shape.len() == 2 && facts.role(name, &weight.shape) == Role::Head
    });
    let heads: Vec<&str> = heads.map(|(name, _)| name.as_str()).collect();
    [vec!["Linear".into()], by_name(&heads, facts)].concat()
}

/// The modules of `weights`, under the file's names and those of its loaders.
fn by_name(weights: &[&str], facts: &Modules) -> Vec<String> {
    let mut targets = IndexSet::new();
    for weight in weights {
        targets.insert(names::module_of(weight).to_owned());
        targets.extend(unquantized::other_names(facts, weight, Matching::Whole));
    }
    targets.into_iter().collect()
}

/// Adds the ignore list, and what works round two faults of transformers.
fn complete(block: Object, model: &Model, facts: &Modules) -> Object {
    let mut block = unquantized::relist(block, "ignore", model, Matching::Whole);
    if facts.architecture.as_ref().is_some_and(|architecture| architecture.class.side_entry) {
        block.insert(DECODE_AT_LOAD.into(), true.into());
    }
    // transformers finds the plain weights that it stacks or joins only if it takes the experts for FP8. No loader
    // quantises them by this group, since they are ignored.
    let is_joined =
        |name: &str| facts.locate(name).map_or(roles::expert(name).is_some(), |located| located.is_joined());
    let mut plain = model
        .plain()
        .map(|(name, _)| name)
        .filter(|name| name.ends_with(".weight") && is_representative(name));
    let are_plain = !model.quantized().any(|(name, _)| roles::expert(name).is_some())
        && plain.any(|name| is_joined(name));
    if are_plain
        && !takes_experts_for_fp8(&block)
        && let Some(groups) = block["config_groups"].as_object_mut()
    {
        let mut group = describe_group(&FP8_CHANNEL, FP8_CHANNEL.scheme, false);
        group["targets"] = json!([EXPERTS]);
        groups.insert("plain_experts".into(), group.into());
    }
    block
}

/// Whether transformers looks for packed codes in every expert that it stacks, and so misses plain ones.
pub(crate) fn takes_experts_for_packed(model: &Model) -> bool {
    model.quant_method() == Some(NAME) && !takes_experts_for_fp8(&model.declarations.blocks[0].object)
}

/// Whether the group that transformers applies to all routed experts has 8 bits.
fn takes_experts_for_fp8(block: &Object) -> bool {
    let groups = || {
        block.get("config_groups").and_then(Value::as_object).into_iter().flat_map(|groups| groups.values())
    };
    let with_target = |is_wanted: fn(&str) -> bool| {
        groups().find(|group| {
            group["targets"].as_array().into_iter().flatten().filter_map(Value::as_str).any(is_wanted)
        })
    };
    let for_experts = with_target(|target| target.starts_with("re:") && target.contains("experts"));
    let group =
        for_experts.or_else(|| with_target(|target| !target.starts_with("re:"))).or_else(|| groups().next());
    group.is_some_and(|group| group["weights"]["num_bits"] == 8 && group["weights"]["type"] == "float")
}

/// Makes a block's one group take every Linear. Returns `None` if the block has several groups.
pub(super) fn retarget(block: &mut Object, model: &Model) -> Option<()> {
    let groups = block.get_mut("config_groups")?.as_object_mut().filter(|groups| groups.len() == 1)?;
    let targets = every_linear(model, &Modules::of(&model.config));
    groups.values_mut().next()?.as_object_mut()?.insert("targets".into(), json!(targets));
    Some(())
}
