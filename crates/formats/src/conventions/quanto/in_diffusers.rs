//! The config block by which diffusers' `from_pretrained` reads quanto's layers.
//!
//! diffusers quantises every Linear unless the block lists the last segment of its name. So `proj_out` there means the
//! model's last layer and also `single_transformer_blocks.0.proj_out`, and a whole name matches nothing.

use std::collections::BTreeSet;

use ckptforge_engine::names;
use serde_json::json;

use super::qtype::{NAME, NONE, qtype};
use crate::block::{Object, object};
use crate::diffusion::Diffusion;
use crate::model::Model;

/// The key that tells diffusers' block from transformers'.
pub(crate) const DTYPE_KEY: &str = "weights_dtype";
pub(crate) const LIST_KEY: &str = "modules_to_not_convert";

/// The last segment of the module of `weight`.
pub fn last_segment(weight: &str) -> &str {
    names::split_last(names::module_of(weight)).1
}

/// The matrices that diffusers may hold in Linears, and that are not quantised.
pub(crate) fn plain_linears(model: &Model) -> Vec<&String> {
    let diffusion = Diffusion::of(model);
    let matrices =
        model.plain().filter(|(name, tensor)| name.ends_with(".weight") && tensor.spec.shape.len() == 2);
    matrices.map(|(name, _)| name).filter(|name| !diffusion.is_bare(name)).collect()
}

/// The plain Linears that no list can tell from quantised ones.
pub(crate) fn namesakes(model: &Model) -> Vec<&String> {
    let quantized: BTreeSet<&str> = model.quantized().map(|(name, _)| last_segment(name)).collect();
    plain_linears(model).into_iter().filter(|name| quantized.contains(last_segment(name))).collect()
}

/// What the block calls the type of the codes, if all weights are quanto's and have one type that it can name.
pub(crate) fn weights_dtype(model: &Model) -> Option<&'static str> {
    let qtypes =
        model.quantized().map(|(_, weight)| (weight.layout.convention == NAME).then(|| qtype(weight)));
    match Vec::from_iter(qtypes.collect::<Option<BTreeSet<_>>>()?)[..] {
        ["qfloat8_e4m3fn"] => Some("float8"),
        ["qint8"] => Some("int8"),
        ["qint4"] => Some("int4"),
        ["qint2"] => Some("int2"),
        _ => None,
    }
}

/// Returns `None` if no block can describe the model.
pub(super) fn describe(model: &Model) -> Option<Object> {
    let mut entries = model.declarations.tables.get(NAME).into_iter().flatten();
    if entries.any(|(_, entry)| entry["activations"] != NONE) || !namesakes(model).is_empty() {
        return None;
    }
    let plain: BTreeSet<&str> = plain_linears(model).into_iter().map(|name| last_segment(name)).collect();
    Some(object(json!({"quant_method": NAME, DTYPE_KEY: weights_dtype(model)?, LIST_KEY: plain})))
}
