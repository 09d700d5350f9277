//! Why a denoiser is not written as a GGUF, or not read from one.

use ckptforge_engine::{Error, some_of};

#[derive(Debug, thiserror::Error)]
pub(super) enum DenoiserError {
    #[error("ComfyUI-GGUF has no architecture for {model}; it has {}", known.join(", "))]
    Unknown { model: String, known: Vec<&'static str> },
    #[error(
        "ComfyUI-GGUF needs {family} under its makers' names, and no key map gives them ({why}); start from the \
         file that ComfyUI loads"
    )]
    NotNative { family: &'static str, why: String },
    #[error("ComfyUI-GGUF reads the denoiser of an all-in-one file, and not `{0}`; leave out --component")]
    OtherComponent(String),
    #[error(
        "ComfyUI-GGUF cannot load these, which are scalars or not floats: {}; if the model does without them, \
         remove them with `rename --drop`",
        some_of(.0)
    )]
    Unloadable(Vec<String>),
    #[error("`{0}` has a side of more than 2^31 values, which ComfyUI-GGUF cannot record")]
    TooLong(String),
    #[error("the GGUF's `{0}` is not the shape of a tensor that it holds")]
    WrongShape(String),
}

impl From<DenoiserError> for Error {
    fn from(error: DenoiserError) -> Error {
        Error::rejected(error)
    }
}
