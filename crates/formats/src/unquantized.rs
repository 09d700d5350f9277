//! The list of modules that a config block tells its loader to leave alone.

use std::collections::BTreeSet;

use ckptforge_engine::names;

use crate::block::{EXCLUSION_KEYS, Object};
use crate::model::Model;
use crate::roles::{self, Role};

/// Every module that a loader could take for a Linear, and that is not quantised.
pub(crate) fn modules(model: &Model) -> Vec<String> {
    let split = split_stacks(model);
    let mut modules = Vec::new();
    for (name, tensor) in model.plain() {
        if tensor.spec.shape.len() == 2 {
            modules.extend(names::module_of_weight(name));
        } else if split.contains(name) {
            modules.push(name);
        } else if roles::stack(name, &tensor.spec.shape, &model.config).is_some() {
            // Loaders swap the module that holds the stacks as a whole.
            modules.extend(names::parent(name));
        }
    }
    // A tied head is in the model though not in the files, and a loader may rename another head to this.
    let is_head = |name: &String| Role::of(names::module_of(name), &model.config) == Role::Head;
    if model.tied_embedding().is_some() || !model.quantized().any(|(name, _)| is_head(name)) {
        modules.push(roles::head_module());
    }
    modules.sort_by(|a, b| names::natural_order(a, b));
    modules.dedup();
    modules.into_iter().map(str::to_owned).collect()
}

/// The plain stacks of experts whose module holds quantised weights too.
pub(crate) fn split_stacks(model: &Model) -> BTreeSet<&String> {
    let has_quantized_sibling = |name: &str| {
        let (scope, _) = names::split_last(name);
        let siblings =
            model.weights.range(scope.to_owned()..).take_while(|(name, _)| name.starts_with(scope));
        siblings.into_iter().any(|(_, weight)| weight.quantized().is_some())
    };
    let stacks = model
        .plain()
        .filter(|(name, tensor)| roles::stack(name, &tensor.spec.shape, &model.config).is_some());
    stacks.map(|(name, _)| name).filter(|name| has_quantized_sibling(name)).collect()
}

/// Replaces every such list in `block` by a true one under `key`.
pub(crate) fn relist(mut block: Object, key: &str, model: &Model) -> Object {
    block.retain(|other, _| other == key || !EXCLUSION_KEYS.contains(&other.as_str()));
    block.shift_remove("modules_to_convert");
    block.insert(key.into(), modules(model).into());
    block
}
