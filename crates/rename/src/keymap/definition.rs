//! A key map as its TOML file spells it. `docs/recipes-and-maps.md` is the reference.

use indexmap::IndexMap;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Definition {
    /// The version is checked before the map is parsed. This field only lets the key be present.
    #[serde(rename = "format-version", alias = "format_version")]
    _format_version: u64,
    pub about: String,
    pub extends: Option<String>,
    pub model_types: Vec<String>,
    pub params_keys: Vec<String>,
    pub not_for: Vec<String>,
    pub carry: Vec<String>,
    pub never_carry: Vec<String>,
    pub placeholders: IndexMap<String, Names>,
    pub params: IndexMap<String, Vec<String>>,
    pub dialect: IndexMap<String, Dialect>,
    pub group: Vec<Group>,
    pub config: Vec<ConfigRecipe>,
}

impl Definition {
    /// Adds what `base` has. This map's own rules come first, and so win.
    pub fn extend(&mut self, mut base: Definition) {
        base.placeholders.append(&mut self.placeholders);
        base.params.append(&mut self.params);
        base.dialect.append(&mut self.dialect);
        base.config.append(&mut self.config);
        self.placeholders = base.placeholders;
        self.params = base.params;
        self.dialect = base.dialect;
        self.config = base.config;
        self.group.append(&mut base.group);
        self.carry.append(&mut base.carry);
        self.never_carry.append(&mut base.never_carry);
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Dialect {
    pub about: String,
    pub like: Option<String>,
    pub scale: Option<ScaleSpelling>,
    pub file: Option<String>,
    pub optional_prefixes: Vec<String>,
    pub input_only: bool,
    pub only_for: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ScaleSpelling {
    Scale,
    WeightScaleInv,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    #[serde(default)]
    pub prefix: IndexMap<String, String>,
    pub rules: Vec<Rule>,
}

#[derive(Deserialize)]
pub struct Rule {
    pub stack: Option<String>,
    pub count: Option<Number>,
    pub sizes: Option<Vec<Number>>,
    #[serde(default)]
    pub axis: usize,
    #[serde(flatten)]
    pub cells: IndexMap<String, CellOrNames>,
}

/// A number, or the name of a param.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(untagged, expecting = "a number, or the name of a param")]
pub enum Number {
    Given(usize),
    Param(String),
}

#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "a name, or a list of names")]
pub enum Names {
    One(String),
    Many(Vec<String>),
}

impl Names {
    pub fn as_slice(&self) -> &[String] {
        match self {
            Names::One(name) => std::slice::from_ref(name),
            Names::Many(names) => names,
        }
    }
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Cell {
    pub name: Names,
    #[serde(default)]
    pub aliases: Vec<Names>,
    pub rope: Option<Number>,
    pub heads: Option<Number>,
    #[serde(default)]
    pub swap_halves: bool,
    #[serde(default)]
    pub transpose: bool,
    #[serde(default)]
    pub flat: bool,
}

/// A cell, which may be written as its names alone.
pub struct CellOrNames(pub Cell);

impl<'de> Deserialize<'de> for CellOrNames {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        let table = if value.is_object() { value } else { serde_json::json!({"name": value}) };
        Cell::deserialize(table).map(CellOrNames).map_err(D::Error::custom)
    }
}

/// How to make some keys of a config.json from a params.json.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ConfigRecipe {
    pub dialect: String,
    pub when: Option<String>,
    pub values: Map<String, Value>,
    pub keys: IndexMap<String, Vec<String>>,
    pub rows: IndexMap<String, String>,
    pub null: Vec<String>,
    pub unneeded: Vec<String>,
}
