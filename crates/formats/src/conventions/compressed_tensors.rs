//! compressed-tensors, which llm-compressor writes, and transformers and vLLM read.

use std::collections::BTreeMap;

use ckptforge_engine::Dtype::{F8_E4M3, F32, U8};
use ckptforge_engine::names;
use indexmap::IndexSet;
use serde_json::{Value, json};

use super::foreign::FP8_TENSOR;
use crate::architecture::is_unnumbered;
use crate::block::{Block, Object, is_unset, object};
use crate::convention::{Convention, Reading};
use crate::layout::Spelling::{Sibling, Suffix};
use crate::layout::{EXPONENT, FLOAT, FP8, Layout, Purpose, ScaleUse, Slot};
use crate::model::Model;

use crate::modules::{Modules, is_representative};
use crate::roles::{self, Role};
use crate::scheme::{Element, Granularity, Scheme};
use crate::unquantized::{self, Matching};

pub const NAME: &str = "compressed-tensors";

pub static MXFP8: Layout = Layout {
    name: "mxfp8",
    convention: NAME,
    scheme: Scheme::new(Element::Byte, Granularity::Group(32)),
    scale_use: ScaleUse::DivideByGlobal,
    slots: &[Slot::codes("", &[F8_E4M3]), Slot::scales("_scale", EXPONENT)],
};

pub static FP8_CHANNEL: Layout = Layout {
    name: "fp8-channel",
    scheme: Scheme::new(Element::Byte, Granularity::Row),
    slots: &[Slot::codes("", FP8), Slot::scales("_scale", FLOAT), Slot::INPUT_SCALE],
    ..MXFP8
};

pub static FP8_BLOCK: Layout = Layout {
    name: "fp8-block/compressed-tensors",
    scheme: Scheme::new(Element::Byte, Granularity::Block(Granularity::DEFAULT_BLOCK)),
    ..FP8_CHANNEL
};

pub static MXFP4: Layout = Layout {
    name: "mxfp4",
    scheme: Scheme::new(Element::Fp4, Granularity::Group(32)),
    slots: &[Slot::codes("_packed", &[U8]), Slot::scales("_scale", EXPONENT)],
    ..MXFP8
};

pub static NVFP4: Layout = Layout {
    name: "nvfp4",
    scheme: Scheme::new(Element::Fp4, Granularity::Group(16)),
    slots: &[
        Slot::codes("_packed", &[U8]),
        Slot::scales("_scale", &[F8_E4M3]),
        Slot::required(Purpose::GlobalScale, Suffix("_global_scale"), &[F32]),
        Slot::optional(Purpose::InputScale, Sibling("input_global_scale")),
    ],
    ..MXFP8
};

static LAYOUTS: [&Layout; 5] = [&MXFP8, &FP8_CHANNEL, &FP8_BLOCK, &MXFP4, &NVFP4];

const KEYS: &str = "format quantization_status config_groups kv_cache_scheme global_compression_ratio version \
    sparsity_config run_compressed dequantize use_optimized_inference";
const GROUP_KEYS: &str = "targets weights input_activations output_activations format";
const WEIGHT_KEYS: &str = "num_bits type symmetric group_size strategy block_structure dynamic actorder observer \
    observer_kwargs scale_dtype zp_dtype";
