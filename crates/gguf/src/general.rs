//! The keys under `general.` that describe a model to people: its name, size, licence and sampling defaults.

use std::collections::BTreeMap;

use ckptforge_engine::{Config, PlanContext, Result, SideFile};
use ckptforge_store::gguf::Keys;

use crate::model::Gguf;

/// `name` is the last segment of the source's path, and `gguf` has the exported tensors and the architecture's keys.
pub fn export(
    name: &str,
    _files: &BTreeMap<String, SideFile>,
    _config: &Config,
    _gguf: &Gguf,
    _context: &mut PlanContext,
) -> Result<Keys> {
    Ok(Keys::from([("general.type".into(), "model".into()), ("general.name".into(), name.into())]))
}
