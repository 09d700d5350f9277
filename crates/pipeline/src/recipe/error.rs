//! Why a recipe is refused.

use std::path::PathBuf;

use ckptforge_engine::{ParseError, limits};

use crate::step::StepError;

#[derive(Debug, thiserror::Error)]
pub(super) enum BadRecipe {
    #[error("{origin}: {problem}")]
    Whole { origin: String, problem: RecipeError },
    #[error("{origin}: stage {number}: {problem}")]
    Stage { origin: String, number: usize, problem: StepError },
    #[error("--set {assignment}: {problem}")]
    Override { assignment: String, problem: OverrideError },
}

/// A fault in a recipe that belongs to no single stage.
#[derive(Debug, thiserror::Error)]
pub(super) enum RecipeError {
    #[error(transparent)]
    Table(#[from] TableError),
    #[error("`format-version` must be a whole number")]
    Version,
    /// For an unknown key, the parser's message ends in a list of the settings, to which this adds the one other key.
    #[error("{0}{more}", more = if .0.is_unknown_key() { ", or `stage`" } else { "" })]
    Settings(ParseError),
    #[error("a stage begins with [[stage]], in two pairs of brackets; in JSON, `stage` is a list")]
    StageNotListed,
    #[error("it needs at least one [[stage]]")]
    NoStages,
    #[error(transparent)]
    Limit(limits::Exceeded),
    #[error("it names the file {}, where it should hold its contents", .0.display())]
    NamesFile(PathBuf),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum TableError {
    #[error("expected a table of options")]
    NotATable,
    #[error("duplicate key `{0}`")]
    DuplicateKey(String),
}

#[derive(Debug, thiserror::Error)]
pub(super) enum OverrideError {
    #[error("expected STAGE.KEY=VALUE")]
    Syntax,
    #[error("the recipe has no such stage; give its kind, or its number from 1")]
    NoSuchStage,
    #[error("the recipe has several stages of that kind; give the number of one, from 1")]
    SeveralStages,
}
