//! What the final checkpoint says about itself: its config block, and which loaders open it.

use std::collections::{BTreeMap, BTreeSet};

use crate::checkpoint::Checkpoint;
use crate::layout::{self, Family, Quantised};
use crate::names;
use crate::roles::{self, Role};
use crate::stage::Notes;

const BLOCK_KEY: &str = "quantization_config";

/// Renders the config's quantisation block anew, if a stage has outdated it.
pub(crate) fn update_config(checkpoint: &mut Checkpoint, weights: &[Quantised]) {
    if !checkpoint.is_requantised {
        return;
    }
    let only = weights
        .first()
        .map(|weight| weight.layout)
        .filter(|only| weights.iter().all(|weight| weight.layout == *only));
    match only.and_then(|layout| layout::render_block(layout, &unquantised_modules(checkpoint, weights))) {
        Some(block) => drop(checkpoint.config.values.insert(BLOCK_KEY.into(), block)),
        None => checkpoint
            .config
            .values
            .retain(|key, block| key != BLOCK_KEY || !layout::is_rendered_block(block)),
    }
}

/// Every module that a loader could take for a Linear, and that is not quantised.
fn unquantised_modules(checkpoint: &Checkpoint, weights: &[Quantised]) -> Vec<String> {
    let plain = layout::plain(&checkpoint.tensors, weights)
        .into_iter()
        .map(|(name, tensor)| (name.clone(), tensor.clone()));
    let matrices = plain
        .chain(checkpoint.packers.iter().flat_map(|packer| packer.inputs()))
        .filter(|(_, tensor)| tensor.spec.shape.len() == 2);
    let mut modules: Vec<String> =
        matrices.filter_map(|(name, _)| names::module_of_weight(&name).map(str::to_owned)).collect();
    // A tied head is in the model though not in the files.
    if !weights.iter().any(|weight| weight.module() == roles::head_module()) {
        modules.push(roles::head_module().into());
    }
    modules.sort_by(|a, b| names::natural_order(a, b));
    modules.dedup();
    modules
}

/// The weights of each layout, and the groups to be packed, folded.
pub(crate) fn layouts(checkpoint: &Checkpoint, weights: &[Quantised]) -> BTreeMap<String, Vec<String>> {
    let groups = checkpoint.packers.iter().map(|packer| ("df11", packer.name()));
    let mut layouts: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (layout, name) in weights.iter().map(|weight| (weight.layout.name, weight.module())).chain(groups) {
        layouts.entry(layout).or_default().push(name);
    }
    layouts.into_iter().map(|(layout, names)| (layout.into(), names::fold(names))).collect()
}

/// Says which loaders open the checkpoint, and warns where the answer may surprise.
pub(crate) fn loaders(
    checkpoint: &Checkpoint,
    weights: &[Quantised],
    is_single_file: bool,
    notes: &mut Notes,
) -> String {
    if let Some(why) = why_no_loader(checkpoint, weights) {
        notes.warn(format!("only ckptforge opens the result: {why}"));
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
        notes.warn(
            "this format's loaders need a config.json, which a single file lacks; write a folder to get one",
        );
    } else if needs_config && !describes_a_model {
        notes.warn("the source has no config.json, so the one written describes only the format; pass the model's with --config");
    }
    let loaders = match weights.first() {
        _ if is_packed => {
            "dfloat11 (DFloat11Model.from_pretrained); any other loader needs `ckptforge decompress` first"
        }
        Some(weight) => weight.layout.loaders,
        None => "any loader of safetensors files",
    };
    if checkpoint.is_renamed {
        format!("{loaders}, given model code that expects the new names")
    } else {
        loaders.into()
    }
}

fn why_no_loader(checkpoint: &Checkpoint, weights: &[Quantised]) -> Option<String> {
    let mut layouts: BTreeSet<&str> = weights.iter().map(|weight| weight.layout.name).collect();
    if !checkpoint.packers.is_empty() {
        layouts.insert("df11");
    } else if !checkpoint.is_requantised {
        // The source's own config may describe its mix, unless that mix needs a map besides.
        let is_quanto = |weight: &Quantised| weight.layout.family == Family::Quanto;
        if weights.iter().all(is_quanto)
            || (checkpoint.config.get(BLOCK_KEY).is_some() && !weights.iter().any(is_quanto))
        {
            return None;
        }
    }
    let is_all_quanto =
        checkpoint.packers.is_empty() && weights.iter().all(|weight| weight.layout.family == Family::Quanto);
    if layouts.len() > 1 && !is_all_quanto {
        return Some(format!("no loader reads a mix of {}", Vec::from_iter(layouts).join(", ")));
    }
    let is_no_linear = |weight: &&Quantised| {
        weight.shape.len() == 2
            && [Role::Embedding, Role::Conv1d].contains(&Role::of(weight.module(), &checkpoint.config))
    };
    let suspects = names::fold(weights.iter().filter(is_no_linear).map(Quantised::module));
    (!suspects.is_empty()).then(|| {
        format!(
            "loaders quantise only Linear layers, and by their names these are not: {}",
            crate::some_of(&suspects)
        )
    })
}
