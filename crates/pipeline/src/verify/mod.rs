//! Checks a checkpoint on disk: against itself, and against what it was made from.

mod adapters;
mod against;
mod checks;
mod data;
mod declarations;
mod device;
mod findings;
mod gguf;
mod gguf_values;
mod html;
mod importance;
mod pipeline;
mod replay;
mod structure;
mod values;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ckptforge_engine::{
    self as engine, Applied, Checkpoint, ErrorKind, Executor, Origin, PlanContext, Progress, Unapplied,
};
use ckptforge_formats::{Model, df11};
use ckptforge_rename::ranks;
use ckptforge_store::{Fault, Guard, PipelineFolder};

use self::adapters::Adapters;
use self::against::Against;
pub use self::checks::{Checks, Device};
use self::device::Cuda;
pub use self::device::gpu_check;
pub use self::findings::{Measured, Verification};
use self::importance::Given;
use crate::error::Error;
use crate::gguf::Source;
use crate::options::Options;
use crate::pipelines;
use crate::recipe::Recipe;
use crate::report::{NotChecked, Totals};

/// Checks the structure, config and checksums of the checkpoint at `path`, and with
/// [`Checks::against`] its values. It decodes what is on disk, and runs an encoder only where the
/// recorded recipe decoded what it had just quantised.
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
    let mut inputs = vec![path.to_owned()];
    inputs.extend([&checks.against, &checks.base, &checks.official_ptx].into_iter().flatten().cloned());
    inputs.extend(checks.importance.iter().cloned());
    inputs.extend(Adapters::parse(&checks.lora).map_err(Error::new)?.paths());
    inputs.extend(checks.map.iter().map(PathBuf::from));
    let report =
        checks.report.as_ref().map(|report| Guard::new(&inputs).report(report, html::KIND)).transpose()?;
    let verification = options.on_threads(|| run(path, checks, progress)).map_err(Error::new)?;
    if let Some(report) = report {
        let title = path.file_name().unwrap_or(path.as_os_str()).to_string_lossy();
        report.write(&html::page(&title, &verification))?;
    }
    Ok(verification)
}

/// As [`verify`], on the current pool.
pub(crate) fn run(path: &Path, checks: &Checks, progress: &Progress) -> engine::Result<Verification> {
    if let Some(pipeline) = PipelineFolder::open(path)? {
        return pipeline::check(&pipeline, checks, |path, checks, adapters| {
            run_one(path, checks, adapters, progress)
        });
    }
    let adapters = Adapters::parse(&checks.lora)?;
    let Some(source) = checks.against.as_deref().map(PipelineFolder::open).transpose()?.flatten() else {
        return run_one(path, checks, adapters, progress);
    };
    let component = pipelines::source_component(&source, path)?;
    run_one(path, &Checks { against: Some(source.path_of(&component)), ..checks.clone() }, adapters, progress)
}

