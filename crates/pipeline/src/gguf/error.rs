//! Why a recipe does not go with a GGUF.

use ckptforge_engine::Error;

#[derive(Debug, thiserror::Error)]
pub(crate) enum GgufError {
    #[error("{0} cannot be used when DST is a GGUF")]
    WithOutput(&'static str),
    #[error("{0} cannot be used when SRC is a GGUF")]
    WithSource(&'static str),
    #[error(
        "this GGUF holds no tensors, only keys such as a vocabulary, so it has no model to convert; name the GGUF \
         that has the weights"
    )]
    NoTensors,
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
