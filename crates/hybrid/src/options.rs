//! The options of `hybrid`, as flags and as recipe keys.

use ckptforge_engine::{Input, Recorded, Size, one_or_many};
use ckptforge_quant::ScaleRule;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
#[group(skip)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Hybrid {
    /// The modules of the MXFP8 tier [default: those of `ckptforge tier`]
    #[arg(long, value_name = "FILE")]
    pub(crate) tier: Option<Input>,

    /// Take the modules that match out of the tier, so that they are not quantised
    #[arg(long, value_name = "PAT")]
    #[serde(deserialize_with = "one_or_many")]
    pub(crate) exclude: Vec<String>,

    /// A JSON file with each expert's bits, such as {"1": [4, 3, 3, 4]}, or a config.json with `hybrid_bit_map`
    #[arg(long, value_name = "FILE")]
    pub(crate) bit_map: Option<Input>,

    /// Keep the N best experts of each layer; the others become NF3
    #[arg(long, value_name = "N")]
    pub(crate) keep_experts: Option<usize>,

    /// Keep as many experts as fit in an output of this size, such as 350GB
    #[arg(long, value_name = "SIZE")]
    pub(crate) fit: Option<Size>,

    /// A JSON file with each expert's score, such as {"1": [9, 1, 1, 5]}; the highest are kept [default: those of `ckptforge score`]
    #[arg(long, value_name = "FILE")]
    pub(crate) scores: Option<Input>,

    /// A llama.cpp imatrix of this model: rank the experts and choose their scales by its activation statistics
    #[arg(long, value_name = "FILE")]
    pub importance: Option<Input>,

    #[arg(skip)]
    #[serde(rename = "scores", skip_deserializing, skip_serializing_if = "Recorded::is_unset")]
    pub(crate) surveyed: Recorded,

    /// How to store the tier [default: mxfp8]
    #[arg(long, value_enum)]
    pub(crate) dense: Option<Dense>,

    /// The format of the kept experts [default: nvfp4]
    #[arg(long, value_enum)]
    pub(crate) kept_format: Option<KeptFormat>,

    /// Copy the kept experts from this ModelOpt NVFP4 checkpoint
    #[arg(long, value_name = "CHECKPOINT")]
    pub(crate) donor: Option<Input>,

    /// How NF3 chooses its scales: weighted or absmax [default: weighted]
    #[arg(long, value_enum, value_name = "R", hide_possible_values = true)]
    pub(crate) scale_rule: Option<ScaleRule>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Dense {
    #[default]
    Mxfp8,
    /// Unquantised, for a loader that quantises it as it loads
    Bf16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum KeptFormat {
    #[default]
    Nvfp4,
    Mxfp4,
}
