//! The `config_groups` of a block: what they say, and the group for a scheme.

use serde_json::{Value, json};

use super::integers;
use crate::block::{Object, object};
use crate::convention::Reading;
use crate::layout::{Layout, Purpose};
use crate::scheme::{Element, Granularity, Scheme};
use crate::weight::Quantized;

const GROUP_KEYS: &str = "targets weights input_activations output_activations format";
const WEIGHT_KEYS: &str = "num_bits type symmetric group_size strategy block_structure dynamic actorder observer \
    observer_kwargs scale_dtype zp_dtype";
pub(super) const FORMATS: &str = "float-quantized naive-quantized mxfp8-quantized mxfp4-pack-quantized nvfp4-pack-quantized \
    pack-quantized int-quantized mixed-precision dense";

pub(super) fn read_groups(block: &Object, reading: &mut Reading) {
    let groups = block.get("config_groups").and_then(Value::as_object);
    for group in groups.into_iter().flat_map(|groups| groups.values()) {
        // A group that is a list of targets has a preset's name for its key.
        let Some(group) = group.as_object() else { continue };
        reading.allow_keys(group, GROUP_KEYS);
        reading.allow_values(group, "format", FORMATS);
        let format =
            group.get("format").and_then(Value::as_str).or(block.get("format").and_then(Value::as_str));
        if let Some(scheme) =
            group.get("weights").and_then(|weights| read_weights(weights.as_object()?, reading))
        {
            reading.schemes.push(scheme);
            // Integers of eight bits that are not packed are bytes like any others.
            if matches!(scheme.element, Element::Integer { bits: 8, .. }) && format != Some("pack-quantized")
            {
                reading.schemes.push(Scheme { element: Element::Byte, ..scheme });
            }
        }
    }
}

fn read_weights(weights: &Object, reading: &mut Reading) -> Option<Scheme> {
    reading.allow_keys(weights, WEIGHT_KEYS);
    reading.allow_values(weights, "type", "float int");
    reading.allow_values(weights, "strategy", "tensor channel group tensor_group block");
    let get = |key: &str| weights.get(key).unwrap_or(&Value::Null);
    let is_integer = get("type") == "int";
    let is_symmetric = get("symmetric") != false;
    if !is_integer {
        // These two orders change only how the codes were chosen. The other adds a permutation.
        reading.allow_values(weights, "actorder", "weight static");
    }
    if !is_integer && !is_symmetric {
        reading.reject("symmetric", get("symmetric"));
    }
    let element = match get("num_bits").as_u64() {
        Some(bits @ 1..=8) if is_integer => Element::Integer { bits: bits as u32, is_symmetric },
        None if is_integer => Element::Integer { bits: 8, is_symmetric },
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

/// Whether [`describe_group`] says all that a loader must know of the weight.
pub(super) fn can_describe(weight: &Quantized) -> bool {
    let has = |purpose| weight.piece(purpose).is_some();
    if *weight.layout == integers::INT8 {
        let has_rows =
            weight.scheme == integers::INT8.scheme && weight.scales().spec.shape.len() == weight.shape.len();
        return has_rows && weight.pieces.len() == 2;
    }
    *weight.layout != integers::PACKED || !(has(Purpose::ColumnGroups) || has(Purpose::InputScale))
}

fn describe_integers(scheme: Scheme) -> Object {
    let arguments = |bits: u32, is_symmetric: bool, strategy: &str| json!({"num_bits": bits, "type": "int", "symmetric": is_symmetric, "strategy": strategy, "group_size": null, "dynamic": strategy == "token"});
    let (format, activations, weights) = match (scheme.element, scheme.granularity) {
        (Element::Integer { bits, is_symmetric }, Granularity::Group(size)) => {
            let mut weights = arguments(bits, is_symmetric, "group");
            weights["group_size"] = size.into();
            ("pack-quantized", Value::Null, weights)
        }
        (Element::Integer { bits, is_symmetric }, granularity) => {
            let strategy = if granularity == Granularity::Tensor { "tensor" } else { "channel" };
            ("pack-quantized", Value::Null, arguments(bits, is_symmetric, strategy))
        }
        _ => ("int-quantized", arguments(8, true, "token"), arguments(8, true, "channel")),
    };
    object(json!({"targets": [], "format": format, "input_activations": activations, "weights": weights}))
}

/// The config group for weights of this layout and scheme, with its targets still empty.
pub(super) fn describe_group(layout: &Layout, scheme: Scheme, is_calibrated: bool) -> Object {
    if [&integers::PACKED, &integers::INT8].contains(&layout) {
        return describe_integers(scheme);
    }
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
