//! Why a mix or a cast is refused.

use ckptforge_codec::ggml::Unencodable;
use ckptforge_engine::{Error, some_of};

#[derive(Debug, thiserror::Error)]
pub(super) enum MixError {
    #[error("the GGUF has no `{0}`, by which llama.cpp's mixes choose types. Is it a whole model?")]
    NoKey(String),
    #[error("the GGUF's `{0}` is not a count")]
    NoCount(String),
    #[error("ComfyUI-GGUF cannot decode {0}; choose another format, such as Q4_K_M")]
    NotForDenoisers(String),
    #[error(
        "these are quantised already, in other types than {mix} would give them: {}. To round them again, chain dequantize and \
         quantize in a recipe",
        some_of(names)
    )]
    Rounded { mix: String, names: Vec<String> },
    #[error(
        "the patterns take only some of the weights that make up {}; a tensor has one type, so name all of its \
         weights or none",
        some_of(.0)
    )]
    PartOfTensor(Vec<String>),
    #[error("--importance would do nothing: {0}")]
    NoUseForImportance(String),
    #[error("{0} is too coarse without an imatrix; give --importance, or use Q2_K")]
    NoImatrix(String),
    #[error("{mix} is too coarse without statistics, and the imatrix lacks {}; use Q2_K", some_of(names))]
    NoStatistics { mix: String, names: Vec<String> },
    #[error("`{name}` {why}, so it cannot be {kind}; leave it out with --exclude")]
    Unencodable { name: String, kind: &'static str, why: Unencodable },
}

impl From<MixError> for Error {
    fn from(error: MixError) -> Error {
        Error::rejected(error)
    }
}
