//! Open, stage after stage, plan, execute, commit.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use ckptforge_engine::{
    self as engine, Base, Checkpoint, Config, Executor, Input, Manifest, Part, Plan, PlanContext, Progress,
    layout, names,
};
use ckptforge_store::Destination;
use serde_json::Value;

use crate::error::Error;
use crate::parts::{PartCannotVerify, Share};
use crate::recipe::Recipe;
use crate::report::{Report, StageReport, TensorInfo, Totals};
use crate::step::Step;
use crate::verify;

/// More threads than any machine has cores; it keeps a slip of the finger from exhausting memory.
const MAX_THREADS: usize = 1024;

/// How to run a conversion. None of this changes the output's bytes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Plan and report, but write nothing.
    pub dry_run: bool,
    /// Replace a file, or a folder that holds only what ckptforge wrote.
    pub force: bool,
    /// Verify the output against the source before it is committed.
    pub verify: bool,
    /// By default, one for each core.
    pub threads: Option<NonZeroUsize>,
    /// Write only this share of the files, and leave the commit to [`finish`](crate::finish).
    pub part: Option<Part>,
    /// For a batch's dry run: plan as if the destination could be replaced.
    pub(crate) ignores_destination: bool,
}

impl Options {
    /// Runs `work` on a pool of these threads.
    pub(crate) fn on_threads<T: Send>(
        &self,
        work: impl FnOnce() -> engine::Result<T> + Send,
    ) -> engine::Result<T> {
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(self.threads.map_or(0, |threads| threads.get().min(MAX_THREADS)));
        pool.build().map_err(|error| engine::Error::System(error.into()))?.install(work)
    }

    pub(crate) fn destination(&self, path: &Path, inputs: &[PathBuf]) -> engine::Result<Destination> {
        if self.force {
            Manifest::check_version_in(path)?;
        }
        let ours = if self.force { Manifest::files_in(path) } else { Default::default() };
        let new = if self.ignores_destination { Destination::unchecked } else { Destination::new };
        Ok(new(path, self.force, ours, inputs)?)
    }
}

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
    let mut context = PlanContext::default();
    context.warnings = recipe.warnings.clone();
    let (source, destination) = (source.as_ref(), destination.as_ref());
    let report =
        options.on_threads(|| run(source, destination, recipe.clone(), options, progress, &mut context));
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
    context: &mut PlanContext,
) -> engine::Result<Report> {
    if options.verify && options.part.is_some() {
        return Err(engine::Error::rejected(PartCannotVerify));
    }
    let (mut checkpoint, origin) = Checkpoint::open(source)?;
    context.warnings.extend(origin.warnings.iter().cloned());
    let input = Totals { tensors: checkpoint.tensors.len(), bytes: checkpoint.bytes(), estimate: false };

    let base = recipe.settings.overlay.then(|| Base::mark(&mut checkpoint));
    (context.is_dry_run, context.progress) = (options.dry_run, progress.clone());
    let stages = apply(&mut recipe, &mut checkpoint, context);
    let stages = context.keep(stages);
    let destination =
        context.keep(options.destination(destination, &[origin.paths(), recipe.paths()].concat()));
    context.check()?;
    let (Some(stages), Some(destination)) = (stages, destination) else {
        unreachable!("each is there or was a problem")
    };
    let mut plan =
        Plan::new(checkpoint, &destination, recipe.settings.shard_bytes(), recipe.record(), context)?;

    if let Some(base) = &base {
        base.subtract_from(&mut plan, (!options.dry_run).then(|| Executor::new(progress)))?;
    }

    let mut checks = Vec::new();
    let check = |output: &Path| {
        if options.verify {
            checks = verify::before_commit(output, source, base.is_some(), progress)?;
        }
        Ok(())
    };
    let (mut fingerprint, mut cost, mut resumed) = (String::new(), 0, 0);
    let (output, tensors) = if options.dry_run {
        (fingerprint, cost) = (plan.fingerprint(&origin)?, plan.cost());
        forecast(&plan)
    } else {
        let written = match options.part {
            Some(part) => Executor::new(progress).write_part(&plan, &origin, &destination, part),
            None => Executor::new(progress).write(&plan, &origin, &destination, check),
        }?;
        if written.has_discarded {
            context.warn("the source or the recipe has changed, so the unfinished output was started afresh");
        }
        resumed = written.resumed;
        (Totals { tensors: written.tensors, bytes: written.bytes, estimate: false }, None)
    };
    let mut tiers: Vec<_> = context.tiers.iter().map(|tier| context.diagnostics.report(tier)).collect();
    // A run that wrote only some of the files has measured only those.
    if resumed > 0 || options.part.is_some() {
        tiers.iter_mut().for_each(|tier| tier.relative_rms = None);
    }
    let (files, not_copied) =
        (options.part.map_or_else(|| plan.files(), |part| part.files(&plan)), origin.left_out);
    Ok(Report {
        input,
        output,
        dry_run: options.dry_run,
        stages,
        files,
        not_copied,
        loaders: plan.loaders,
        tensors,
        checks,
        tiers,
        resumed,
        part: options.part.map(|part| Share { part, destination: destination.path().display().to_string() }),
        warnings: Vec::new(),
        fingerprint,
        cost,
    })
}

