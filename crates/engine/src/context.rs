//! How planning reports: problems, warnings, and what happened to which tensors.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use crate::diagnostics::RunDiagnostics;
use crate::error::{Error, Result};
use crate::names;
use crate::pattern::Patterns;
use crate::progress::Progress;

const DRY_RUN: &str = "a dry run ";

/// The tensors to which one thing happened.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Tally {
    /// What happened to them, such as "cast to F16", or why nothing did, such as "embedding".
    pub what: String,
    /// How many there are.
    pub count: usize,
    /// If they are weights of the stage's result, how many weights that has in all.
    #[serde(skip)]
    pub among: Option<usize>,
    /// Their names, folded: `layers.{0..77}.attn.o_proj`.
    pub names: Vec<String>,
}

/// Weights that a rename treats alike, folded by layer and expert.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Renamed {
    /// Their names before.
    pub from: Vec<String>,
    /// Their names after.
    pub to: Vec<String>,
    /// What else is done to them, such as `split`, `stack` or `rope permute`.
    pub operations: Vec<&'static str>,
}

impl Renamed {
    #[doc(hidden)]
    pub fn new(from: Vec<String>, to: Vec<String>, operations: Vec<&'static str>) -> Renamed {
        Renamed { from, to, operations }
    }
}

/// For each tensor of the source, the tensors that its values have gone into.
pub type NameMap = BTreeMap<String, Vec<String>>;

/// What one stage did to the tensors.
pub struct Tallies {
    pub renamed: Vec<Renamed>,
    pub changed: Vec<Tally>,
    pub left_alone: Vec<Tally>,
}

/// A tally that is still being collected.
struct OpenTally {
    what: String,
    count: usize,
    names: names::Folding,
    among: Option<usize>,
}

/// Collects the problems, warnings and tallies of planning.
#[derive(Default)]
pub struct PlanContext {
    pub allow_unmatched: bool,
    pub warnings: Vec<String>,
    pub diagnostics: RunDiagnostics,
    /// A stage whose choice depends on the data may survey it first, but never in a dry run.
    pub is_dry_run: bool,
    pub progress: Progress,
    /// If this is set, each rename brings it up to date.
    pub name_map: Option<NameMap>,
    problems: Vec<Error>,
    renamed: Vec<Renamed>,
    changed: Vec<OpenTally>,
    left_alone: Vec<OpenTally>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}; correct that, or pass --allow-unmatched")]
struct Unmatched(String);

impl PlanContext {
    pub fn problem(&mut self, problem: impl std::error::Error + Send + Sync + 'static) {
        self.problems.push(Error::rejected(problem));
    }

    /// Returns the value of `result`, or keeps its error for [`PlanContext::check`] and returns `None`.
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
        let warning = warning.into();
        // Two stages of one kind may find the same fault.
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    /// A context for planning the part `name` of a larger output, whose tensors may have the names of another part's.
    pub fn for_part(&self, name: &str) -> PlanContext {
        PlanContext {
            is_dry_run: self.is_dry_run,
            progress: self.progress.clone(),
            diagnostics: self.diagnostics.for_part(name),
            ..PlanContext::default()
        }
    }

    /// Adds the warnings of `part`, with its `name` before those that are about the job.
    pub fn take_warnings_of(&mut self, name: &str, part: &PlanContext) {
        for warning in &part.warnings {
            self.warn(if warning.starts_with(DRY_RUN) {
                warning.clone()
            } else {
                format!("{name}: {warning}")
            });
        }
    }

    /// Says what a dry run cannot show. That is no fault of the job, so `--strict` lets it pass.
    pub fn warn_of_dry_run(&mut self, what: &str) {
        self.warn(format!("{DRY_RUN}{what}"));
    }

    /// The warnings that are about the job.
    pub fn faults(&self) -> impl Iterator<Item = &String> {
        self.warnings.iter().filter(|warning| !warning.starts_with(DRY_RUN))
    }

    pub fn warn_repaired(&mut self, path: &Path, repairs: &[String]) {
        if !repairs.is_empty() {
            self.warn(format!("{}: read past {}", path.display(), repairs.join(", ")));
        }
    }

    /// Reports the `entries` of a `kind`, such as "the key map", that match none of `real`.
    pub fn unmatched(&mut self, kind: &str, entries: &[impl AsRef<str>], real: &[impl AsRef<str>]) {
        self.mismatch(names::describe_unmatched(kind, entries, None, real));
    }

    /// Reports the `--include` patterns that matched nothing. For `--exclude`, that is only a warning.
    pub fn dead_patterns(&mut self, include: &Patterns, exclude: &Patterns, real: &[impl AsRef<str>]) {
        self.unmatched("--include", &include.dead(), real);
        self.warnings.extend(names::describe_unmatched("--exclude", &exclude.dead(), None, real));
    }

    /// Reports `message`, if there is one, as a problem, or as a warning under `--allow-unmatched`.
    pub fn mismatch(&mut self, message: Option<String>) {
        match message {
            Some(message) if self.allow_unmatched => self.warn(message),
            Some(message) => self.problem(Unmatched(message)),
            None => {}
        }
    }

    pub fn changed(&mut self, what: &str, name: impl AsRef<str>) {
        add(&mut self.changed, what, name.as_ref());
    }

    pub fn renamed(&mut self, line: Renamed) {
        self.renamed.push(line);
    }

    pub fn left_alone(&mut self, why: &str, name: impl AsRef<str>) {
        add(&mut self.left_alone, why, name.as_ref());
    }

    /// Tells each tally of `weights` or of their modules how many there are in all, so that it can give its share.
    pub fn count_among<T>(&mut self, weights: &BTreeMap<String, T>) {
        let is_weight =
            |name: &str| weights.contains_key(name) || weights.contains_key(&names::weight_of(name));
        for tally in self.changed.iter_mut().chain(&mut self.left_alone) {
            if tally.names.all(is_weight) {
                tally.among = Some(weights.len());
            }
        }
    }

    /// What was changed and what was left alone, since the last call.
    pub fn take_tallies(&mut self) -> Tallies {
        let tally =
            |OpenTally { what, count, names, among }| Tally { what, count, among, names: names.names() };
        Tallies {
            renamed: std::mem::take(&mut self.renamed),
            changed: self.changed.drain(..).map(tally).collect(),
            left_alone: self.left_alone.drain(..).map(tally).collect(),
        }
    }
}

fn add(tallies: &mut Vec<OpenTally>, what: &str, name: &str) {
    let at = tallies.iter().position(|tally| tally.what == what).unwrap_or_else(|| {
        tallies.push(OpenTally { what: what.into(), count: 0, names: Default::default(), among: None });
        tallies.len() - 1
    });
    tallies[at].count += 1;
    tallies[at].names.add(name, 0);
}
