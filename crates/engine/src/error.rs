//! The errors of a conversion, sorted by what the user should do next.

use ckptforge_store::limits::Exceeded;

pub type Result<T, E = Error> = std::result::Result<T, E>;

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] ckptforge_store::Error),
    /// A stage's own typed error about its options or its input.
    #[error(transparent)]
    Rejected(Cause),
    /// The data is not what it should be.
    #[error(transparent)]
    CheckFailed(Cause),
    /// The system failed, and the failure belongs to no single file.
    #[error(transparent)]
    System(Cause),
    #[error("{}", .0.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"))]
    Several(Vec<Error>),
    #[error("interrupted")]
    Interrupted,
}

#[derive(Debug, thiserror::Error)]
#[error("{subject}: {limit}")]
struct Beyond {
    subject: String,
    limit: Exceeded,
}

/// The kind of an error. Each has its own exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A check failed.
    Check,
    /// Bad usage or input.
    Input,
    /// I/O or a device failed.
    Io,
    /// The run was cancelled.
    Interrupted,
}

impl Error {
    pub fn rejected(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
        Error::Rejected(Box::new(cause))
    }

    /// The error for a `subject`, such as a flag, that exceeds a limit.
    pub fn beyond(subject: impl Into<String>, limit: Exceeded) -> Error {
        Error::rejected(Beyond { subject: subject.into(), limit })
    }

    pub fn check_failed(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
        Error::CheckFailed(Box::new(cause))
    }

    pub fn kind(&self) -> ErrorKind {
        match self {
            Error::Store(ckptforge_store::Error::Io { .. }) | Error::System(_) => ErrorKind::Io,
            Error::Store(ckptforge_store::Error::Refused { .. }) | Error::Rejected(_) => ErrorKind::Input,
            Error::CheckFailed(_) => ErrorKind::Check,
            Error::Several(errors) => errors.iter().map(Error::kind).max().unwrap_or(ErrorKind::Input),
            Error::Store(ckptforge_store::Error::Interrupted) | Error::Interrupted => ErrorKind::Interrupted,
        }
    }

    /// Whether a checkpoint failed to open because it is damaged, rather than absent or ambiguous.
    pub fn is_damage(&self) -> bool {
        matches!(self, Error::Store(ckptforge_store::Error::Refused { fault, .. }) if fault.is_damage())
    }

    /// One message for each problem.
    pub fn messages(&self) -> Vec<String> {
        match self {
            Error::Several(errors) => errors.iter().flat_map(Error::messages).collect(),
            one => vec![one.to_string()],
        }
    }
}
