//! The `quantization_config` block that describes a checkpoint's layouts.

use std::collections::BTreeMap;

use ckptforge_store::{Config, Dtype, limits};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Code, Family, Layout, MXFP8, NF3, Quantised, Tile};
use crate::checkpoint::Checkpoint;

pub const BLOCK_KEY: &str = "quantization_config";
pub const DEFAULT_BLOCK: [usize; 2] = [128, 128];

pub(super) const COMPRESSED_TENSORS: &str = "compressed-tensors";
pub(super) const FINE_GRAINED: &str = "fp8";
pub const MODELOPT: &str = "modelopt";

/// The rows and columns that share a scale in a layout with blocks.
pub fn block_size(config: &Config) -> [usize; 2] {
    let block = config.get(BLOCK_KEY).unwrap_or(&Value::Null);
    let groups = block["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
    let stated = [&block["weight_block_size"]]
        .into_iter()
        .chain(groups.map(|group| &group["weights"]["block_structure"]));
    stated
        .filter_map(|size| <[usize; 2]>::deserialize(size).ok())
        .find(|size| size.iter().all(|side| *side > 0 && limits::PARAM.check(*side).is_ok()))
        .unwrap_or(DEFAULT_BLOCK)
}

/// The one family that all of `weights` belong to.
pub fn family_of(weights: &[Quantised], config: &Config) -> Option<Family> {
    // MXFP8 has the same tensors in two families, so its company or the config decides.
    let is_modelopt = config.get(BLOCK_KEY).is_some_and(|block| block["quant_method"] == MODELOPT);
    let mut others =
        weights.iter().filter(|weight| *weight.layout != MXFP8).map(|weight| weight.layout.family).peekable();
    let family = others.peek().copied().unwrap_or(if is_modelopt {
        Family::ModelOpt
    } else {
        Family::CompressedTensors
    });
    let takes_mxfp8 = [Family::CompressedTensors, Family::ModelOpt].contains(&family);
    let is_one = others.all(|other| other == family)
        && (takes_mxfp8 || weights.iter().all(|weight| *weight.layout != MXFP8));
    (is_one && !weights.is_empty()).then_some(family)
}

/// The block for a model in which every Linear but those in `ignore` is one of `weights`.
/// `None` if no block can say that.
pub(crate) fn render_block(
    checkpoint: &Checkpoint,
    weights: &[Quantised],
    ignore: &[String],
) -> Option<Value> {
    let mut modules: BTreeMap<&str, (&Layout, Vec<&str>)> = BTreeMap::new();
    for weight in weights {
        modules.entry(weight.layout.name).or_insert((weight.layout, Vec::new())).1.push(weight.module());
    }
    let (groups, block) = (Vec::from_iter(modules.into_values()), block_size(&checkpoint.config));
    let rendered = match family_of(weights, &checkpoint.config)? {
        Family::CompressedTensors => compressed_tensors(&groups, block, ignore),
        Family::ModelOpt if groups.iter().all(|(layout, _)| **layout != NF3) => modelopt(&groups, ignore),
        Family::FineGrained => {
            let mut rendered = json!({"quant_method": FINE_GRAINED, "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block});
            if weights.iter().all(|weight| weight.tensor(1, checkpoint).spec.dtype == Dtype::F8_E8M0) {
                rendered["scale_fmt"] = "ue8m0".into();
            }
            rendered["modules_to_not_convert"] = ignore.into();
            rendered
        }
        _ => return None,
    };
    Some(keep_details(checkpoint.config.get(BLOCK_KEY), rendered))
}

/// A block for the same format may know more than the tensors do, such as how activations are
/// quantised. Then only its lists of modules are replaced.
fn keep_details(old: Option<&Value>, new: Value) -> Value {
    let is_same = |old: &&Value| {
        let algorithm = |block: &Value| {
            block["quant_algo"].as_str().map(|name| name.trim_start_matches("W4A16_").to_owned())
        };
        let strategies = |block: &Value| {
            Some(
                block["config_groups"]
                    .as_object()?
                    .values()
                    .map(|group| group["weights"]["strategy"].clone())
                    .collect::<Vec<_>>(),
            )
        };
        let is_plain = new["format"] != "mixed-precision"
            && new["quant_algo"] != "MIXED_PRECISION"
            && old["hybrid_bit_map"].is_null();
        let same_groups = new["quant_method"] != COMPRESSED_TENSORS || strategies(old) == strategies(&new);
        is_plain
            && same_groups
            && algorithm(old) == algorithm(&new)
            && ["quant_method", "format"].iter().all(|key| old[key] == new[key])
    };
    let Some(mut kept) = old.filter(is_same).and_then(Value::as_object).cloned() else { return new };
    kept.retain(|key, _| !["ignored_layers", "exclude_modules"].contains(&key.as_str()));
    kept.extend(
        ["ignore", "modules_to_not_convert"]
            .into_iter()
            .filter_map(|key| Some((key.into(), new.get(key)?.clone()))),
    );
    for group in kept
        .get_mut("config_groups")
        .and_then(Value::as_object_mut)
        .into_iter()
        .flat_map(|groups| groups.values_mut())
    {
        group
            .as_object_mut()
            .into_iter()
            .for_each(|group| drop(group.insert("targets".into(), json!(["Linear"]))));
    }
    Value::Object(kept)
}

/// Whether the tensors tell all that `block` does, so that nothing is needed to read them once it is gone.
pub(crate) fn is_dispensable(checkpoint: &Checkpoint, weights: &[Quantised]) -> bool {
    let needs_it = |weight: &Quantised| {
        weight.layout.family == Family::Foreign
            || (weight.layout.tile == Tile::Block && block_size(&checkpoint.config) != DEFAULT_BLOCK)
    };
    let is_quanto = checkpoint.config.get(BLOCK_KEY).is_some_and(|block| block["quant_method"] == "quanto");
    !weights.iter().any(|weight| needs_it(weight) || (is_quanto && weight.layout.family == Family::Quanto))
}

/// A layout's format in compressed-tensors, and the arguments of its weights and its activations.
pub(super) fn scheme(layout: &Layout, block: [usize; 2]) -> (&'static str, Value, Value) {
    let arguments = |bits: u8, is_dynamic: bool, mut more: Value| {
        (more["num_bits"], more["type"], more["symmetric"], more["dynamic"]) =
            (bits.into(), "float".into(), true.into(), is_dynamic.into());
        more
    };
    let grouped = |strategy: &str, size: usize, dtype: &str| json!({"strategy": strategy, "group_size": size, "scale_dtype": dtype});
    match (layout.code, layout.tile) {
        (Code::Byte, Tile::Group(size)) => {
            ("mxfp8-quantized", arguments(8, false, grouped("group", size, "torch.uint8")), Value::Null)
        }
        (_, Tile::Group(16)) => (
            "nvfp4-pack-quantized",
            arguments(4, false, grouped("tensor_group", 16, "torch.float8_e4m3fn")),
            Value::Null,
        ),
        (_, Tile::Group(size)) => {
            ("mxfp4-pack-quantized", arguments(4, false, grouped("group", size, "torch.uint8")), Value::Null)
        }
        (_, Tile::Block) => (
            "float-quantized",
            arguments(8, false, json!({"strategy": "block", "block_structure": block, "group_size": null})),
            arguments(8, true, json!({"strategy": "group", "group_size": block[1]})),
        ),
        _ => (
            "float-quantized",
            arguments(8, false, json!({"strategy": "channel", "group_size": null})),
            arguments(8, true, json!({"strategy": "token", "group_size": null})),
        ),
    }
}

fn compressed_tensors(groups: &[(&Layout, Vec<&str>)], block: [usize; 2], ignore: &[String]) -> Value {
    let group = |(index, (layout, modules)): (usize, &(&Layout, Vec<&str>))| {
        let (format, weights, activations) = scheme(layout, block);
        let targets = if groups.len() == 1 { &["Linear"][..] } else { modules };
        (
            format!("group_{index}"),
            json!({"targets": targets, "format": format, "input_activations": activations, "weights": weights}),
        )
    };
    json!({
        "quant_method": COMPRESSED_TENSORS,
        "format": if let [(only, _)] = groups { scheme(only, block).0 } else { "mixed-precision" },
        "quantization_status": "compressed",
        "config_groups": groups.iter().enumerate().map(group).collect::<Value>(),
        "ignore": ignore,
    })
}

/// A layout's name in ModelOpt, and its group size. Without calibration, NVFP4 is for weights only.
pub(super) fn algorithm(layout: &Layout) -> (&'static str, usize) {
    match (layout.code, layout.tile) {
        (Code::Byte, _) => ("MXFP8", 32),
        (_, Tile::Group(16)) => ("W4A16_NVFP4", 16),
        _ => ("MXFP4", 32),
    }
}

fn modelopt(groups: &[(&Layout, Vec<&str>)], ignore: &[String]) -> Value {
    let describe =
        |layout: &Layout| json!({"quant_algo": algorithm(layout).0, "group_size": algorithm(layout).1});
    let mut block = match groups {
        [(only, _)] => describe(only),
        _ => {
            let layers = groups
                .iter()
                .flat_map(|(layout, modules)| modules.iter().map(|module| (*module, describe(layout))));
            json!({"quant_algo": "MIXED_PRECISION", "quantized_layers": layers.collect::<Value>()})
        }
    };
    (block["quant_method"], block["ignore"]) = (MODELOPT.into(), ignore.into());
    block
}
