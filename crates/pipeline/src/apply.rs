//! From a base and an overlay to the whole checkpoint.

use std::path::Path;

use ckptforge_engine::{self as engine, Applied, Executor, Progress, Size};
use ckptforge_formats::loaders::{Loader, Storage};
use ckptforge_formats::{lift, lower};
use ckptforge_rename::ranks;
use ckptforge_store::Fault;

use crate::error::Error;
use crate::gguf::GgufError;
use crate::loaders::Claim;
use crate::options::Options;
use crate::report::{Report, Totals, forecast};
use crate::verify::{self, Checks};

/// The options of [`apply`] that shape or judge its output.
#[derive(Clone, Copy, Debug, Default, clap::Args)]
#[group(skip)]
pub struct ApplySettings {
    /// The most tensor data in one file of a folder [default: as the overlay's recipe says]
    #[arg(long, value_name = "SIZE")]
    max_shard_size: Option<Size>,

    /// Refuse unless the output opens in this loader
    #[arg(long, value_enum, value_name = "NAME")]
    loader: Option<Loader>,
}

/// Writes what the conversion that made `overlay` would have written directly. Refuses any base
/// but the one that it was made from, which costs one more read of the base.
pub fn apply(
    base: &Path,
    overlay: &Path,
    destination: &Path,
    settings: ApplySettings,
    options: &Options,
    progress: &Progress,
) -> Result<Report, Error> {
    let run = || -> engine::Result<Report> {
        let executor = Executor::new(progress);
        let (checkpoint, base_origin) = ranks::open(base, &[])?;
        let mut report =
            Report { input: Totals::of(&checkpoint), dry_run: options.dry_run, ..Report::default() };
        let destination =
            options.destination(destination, &[base_origin.paths(), vec![overlay.into()]].concat())?;
        if destination.is_gguf() {
            return Err(GgufError::WithOutput("apply").into());
        }
        let mut applied = Applied::open(checkpoint, overlay, (!options.dry_run).then_some(executor))?;

        let max_error = options.gates.max_error;
        if max_error.is_some() && applied.has_other_source {
            let why =
                "--max-error needs the source that this overlay was made from; use `verify --against` on it";
            return Err(Fault::Unsuitable(why).at(overlay).into());
        }

        // Lifting tells which tensors must share a file. It drops the records of DF11 groups, which stay packed.
        let mut checkpoint = std::mem::take(&mut applied.checkpoint);
        let group_records = std::mem::take(&mut checkpoint.group_records);
        let claim_of = Claim::of_stored(
            &checkpoint,
            Storage { is_single_file: destination.file_stem().is_some(), ..Storage::default() },
        );
        let mut model = lift(checkpoint, &applied.origin)?;
        model.loader = settings.loader;
        let claim = claim_of(&model);
        claim.require_named(false)?;
        let mut contents = lower(model, destination.file_stem())?;
        contents.checkpoint.group_records = group_records;
        let plan = applied.plan(contents, &destination, settings.max_shard_size.map(|size| size.0))?;
        applied.origin.files.extend(base_origin.files);

        let (output, tensors) = forecast(&plan);
        options.gates.check_size(output.bytes, || tensors.clone())?;
        if options.dry_run {
            report.tensors = Some(tensors);
        } else {
            let written = executor.write(&plan, &applied.origin, &destination, |output, _| {
                if options.verify || max_error.is_some() {
                    let against = (!applied.has_other_source).then(|| base.into());
                    let checks = Checks { against, max_error, ..Checks::default() };
                    let verification = verify::run(output, &checks, progress)?.into_result()?;
                    report.checks = verification.checks;
                    report.not_checked = verification.not_checked;
                }
                Ok(())
            })?;
            report.resumed = written.resumed;
        }
        Ok(Report {
            output,
            files: plan.files(),
            loaders: plan.loaders,
            compatibility: claim.compatibility(),
            ..report
        })
    };
    options.on_threads(run).map_err(Error::new)
}
