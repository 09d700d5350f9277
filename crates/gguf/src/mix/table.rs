//! The table of `mappings/gguf/mixes.toml`.

use std::sync::LazyLock;

use indexmap::IndexMap;
use serde::Deserialize;

use super::names::Names;
use super::rule::{Encoding, Role, Rule};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Table {
    pub never: Names,
    pub never_in: IndexMap<String, Names>,
    pub without_layers: Vec<String>,
    pub overrides: Vec<Rule>,
    pub roles: IndexMap<Role, Names>,
    pub fallbacks: IndexMap<String, Encoding>,
    mix: IndexMap<String, Mix>,
}

/// One of llama-quantize's presets, such as `Q4_K_M`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mix {
    #[serde(skip)]
    pub name: String,
    pub about: String,
    #[serde(default)]
    aliases: Vec<String>,
    pub(super) file_type: u32,
    pub(super) base: Encoding,
    pub(super) head: Encoding,
    #[serde(default)]
    pub(super) needs_importance: bool,
    #[serde(default)]
    pub(super) rules: Vec<Rule>,
}

pub(super) static TABLE: LazyLock<Table> = LazyLock::new(|| {
    let mut table: Table =
        toml::from_str(include_str!("../../../../mappings/gguf/mixes.toml")).expect("a valid built-in table");
    for (name, mix) in &mut table.mix {
        mix.name.clone_from(name);
    }
    table
});

impl Mix {
    /// The mix called `name`, in any letter case.
    pub fn named(name: &str) -> Option<&'static Mix> {
        TABLE
            .mix
            .values()
            .find(|mix| mix.aliases.iter().chain([&mix.name]).any(|own| own.eq_ignore_ascii_case(name)))
    }
}
