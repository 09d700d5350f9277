//! Checks a checkpoint on disk: against itself, and against what it was made from.

mod device;
mod html;
mod original;
mod structure;
mod values;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ckptforge_engine::{
    self as engine, Applied, Checkpoint, ErrorKind, Executor, Input, Origin, PlanContext, Progress, layout,
};
use ckptforge_store::Fault;
use serde::Serialize;

use self::device::Cuda;
pub use self::device::{Device, gpu_check};
pub use self::values::Measured;
use crate::convert::Options;
use crate::error::Error;
use crate::report::Totals;

/// What [`verify`] compares with, beyond the checkpoint itself.
#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
#[non_exhaustive]
pub struct Checks {
    /// Compare values with this source, through the recorded recipe
    #[arg(long, value_name = "SRC", group = "source")]
    pub against: Option<PathBuf>,
    /// For another tool's output: the key map from the source's names to its
    #[arg(long, value_name = "NAME|FILE", requires = "against")]
    pub map: Option<String>,
    /// For an overlay: the checkpoint that it was made from
    #[arg(long, value_name = "BASE", group = "source")]
    pub base: Option<PathBuf>,
    /// The most error that a lossy tensor may have, in place of its format's budget
    #[arg(long, value_name = "RELATIVE_RMS", requires = "source", value_parser = parse_error)]
    pub max_error: Option<f64>,
    /// Also write the findings as one self-contained page
    #[arg(long, value_name = "FILE.html")]
    pub report: Option<PathBuf>,
    /// Where to decode and compare
    #[arg(long, value_enum, default_value_t)]
    pub device: Device,
    /// With --device cuda: also decode DF11 groups with this decode.ptx from dfloat11
    #[arg(long, value_name = "FILE")]
    pub official_ptx: Option<PathBuf>,
}

fn parse_error(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|error: &f64| error.is_finite() && *error >= 0.0)
        .ok_or("expected a number such as 0.05")
}

