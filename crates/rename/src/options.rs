//! The options of `rename`, as flags and as recipe keys.

use std::num::NonZeroUsize;

use ckptforge_engine::{Input, Recorded, one_or_many};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

/// The options apply in this order: keep, drop, strip-prefix, map, sub, add-prefix.
#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
#[group(skip)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Rename {
    /// A built-in map (see `ckptforge maps`), a TOML map of your own, or a JSON file of {"old name": "new name"}
    #[arg(long, value_name = "NAME|FILE")]
    pub(crate) map: Option<Input>,

    /// The built-in map that was picked because `map` was not given. The recorded recipe keeps it.
    #[arg(skip)]
    #[serde(rename = "map", skip_deserializing, skip_serializing_if = "Recorded::is_unset")]
    pub(crate) picked: Recorded,

    /// The dialect (set of names) to write, such as hf or native; without --map, the built-in map that fits is used
    #[arg(long, value_name = "DIALECT")]
    pub(crate) to: Option<String>,

    /// The source's dialect [default: detected]
    #[arg(long, value_name = "DIALECT")]
    pub(crate) from: Option<String>,

    /// A number that the map needs and the config lacks, such as head_dim=128
    #[arg(long, value_name = "NAME=N")]
    #[serde(deserialize_with = "from_assignments")]
    pub(crate) param: Vec<String>,

    /// Apply a JSON map backwards, from its new names to its old ones
    #[arg(long)]
    pub(crate) reverse: bool,

    /// What to do with a tensor that the map lacks [default: error]
    #[arg(long, value_enum)]
    pub(crate) unmapped: Option<Unmapped>,

    /// Take only the tensors that match
    #[arg(long, value_name = "PAT")]
    #[serde(deserialize_with = "one_or_many")]
    pub(crate) keep: Vec<String>,

    /// Leave out the tensors that match
    #[arg(long, value_name = "PAT")]
    #[serde(deserialize_with = "one_or_many")]
    pub(crate) drop: Vec<String>,

    /// Remove this prefix from the names that have it
    #[arg(long, value_name = "P")]
    pub(crate) strip_prefix: Option<String>,

    /// Replace every match of REGEX, as Python's re.sub does; \1 or $1 is a group
    #[arg(long, num_args = 2, value_names = ["REGEX", "TEMPLATE"], allow_hyphen_values = true)]
    #[serde(serialize_with = "into_pairs", deserialize_with = "from_pairs")]
    pub(crate) sub: Vec<String>,

    /// Add this prefix to every name
    #[arg(long, value_name = "P")]
    pub(crate) add_prefix: Option<String>,

    /// Write a file for each of N tensor-parallel ranks, as the model's own code loads them
    #[arg(long, value_name = "N")]
    pub ranks: Option<NonZeroUsize>,

    /// Keep the source's files and tensor order, so that a file system with reflinks needs no new space
    #[arg(long)]
    pub keep_shards: bool,

    /// Whether the result is only compared with another model, so that no config is made from its shapes.
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) is_for_comparison: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Unmapped {
    #[default]
    Error,
    Keep,
    Drop,
}

fn into_pairs<S: Serializer>(flat: &[String], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(flat.chunks(2))
}

/// One `[regex, template]` pair, or a list of them.
fn from_pairs<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let value = Value::deserialize(deserializer)?;
    let pairs = Vec::<[String; 2]>::deserialize(&value)
        .or_else(|_| <[String; 2]>::deserialize(&value).map(|pair| vec![pair]));
    pairs
        .map(|pairs| pairs.concat())
        .map_err(|_| D::Error::custom("expected a list of [regex, template] pairs"))
}

/// `NAME=N`, a list of those, or a table of numbers.
fn from_assignments<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::Object(table) => Ok(table.iter().map(|(name, number)| format!("{name}={number}")).collect()),
        other => one_or_many(other).map_err(D::Error::custom),
    }
}
