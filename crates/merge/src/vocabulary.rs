//! An adapter that was trained with added tokens, and so holds a larger embedding and head than the model's.

use std::collections::BTreeSet;

use ckptforge_engine::{Spec, Tensor, names};
use ckptforge_formats::roles::Role;
use ckptforge_formats::{Model, Modules, config};
use serde_json::{Value, json};

use crate::error::Problem;

const KEY: &str = "vocab_size";

fn size(model: &Model) -> Option<usize> {
    config::stated(&model.config, KEY)?.as_u64()?.try_into().ok()
}

/// Whether a replacement of this `shape` differs from `weight` only in its number of tokens.
pub(crate) fn is_resize(model: &Model, weight: &Spec, shape: &[usize]) -> bool {
    match (weight.shape.split_first(), shape.split_first()) {
        (Some((old, old_rest)), Some((new, rest))) => {
            Some(*old) == size(model) && *new > 0 && old_rest == rest
        }
        _ => false,
    }
}

/// The new size of the vocabulary, if some of the `changed` weights have one. Fails unless an embedding and every
/// head have it, and no other weight.
pub(crate) fn new_size(model: &Model, changed: &[(String, Tensor)]) -> Result<Option<usize>, Problem> {
    let Some(old) = size(model) else { return Ok(None) };
    let rows = |shape: &[usize]| shape.first().copied();
    let is_resized = |(name, tensor): &&(String, Tensor)| {
        model.weights.get(name).is_some_and(|weight| rows(weight.shape()) == Some(old))
            && rows(&tensor.spec.shape) != Some(old)
    };
    let resized: Vec<&(String, Tensor)> = changed.iter().filter(is_resized).collect();
    let Some(size) = resized.first().and_then(|(_, tensor)| rows(&tensor.spec.shape)) else {
        return Ok(None);
    };

    let modules = Modules::of(&model.config);
    let role = |name: &str| {
        let weight = names::weight_of(names::parent(name)?);
        Some(modules.role(&weight, model.weights.get(&weight)?.shape()))
    };
    let at_size: BTreeSet<&String> = resized
        .iter()
        .filter(|(_, tensor)| rows(&tensor.spec.shape) == Some(size))
        .map(|(name, _)| name)
        .collect();
    let has_embedding = at_size.iter().any(|name| role(name) == Some(Role::Embedding));
    let is_left_behind = |name: &&String| match role(name) {
        _ if at_size.contains(name) => false,
        Some(Role::Head) => true,
        Some(Role::Embedding) if !has_embedding => true,
        _ => resized.iter().any(|(resized, _)| resized == *name),
    };
    let of_old_size = model.weights.iter().filter(|(_, weight)| rows(weight.shape()) == Some(old));
    let weights = names::fold(of_old_size.map(|(name, _)| name).filter(is_left_behind));
    if weights.is_empty() && has_embedding {
        Ok(Some(size))
    } else {
        Err(Problem::PartlyResized { size, weights })
    }
}

pub(crate) fn set_size(model: &mut Model, size: usize) {
    set_stated(model, KEY, json!(size));
}

/// Changes `key` wherever the config states it: at the top, or for the text model of a multimodal one.
pub(crate) fn set_stated(model: &mut Model, key: &str, value: Value) {
    let text_part = config::text_part(&model.config).cloned();
    for (own_key, stated) in &mut model.config.values {
        if own_key == key {
            *stated = value.clone();
        } else if Some(&*stated) == text_part.as_ref()
            && let Some(stated) = stated.get_mut(key)
        {
            *stated = value.clone();
        }
    }
}
