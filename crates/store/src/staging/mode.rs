//! What a run is to do at `DST.partial`, and what it finds there.

/// What a run does at `DST.partial`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StagingMode<'a> {
    /// Writes all that is missing of the output with this fingerprint, and commits.
    Whole(&'a str),
    /// Writes some files of it, beside other parts.
    Part(&'a str),
    /// Commits what parts wrote.
    Finish,
}

/// What an earlier run had left.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PreviousRun {
    /// Nothing, or files of this same output.
    Usable,
    /// Files of another output, which are gone now.
    Discarded,
    /// This output, in place, with the note that was given to its commit. Only tidying is left.
    Committed(String),
}