const FORMATS: &str = "float-quantized naive-quantized mxfp8-quantized mxfp4-pack-quantized nvfp4-pack-quantized \
    mixed-precision dense";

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
        if object
            .get("sparsity_config")
            .is_some_and(|sparsity| !is_unset(sparsity) && sparsity["format"] != "dense")
        {
            reading.unknown.push("sparsity_config".into());
        }
        read_groups(object, &mut reading);
        Some(reading)
    }

    fn describe(&self, model: &Model, _: Option<&Object>) -> Option<Object> {
        let mut groups: BTreeMap<_, (Object, Vec<&str>)> = BTreeMap::new();
        for (name, weight) in model.quantized() {
            if !LAYOUTS.contains(&weight.layout) && *weight.layout != FP8_TENSOR {
                return None;
            }
            let key = (weight.layout.name, weight.scheme, weight.is_calibrated());
            let describe = || (describe_group(weight.scheme, weight.is_calibrated()), Vec::new());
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
        let mut group = describe_group(FP8_CHANNEL.scheme, false);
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

fn read_groups(block: &Object, reading: &mut Reading) {
    let groups = block.get("config_groups").and_then(Value::as_object);
    for group in groups.into_iter().flat_map(|groups| groups.values()) {
        // A group that is a list of targets has a preset's name for its key.
        let Some(group) = group.as_object() else { continue };
        reading.allow_keys(group, GROUP_KEYS);
        reading.allow_values(group, "format", FORMATS);
        if let Some(scheme) =
            group.get("weights").and_then(|weights| read_weights(weights.as_object()?, reading))
        {
            reading.schemes.push(scheme);
        }
    }
}

fn read_weights(weights: &Object, reading: &mut Reading) -> Option<Scheme> {
    reading.allow_keys(weights, WEIGHT_KEYS);
    reading.allow_values(weights, "type", "float");
    reading.allow_values(weights, "strategy", "tensor channel group tensor_group block");
    // These two orders change only how the codes were chosen. The other adds a permutation.
    reading.allow_values(weights, "actorder", "weight static");
    let get = |key: &str| weights.get(key).unwrap_or(&Value::Null);
    if get("symmetric") == false {
        reading.reject("symmetric", get("symmetric"));
    }
    let element = match get("num_bits").as_u64() {
        Some(4) => Element::Fp4,
        Some(8) | None => Element::Byte,
        Some(_) => {
            reading.reject("num_bits", get("num_bits"));
            return None;
        }
    };
    let granularity = match (get("strategy").as_str(), get("group_size").as_u64()) {
        (Some("tensor"), _) => Granularity::Tensor,
        (Some("channel"), _) => Granularity::Row,
        (Some("block"), _) if get("block_structure").is_null() => {
            Granularity::Block(Granularity::DEFAULT_BLOCK)
        }
        (Some("block"), _) => {
            Granularity::Block(reading.block_size("block_structure", get("block_structure"))?)
        }
        (_, Some(size)) => Granularity::Group(size as usize),
        _ => Granularity::Any,
    };
    Some(Scheme::new(element, granularity))
}

/// The config group for weights of this scheme, with its targets still empty.
fn describe_group(scheme: Scheme, is_calibrated: bool) -> Object {
    let bits = if scheme.element == Element::Fp4 { 4 } else { 8 };
    let arguments = |dynamic: Value, particular: Value| {
        let mut arguments = object(particular);
        arguments.extend(object(
            json!({"num_bits": bits, "type": "float", "symmetric": true, "dynamic": dynamic}),
        ));
        Value::Object(arguments)
    };
    let grouped = |strategy: &str, size: usize, dtype: &str| json!({"strategy": strategy, "group_size": size, "scale_dtype": dtype});
    let ungrouped = |strategy: &str| json!({"strategy": strategy, "group_size": null});
    let nvfp4 = grouped("tensor_group", 16, "torch.float8_e4m3fn");

    let (format, weights) = match (scheme.element, scheme.granularity) {
        (Element::Fp4, Granularity::Group(16)) => ("nvfp4-pack-quantized", nvfp4.clone()),
        (Element::Fp4, Granularity::Group(size)) => {
            ("mxfp4-pack-quantized", grouped("group", size, "torch.uint8"))
        }
        (_, Granularity::Group(size)) => ("mxfp8-quantized", grouped("group", size, "torch.uint8")),
        (_, Granularity::Block(size)) => {
            ("float-quantized", json!({"strategy": "block", "block_structure": size, "group_size": null}))
        }
        (_, Granularity::Tensor) => ("float-quantized", ungrouped("tensor")),
        _ => ("float-quantized", ungrouped("channel")),
    };
    let activations = match (scheme.granularity, is_calibrated) {
        (Granularity::Group(_), false) => Value::Null,
        (Granularity::Group(_), true) => arguments("local".into(), nvfp4),
        (_, true) => arguments(false.into(), ungrouped("tensor")),
        (Granularity::Block([_, columns]), false) => {
            arguments(true.into(), json!({"strategy": "group", "group_size": columns}))
        }
        (_, false) => arguments(true.into(), ungrouped("token")),
    };
    object(
        json!({"targets": [], "format": format, "input_activations": activations, "weights": arguments(false.into(), weights)}),
    )
}
