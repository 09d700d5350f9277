//! Why a quantisation is refused.

use ckptforge_engine::some_of;

#[derive(Debug, thiserror::Error)]
pub enum QuantError {
    #[error("give --map or --tier, not both")]
    MapAndTier,
    #[error(
        "--map takes a quanto map, which names its own format; select modules for other formats with --tier or --include"
    )]
    MapNeedsQuanto,
    #[error(
        "the quanto map asks for `{qtype}` weights in {}; the only qtype that can be written is qfloat8_e4m3fn",
        some_of(modules)
    )]
    UnknownQtype { qtype: String, modules: Vec<String> },
    #[error(
        "the quanto map asks for quantised activations in {}; their scales come from calibration, which means running the model. \
         Set \"activations\" to \"none\"",
        some_of(.0)
    )]
    Activations(Vec<String>),
    #[error("cannot quantise {}: {why}; leave that out with --exclude", some_of(modules))]
    Unfit { modules: Vec<String>, why: String },
    #[error(
        "tensor `{0}` holds NaN or infinity, which cannot be quantised; repair it, or leave it out with --exclude"
    )]
    NotFinite(String),
}
