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
    /// Names of which a checkpoint must have one, for the map to be picked without `--map`.
    pub requires: Vec<String>,
    pub carry: Vec<String>,
    pub never_carry: Vec<String>,
    pub placeholders: IndexMap<String, Names>,
    pub params: IndexMap<String, Vec<String>>,
    pub dialect: IndexMap<String, Dialect>,
    pub group: Vec<Group>,
    pub config: Vec<ConfigRecipe>,
    pub shape_config: Vec<ShapeConfig>,
    pub own_config: Option<OwnConfig>,
    pub ranks: Option<Ranks>,
}

impl Definition {
    /// Adds what `base` has. This map's own rules come first, and so win.
    pub fn extend(&mut self, mut base: Definition) {
        base.placeholders.append(&mut self.placeholders);
        base.params.append(&mut self.params);
        base.dialect.append(&mut self.dialect);
        base.config.append(&mut self.config);
        base.shape_config.append(&mut self.shape_config);
        self.placeholders = base.placeholders;
        self.params = base.params;
        self.dialect = base.dialect;
        self.config = base.config;
        self.shape_config = base.shape_config;
        self.own_config = self.own_config.take().or(base.own_config);
        self.ranks = self.ranks.take().or(base.ranks);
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
    pub not_for: Vec<String>,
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
    pub prefix: Prefixes,
    /// For a source in each dialect, what must hold for the rules to apply.
    #[serde(default)]
    pub when: IndexMap<String, Names>,
    pub rules: Vec<Rule>,
}

/// What comes before a rule's names in each dialect.
pub type Prefix = IndexMap<String, String>;

/// A group's rules are repeated for each of its prefixes.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a table with a prefix for each dialect, or a list of such tables")]
pub enum Prefixes {
    One(Prefix),
    Many(Vec<Prefix>),
}

impl Default for Prefixes {
    fn default() -> Prefixes {
        Prefixes::One(Prefix::new())
    }
}

impl Prefixes {
    pub fn as_slice(&self) -> &[Prefix] {
        match self {
            Prefixes::One(prefix) => std::slice::from_ref(prefix),
            Prefixes::Many(prefixes) => prefixes,
        }
    }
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
    #[serde(default)]
    pub interleave: Interleave,
    pub reshape: Option<Reshape>,
}

/// Whether joined parts take turns: row by row, or in so many rounds.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(untagged, expecting = "true, a number of rounds, or the name of a param")]
pub enum Interleave {
    ByRow(bool),
    Rounds(Number),
}

impl Default for Interleave {
    fn default() -> Interleave {
        Interleave::ByRow(false)
    }
}

/// The shapes before and after, since a rule must run in both directions.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reshape {
    pub from: Vec<Side>,
    pub to: Vec<Side>,
}

/// A size, or 0 for the size that this axis has in the other shape, or -1 for all that is left.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(untagged, expecting = "a size, 0, -1, or the name of a param")]
pub enum Side {
    Given(i64),
    Param(String),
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

/// How to make some keys of a config.json from the tensors' shapes.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ShapeConfig {
    pub dialect: String,
    /// Formulas that must all hold for the section to apply.
    pub when: Option<Names>,
    /// The classes whose configs are replaced. A config that names any other class is kept.
    pub replaces: Vec<String>,
    /// Keys that need a value from a later section or from the source's config.
    pub open: Vec<String>,
    pub values: Map<String, Value>,
    /// What the released models have, where shapes show nothing. The source's config takes precedence.
    pub assumed: Map<String, Value>,
    /// A formula for each key, or a list of formulas for a list.
    pub measured: IndexMap<String, Names>,
    /// Keys that only some released models need, each with the warning to give if the source's config lacks it.
    pub caveats: IndexMap<String, String>,
}

/// A config that one dialect's code has beside config.json, and the keys that mean the same in both.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct OwnConfig {
    pub dialect: String,
    pub file: String,
    /// What every config.json of the family has.
    #[serde(default)]
    pub values: Map<String, Value>,
    /// The keys that the dialect's code takes, and config.json has nothing for.
    #[serde(default)]
    pub unpaired: Vec<String>,
    pub pairs: Vec<Pair>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Pair {
    pub own: String,
    /// A dotted path in config.json.
    pub hf: String,
    /// Other forms in which config.json may hold the value. They are read first, and never written.
    #[serde(default)]
    pub also: Vec<Spelling>,
    /// What each side's code assumes where its config is silent.
    pub own_default: Option<Value>,
    pub hf_default: Option<Value>,
    /// The own value that config.json expresses by leaving the key out.
    pub off: Option<Value>,
    /// An earlier own key, whose `off` makes this pair needless.
    pub with: Option<String>,
    /// What config.json must also have if it has this key, by dotted paths.
    #[serde(default)]
    pub adds: Map<String, Value>,
    /// The value is not read: it is the number of blocks that the tensors' names have beneath this module.
    pub blocks: Option<String>,
    /// Earlier own keys. The value is a list, which is filled with zeros up to their sum.
    #[serde(default)]
    pub length: Vec<String>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "a key, or a table of `count` and `in`, `each` and `as`, or `product`"
)]
pub enum Spelling {
    Key(String),
    /// How often a value occurs in a list.
    Count {
        count: Value,
        r#in: String,
    },
    /// A list, with each entry replaced by the first of its choices that is a number, or a key that is there.
    Each {
        each: String,
        r#as: IndexMap<String, Vec<Value>>,
    },
    /// The product of some keys, rounded down.
    Product {
        product: Vec<String>,
    },
}

/// How a dialect's tensors are shared among tensor-parallel ranks. Each rank has a copy of all that is not listed.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Ranks {
    pub dialect: String,
    pub split: Vec<Split>,
    /// Weights that go whole to one rank, by the number in `{expert}`.
    pub dealt: Vec<String>,
    /// Weights that the ranks hold in BF16, even if the model has them quantised.
    pub plain: Vec<String>,
    /// Params that the number of ranks must divide.
    pub divides: Vec<String>,
    /// Tensors, each with the params whose product is its number of rows when no rank is missing.
    pub rows: IndexMap<String, Vec<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Split {
    pub axis: usize,
    pub names: Vec<String>,
    /// If given, the entry holds only for ranks whose piece is shorter on `axis` than this tensor is long.
    pub if_shorter_than: Option<String>,
}
