//! The one error type that leaves the library.

use ckptforge_engine::{self as engine, ErrorKind};

/// Why something failed. One error may hold several problems, all found before anything was written.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Error {
    cause: engine::Error,
    warnings: Vec<String>,
}

#[doc(hidden)]
impl From<ckptforge_store::Error> for Error {
    fn from(cause: ckptforge_store::Error) -> Error {
        Error::new(cause)
    }
}

impl Error {
    pub(crate) fn new(cause: impl Into<engine::Error>) -> Error {
        Error::after(Vec::new(), cause.into())
    }

    pub(crate) fn after(warnings: Vec<String>, cause: engine::Error) -> Error {
        Error { cause, warnings }
    }

    /// Whether a check, the input or the system failed.
    pub fn kind(&self) -> ErrorKind {
        self.cause.kind()
    }

    /// One message for each problem.
    pub fn messages(&self) -> Vec<String> {
        self.cause.messages()
    }

    /// The warnings that came before the failure, and may explain it.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}
