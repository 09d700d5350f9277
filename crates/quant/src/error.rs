//! Why quantising, dequantising or casting is refused.

use ckptforge_engine::some_of;

#[derive(Debug, thiserror::Error)]
pub enum QuantError {
    #[error("give {0} or {1}, not both")]
    Exclusive(&'static str, &'static str),
    #[error(
        "--map takes a quanto map, which names its own format; select modules for other formats with --tier or --include"
    )]
    MapNeedsQuanto,
    #[error(
        "--importance chooses the scales of --format nf3, nvfp4, mxfp4 and int4, and would do nothing for {0}"
    )]
    NoUseForImportance(&'static str),
    #[error("--format {0} is one of GGUF's mixes, so DST must end in .gguf, and no stage may follow")]
    MixOutsideGguf(&'static str),
    #[error("a GGUF cannot hold this format; give --format one of llama.cpp's mixes, such as q4_k_m or q8_0")]
    NotInGguf,
    #[error("--format {format} takes a --group-size among {sizes:?}, and not {size}")]
    GroupSize { format: String, size: usize, sizes: &'static [usize] },
    #[error("--format {format} takes no {}", format!("{option} {value}").trim_end())]
    NotForFormat { format: String, option: &'static str, value: String },
    #[error(
        "the quanto map asks for `{qtype}` weights in {}, which is not a qtype of quanto's",
        some_of(modules)
    )]
    UnknownQtype { qtype: String, modules: Vec<String> },
    #[error(
        "the quanto map asks for quantised activations in {}; their scales come from calibration, which means running the model. \
         Set \"activations\" to \"none\"",
        some_of(.0)
    )]
    Activations(Vec<String>),
    #[error("cannot {verb} these, since {why}: {}; leave them out with --exclude", some_of(modules))]
    Unfit { verb: &'static str, modules: Vec<String>, why: String },
    #[error(
        "the source's experts are in gpt-oss's mxfp4 layout, whose config block can describe no other quantised weight; \
         `dequantize` it first, or chain both in a recipe"
    )]
    BesideGptOss,
    #[error(
        "outside its experts, a hybrid's loaders read only MXFP8; give --format mxfp8, or dequantize it first"
    )]
    BesideHybrid,
    #[error(
        "the source's header has `_quantization_metadata`, which makes ComfyUI ignore the scales of the legacy layout; \
         leave out --layout legacy"
    )]
    LegacyBesideTable,
    #[error("the source holds these experts twice, in a stack and one by one: {}; remove the copy that is not wanted with `rename --drop`", some_of(.0))]
    HeldTwice(Vec<String>),

    #[error("the config says that the model is quantised, but these are FP8 with no scale: {}; a shard or a scale was lost", some_of(.0))]
    LostScales(Vec<String>),
    #[error(
        "these are FP8 with no scale: {}. If a shard or a scale was lost, get it back; if they were cast to FP8 unscaled, pass --allow-unscaled",
        some_of(.0)
    )]
    Unscaled(Vec<String>),
    #[error("these look like parts of quantised weights, but their companions are missing or do not fit them: {}", some_of(.0))]
    Strays(Vec<String>),
    #[error("cast needs --dtype")]
    NoDtype,
}
