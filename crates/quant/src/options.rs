//! The options of `quantize`, as flags and as recipe keys.

use ckptforge_codec::Float;
use ckptforge_engine::{Dtype, Input, one_or_many};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::format::FormatName;

#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
#[group(skip)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Quantize {
    /// The format to write [default: quanto, or one that suits --loader; for a GGUF, q8_0]
    #[arg(long, value_enum, ignore_case = true)]
    pub(crate) format: Option<FormatName>,

    /// Quantise the modules that this quanto map lists, each to its qtype
    #[arg(long, value_name = "QUANTO_MAP")]
    pub(crate) map: Option<Input>,

    /// Quantise the modules that this file's `module_prefixes` lists
    #[arg(long, value_name = "FILE")]
    pub(crate) tier: Option<Input>,

    /// Quantise only the linear layers that match. A pattern for anything else, such as lm_head, adds it to all of them
    #[arg(long, value_name = "PAT")]
    #[serde(deserialize_with = "one_or_many")]
    pub include: Vec<String>,

    /// Do not quantise the weights that match, such as layers.0
    #[arg(long, value_name = "PAT")]
    #[serde(deserialize_with = "one_or_many")]
    pub exclude: Vec<String>,

    /// For quanto: the type of the codes [default: qfloat8_e4m3fn]
    #[arg(long, value_enum, value_name = "Q")]
    pub(crate) qtype: Option<Qtype>,

    /// The tensor names and config to write, for a format that loaders store in different ways
    #[arg(long, value_enum, value_name = "L")]
    pub(crate) layout: Option<LayoutName>,

    /// How scales are chosen [default: ceil for mxfp8, compressed-tensors for mxfp4, weighted for nf3]
    #[arg(long, value_enum, value_name = "R")]
    pub(crate) scale_rule: Option<ScaleRule>,

    /// For int4: how many values share a scale, 32, 64 or 128 [default: 128]. For int8-convrot: how many are rotated together [default: 256]
    #[arg(long, value_name = "N")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) group_size: Option<usize>,

    /// For int4: give each group a zero point
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) asymmetric: bool,

    /// A llama.cpp imatrix (activation statistics) of this model, for better scales in nf3, nvfp4, mxfp4, int4 and GGUF
    #[arg(long, value_name = "FILE")]
    pub importance: Option<Input>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub(crate) enum Qtype {
    #[default]
    #[serde(alias = "qfloat8", alias = "e4m3fn")]
    #[value(aliases = ["qfloat8", "e4m3fn"])]
    Qfloat8E4m3fn,
    #[serde(alias = "e5m2")]
    #[value(alias = "e5m2")]
    Qfloat8E5m2,
    #[serde(alias = "e4m3fnuz")]
    #[value(alias = "e4m3fnuz")]
    Qfloat8E4m3fnuz,
    Qint8,
    Qint4,
    Qint2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum LayoutName {
    /// The default of mxfp8, mxfp4 and nvfp4; for fp8-block, its FP8_BLOCK
    CompressedTensors,
    /// For mxfp8, mxfp4 and nvfp4
    Modelopt,
    /// The default of fp8-block: weight_scale_inv in F32
    Deepseek,
    /// For fp8-block, and for mxfp4 on routed experts: .scale in E8M0
    #[serde(alias = "dsv4")]
    #[value(alias = "dsv4")]
    DeepseekV4,
    /// For mxfp4, and its default where the experts are stored as gpt-oss stores them
    GptOss,
    /// The default of fp8-comfy: weight_scale and comfy_quant
    Current,
    /// For fp8-comfy: scale_weight and scaled_fp8
    Legacy,
    /// For mxfp8 and nvfp4, as ComfyUI reads them
    Comfy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ScaleRule {
    /// MX: nothing is clipped, as in vLLM and ModelOpt
    Ceil,
    /// MX: as compressed-tensors rounds
    CompressedTensors,
    /// MX: the OCP standard's, which clips
    Floor,
    /// NF3: the least error, weighted by each value's size
    Weighted,
    /// NF3: the largest value
    Absmax,
}

/// A `--dtype`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum FloatName {
    #[serde(alias = "bfloat16")]
    #[value(alias = "bfloat16")]
    Bf16,
    #[serde(alias = "float16", alias = "fp16")]
    #[value(aliases = ["float16", "fp16"])]
    F16,
    #[serde(alias = "float32", alias = "fp32")]
    #[value(aliases = ["float32", "fp32"])]
    F32,
}

impl FloatName {
    pub fn float(self) -> Float {
        match self {
            FloatName::Bf16 => Float::Bf16,
            FloatName::F16 => Float::F16,
            FloatName::F32 => Float::F32,
        }
    }
}

/// The `--dtype` of a cast.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum CastType {
    #[serde(alias = "bfloat16")]
    #[value(alias = "bfloat16")]
    Bf16,
    #[serde(alias = "float16", alias = "fp16")]
    #[value(aliases = ["float16", "fp16"])]
    F16,
    #[serde(alias = "float32", alias = "fp32")]
    #[value(aliases = ["float32", "fp32"])]
    F32,
    #[serde(alias = "float8_e4m3fn", alias = "fp8_e4m3fn", alias = "e4m3fn")]
    #[value(aliases = ["float8_e4m3fn", "fp8_e4m3fn", "e4m3fn"])]
    E4m3,
    #[serde(alias = "float8_e5m2", alias = "fp8_e5m2")]
    #[value(aliases = ["float8_e5m2", "fp8_e5m2"])]
    E5m2,
}

impl CastType {
    pub fn dtype(self) -> Dtype {
        match self {
            CastType::Bf16 => Dtype::BF16,
            CastType::F16 => Dtype::F16,
            CastType::F32 => Dtype::F32,
            CastType::E4m3 => Dtype::F8_E4M3,
            CastType::E5m2 => Dtype::F8_E5M2,
        }
    }
}
