//! What a verification has found.

use std::collections::BTreeMap;

use ckptforge_engine::{self as engine, ErrorKind, names, some_of};
use serde::Serialize;

use crate::report::{NotChecked, Totals};

/// The result of [`verify`](crate::verify).
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Verification {
    /// The checkpoint that was checked.
    pub input: Totals,
    /// Its size by layout, or for plain tensors by dtype.
    pub formats: BTreeMap<String, Totals>,
    /// What was found true.
    pub checks: Vec<String>,
    /// What could not be checked. It does not fail the checkpoint.
    pub not_checked: Vec<NotChecked>,
    /// The tensors that were compared and need not be equal, worst first.
    pub lossy: Vec<Measured>,
    /// The GPU that decoded and compared, if one was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    /// What the CPU did all the same.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub on_cpu: Vec<String>,
    /// What was found wrong. The checkpoint passed if there is nothing here.
    #[serde(skip)]
    pub problems: Vec<String>,
    /// What the user should know.
    pub warnings: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Failed(pub String);

impl Verification {
    /// The value; or `None`, with a problem noted, if the error is the checkpoint's fault.
    pub(super) fn blame<T>(&mut self, result: engine::Result<T>) -> engine::Result<Option<T>> {
        match result {
            Err(error) if error.kind() < ErrorKind::Io => self.problems.extend(error.messages()),
            other => return other.map(Some),
        }
        Ok(None)
    }

    /// Records `problems`, or if there are none, that `claim` is true.
    pub(super) fn conclude(&mut self, claim: String, problems: Vec<String>) {
        if problems.is_empty() {
            self.checks.push(claim);
        }
        self.problems.extend(problems);
    }

    /// Adds what other checks of the same checkpoint have said.
    pub(super) fn append(&mut self, other: Verification) {
        self.checks.extend(other.checks);
        self.not_checked.extend(other.not_checked);
        self.problems.extend(other.problems);
        self.warnings.extend(other.warnings);
    }

    /// Records that `names` were not checked, if there are any.
    pub(super) fn skip(&mut self, what: &str, why: &str, names: impl IntoIterator<Item = impl AsRef<str>>) {
        let names = names::fold(names);
        if !names.is_empty() {
            self.not_checked.push(NotChecked { names, ..NotChecked::new(what, why) });
        }
    }

    /// Records that the tensors have no checksums, and `why`.
    pub(super) fn lack_checksums(&mut self, why: &str) {
        self.warnings
            .push("there are no checksums to check, so only --against can show damage to the data".into());
        self.not_checked.push(NotChecked::new("the tensors' checksums", why));
    }

    /// Itself if it passed, and otherwise its problems as an error.
    pub(crate) fn into_result(self) -> engine::Result<Verification> {
        let errors: Vec<_> = self
            .problems
            .iter()
            .map(|problem| engine::Error::check_failed(Failed(problem.clone())))
            .collect();
        if errors.is_empty() { Ok(self) } else { Err(engine::Error::Several(errors)) }
    }
}

/// How far one tensor is from its original.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Measured {
    /// For a quantised weight, the name that it has unquantised.
    pub name: String,
    /// Its layout, or its dtype.
    pub format: String,
    /// The RMS of the error over the RMS of the original. In JSON, `null` if that is infinite.
    pub relative_rms: f64,
    /// The same with each column counted by its importance, if an imatrix was given that has the weight.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weighted_relative_rms: Option<f64>,
    /// The largest error of one value.
    pub largest_error: f32,
    /// How many values it has.
    #[serde(skip)]
    pub(crate) values: u64,
    /// How many values were clipped, since their scale could not reach them.
    pub saturated: u64,
    /// How many values are further off than rounding and clipping explain.
    pub strays: u64,
    /// The name of the budget, or `--max-error`.
    pub budget: &'static str,
    /// The most relative RMS that it allows.
    pub limit: f64,
    /// Whether the tensor is within it.
    pub ok: bool,
}

/// As [`about`], for names that are not among `real`. Whole blocks that are absent are named as such.
pub(super) fn about_absent<'a>(
    message: &str,
    absent: impl Iterator<Item = &'a String>,
    real: impl Iterator<Item = impl AsRef<str>>,
) -> Option<String> {
    let folded = names::fold_absent(&Vec::from_iter(absent), real);
    (!folded.is_empty()).then(|| format!("{message}: {}", some_of(&folded)))
}

/// A message about `names`, if there are any.
pub(super) fn about(message: &str, names: impl IntoIterator<Item = impl AsRef<str>>) -> Option<String> {
    let folded = names::fold(names);
    (!folded.is_empty()).then(|| format!("{message}: {}", some_of(&folded)))
}
