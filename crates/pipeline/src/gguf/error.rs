//! Why a recipe does not go with a GGUF.

use ckptforge_engine::Error;

#[derive(Debug, thiserror::Error)]
pub(crate) enum GgufError {
    #[error("{0} does not go with a GGUF as DST")]
    WithOutput(&'static str),
    #[error("{0} does not go with a GGUF as SRC")]
    WithSource(&'static str),
    #[error("--pre-tokenizer is for a DST that ends in .gguf")]
    PreTokenizerUnused,
    #[error("the output would not open in {loader}; this GGUF is for {reader}")]
    OtherLoader { loader: String, reader: String },
}

impl From<GgufError> for Error {
    fn from(error: GgufError) -> Error {
        Error::rejected(error)
    }
}
