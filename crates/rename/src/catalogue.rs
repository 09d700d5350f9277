//! The built-in maps, for `ckptforge maps`.

use ckptforge_engine::{Error, Result};
use serde::Serialize;

use crate::error::RenameError;
use crate::keymap::builtin;

#[derive(Clone, Debug, Serialize)]
pub struct MapInfo {
    pub name: String,
    pub about: String,
    pub dialects: Vec<DialectInfo>,
    /// The TOML, when the map was asked for by name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<&'static str>,
}

#[derive(Clone, Debug, Serialize)]
pub struct DialectInfo {
    pub name: String,
    pub about: String,
    pub input_only: bool,
}

/// Every built-in map, or the one called `name`.
pub fn maps(name: Option<&str>) -> Result<Vec<MapInfo>> {
    if let Some(name) = name.filter(|name| !builtin::names().contains(name)) {
        return Err(Error::rejected(RenameError::NoSuchMap { name: name.into(), known: builtin::names() }));
    }
    let wanted = builtin::all().into_iter().filter(|map| name.is_none_or(|name| name == map.name));
    let described = wanted.map(|map| {
        let dialects = map.dialects.into_iter().map(|(name, dialect)| DialectInfo {
            name,
            about: dialect.about,
            input_only: dialect.input_only,
        });
        MapInfo {
            dialects: dialects.collect(),
            name: map.name,
            about: map.about,
            text: name.and_then(builtin::text),
        }
    });
    Ok(described.collect())
}
