//! Which loaders open a checkpoint.

use std::collections::{BTreeMap, BTreeSet};

use crate::checkpoint::Checkpoint;
use crate::layout::{self, BLOCK_KEY, Code, FP8_CHANNEL, Family, NF3, NVFP4_MODELOPT, Quantised, Tile};
use crate::roles::{self, Role};
use crate::stage::PlanContext;
use crate::{names, some_of};

const NOT_TRANSFORMERS: &str = "vLLM reads this layout, but has not been run on it; not transformers";

/// Says which loaders open the checkpoint, and warns where the answer may surprise.
pub(crate) fn loaders(
    checkpoint: &Checkpoint,
    weights: &[Quantised],
    is_single_file: bool,
    context: &mut PlanContext,
) -> String {
    if checkpoint.is_requantised {
        warn_of_split_siblings(checkpoint, weights, context);
    }
    if let Some(why) = why_no_loader(checkpoint, weights) {
        context.warn(format!("only ckptforge opens the result: {why}"));
        return format!("only ckptforge: {why}");
    }
    if let Some(loaders) = checkpoint.packers.first().and_then(|packer| packer.loaders(is_single_file)) {
        return loaders.into();
    }
    let is_packed = !checkpoint.packers.is_empty();
    let needs_config = is_packed
        || weights
            .iter()
            .any(|weight| ![Family::Quanto, Family::Comfy, Family::Foreign].contains(&weight.layout.family));
    let describes_a_model =
        checkpoint.config.values.keys().any(|key| ![BLOCK_KEY, "dfloat11_config"].contains(&key.as_str()));
    if needs_config && is_single_file {
        context.warn(
            "this format's loaders need a config.json, which a single file lacks; write a folder to get one",
        );
    } else if needs_config && !describes_a_model {
        context.warn("the source has no config.json, so the one written describes only the format; pass the model's with --config");
    }
    let loaders = match (weights.first(), transformers_objection(checkpoint, weights)) {
        _ if is_packed => {
            "dfloat11 (DFloat11Model.from_pretrained); any other loader needs `ckptforge decompress` first"
                .into()
        }
        (None, _) => "any loader of safetensors files".into(),
        _ if weights.iter().any(|weight| *weight.layout == NF3) => NF3.loaders.into(),
        _ if layout::family_of(weights, &checkpoint.config) == Some(Family::ModelOpt) => {
            NVFP4_MODELOPT.loaders.into()
        }
        (_, Some(objection)) => {
            context.warn(format!("transformers {objection}"));
            format!("{NOT_TRANSFORMERS}, which {objection}")
        }
        (Some(weight), None) => weight.layout.loaders.to_owned(),
    };
    if checkpoint.is_renamed {
        format!("{loaders}; the model's code must expect the new names")
    } else {
        loaders
    }
}

fn why_no_loader(checkpoint: &Checkpoint, weights: &[Quantised]) -> Option<String> {
    let mut layouts: BTreeSet<&str> = weights.iter().map(|weight| weight.layout.name).collect();
    let has_block = checkpoint.config.get(BLOCK_KEY).is_some();
    let has = |family: Family| weights.iter().any(|weight| weight.layout.family == family);
    let is_readable = match layout::family_of(weights, &checkpoint.config) {
        _ if !checkpoint.packers.is_empty() => layouts.insert("df11") && weights.is_empty(),
        _ if layouts.contains(NF3.name) && !has_block => {
            return Some("NF3 is served only inside a hybrid; see `ckptforge hybrid`".into());
        }
        Some(_) => true,
        // The source's own config may describe its mix, unless that mix needs a map besides.
        None => weights.is_empty() || (!checkpoint.is_requantised && has_block && !has(Family::Quanto)),
    };
    if !is_readable {
        return Some(format!("no loader reads a mix of {}", Vec::from_iter(layouts).join(", ")));
    }
    let is_no_linear = |weight: &&Quantised| {
        weight.shape.len() == 2
            && [Role::Embedding, Role::Conv1d].contains(&Role::of(weight.module(), &checkpoint.config))
    };
    let suspects = names::fold(weights.iter().filter(is_no_linear).map(Quantised::module));
    (checkpoint.is_requantised && !suspects.is_empty()).then(|| {
        format!(
            "loaders quantise only Linear layers, and by their names these are not: {}",
            some_of(&suspects)
        )
    })
}

/// What transformers 5.21 gets wrong about a layout that it otherwise reads.
fn transformers_objection(checkpoint: &Checkpoint, weights: &[Quantised]) -> Option<&'static str> {
    let block = layout::block_size(&checkpoint.config);
    weights.iter().find_map(|weight| {
        let sides = weight.shape.iter().rev().zip(block.iter().rev());
        let is_ragged = weight.layout.tile == Tile::Block && sides.into_iter().any(|(size, block)| size > block && size % block != 0);
        let is_expert = weight.name.split('.').any(|segment| segment == "experts");
        match weight.layout.family {
            Family::FineGrained if weight.shape.len() > 2 => Some("drops the scales of stacked experts when it dequantises at load, as it does on a CPU"),
            Family::FineGrained if is_ragged => Some("misreads or rejects blocks that are cut short at a matrix's edge"),
            Family::CompressedTensors if weight.shape.len() > 2 || (is_expert && *weight.layout != FP8_CHANNEL) => {
                Some("reads routed experts only one by one, as fp8-channel or as fp8-block in its default layout")
            }
            Family::CompressedTensors if is_ragged => Some("cannot run blocks that are cut short at a matrix's edge"),
            _ => None,
        }
    })
}

/// A server fuses q, k and v, and gate and up, into one matrix, which has one format.
fn warn_of_split_siblings(checkpoint: &Checkpoint, weights: &[Quantised], context: &mut PlanContext) {
    let plain =
        layout::plain(&checkpoint.tensors, weights).into_iter().map(|(name, _)| (name.as_str(), None));
    let dtype = |weight: &Quantised| match weight.layout.code {
        Code::Opaque if weight.layout.family == Family::Quanto => {
            layout::quanto_qtype(weight, checkpoint).into()
        }
        _ => weight.tensor(0, checkpoint).spec.dtype.to_string(),
    };
    let formats = plain.chain(
        weights.iter().map(|weight| (weight.name.as_str(), Some((weight.layout.name, dtype(weight))))),
    );
    let formats: BTreeMap<&str, _> =
        formats.filter_map(|(name, format)| Some((names::module_of_weight(name)?, format))).collect();
    let differs = |module: &&str| {
        roles::siblings(module)
            .iter()
            .any(|sibling| formats.get(sibling.as_str()).is_some_and(|other| *other != formats[module]))
    };
    let split = names::fold(formats.keys().copied().filter(differs));
    if !split.is_empty() {
        context.warn(format!(
            "servers fuse these modules, but they are in different formats: {}",
            some_of(&split)
        ));
    }
}