/// Gives the checkpoint the recipe's config, and the recipe a decompress stage if it needs one.
pub(crate) fn prepare(
    recipe: &mut Recipe,
    checkpoint: &mut Checkpoint,
    context: &mut PlanContext,
) -> engine::Result<()> {
    context.allow_unmatched = recipe.settings.allow_unmatched;
    if let Some(config) = &recipe.settings.config {
        // What the DF11 groups hold is a fact about the files, which another config cannot replace.
        let groups = checkpoint.config.values.shift_remove_entry("dfloat11_config");
        checkpoint.config = read_config(config)?;
        if let Some((key, groups)) = groups {
            checkpoint.config.values.entry(key).or_insert(groups);
        }
    }
    let is_compressed = !layout::df11_groups(&checkpoint.tensors).is_empty();
    if is_compressed && !matches!(recipe.steps.first(), Some(Step::Decompress(_))) {
        context.warn("the source is DF11, so it is decompressed first");
        recipe.steps.insert(0, Step::Decompress(Default::default()));
    }
    Ok(())
}

/// Applies every stage, and stops after the first that finds problems.
fn apply(
    recipe: &mut Recipe,
    checkpoint: &mut Checkpoint,
    context: &mut PlanContext,
) -> engine::Result<Vec<StageReport>> {
    prepare(recipe, checkpoint, context)?;
    let apply = |step: &mut Step| {
        let applied = step.stage().apply(checkpoint, context);
        context.keep(applied.and_then(|()| checkpoint.check_limits()));
        context.check()?;
        let [changed, left_alone] = context.take_tallies();
        Ok(StageReport { kind: step.kind(), changed, left_alone })
    };
    recipe.steps.iter_mut().map(apply).collect()
}

fn read_config(input: &Input) -> engine::Result<Config> {
    let contents = input.contents_or(|path| Ok(Value::Object(Config::read(path)?.values)))?;
    input.parse(contents, "a model's config").map(Config::new)
}

pub(crate) fn forecast(plan: &Plan) -> (Totals, Option<Vec<TensorInfo>>) {
    let (mut totals, mut tensors) = (Totals::default(), Vec::new());
    for (name, spec, is_estimate) in plan.tensors() {
        totals.add(&spec);
        totals.estimate |= is_estimate;
        tensors.push(TensorInfo::new(name, spec, is_estimate));
    }
    tensors.sort_by(|a, b| names::natural_order(&a.name, &b.name));
    (totals, Some(tensors))
}
