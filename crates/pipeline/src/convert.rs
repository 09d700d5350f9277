//! Open, stage after stage, plan, execute, commit.

use std::path::Path;

use ckptforge_engine::{
    self as engine, Executor, Input, NameMap, Origin, Plan, PlanContext, Progress, Written, digest, is_file,
};
use ckptforge_formats::conventions::quanto;
use ckptforge_store::{Destination, Guard, Pin, PipelineFolder, gguf_stem, output_stem};

use crate::error::Error;
use crate::gguf::{self, GgufError, Source};
use crate::name_map::{self, MapFile};
use crate::options::Options;
use crate::overlays;
use crate::parts::{PartCannotMeasure, PartCannotVerify};
use crate::pipelines;
use crate::planned::Planned;
use crate::recipe::Recipe;
use crate::report::{Report, Share, Totals};
use crate::stages::{self, Converted};
use crate::verify::{self, Checks};

/// Converts the checkpoint at `source` by `recipe`, in one pass.
///
/// `destination` is one file if it ends in `.safetensors` or `.gguf`, and otherwise a folder. It is whole or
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
    let gates = options.gates.or(recipe.settings.gates());
    if recipe.verifies(options) && options.part.is_some() {
        return Err(engine::Error::rejected(PartCannotVerify));
    }
    context.is_dry_run = options.dry_run;
    context.progress = progress.clone();
    let mut planned = plan(source, destination, &mut recipe, options, context)?;
    let mut report = Report { dry_run: options.dry_run, ..std::mem::take(&mut planned.report) };
    let Planned { plan, origin, destination, tiers, has_other_base, .. } = &planned;
    let executor = Executor::new(progress);

    let (size, tensors) =
        if options.dry_run || gates.max_size.is_some() { planned.forecast() } else { Default::default() };
    if options.part.is_some() && size.estimate && gates.max_size.is_some() {
        return Err(engine::Error::rejected(PartCannotMeasure));
    }
    // An overlay's size against another base is known only once their values are compared.
    if !(size.estimate || (options.dry_run && *has_other_base)) {
        gates.check_size(size.bytes, || tensors.clone())?;
    }
    gates.check_context(context)?;

    if options.dry_run {
        report.output = size;
        if options.is_for_batch {
            report.fingerprint = plan.fingerprint(origin)?;
            report.cost = plan.cost();
        } else {
            report.tensors = Some(tensors);
        }
        report.tiers = tiers.iter().map(|tier| tier.report(&context.diagnostics)).collect();
    } else {
        drop(tensors);
        let mut check_run = || {
            report.tiers = tiers.iter().map(|tier| tier.report(&context.diagnostics)).collect();
            gates.check_context(context)
        };
        let mut verification = None;
        let written = match options.part {
            Some(part) => executor.write_part(plan, origin, destination, part, &mut check_run)?,
            None => executor.write(plan, origin, destination, |output, written| {
                gates.check_size(planned.with_carried(totals(written)).bytes, || planned.forecast().1)?;
                check_run()?;
                // The warnings about resumed files went with the run that wrote them, so those files are looked at.
                if recipe.verifies(options) || (gates.strict && written.resumed > 0) {
                    let checks = recipe.checks(source, options);
                    verification = Some(verify::run(output, &checks, progress)?.into_result()?);
                }
                before_commit(output)
            })?,
        };
        if let Some(verification) = verification {
            report.checks = verification.checks;
            report.not_checked = verification.not_checked;
        }
        if written.has_discarded {
            context.warn("the source or the recipe has changed, so the unfinished output was started afresh");
        }
        report.resumed = written.resumed;
        report.cloned_bytes = recipe.keeps_shards().then_some(written.cloned);
        report.output =
            if options.part.is_some() { totals(&written) } else { planned.with_carried(totals(&written)) };
    }
    if let Some(file) = &planned.map_file {
        file.write()?;
    }
    // A run that wrote only some of the files has measured only those.
    for tier in report.tiers.iter_mut().filter(|_| report.resumed > 0 || options.part.is_some()) {
        tier.relative_rms = None;
        tier.weighted_relative_rms = None;
    }
    Ok(Report {
        files: options.part.map_or_else(|| plan.files(), |part| part.files(plan)),
        part: options.part.map(|part| Share { part, destination: destination.path().display().to_string() }),
        ..report
    })
}

fn totals(written: &Written) -> Totals {
    Totals { tensors: written.tensors, bytes: written.bytes, estimate: false }
}

/// A pipeline becomes a pipeline, unless the destination is a single file, which takes one component.
fn plan(
    source: &Path,
    destination: &Path,
    recipe: &mut Recipe,
    options: &Options,
    context: &mut PlanContext,
) -> engine::Result<Planned> {
    if recipe.settings.pre_tokenizer.is_some() && gguf_stem(&destination.to_string_lossy()).is_none() {
        return Err(GgufError::PreTokenizerUnused.into());
    }
    let _pin = Pin::new(source)?;
    let Some(pipeline) = PipelineFolder::open(source)? else {
        return plan_one(source, None, destination, recipe, options, context);
    };
    if output_stem(&destination.to_string_lossy()).is_none() {
        return pipelines::plan(&pipeline, destination, recipe, options, context);
    }
    let name = pipelines::single_component(&pipeline, &std::mem::take(&mut recipe.settings.component))?;
    let mut planned =
        plan_one(&pipeline.path_of(&name), Some(name.clone()), destination, recipe, options, context)?;
    let others = pipeline.components.iter().filter(|other| **other != name);
    planned.report.not_copied.extend(others.map(|other| format!("{other}/")));
    Ok(planned)
}

