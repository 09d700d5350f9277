//! The `modelopt` block of a hybrid.

use std::collections::BTreeSet;

use ckptforge_engine::{layout, names, roles};
use serde_json::{Map, Value, json};

use crate::keep::BitMap;
use crate::options::KeptFormat;

/// `block` is a donor's, or empty. `modules` are all that have a matrix.
pub fn render(
    mut block: Map<String, Value>,
    modules: &[&str],
    bit_map: &BitMap,
    format: KeptFormat,
) -> Value {
    block.retain(|key, _| !["exclude_modules", "kept_format", "quantized_layers"].contains(&key.as_str()));
    let mut block = Value::Object(block);
    (block["quant_method"], block["quant_algo"], block["group_size"]) =
        (layout::MODELOPT.into(), "NVFP4".into(), 16.into());
    (block["ignore"], block["hybrid_bit_map"]) = (json!(ignore(modules)), json!(bit_map));
    if format == KeptFormat::Mxfp4 {
        block["kept_format"] = "mxfp4_e8m0k32".into();
    }
    block
}

/// Patterns for every module but the routed experts, those of the MXFP8 tier too.
///
/// They are wildcards, so that they also cover the names that a server gives to fused modules. None
/// ends in a layer's number: entries match as substrings, and `layers.1` would take layer 10's experts.
fn ignore(modules: &[&str]) -> BTreeSet<String> {
    let around_experts: BTreeSet<&str> = modules
        .iter()
        .filter(|module| roles::expert(module).is_some())
        .flat_map(|module| names::ancestors(module))
        .collect();
    let inner_names: BTreeSet<&str> = around_experts.iter().flat_map(|module| module.split('.')).collect();
    let pattern = |module: &str| {
        let widest = names::ancestors(module).chain([module]).filter(|outer| !names::is_numbered(outer));
        let block = names::ancestors(module).find(|outer| names::is_numbered(outer))?;
        let widest =
            widest.filter(|outer| outer.len() > block.len()).find(|outer| !around_experts.contains(outer))?;
        let (inside, beneath) = (&widest[block.len() + 1..], if widest == module { "" } else { ".*" });
        // A dense layer's `mlp` has the name that holds the experts of other layers.
        Some(if inner_names.contains(names::split_last(inside).1) {
            format!("{widest}{beneath}")
        } else {
            format!("*.{inside}{beneath}")
        })
    };
    let others = modules.iter().filter(|module| roles::expert(module).is_none());
    others
        .map(|module| pattern(module).unwrap_or_else(|| module.to_string()))
        .chain([roles::head_module().into()])
        .collect()
}
