//! The course of a recipe: decompress, lift, stage after stage, lower, compress.

use ckptforge_engine::{Checkpoint, Config, Contents, Input, Origin, PlanContext, Result, Tallies};
use ckptforge_formats::{Model, config, df11, lift, lower};
use ckptforge_hybrid::TierPlan;

use crate::loaders::Claim;
use crate::recipe::Recipe;
use crate::report::StageReport;
use crate::step::Step;

/// What a recipe has made of a checkpoint. No tensor of it has been computed yet.
pub(crate) struct Converted {
    pub contents: Contents,
    pub stages: Vec<StageReport>,
    /// The formats of the last hybrid stage's result.
    pub tiers: Vec<TierPlan>,
}

/// Runs every step, and stops after the first that finds problems. `stem` is that of a single output file.
pub(crate) fn run(
    recipe: &mut Recipe,
    checkpoint: Checkpoint,
    origin: &Origin,
    stem: Option<&str>,
    context: &mut PlanContext,
) -> Result<Converted> {
    let mut model = open(recipe, checkpoint, origin, context)?;
    let mut stages = Vec::new();
    let mut tiers = Vec::new();
    for step in recipe.steps.iter().filter(|step| !matches!(step, Step::Compress(_))) {
        if let Some(stage) = step.stage() {
            model.run(stage, context)?;
        }
        if let Step::Hybrid(_) = step {
            tiers = ckptforge_hybrid::tiers(&model);
        }
        stages.push(report(step, context));
    }

    let claim = Claim::new(&model, recipe.steps.iter().zip(&stages));
    let mut contents = lower(model, stem)?;
    let mut audience = None;
    if let Some(step @ Step::Compress(compress)) = recipe.steps.last() {
        let compressed = compress.apply(&mut contents, context);
        audience = context.keep(compressed).flatten();
        context.check()?;
        stages.push(report(step, context));
    }
    contents.loaders = claim.loaders(audience, stem.is_some(), context);
    Ok(Converted { contents, stages, tiers })
}

/// The model that the recipe's first stage gets: with the recipe's config, and decompressed. A recipe
/// that lacks a decompress step is given one if the checkpoint needs it.
pub(crate) fn open(
    recipe: &mut Recipe,
    mut checkpoint: Checkpoint,
    origin: &Origin,
    context: &mut PlanContext,
) -> Result<Model> {
    context.allow_unmatched = recipe.settings.allow_unmatched;
    if let Some(input) = &recipe.settings.config {
        config::replace(&mut checkpoint, read_config(input, context)?);
    }
    let is_compressed = !df11::groups(&checkpoint.tensors).is_empty();
    if is_compressed && !matches!(recipe.steps.first(), Some(Step::Decompress(_))) {
        context.warn("the source is DF11, so it is decompressed first");
        recipe.steps.insert(0, Step::Decompress(Default::default()));
    }
    if let Some(Step::Decompress(decompress)) = recipe.steps.first() {
        let decompressed = decompress.apply(&mut checkpoint, context);
        context.keep(decompressed);
        context.check()?;
    }
    lift(checkpoint, origin)
}

fn report(step: &Step, context: &mut PlanContext) -> StageReport {
    let Tallies { changed, left_alone } = context.take_tallies();
    StageReport { kind: step.kind(), changed, left_alone }
}

fn read_config(input: &Input, context: &mut PlanContext) -> Result<Config> {
    let contents = input.contents_or(|path| {
        let document = Config::read_record(path)?;
        context.warn_repaired(path, &document.repairs);
        Ok(document.value)
    })?;
    input.parse(contents, "a model's config").map(Config::from_record)
}