/// `adapters` are those that `checks` names.
fn run_one(
    path: &Path,
    checks: &Checks,
    adapters: Adapters,
    progress: &Progress,
) -> engine::Result<Verification> {
    let mut verification = Verification::default();
    let executor = Executor::new(progress);
    match ckptforge_gguf::open(path) {
        Ok(Some(opened)) => return gguf::check(opened, checks, adapters, executor),
        Ok(None) => {}
        Err(error) if error.is_damage() => return verification.blame::<()>(Err(error)).map(|_| verification),
        Err(error) => return Err(error),
    }
    let cuda = Cuda::open(checks)?;
    // The output's recipe has the map that says how a source's ranks were merged, and drops what cannot be read of it.
    let open = |source| {
        let recorded = || {
            let manifest = Checkpoint::open_unmerged(path).ok()?.1.manifest?;
            Recipe::from_record(&manifest.recipe, &mut PlanContext::default()).ok()
        };
        match Checkpoint::open_unmerged(source) {
            Ok((checkpoint, origin)) if origin.ranks.is_empty() => Ok((checkpoint, origin)),
            Err(error) if error.kind() >= ErrorKind::Io => Err(error),
            _ => {
                let mut recipe = recorded().unwrap_or_default();
                let (source, mut origin) = Source::open(source, &recipe)?;
                Ok((source.into_checkpoint(&mut recipe, &mut origin, &mut PlanContext::default())?, origin))
            }
        }
    };
    let has_other_source =
        checks.base.is_some() && Unapplied::open(path).is_ok_and(|overlay| overlay.has_other_source);
    let source = checks.against.as_deref().or(checks.base.as_deref().filter(|_| !has_other_source));
    if has_other_source && source.is_none() {
        let why = "the overlay was made from another source than its base; give that with --against";
        verification.not_checked.push(NotChecked::new("the values", why));
    }
    let source = source.map(open).transpose()?;
    let base = checks.base.as_deref().map(open).transpose()?;
    if base.is_some() {
        // An overlay in a later format is not at fault, as one that cannot be opened otherwise is.
        engine::Manifest::check_version_in(path)?;
    }
    let opened = match base {
        Some((base, _)) => match verification.blame(open_overlay(base, path, executor))? {
            Some(opened) => Ok(opened),
            None => return Ok(verification),
        },
        None => ranks::open(path, &[]),
    };
    let (checkpoint, origin) = match opened {
        Err(error) if error.is_damage() => return verification.blame::<()>(Err(error)).map(|_| verification),
        opened => opened?,
    };
    verification.input = Totals::as_stored(&checkpoint, &origin);
    let (model, data) = structure::check(checkpoint, &origin, executor, &mut verification)?;
    verification.formats = sizes_by_format(&model, &df11::groups(&data.groups.checkpoint.tensors));
    // A device trusts the streams, so they are checked before it gets them. The CPU checks each as it comes to it.
    let may_read = cuda.is_none() || data.groups.are_sound();
    if let Some(cuda) = cuda.as_ref().filter(|_| may_read) {
        cuda.check_groups(&data.groups.checkpoint, executor, &mut verification)?;
    }
    if let Some(source) = source.filter(|_| may_read) {
        let importance = Given::read(&checks.importance, executor)?;
        let against =
            Against { checks, importance, adapters, groups: &data.groups, cuda: cuda.as_ref(), executor };
        let mut compared = verification.clone();
        match against.compare((model, origin), source, &mut compared) {
            Err(error) if error.kind() >= ErrorKind::Io => return Err(error),
            // Whatever follows from a damaged group would only hide its fault.
            _ if !data.groups.are_sound() => {}
            outcome => verification = outcome.map(|()| compared)?,
        }
    }
    data.finish(executor, &mut verification)?;
    if let Some(cuda) = cuda {
        cuda.disclose(checks, &mut verification);
    }

    Ok(verification)
}

/// The model that an overlay stands for. What it only rearranges is vouched for by the base's checksums.
fn open_overlay(base: Checkpoint, path: &Path, executor: Executor) -> engine::Result<(Checkpoint, Origin)> {
    let Applied { checkpoint, mut origin, .. } = Applied::open(base, path, Some(executor))?;
    if let Some(manifest) = &mut origin.manifest {
        let unlisted = checkpoint.tensors.iter().filter(|(name, _)| !manifest.crc32.contains(name));
        let checksums = unlisted.map(|(name, tensor)| Ok((name.as_str(), executor.checksum(tensor)?)));
        manifest.crc32 = manifest.crc32.with(checksums.collect::<engine::Result<Vec<_>>>()?);
    }
    Ok((checkpoint, origin))
}

/// `groups` are the names of the model's DF11 groups, sorted.
fn sizes_by_format(model: &Model, groups: &[&str]) -> BTreeMap<String, Totals> {
    let mut sizes: BTreeMap<String, Totals> = BTreeMap::new();
    for (name, weight) in &model.weights {
        let is_in_group =
            engine::names::parent(name).is_some_and(|group| groups.binary_search(&group).is_ok());
        for tensor in weight.tensors() {
            let format = match weight.layout_name() {
                Some(layout) => layout.into(),
                None if is_in_group && tensor.spec.float().is_none() => df11::NAME.into(),
                None => tensor.spec.dtype.to_string(),
            };
            sizes.entry(format).or_default().add(&tensor.spec);
        }
    }
    sizes
}
