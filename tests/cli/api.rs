//! The root crate's Rust API. If this stops compiling, so do users' programs.

use std::collections::BTreeMap;
use std::fmt::{Debug, Display};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use ckptforge::*;
use serde::Serialize;

use crate::support::{Sandbox, llama};

/// Compiles only if the type has these public fields, of exactly these types.
macro_rules! fields {
    ($type:ty { $($field:ident: $field_type:ty),* $(,)? }) => {
        $(const _: fn(&$type) -> *const $field_type = |value| &raw const value.$field;)*
    };
}

/// Compiles only if each of the types has these traits.
macro_rules! traits {
    ($($type:ty),+ => $($bounds:tt)+) => {
        const _: fn() = || {
            fn has<T: $($bounds)+>() {}
            $(has::<$type>();)+
        };
    };
}

type Outcome<T> = Result<T, Error>;

const _: fn(PathBuf, String, &Recipe, &Options, &Progress) -> Outcome<Report> = convert;
const _: fn(&'static Path) -> Outcome<Totals> = finish;
const _: fn(&'static str) -> Outcome<Inspection> = inspect;
const _: fn(PathBuf, &Checks, &Options, &Progress) -> Outcome<Verification> = verify;
const _: fn(PathBuf, &[String]) -> Outcome<Recipe> = Recipe::from_file;
const _: fn(&str) -> Outcome<Recipe> = Recipe::from_toml;
const _: fn(Arc<AtomicBool>) -> Progress = Progress::cancelled_by;
const _: [fn(&Progress) -> u64; 2] = [Progress::total, Progress::done];
const _: fn(&Progress) -> String = Progress::job;
const _: fn(&Error) -> ErrorKind = Error::kind;
const _: fn(&Error) -> Vec<String> = Error::messages;
const _: fn(&Error) -> &[String] = Error::warnings;
const _: [ErrorKind; 4] = [ErrorKind::Check, ErrorKind::Input, ErrorKind::Io, ErrorKind::Interrupted];
const _: [Device; 2] = [Device::Cpu, Device::Cuda];

fields!(Options { dry_run: bool, force: bool, verify: bool, threads: Option<NonZeroUsize>, part: Option<Part> });
fields!(Checks {
    against: Option<PathBuf>, map: Option<String>, base: Option<PathBuf>, max_error: Option<f64>,
    report: Option<PathBuf>, device: Device, official_ptx: Option<PathBuf>,
});
fields!(Report {
    input: Totals, output: Totals, dry_run: bool, stages: Vec<StageReport>, tiers: Vec<TierReport>,
    files: Vec<String>, not_copied: Vec<String>, loaders: String, tensors: Option<Vec<TensorInfo>>,
    checks: Vec<String>, resumed: usize, part: Option<Share>, warnings: Vec<String>,
});
fields!(Totals { tensors: usize, bytes: u64, estimate: bool });
fields!(StageReport { kind: &'static str, changed: Vec<Tally>, left_alone: Vec<Tally> });
fields!(Tally { what: String, count: usize, names: Vec<String> });
fields!(TierReport { format: &'static str, weights: usize, bytes: u64, bits_per_weight: f64, relative_rms: Option<f64> });
fields!(TensorInfo { name: String, dtype: String, shape: Vec<usize>, estimate: bool });
fields!(Share { part: Part, destination: String });
fields!(Inspection {
    input: Totals, family: Option<Family>, files: Vec<String>, dtypes: BTreeMap<String, Totals>,
    layouts: BTreeMap<&'static str, usize>, folded: Vec<Folded>, tensors: Vec<TensorInfo>,
    metadata: BTreeMap<String, String>, made_by: Vec<String>, warnings: Vec<String>,
});
fields!(Family { map: String, dialect: Option<String> });
fields!(Folded { name: String, dtype: String, shape: Option<Vec<usize>>, count: usize, bytes: u64 });
fields!(Verification {
    input: Totals, formats: BTreeMap<String, Totals>, checks: Vec<String>, lossy: Vec<Measured>,
    device: Option<String>, on_cpu: Vec<String>, problems: Vec<String>, warnings: Vec<String>,
});
fields!(Verification { not_checked: Vec<NotChecked> });
fields!(Report { not_checked: Vec<NotChecked> });
fields!(Report { compatibility: BTreeMap<String, Compatibility> });
fields!(Inspection { compatibility: BTreeMap<String, Compatibility> });
fields!(Compatibility { status: LoaderStatus, reason: String });
fields!(NotChecked { what: String, why: String, names: Vec<String> });
fields!(Measured {
    name: String, format: String, relative_rms: f64, largest_error: f32, saturated: u64, strays: u64,
    budget: &'static str, limit: f64, ok: bool,
});

traits!(Error => std::error::Error + Send + Sync + 'static);
traits!(Options, Checks, Recipe, Progress, Report, Verification, Totals, Device => Default + Clone + Debug + Send + Sync);
traits!(Report, Inspection, Verification, Totals, StageReport, Tally, TierReport, TensorInfo, Share, Part, Family, Folded, Measured
    => Serialize + Clone + Debug + Send + Sync);
traits!(ErrorKind, Device, Part => Copy + Eq);
traits!(ErrorKind => Ord);
traits!(Part => std::str::FromStr + Display);

#[test]
fn a_program_converts_in_parts_verifies_and_cancels() {
    let sandbox = Sandbox::with(&llama());
    let progress = Progress::default();
    let mut options = Options::default();
    let source = sandbox.path("src");
    let output = sandbox.path("out");
    let recipe = Recipe::from_toml("[[stage]]\nkind = 'quantize'").unwrap();
    options.part = Some("0/1".parse().unwrap());
    let report = convert(&source, &output, &recipe, &options, &progress).unwrap();
    assert!(progress.done() > 0 && progress.done() == progress.total());
    assert_eq!(finish(report.part.unwrap().destination).unwrap().bytes, report.output.bytes);

    let mut checks = Checks::default();
    checks.against = Some(source.clone());
    let verification = verify(&output, &checks, &Options::default(), &progress).unwrap();
    assert_eq!((verification.lossy.len(), verification.problems.len()), (14, 0));

    let cancelled = Progress::cancelled_by(Arc::new(AtomicBool::new(true)));
    let error =
        convert(&source, sandbox.path("other"), &recipe, &Options::default(), &cancelled).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Interrupted);
}