/// Plans the conversion of one checkpoint, which may be a `component` of a pipeline.
fn plan_one(
    source: &Path,
    component: Option<String>,
    destination: &Path,
    recipe: &mut Recipe,
    options: &Options,
    context: &mut PlanContext,
) -> engine::Result<Planned> {
    let (source, mut origin) = Source::open(source, recipe)?;
    context.warnings.extend(origin.warnings.iter().cloned());
    if gguf_stem(&destination.to_string_lossy()).is_some() {
        return plan_gguf(source, origin, component, destination, recipe, options, context);
    }
    let input = source.totals(&origin);
    let mut checkpoint = source.into_checkpoint(recipe, &mut origin, context)?;

    let (base, base_origin) = overlays::base_for(&recipe.settings, &mut checkpoint)?;
    let inputs =
        [origin.paths(), recipe.paths(), base_origin.iter().flat_map(Origin::paths).collect()].concat();
    let destination = options.destination(destination, &inputs);
    context.name_map = options.emit_map.as_ref().map(|_| NameMap::new());
    let stem = destination.as_ref().ok().and_then(Destination::file_stem);
    let converted = stages::run(recipe, checkpoint, &origin, stem, context);
    let converted = context.keep(converted);
    let destination = context.keep(destination);
    context.check()?;
    let (Some(Converted { contents, stages, tiers, compatibility, components, .. }), Some(destination)) =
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
    let has_other_base = base_origin.is_some();
    if let Some(base_origin) = base_origin {
        // A change to the base must be noticed as one to the source is.
        origin.files.extend(base_origin.files);
        if options.dry_run {
            context.warn_of_dry_run("compares no values with the base, so it shows every tensor as stored");
        }
    }
    // The record names the component, so that `verify --against` finds it in the pipeline.
    recipe.settings.component.extend(component);
    let mut plan = Plan::new(contents, &destination, recipe.settings.shard_bytes(), recipe.record())?;
    if let Some(base) = &base {
        base.subtract_from(&mut plan, (!options.dry_run).then_some(Executor::new(&context.progress)))?;
    }
    let report = Report {
        input,
        stages,
        components,
        not_copied: std::mem::take(&mut origin.left_out),
        loaders: plan.loaders.clone(),
        // No loader opens an overlay.
        compatibility: if base.is_some() { Default::default() } else { compatibility },
        recipe_digest: digest(&recipe.record()),
        ..Report::default()
    };
    Ok(Planned { plan, origin, destination, report, carried: Vec::new(), tiers, map_file, has_other_base })
}

/// As [`plan_one`], for a destination that is a GGUF.
fn plan_gguf(
    source: Source,
    mut origin: Origin,
    component: Option<String>,
    destination: &Path,
    recipe: &mut Recipe,
    options: &Options,
    context: &mut PlanContext,
) -> engine::Result<Planned> {
    if options.emit_map.is_some() || recipe.settings.base.is_some() {
        return Err(GgufError::WithOutput("--emit-map or --base").into());
    }
    let input = source.totals(&origin);
    let destination = options.destination(destination, &[origin.paths(), recipe.paths()].concat())?;
    let Converted { contents, stages, compatibility, .. } =
        gguf::convert(recipe, source, &mut origin, context)?;
    recipe.settings.component.extend(component);
    let max_split_size = recipe.settings.max_shard_size;
    let record = recipe.record_with(max_split_size);
    let recipe_digest = digest(&record);
    let plan = Plan::new(contents, &destination, max_split_size.map_or(u64::MAX, |size| size.0), record)?;
    let report = Report {
        input,
        stages,
        loaders: plan.loaders.clone(),
        compatibility,
        recipe_digest,
        ..Report::default()
    };
    Ok(Planned {
        plan,
        origin,
        destination,
        report,
        carried: Vec::new(),
        tiers: Vec::new(),
        map_file: None,
        has_other_base: false,
    })
}

impl Recipe {
    /// Whether its output is to be verified.
    pub(crate) fn verifies(&self, options: &Options) -> bool {
        options.verify || self.settings.verify || options.gates.or(self.settings.gates()).max_error.is_some()
    }

    /// How what it has made of `source` is verified.
    pub(crate) fn checks(&self, source: &Path, options: &Options) -> Checks {
        let base = self.settings.base.as_ref().and_then(Input::path).unwrap_or(source.into());
        Checks {
            against: Some(source.into()),
            base: self.settings.overlay.then_some(base),
            importance: self.clone().importance_files(),
            lora: self.adapters(),
            max_error: options.gates.or(self.settings.gates()).max_error,
            ..Checks::default()
        }
    }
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
