//! Why a choice of components is refused.

use ckptforge_engine::{Error, ErrorKind, clipped, some_of};

#[derive(Debug, thiserror::Error)]
pub(crate) enum ComponentError {
    #[error("--component needs a diffusers pipeline or an all-in-one file, and the source is one model")]
    OneModel,
    #[error("the source has no component `{}` with weights; it has {}", clipped(name), known.join(", "))]
    Unknown { name: String, known: Vec<String> },
    #[error("none of the components is known as a denoiser; name those to convert with --component: {}", .0.join(", "))]
    NoDenoiser(Vec<String>),
    #[error("no component has anything to {0}")]
    NothingTo(&'static str),
    #[error("{what} takes one component, and these are chosen: {}; name one with --component", chosen.join(", "))]
    Several { what: &'static str, chosen: Vec<String> },
    #[error("{0} cannot be used on a whole pipeline; name one component's folder as SRC")]
    NotForPipeline(&'static str),
    #[error("the output would not open in diffusers: {0}")]
    WouldNotOpen(String),
    #[error("the adapter changes weights of components that --component leaves out: {}", some_of(.0))]
    MergedElsewhere(Vec<String>),
    #[error("the checkpoint is a pipeline, so --against must name the pipeline that it was made from")]
    AgainstOneModel,
    #[error("{component}: {message}")]
    Within { component: String, message: String },
}

/// Puts the name of `component` before each message of `error`. An error about a file has its path already.
pub(crate) fn in_component(component: &str, error: Error) -> Error {
    let within =
        |error: &Error| ComponentError::Within { component: component.into(), message: error.to_string() };
    match error {
        Error::Several(errors) => {
            Error::Several(errors.into_iter().map(|one| in_component(component, one)).collect())
        }
        Error::Store(_) => error,
        _ if error.kind() == ErrorKind::Input => Error::rejected(within(&error)),
        _ if error.kind() == ErrorKind::Check => Error::check_failed(within(&error)),
        _ => error,
    }
}
