//! What a conversion did, or would do.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use ckptforge_engine::{Checkpoint, Origin, Part, Plan, PlannedTensor, Renamed, Spec, Tally, names};
use ckptforge_formats::{Component, Model};
use ckptforge_hybrid::TierReport;
use ckptforge_store::some_of;
use serde::Serialize;

use crate::loaders::Compatibility;

/// The result of [`convert`](crate::convert).
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The source, as it is stored.
    pub input: Totals,
    /// The output.
    pub output: Totals,
    /// Whether nothing was written.
    pub dry_run: bool,
    /// What each stage did.
    pub stages: Vec<StageReport>,
    /// For a pipeline or an all-in-one file, the models in the output.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub components: Vec<ComponentReport>,
    /// For a hybrid, and with `importance`, the size and the error of each format.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tiers: Vec<TierReport>,
    /// The output's files, by name.
    pub files: Vec<String>,
    /// With `keep-shards`, how many of the output's bytes are reflinks to the source. The others were copied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cloned_bytes: Option<u64>,
    /// What a source folder holds that was not copied, such as weights in other formats.
    pub not_copied: Vec<String>,
    /// Which loaders open the output.
    pub loaders: String,
    /// What each loader makes of the output, by its name. One that is absent does not open it.
    pub compatibility: BTreeMap<String, Compatibility>,
    /// The planned tensors, for a dry run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tensors: Option<Vec<TensorInfo>>,
    /// What [`Options::verify`](crate::Options::verify) found true.
    pub checks: Vec<String>,
    /// What [`Options::verify`](crate::Options::verify) could not check.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub not_checked: Vec<NotChecked>,
    /// How many weights files an earlier run had finished.
    pub resumed: usize,
    /// For a part, which one. `output` and `files` are then its share; in a dry run, only `files` is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part: Option<Share>,
    /// What the user should know.
    pub warnings: Vec<String>,
    /// For a batch, from a dry run: what tells this conversion from any other, and the work in it.
    #[serde(skip)]
    pub(crate) fingerprint: String,
    #[serde(skip)]
    pub(crate) recipe_digest: String,
    #[serde(skip)]
    pub(crate) cost: u64,
}

/// One of the models in a pipeline or an all-in-one file.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct ComponentReport {
    /// As `--component` takes it.
    pub name: String,
    /// In the conversion of a pipeline, whether stages ran on it. If not, its files were copied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub converted: Option<bool>,
    /// Its tensors.
    pub size: Totals,
    /// The layouts of its quantised weights, and `df11` if it is compressed.
    pub layouts: BTreeSet<&'static str>,
    /// In a pipeline, what each loader makes of its folder.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub compatibility: BTreeMap<String, Compatibility>,
}

impl ComponentReport {
    /// The components of an all-in-one file.
    pub(crate) fn all_in(model: &Model) -> Vec<ComponentReport> {
        let describe = |Component { name, prefix, .. }| {
            let mut report = ComponentReport { name, ..ComponentReport::default() };
            for (_, weight) in model.weights.iter().filter(|(name, _)| name.starts_with(&prefix)) {
                report.layouts.extend(weight.layout_name());
                for tensor in weight.tensors() {
                    report.size.add(&tensor.spec);
                }
            }
            report
        };
        model.components().into_iter().map(describe).collect()
    }
}

/// Something that a verification could not check.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct NotChecked {
    /// What it is, such as ``quant_method `gptq` in config.json``.
    pub what: String,
    /// Why it could not be checked.
    pub why: String,
    /// The keys, files, tensors or modules concerned, folded. It may be empty.
    pub names: Vec<String>,
}

impl NotChecked {
    pub(crate) fn new(what: impl ToString, why: impl ToString) -> NotChecked {
        NotChecked { what: what.to_string(), why: why.to_string(), names: Vec::new() }
    }
}

/// One line, with at most a few of the names.
impl fmt::Display for NotChecked {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}, since {}", self.what, self.why)?;
        if self.names.is_empty() { Ok(()) } else { write!(formatter, ": {}", some_of(&self.names)) }
    }
}

/// The size of a checkpoint, or of a part of one.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Totals {
    /// How many tensors there are.
    pub tensors: usize,
    /// The bytes of their data, without headers.
    pub bytes: u64,
    /// Whether `bytes` is only an estimate, as in a dry run of `compress`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub estimate: bool,
}

impl Totals {
    pub(crate) fn of(checkpoint: &Checkpoint) -> Totals {
        Totals { tensors: checkpoint.tensors.len(), bytes: checkpoint.bytes(), estimate: false }
    }

    /// For a folder of ranks, this counts each rank's slices and copies.
    pub(crate) fn as_stored(checkpoint: &Checkpoint, origin: &Origin) -> Totals {
        let mut totals = if origin.ranks.is_empty() { Totals::of(checkpoint) } else { Totals::default() };
        for tensor in origin.ranks.iter().flat_map(BTreeMap::values) {
            totals.add(&tensor.spec);
        }
        totals
    }

    pub(crate) fn extend(&mut self, other: Totals) {
        self.tensors += other.tensors;
        self.bytes += other.bytes;
        self.estimate |= other.estimate;
    }

    pub(crate) fn add(&mut self, spec: &Spec) {
        self.tensors += 1;
        self.bytes += spec.bytes();
    }
}

/// What one stage did.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StageReport {
    /// As in a recipe.
    pub kind: &'static str,
    /// In a pipeline, the component that it ran on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub component: Option<String>,
    /// For a rename, the old names and the new.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub renamed: Vec<Renamed>,
    /// What it changed.
    pub changed: Vec<Tally>,
    /// What it left alone, by reason.
    pub left_alone: Vec<Tally>,
}

/// One tensor.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its full name.
    pub name: String,
    /// As safetensors spells it, such as `BF16`, or as llama.cpp does, such as `Q4_K`.
    pub dtype: String,
    /// Its size along each axis.
    pub shape: Vec<usize>,
    /// Whether the shape is only an estimate.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub estimate: bool,
    #[serde(skip)]
    pub(crate) bytes: u64,
}

impl TensorInfo {
    pub(crate) fn new(name: String, spec: Spec, estimate: bool) -> TensorInfo {
        TensorInfo {
            name,
            bytes: spec.bytes(),
            dtype: spec.dtype.to_string(),
            shape: spec.shape.clone(),
            estimate,
        }
    }
}

/// Which share of an output a run wrote.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Share {
    /// Its number from 0, and how many there are.
    #[serde(flatten)]
    pub part: Part,
    /// The absolute path to give to [`finish`](crate::finish).
    pub destination: String,
}

/// The size and the tensors that `plan` will write.
pub(crate) fn forecast(plan: &Plan) -> (Totals, Vec<TensorInfo>) {
    let mut totals = Totals::default();
    let mut tensors = Vec::new();
    for PlannedTensor { name, spec, is_estimate } in plan.tensors() {
        totals.add(&spec);
        totals.estimate |= is_estimate;
        let (dtype, shape) = plan.container.stated(&name, spec.dtype, &spec.shape);
        tensors.push(TensorInfo { name, dtype, shape, estimate: is_estimate, bytes: spec.bytes() });
    }
    tensors.sort_by(|a, b| names::natural_order(&a.name, &b.name));
    (totals, tensors)
}
