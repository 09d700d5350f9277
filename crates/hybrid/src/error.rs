//! Why a hybrid cannot be built.

use std::path::PathBuf;

use ckptforge_engine::some_of;

#[derive(Debug, thiserror::Error)]
pub enum HybridError {
    #[error("give one of --bit-map, --keep-experts and --fit")]
    NeedsOneChoice,
    #[error(
        "--scores cannot be used with --bit-map, since a bit map has chosen the experts already; use --keep-experts or --fit"
    )]
    ScoresWithBitMap,
    #[error("--scale-rule is for the NF3 experts: weighted or absmax")]
    NotAnNf3Rule,
    #[error("--donor gives NVFP4 experts, so it cannot be used with --kept-format mxfp4")]
    DonorWithMxfp4,
    #[error("the source has no routed experts, such as `model.layers.3.mlp.experts.0.gate_proj.weight`")]
    NoExperts,
    #[error("both `{0}` and `{1}` have experts in a layer of that number, which a bit map cannot tell apart")]
    TwoStacksOfLayers(String, String),
    #[error("the experts of `{0}` are not numbered from 0 with three weights each")]
    Incomplete(String),
    #[error("{source_name}: layer {layer} {problem}")]
    Layer { source_name: &'static str, layer: String, problem: String },
    #[error(
        "--keep-experts {wanted}: it must be from 1 to {most}, since the loaders need a kept expert in every layer"
    )]
    KeepOutOfRange { wanted: usize, most: usize },
    #[error(
        "nothing fits in {wanted} bytes: the smallest possible size, with one expert kept a layer, is {smallest} bytes"
    )]
    TooSmall { wanted: u64, smallest: u64 },
    #[error(
        "the loaders of a hybrid would misread this model, since its experts or its tier are not all in the formats that they take"
    )]
    NotAHybrid,
    #[error("these experts cannot be copied from the donor, since {why}: {}", some_of(names))]
    Donor { why: DonorFault, names: Vec<String> },
    #[error("`{0}` belongs to an expert that has no down projection")]
    NoDownProjection(String),
    #[error("{}: it has no statistics of routed experts, such as `blk.3.ffn_down_exps.weight`", .0.display())]
    NoExpertStatistics(PathBuf),
    #[error("`{0}` is not BF16, F16 or F32, or holds NaN or infinity")]
    NoEnergy(String),
    #[error(
        "there is no module for the tier: no attention projection, shared expert or dense MLP is selected"
    )]
    EmptyTier,
}

/// Why a donor cannot give some weights.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum DonorFault {
    #[error("it does not hold them as ModelOpt NVFP4")]
    NotNvfp4,
    #[error("their shapes are not the source's")]
    Shape,
    #[error("their gate and up have different global scales, and the loaders apply gate's to both")]
    GlobalScales,
}
