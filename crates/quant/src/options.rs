//! The options of `quantize`, as flags and as recipe keys.

use ckptforge_engine::{Input, one_or_many};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
#[group(skip)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Quantize {
    /// The format to write [default: quanto]
    #[arg(long, value_enum)]
    pub(crate) format: Option<Format>,

    /// Quantise the modules that this quanto map lists
    #[arg(long, value_name = "QUANTO_MAP")]
    pub(crate) map: Option<Input>,

    /// Quantise the modules that this file's `module_prefixes` lists
    #[arg(long, value_name = "FILE")]
    pub(crate) tier: Option<Input>,

    /// Take only the linear layers that match; a pattern that matches none (lm_head) adds what it names
    #[arg(long, value_name = "PAT")]
    #[serde(deserialize_with = "one_or_many")]
    pub(crate) include: Vec<String>,

    /// Leave alone the weights that match
    #[arg(long, value_name = "PAT")]
    #[serde(deserialize_with = "one_or_many")]
    pub(crate) exclude: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Format {
    /// optimum-quanto's FP8, with a scale for each row
    #[default]
    Quanto,
    /// FP8 with a power-of-two scale for every 32 values, in the compressed-tensors layout
    Mxfp8,
}
