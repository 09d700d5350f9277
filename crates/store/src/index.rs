//! The index of a sharded model: which file holds each tensor.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde_json::{Value, json};

use crate::error::{Fault, Result, clipped};
use crate::paths::stays_inside;
use crate::{document, limits};

/// What a source's index says.
#[derive(Default)]
pub(crate) struct Listing {
    /// The shard of each tensor.
    pub weight_map: BTreeMap<String, String>,
    pub has_metadata: bool,
}

/// The shard of each tensor. Fails unless every shard's name is inside the index's folder.
pub(crate) fn read_index(path: &Path) -> Result<Listing> {
    let text = document::read_text(path)?;
    let mut index = document::parse_model_json(&text).map_err(|fault| fault.at(path))?.value;
    let weight_map = index.get_mut("weight_map").map(Value::take).unwrap_or_default();
    let files: BTreeMap<String, String> =
        serde_json::from_value(weight_map).map_err(|_| Fault::NotAnIndex.at(path))?;

    let shards: BTreeSet<&String> = files.values().collect();
    limits::SHARDS.check(shards.len()).map_err(|limit| Fault::from(limit).at(path))?;
    if let Some(shard) = shards.iter().find(|shard| !stays_inside(shard)) {
        return Err(Fault::ShardOutside(clipped(shard)).at(path));
    }
    Ok(Listing { weight_map: files, has_metadata: index["metadata"].is_object() })
}

/// An index as transformers writes it.
#[derive(serde::Serialize)]
pub struct Index<M> {
    metadata: Value,
    weight_map: M,
}

impl<M: serde::Serialize> Index<M> {
    /// `weight_map` gives the file of each tensor, sorted by the tensors' names.
    pub fn new(weight_map: M, total_size: u64) -> Index<M> {
        Index { metadata: json!({"total_size": total_size}), weight_map }
    }
}
