//! Open, stage after stage, plan, execute, commit.

use std::path::Path;

use ckptforge_engine::{self as engine, Executor, NameMap, Origin, Plan, PlanContext, Progress, is_file};
use ckptforge_formats::conventions::quanto;
use ckptforge_rename::ranks;
use ckptforge_store::{Destination, Guard};

use crate::error::Error;
use crate::name_map::{self, MapFile};
use crate::options::Options;
use crate::overlays;
use crate::parts::PartCannotVerify;
use crate::recipe::Recipe;
use crate::report::{Report, Share, Totals, forecast};
use crate::stages::{self, Converted};
use crate::verify::{self, Checks};

/// Converts the checkpoint at `source` by `recipe`, in one pass.
///
/// `destination` is one file if it ends in `.safetensors`, and otherwise a folder. It is whole or
/// absent afterwards, and the source is only read.
pub fn convert(
    source: impl AsRef<Path>,
    destination: impl AsRef<Path>,
    recipe: &Recipe,
    options: &Options,
    progress: &Progress,
) -> Result<Report, Error> {
    convert_with(source.as_ref(), destination.as_ref(), recipe, options, progress, &|_| Ok(()))
}

/// Is given the path of the finished output just before its commit, which an error prevents.
pub(crate) type BeforeCommit<'a> = &'a (dyn Fn(&Path) -> engine::Result<()> + Sync);

pub(crate) fn convert_with(
    source: &Path,
    destination: &Path,
    recipe: &Recipe,
    options: &Options,
    progress: &Progress,
    before_commit: BeforeCommit,
) -> Result<Report, Error> {
    Destination::check_name(destination)?;
    let mut context = PlanContext::default();
    context.warnings = recipe.warnings.clone();
    let report = options.on_threads(|| {
        run(source, destination, recipe.clone(), options, progress, before_commit, &mut context)
    });
    let warnings = [context.warnings, context.diagnostics.take()].concat();
    match report {
        Ok(report) => Ok(Report { warnings, ..report }),
        Err(error) => Err(Error::after(warnings, error)),
    }
}

fn run(
    source: &Path,
    destination: &Path,
    mut recipe: Recipe,
    options: &Options,
    progress: &Progress,
    before_commit: BeforeCommit,
    context: &mut PlanContext,
) -> engine::Result<Report> {
    if options.verify && options.part.is_some() {
        return Err(engine::Error::rejected(PartCannotVerify));
    }
    let (mut checkpoint, mut origin) = ranks::open(source, &recipe.renames())?;
    context.warnings.extend(origin.warnings.iter().cloned());
    context.is_dry_run = options.dry_run;
    context.progress = progress.clone();
    let mut report = Report {
        input: Totals::as_stored(&checkpoint, &origin),
        dry_run: options.dry_run,
        ..Report::default()
    };

    let (base, base_origin) = overlays::base_for(&recipe.settings, &mut checkpoint)?;
    let inputs =
        [origin.paths(), recipe.paths(), base_origin.iter().flat_map(Origin::paths).collect()].concat();
    let destination = options.destination(destination, &inputs);
    context.name_map = options.emit_map.as_ref().map(|_| NameMap::new());
    let stem = destination.as_ref().ok().and_then(Destination::file_stem);
    let converted = stages::run(&mut recipe, checkpoint, &origin, stem, context);
    let converted = context.keep(converted);
    let destination = context.keep(destination);
    context.check()?;
    let (Some(Converted { contents, stages, tiers, compatibility }), Some(destination)) =
        (converted, destination)
    else {
        unreachable!("each is there or was a problem")
    };
    if contents.beside.is_empty() {
        warn_of_stale_map(&destination, context);
    }
    let mut map_file = None;
    if let (Some(path), Some(map)) = (&options.emit_map, context.name_map.take()) {
        map_file = Some(MapFile::new(path, map, &Guard::new(&inputs), &destination)?);
        name_map::warn_of_operations(&stages, context);
    }
    let base_path =
        base.as_ref().map(|_| base_origin.as_ref().map_or(source.into(), |origin| origin.path.clone()));
    if let Some(base_origin) = base_origin {
        // A change to the base must be noticed as one to the source is.
        origin.files.extend(base_origin.files);
        if options.dry_run {
            context.warn("a dry run compares no values with the base, so it shows every tensor as stored");
        }
    }
    let executor = Executor::new(progress);
    let mut plan = Plan::new(contents, &destination, recipe.settings.shard_bytes(), recipe.record())?;
    if let Some(base) = &base {
        base.subtract_from(&mut plan, (!options.dry_run).then_some(executor))?;
    }

    if options.dry_run {
        let (output, tensors) = forecast(&plan);
        report.output = output;
        report.tensors = Some(tensors);
        report.fingerprint = plan.fingerprint(&origin)?;
        report.cost = plan.cost();
    } else {
        let check = |output: &Path| {
            if options.verify {
                let checks = Checks {
                    against: Some(source.into()),
                    base: base_path.clone(),
                    importance: recipe.importance_files(),
                    ..Checks::default()
                };
                let verification = verify::run(output, &checks, progress)?.into_result()?;
                report.checks = verification.checks;
                report.not_checked = verification.not_checked;
            }
            before_commit(output)
        };
        let written = match options.part {
            Some(part) => executor.write_part(&plan, &origin, &destination, part)?,
            None => executor.write(&plan, &origin, &destination, check)?,
        };
        if written.has_discarded {
            context.warn("the source or the recipe has changed, so the unfinished output was started afresh");
        }
        report.resumed = written.resumed;
        report.cloned_bytes = recipe.keeps_shards().then_some(written.cloned);
        report.output = Totals { tensors: written.tensors, bytes: written.bytes, estimate: false };
    }
    if let Some(file) = map_file {
        file.write()?;
    }
    for tier in tiers {
        let mut tier = tier.report(&context.diagnostics);
        // A run that wrote only some of the files has measured only those.
        if report.resumed > 0 || options.part.is_some() {
            tier.relative_rms = None;
            tier.weighted_relative_rms = None;
        }
        report.tiers.push(tier);
    }
    Ok(Report {
        stages,
        files: options.part.map_or_else(|| plan.files(), |part| part.files(&plan)),
        not_copied: origin.left_out,
        loaders: plan.loaders,
        // No loader opens an overlay.
        compatibility: if base.is_some() { Default::default() } else { compatibility },
        part: options.part.map(|part| Share { part, destination: destination.path().display().to_string() }),
        ..report
    })
}

/// A map that an earlier output left beside a single file may be some user's plan, so it is not deleted.
fn warn_of_stale_map(destination: &Destination, context: &mut PlanContext) {
    let Some(name) = destination.file_stem().map(quanto::map_beside) else { return };
    if is_file(&destination.path().with_file_name(&name)) {
        context.warn(format!(
            "the output has no quanto weights, so {name} beside it does not describe it; remove that file"
        ));
    }
}