/// The result of [`verify`].
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Verification {
    /// The checkpoint that was checked.
    pub input: Totals,
    /// Its size by layout, or for plain tensors by dtype.
    pub formats: BTreeMap<String, Totals>,
    /// What was found true.
    pub checks: Vec<String>,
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
struct Failed(String);

impl Verification {
    /// The value; or `None`, with a problem noted, if the error is the checkpoint's fault.
    fn blame<T>(&mut self, result: engine::Result<T>) -> engine::Result<Option<T>> {
        match result {
            Err(error) if error.kind() < ErrorKind::Io => self.problems.extend(error.messages()),
            other => return other.map(Some),
        }
        Ok(None)
    }

    /// PlanContext `problems`, or if there are none that `claim` is true.
    fn conclude(&mut self, claim: String, problems: Vec<String>) {
        self.checks.extend(problems.is_empty().then_some(claim));
        self.problems.extend(problems);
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

/// Checks the structure, config and checksums of the checkpoint at `path`, and with
/// [`Checks::against`] its values. It decodes what is on disk, and runs no encoder.
///
/// A checkpoint that fails gives [`Verification::problems`], not an error.
pub fn verify(
    path: impl AsRef<Path>,
    checks: &Checks,
    options: &Options,
    progress: &Progress,
) -> Result<Verification, Error> {
    let path = path.as_ref();
    if let Some(report) =
        checks.report.as_ref().filter(|report| report.extension().is_none_or(|extension| extension != "html"))
    {
        return Err(Error::new(Fault::Unsuitable("a report's name must end in .html").at(report)));
    }
    let verification = options.on_threads(|| run(path, checks, progress)).map_err(Error::new)?;
    if let Some(report) = &checks.report {
        let title = path.file_name().unwrap_or(path.as_os_str()).to_string_lossy();
        ckptforge_store::write_whole(report, &html::page(&title, &verification)).map_err(Error::new)?;
    }
    Ok(verification)
}

/// What `--verify` does with output that is not yet in place. Returns what was found true.
pub(crate) fn before_commit(
    output: &Path,
    source: &Path,
    is_overlay: bool,
    progress: &Progress,
) -> engine::Result<Vec<String>> {
    let checks =
        Checks { against: Some(source.into()), base: is_overlay.then(|| source.into()), ..Checks::default() };
    Ok(run(output, &checks, progress)?.into_result()?.checks)
}

/// As [`verify`], on the current pool.
pub(crate) fn run(path: &Path, checks: &Checks, progress: &Progress) -> engine::Result<Verification> {
    let (mut verification, executor, mut context) =
        (Verification::default(), Executor::new(progress), PlanContext::default());
    let cuda = Cuda::open(checks)?;
    let source = checks.against.as_deref().or(checks.base.as_deref()).map(Checkpoint::open).transpose()?;
    let base = checks.base.as_deref().map(Checkpoint::open).transpose()?;
    if base.is_some() {
        // An overlay in a later format is not at fault, as one that cannot be opened otherwise is.
        engine::Manifest::check_version_in(path)?;
    }
    let opened = match base {
        Some((base, _)) => match verification.blame(open_overlay(base, path, executor))? {
            Some(opened) => Ok(opened),
            None => return Ok(verification),
        },
        None => Checkpoint::open(path),
    };
    let (mut checkpoint, mut origin) = match opened {
        Err(error) if error.is_damage() => return verification.blame::<()>(Err(error)).map(|_| verification),
        opened => opened?,
    };
    verification.input =
        Totals { tensors: checkpoint.tensors.len(), bytes: checkpoint.bytes(), estimate: false };
    verification.formats = sizes_by_format(&checkpoint);
    let is_readable = structure::check(&checkpoint, &origin, executor, &mut verification)?;
    // They have been checked, and the comparison can use their room.
    origin.manifest.iter_mut().for_each(|manifest| manifest.crc32.clear());
    if let Some(cuda) = cuda.as_ref().filter(|_| is_readable) {
        cuda.check_groups(&checkpoint, executor, &mut verification)?;
    }

    if let Some((source, _)) = source.filter(|_| is_readable) {
        let expected = original::expect(
            source,
            checks.map.as_ref().map(Input::named),
            &origin,
            &mut checkpoint,
            &mut context,
        );
        if let Some(expected) = verification.blame(expected?)? {
            values::compare(
                &checkpoint,
                &expected,
                checks.max_error,
                cuda.as_ref(),
                executor,
                &mut verification,
            )?;
        }
    }
    if let Some(cuda) = cuda {
        cuda.disclose(checks, &mut verification);
    }
    verification.warnings.extend(context.warnings);
    Ok(verification)
}

/// The model that an overlay stands for. What it only rearranges is vouched for by the base's checksums.
fn open_overlay(base: Checkpoint, path: &Path, executor: Executor) -> engine::Result<(Checkpoint, Origin)> {
    let Applied { checkpoint, mut origin, .. } = Applied::open(base, path, Some(executor))?;
    if let Some(manifest) = &mut origin.manifest {
        for (name, tensor) in &checkpoint.tensors {
            if !manifest.crc32.contains_key(name) {
                manifest.crc32.insert(name.clone(), executor.checksum(tensor)?);
            }
        }
    }
    Ok((checkpoint, origin))
}

fn sizes_by_format(checkpoint: &Checkpoint) -> BTreeMap<String, Totals> {
    let (weights, groups) =
        (layout::recognise(&checkpoint.tensors), layout::df11_groups(&checkpoint.tensors));
    let mut sizes: BTreeMap<String, Totals> = BTreeMap::new();
    for (weight, name) in
        weights.iter().flat_map(|weight| weight.tensor_names().map(move |name| (weight, name)))
    {
        sizes.entry(weight.layout.name.into()).or_default().add(&checkpoint.tensors[&name].spec);
    }
    for (name, tensor) in layout::plain(&checkpoint.tensors, &weights) {
        let is_packed = tensor.spec.float().is_none()
            && engine::names::parent(name).is_some_and(|group| groups.binary_search(&group).is_ok());
        sizes
            .entry(if is_packed { "df11".into() } else { tensor.spec.dtype.to_string() })
            .or_default()
            .add(&tensor.spec);
    }
    sizes
}
