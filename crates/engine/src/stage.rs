//! What a stage is, and how it reports.

use std::path::Path;

use serde::Serialize;

use crate::checkpoint::Checkpoint;
use crate::diagnostics::{RunDiagnostics, TierPlan};
use crate::error::{Error, Result};
use crate::input::Input;
use crate::names;
use crate::pattern::Patterns;
use crate::progress::Progress;

/// One step of a recipe. It changes a checkpoint's description, and reads no tensor data but for a survey.
pub trait Stage {
    /// The options that name files, by their keys.
    fn inputs(&mut self) -> Vec<(&'static str, &mut Input)>;

    /// Returns an error when it cannot go on, and otherwise tells `context` of every problem it finds.
    fn apply(&self, checkpoint: &mut Checkpoint, context: &mut PlanContext) -> Result<()>;
}

/// The tensors to which one thing happened.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Tally {
    /// Such as "quantised to MXFP8" or "embedding".
    pub what: String,
    /// How many there are.
    pub count: usize,
    /// Their names, folded: `layers.{0..77}.self_attn.o_proj`.
    pub names: Vec<String>,
}

/// What planning has to say.
#[derive(Default)]
pub struct PlanContext {
    pub allow_unmatched: bool,
    pub warnings: Vec<String>,
    pub diagnostics: RunDiagnostics,
    /// The formats whose size and error the summary is to give.
    pub tiers: Vec<TierPlan>,
    /// A stage whose choice depends on the data may survey it first, but never in a dry run.
    pub is_dry_run: bool,
    pub progress: Progress,
    problems: Vec<Error>,
    changed: Vec<(String, Vec<String>)>,
    left_alone: Vec<(String, Vec<String>)>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}; correct that, or pass --allow-unmatched")]
struct Unmatched(String);

impl PlanContext {
    pub fn problem(&mut self, problem: impl std::error::Error + Send + Sync + 'static) {
        self.problems.push(Error::rejected(problem));
    }

    /// The value, or `None` with the error kept for later.
    pub fn keep<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.problems.push(error)).ok()
    }

    /// Fails with all the problems so far.
    pub fn check(&mut self) -> Result<()> {
        if self.problems.is_empty() {
            Ok(())
        } else {
            Err(Error::Several(std::mem::take(&mut self.problems)))
        }
    }

    pub fn warn(&mut self, warning: impl Into<String>) {
        self.warnings.push(warning.into());
    }

    pub fn warn_repaired(&mut self, path: &Path, repairs: &[String]) {
        if !repairs.is_empty() {
            self.warn(format!("{}: read past {}", path.display(), repairs.join(", ")));
        }
    }

    /// Reports the `entries` of a `kind`, such as "the key map", that match none of `real`.
    pub fn unmatched(&mut self, kind: &str, entries: &[impl AsRef<str>], real: &[impl AsRef<str>]) {
        self.mismatch(names::describe_unmatched(kind, entries, real));
    }

    /// Reports the dead patterns of `--include`, and warns of those of `--exclude`.
    pub fn dead_patterns(&mut self, include: &Patterns, exclude: &Patterns, real: &[impl AsRef<str>]) {
        self.unmatched("--include", &include.dead(), real);
        self.warnings.extend(names::describe_unmatched("--exclude", &exclude.dead(), real));
    }

    /// A problem that `--allow-unmatched` makes a warning.
    pub fn mismatch(&mut self, message: Option<String>) {
        match message {
            Some(message) if self.allow_unmatched => self.warn(message),
            Some(message) => self.problem(Unmatched(message)),
            None => {}
        }
    }

    pub fn changed(&mut self, what: &str, name: impl Into<String>) {
        add(&mut self.changed, what, name.into());
    }

    pub fn left_alone(&mut self, why: &str, name: impl Into<String>) {
        add(&mut self.left_alone, why, name.into());
    }

    /// What was changed and what was left alone, since the last call.
    pub fn take_tallies(&mut self) -> [Vec<Tally>; 2] {
        let tally = |(what, names): (String, Vec<String>)| Tally {
            what,
            count: names.len(),
            names: names::fold(&names),
        };
        [&mut self.changed, &mut self.left_alone].map(|lists| lists.drain(..).map(tally).collect())
    }
}

fn add(lists: &mut Vec<(String, Vec<String>)>, what: &str, name: String) {
    match lists.iter_mut().find(|(known, _)| known == what) {
        Some((_, names)) => names.push(name),
        None => lists.push((what.into(), vec![name])),
    }
}
