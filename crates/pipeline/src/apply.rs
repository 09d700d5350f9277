//! From a base and an overlay to the whole checkpoint.

use std::path::Path;

use ckptforge_engine::{self as engine, Applied, Checkpoint, Executor, PlanContext, Progress, Size};

use crate::convert::{Options, forecast};
use crate::error::Error;
use crate::report::{Report, Totals};
use crate::verify;

/// Writes what the conversion that made `overlay` would have written directly. Refuses any base
/// but the one that it was made from, which costs one more read of the base.
pub fn apply(
    base: &Path,
    overlay: &Path,
    destination: &Path,
    max_shard_size: Option<Size>,
    options: &Options,
    progress: &Progress,
) -> Result<Report, Error> {
    let run = || -> engine::Result<Report> {
        let ((checkpoint, base_origin), executor, mut context) =
            (Checkpoint::open(base)?, Executor::new(progress), PlanContext::default());
        let input = Totals { tensors: checkpoint.tensors.len(), bytes: checkpoint.bytes(), estimate: false };
        let destination =
            options.destination(destination, &[base_origin.paths(), vec![overlay.into()]].concat())?;
        let mut applied = Applied::open(checkpoint, overlay, (!options.dry_run).then_some(executor))?;
        let plan = applied.plan(&destination, max_shard_size.map(|size| size.0), &mut context)?;
        applied.origin.files.extend(base_origin.files);

        let ((output, tensors), mut checks, mut resumed) = (forecast(&plan), Vec::new(), 0);
        if !options.dry_run {
            let written = executor.write(&plan, &applied.origin, &destination, |output| {
                if options.verify {
                    checks = verify::before_commit(output, base, false, progress)?;
                }
                Ok(())
            })?;
            resumed = written.resumed;
        }
        let (files, tensors) = (plan.files(), tensors.filter(|_| options.dry_run));
        Ok(Report {
            input,
            output,
            dry_run: options.dry_run,
            files,
            loaders: plan.loaders,
            tensors,
            checks,
            resumed,
            warnings: context.warnings,
            ..Report::default()
        })
    };
    options.on_threads(run).map_err(Error::new)
}
