//! Gives tensors the names that ComfyUI's models have in memory, and takes that back.
//!
//! ComfyUI strips a prefix and respells some names as it loads a plain file. Its DF11 nodes do neither, and leave
//! a parameter that they do not find uninitialised.

use std::collections::BTreeMap;
use std::mem::take;

use ckptforge_engine::{Checkpoint, Error, PlanContext, Result, is_usable_name};
use serde::{Deserialize, Serialize};

use crate::error::Df11Error;
use crate::lowered::Lowered;
use crate::presets::{self, Preset};

/// The key of a [`Respelling`] in the header's metadata.
const KEY: &str = "ckptforge.respelling";

/// How the stored names differ from the source's.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Respelling {
    /// What every name began with.
    prefix: String,
    /// The source's name for each stored one that differs by more than the prefix.
    names: BTreeMap<String, String>,
}

/// The prefix of a whole ComfyUI checkpoint, if every tensor has it and none is part of a quantised weight.
pub fn common_prefix(lowered: &Lowered) -> Option<&'static str> {
    let is_common =
        |prefix: &&String| lowered.checkpoint.tensors.keys().all(|name| name.starts_with(*prefix));
    presets::prefixes().iter().find(is_common).filter(|_| lowered.weights.is_empty()).map(String::as_str)
}

/// Renames the tensors for the nodes that read `preset`, and records how.
pub fn apply(preset: Preset, lowered: &mut Lowered, context: &mut PlanContext) -> Result<()> {
    let mut record = Respelling::default();
    if let Some(prefix) = common_prefix(lowered) {
        rename_all(&mut lowered.checkpoint, |name| name[prefix.len()..].into())?;
        for name in lowered.checkpoint.tensors.keys() {
            context.changed(&format!("stored without `{prefix}`, as ComfyUI's DF11 nodes need"), name);
        }
        record.prefix = prefix.into();
    }
    let lone = lowered.lone_tensors().into_iter().map(|(name, _)| name);
    let respelt: BTreeMap<String, String> =
        lone.filter_map(|name| Some((name.clone(), preset.respelt(name)?))).collect();
    rename_all(&mut lowered.checkpoint, |name| respelt.get(name).map_or(name, String::as_str).into())?;
    for (old, new) in respelt {
        context.changed("respelt as ComfyUI's DF11 nodes need, to", &new);
        record.names.insert(new, old);
    }
    if !record.prefix.is_empty() || !record.names.is_empty() {
        lowered.checkpoint.metadata.insert(KEY.into(), serde_json::json!(record).to_string());
    }
    Ok(())
}

/// Gives a decompressed checkpoint the names of its source, if it has a record of others.
pub fn undo(checkpoint: &mut Checkpoint) -> Result<()> {
    let Some(text) = checkpoint.metadata.remove(KEY) else { return Ok(()) };
    let Respelling { prefix, names } =
        serde_json::from_str(&text).map_err(|_| Error::rejected(Df11Error::BadRespelling))?;
    // The prefix is put before every name, so an arbitrary one could exhaust the memory.
    if !prefix.is_empty() && !presets::prefixes().contains(&prefix) {
        return Err(Error::rejected(Df11Error::BadRespelling));
    }
    rename_all(checkpoint, |name| format!("{prefix}{}", names.get(name).map_or(name, String::as_str)))
}

fn rename_all(checkpoint: &mut Checkpoint, rename: impl Fn(&str) -> String) -> Result<()> {
    for (old, tensor) in take(&mut checkpoint.tensors) {
        let new = rename(&old);
        if !is_usable_name(&new) || checkpoint.tensors.insert(new.clone(), tensor).is_some() {
            return Err(Error::rejected(Df11Error::CannotRespell { old, new }));
        }
    }
    Ok(())
}
