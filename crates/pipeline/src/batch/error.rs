//! What can be wrong with a jobs file.

use std::path::{Path, PathBuf};

use ckptforge_engine::{self as engine, limits::Exceeded};

pub(super) type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
#[error("{}: {fault}", path.display())]
struct JobsError {
    path: PathBuf,
    fault: JobsFault,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum JobsFault {
    #[error("it needs at least one [[job]], with `src`, `dst` and `recipe`")]
    NoJobs,
    #[error(transparent)]
    Limit(#[from] Exceeded),
    /// A key is missing or repeated, has a bad value, or is unknown outside a job.
    #[error(transparent)]
    Key(Cause),
    /// The parser of the settings lists the keys that it knows, and a job has `job_keys` too.
    #[error("{cause}, or one of `{}`", job_keys.join("`, `"))]
    UnknownKey { cause: Cause, job_keys: &'static [&'static str] },
    #[error("`src` is an empty list")]
    NoSources,
    #[error("job {number}: {fault}")]
    InJob { number: usize, fault: Box<JobsFault> },
    #[error("the glob `{pattern}`: {fault}")]
    Glob { pattern: String, fault: GlobFault },
    #[error(transparent)]
    Conflict(Conflict),
}

#[derive(Debug, thiserror::Error)]
pub(super) enum GlobFault {
    #[error("`..` cannot follow a wildcard")]
    ParentAfterWildcard,
    #[error("{}", .0.msg)]
    Syntax(#[from] glob::PatternError),
    #[error(transparent)]
    Unreadable(#[from] glob::GlobError),
    #[error(transparent)]
    Limit(#[from] Exceeded),
    #[error("nothing matches it")]
    NoMatch,
}

/// One job writes `dst`, and another job writes or reads there too. Jobs are named by their sources.
#[derive(Debug, thiserror::Error)]
pub(super) enum Conflict {
    #[error(
        "two jobs have one dst: those for {first} and {second} write {dst}; put {{name}} in it for each source's name"
    )]
    SameDestination { first: PathBuf, second: PathBuf, dst: PathBuf },
    #[error("a dst lies inside another dst: the job for {source_path} writes into {dst}; move one of them")]
    NestedDestination { source_path: PathBuf, dst: PathBuf },
    #[error(
        "an input is written by another job: {input}, by the job that writes {dst}; chain the stages in one recipe"
    )]
    InputWritten { input: PathBuf, dst: PathBuf },
}

impl JobsFault {
    pub fn key(cause: impl Into<Cause>) -> JobsFault {
        JobsFault::Key(cause.into())
    }

    /// The error for this fault in the jobs file at `path`.
    pub fn at(self, path: &Path) -> engine::Error {
        engine::Error::rejected(JobsError { path: path.into(), fault: self })
    }
}
