//! compressed-tensors, which llm-compressor writes, and transformers and vLLM read.

use std::collections::BTreeMap;

use ckptforge_engine::Dtype::{F8_E4M3, F32, U8};
use ckptforge_engine::names;
use serde_json::{Value, json};

use super::foreign::FP8_TENSOR;
use crate::block::{Block, Object, is_unset, object};
use crate::convention::{Convention, Reading};
use crate::layout::Spelling::{Sibling, Suffix};
use crate::layout::{EXPONENT, FLOAT, FP8, Layout, Purpose, ScaleUse, Slot};
use crate::model::Model;
use crate::scheme::{Element, Granularity, Scheme};
use crate::unquantized;
use crate::weight::Quantized;

pub const NAME: &str = "compressed-tensors";

pub static MXFP8: Layout = Layout {
    name: "mxfp8",
    convention: NAME,
    scheme: Scheme::new(Element::Byte, Granularity::Group(32)),
    scale_use: ScaleUse::DivideByGlobal,
    slots: &[Slot::codes("", &[F8_E4M3]), Slot::scales("_scale", EXPONENT)],
    loaders: "transformers with compressed-tensors; vLLM reads this layout too, but has not been run on it",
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
            groups
                .entry(key)
                .or_insert_with(|| (describe_group(weight), Vec::new()))
                .1
                .push(names::module_of(name));
        }
        let is_uniform = groups.len() == 1;
        let mut format = json!("mixed-precision");
        let mut rendered = Object::new();
        for (index, (mut group, modules)) in groups.into_values().enumerate() {
            group["targets"] = if is_uniform { json!(["Linear"]) } else { json!(modules) };
            if is_uniform {
                format = group["format"].clone();
            }
            rendered.insert(format!("group_{index}"), group.into());
        }
        Some(object(json!({
            "quant_method": NAME,
            "format": format,
            "quantization_status": "compressed",
            "config_groups": rendered,
            "ignore": unquantized::modules(model),
        })))
    }

    fn update(&self, model: &Model, mut block: Object) -> Option<Object> {
        retarget(&mut block)?;
        Some(unquantized::relist(block, "ignore", model))
    }
}

/// Makes a block's one group take every Linear. Returns `None` if the block has several groups.
pub(super) fn retarget(block: &mut Object) -> Option<()> {
    let groups = block.get_mut("config_groups")?.as_object_mut().filter(|groups| groups.len() == 1)?;
    groups.values_mut().next()?.as_object_mut()?.insert("targets".into(), json!(["Linear"]));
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

/// The config group for weights like `weight`, with its targets still empty.
fn describe_group(weight: &Quantized) -> Object {
    let bits = if weight.scheme.element == Element::Fp4 { 4 } else { 8 };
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

    let (format, weights) = match (weight.scheme.element, weight.scheme.granularity) {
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
    let activations = match (weight.scheme.granularity, weight.is_calibrated()) {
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
