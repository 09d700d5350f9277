//! What the final checkpoint says about itself: its config block, and its layouts.

use std::collections::BTreeMap;

use crate::checkpoint::Checkpoint;
use crate::layout::{self, BLOCK_KEY, Quantised};
use crate::names;
use crate::roles::{self, Role};

/// Renders the config's quantisation block anew, if a stage has outdated it.
pub(crate) fn update_config(checkpoint: &mut Checkpoint, weights: &[Quantised]) {
    if !checkpoint.is_requantised {
        return;
    }
    checkpoint.remove_side_file(layout::MODELOPT_FILE);
    match layout::render_block(checkpoint, weights, &unquantised_modules(checkpoint, weights)) {
        Some(block) => drop(checkpoint.config.values.insert(BLOCK_KEY.into(), block)),
        None if layout::is_dispensable(checkpoint, weights) => {
            drop(checkpoint.config.values.shift_remove(BLOCK_KEY))
        }
        None => {}
    }
    // DeepSeek-V4's config tells of its FP4 experts only here.
    if !weights.iter().any(|weight| {
        weight.layout.family == layout::Family::FineGrained && weight.layout.code == layout::Code::Fp4
    }) {
        checkpoint
            .config
            .values
            .retain(|key, value| key != "expert_dtype" || (value != "fp4" && !weights.is_empty()));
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
    // A plain stack of experts stands for its parent: loaders swap that module as a whole.
    let stacks = layout::plain(&checkpoint.tensors, weights)
        .into_iter()
        .filter(|(name, tensor)| roles::stack(name, &tensor.spec.shape, &checkpoint.config).is_some());
    modules.extend(stacks.filter_map(|(name, _)| names::parent(name).map(str::to_owned)));
    // A tied head is in the model though not in the files, and a loader may rename another to this.
    let is_head = |weight: &Quantised| Role::of(weight.module(), &checkpoint.config) == Role::Head;
    if roles::tied_embedding(checkpoint).is_some() || !weights.iter().any(is_head) {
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
