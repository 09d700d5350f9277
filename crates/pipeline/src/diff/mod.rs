//! `diff`: the names, dtypes, shapes, config and values of two checkpoints.

mod config;
mod pairs;
mod report;
pub(crate) mod values;

use std::path::{Path, PathBuf};

use ckptforge_engine::{self as engine, Executor, Input, PlanContext, Progress, names};
use ckptforge_formats::{Lossy, Model, Weight};
use ckptforge_quant::mirror;
use ckptforge_rename::Rename;

pub use self::report::{ConfigDifference, Diff, StorageDifference, ValueDifference};
use self::values::{Finding, Outcome};
use crate::error::Error;
use crate::gates::parse_max_error;
use crate::options::Options;
use crate::report::NotChecked;
use crate::sides::{open_both, take_apart_opaque};

/// What [`diff`] takes for equal.
#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct DiffOptions {
    /// A key map that takes A's names to B's
    #[arg(long, value_name = "NAME|FILE")]
    map: Option<Input>,

    /// The checkpoint that A or B is laid over, if it is an overlay; may be repeated [default: the other of the two]
    #[arg(long, value_name = "BASE")]
    base: Vec<PathBuf>,

    /// Allow other dtypes and formats, and a relative RMS error of up to X in each tensor
    #[arg(long, value_name = "X", value_parser = parse_max_error)]
    max_error: Option<f64>,
}

/// Compares two checkpoints, each decoded where it is quantised. A difference is no error: see [`Diff::equal`].
pub fn diff(
    a: &Path,
    b: &Path,
    choice: &DiffOptions,
    options: &Options,
    progress: &Progress,
) -> Result<Diff, Error> {
    options.on_threads(|| run(a, b, choice, Executor::new(progress))).map_err(Error::new)
}

fn run(a: &Path, b: &Path, choice: &DiffOptions, executor: Executor) -> engine::Result<Diff> {
    let [a, b] = open_both(a, b, &choice.base, executor)?;
    let mut diff = Diff { a: a.stored, b: b.stored, max_error: choice.max_error, ..Diff::default() };
    let have_configs = a.has_config && b.has_config;
    diff.warnings = [a.origin.warnings, b.origin.warnings].concat();
    let mut a = a.model;
    let mut b = b.model;
    if let Some(map) = &choice.map {
        let mut context = PlanContext::default();
        context.allow_unmatched = true;
        let rename = Rename::towards(map.clone(), &b, &mut context)?.keeping_unmapped();
        a.run(&rename, &mut context)?;
        diff.warnings.append(&mut context.warnings);
    }
    let is_tolerant = choice.max_error.is_some();
    if have_configs {
        diff.config = config::differences(&a, &b, is_tolerant)?;
    } else {
        diff.not_checked.push(NotChecked::new("the config", "a single file has none"));
    }
    if is_tolerant {
        look_past_storage(&mut a, &b);
        look_past_storage(&mut b, &a);
    }
    take_apart_opaque(&mut a, &mut b);

    let outcomes = values::compare_shared(&a, &b, executor)?;
    let is_secondhand = |outcome: &&Outcome| {
        let are_quantized = [&a, &b].iter().all(|model| model.weights[outcome.name].quantized().is_some());
        are_quantized && matches!(outcome.finding, Finding::Values { .. })
    };
    let secondhand = names::fold(outcomes.iter().filter(is_secondhand).map(|outcome| outcome.name));
    if !secondhand.is_empty() {
        diff.not_checked
            .push(NotChecked { names: secondhand, ..NotChecked::new(Lossy::UNKNOWN, Lossy::WHY) });
    }
    diff.add(outcomes);
    let pairing = pairs::pair_by_content(&a, &b, executor)?;
    diff.renamed = pairing.renamed;
    diff.only_in_a = names::fold(pairing.only_in_a);
    diff.only_in_b = names::fold(pairing.only_in_b);
    Ok(diff.conclude())
}

/// Undoes in `model` the differences in names that quantising either side brings: stacks that are taken apart,
/// a tied head that is stored, and tensors that only serve the quantisation.
fn look_past_storage(model: &mut Model, other: &Model) {
    if other.quantized().next().is_some() {
        mirror(model, other);
    }
    model
        .weights
        .retain(|name, weight| !matches!(weight, Weight::Auxiliary(_)) || other.weights.contains_key(name));
}
