//! Why quantising, dequantising or casting is refused.

use ckptforge_codec::grouped::Unencodable;
use ckptforge_engine::{Dtype, some_of};

#[derive(Debug, thiserror::Error)]
pub enum QuantError {
    #[error("give {0} or {1}, not both")]
    Exclusive(&'static str, &'static str),
    #[error(
        "--map takes a quanto map, which names its own format; select modules for other formats with --tier or --include"
    )]
    MapNeedsQuanto,
    #[error("--format {format} takes no {option} {value}")]
    NotForFormat { format: String, option: &'static str, value: String },
    #[error(
        "the quanto map asks for `{qtype}` weights in {}, which is no qtype of quanto's",
        some_of(modules)
    )]
    UnknownQtype { qtype: String, modules: Vec<String> },
    #[error(
        "the quanto map asks for quantised activations in {}; their scales come from calibration, which means running the model. \
         Set \"activations\" to \"none\"",
        some_of(.0)
    )]
    Activations(Vec<String>),
    #[error("cannot {verb} {}: {why}. Or leave that out with --exclude", some_of(modules))]
    Unfit { verb: &'static str, modules: Vec<String>, why: String },
    #[error("tensor `{name}` {why}, so it cannot be quantised; repair it, or leave it out with --exclude")]
    Unencodable { name: String, why: Unencodable },

    #[error(
        "these are FP8 with no scale: {}. If a shard or a scale was lost, get it back; if they were cast to FP8 unscaled, pass --allow-unscaled",
        some_of(.0)
    )]
    Unscaled(Vec<String>),
    #[error("these look like parts of quantised weights, but their companions are missing or do not fit them: {}", some_of(.0))]
    Strays(Vec<String>),
    #[error("cast needs --dtype")]
    NoDtype,
    #[error(
        "tensor `{name}` holds a value too large for {dtype}; choose a wider --dtype, or leave it out with --exclude"
    )]
    Overflow { name: String, dtype: Dtype },
}
