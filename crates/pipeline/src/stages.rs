//! The course of a recipe: decompress, lift, stage after stage, lower, compress.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::{
    Checkpoint, Config, Contents, Error, Input, Origin, PlanContext, Result, Sharding, Tallies,
};
use ckptforge_formats::loaders::{Judge, Loader, Storage};
use ckptforge_formats::{Lossy, Model, Modules, config, df11, lift, lower};
use ckptforge_hybrid::TierPlan;
use ckptforge_quant::Dequantize;
use ckptforge_rename::ranks::Ranks;
use ckptforge_store::release_freed_memory;

use crate::arrange;
use crate::card::Card;
use crate::components::all_in_one;
use crate::files::OneRank;
use crate::loaders::{self, Claim, Compatibility};
use crate::recipe::Recipe;
use crate::report::{ComponentReport, StageReport};
use crate::step::Step;

/// What a recipe has made of a checkpoint. No tensor of it has been computed yet.
pub(crate) struct Converted {
    pub contents: Contents,
    pub stages: Vec<StageReport>,
    /// The formats in the result of the last stage that is a hybrid or has importance.
    pub tiers: Vec<TierPlan>,
    pub compatibility: BTreeMap<String, Compatibility>,
    /// The layouts of the quantised weights, and DF11 if the result is compressed.
    pub layouts: BTreeSet<&'static str>,
    /// The components, if the result is an all-in-one file.
    pub components: Vec<ComponentReport>,
}

/// Runs every step, and stops after the first that finds problems. `stem` is that of a single output file.
/// Afterwards `recipe` has the steps as they ran.
pub(crate) fn run(
    recipe: &mut Recipe,
    checkpoint: Checkpoint,
    origin: &Origin,
    stem: Option<&str>,
    context: &mut PlanContext,
) -> Result<Converted> {
    let mut model = open(recipe, checkpoint, origin, context)?;
    all_in_one::settle(recipe, &mut model)?;
    let reader = model.loader.map(Loader::profile).filter(|profile| profile.ranks.is_some());
    if let Some(profile) = reader.filter(|_| !recipe.writes_ranks()) {
        recipe.steps.extend(arrange::steps(&profile.renames));
    }
    recipe.check_files(origin, stem.is_some())?;
    if let Some(map) = &mut context.name_map {
        let names = model.weights.iter().flat_map(|(name, weight)| weight.tensor_names(name));
        map.extend(names.map(|name| (name.clone(), vec![name])));
    }
    let has_ranks = recipe.writes_ranks();
    let keeps_shards = recipe.keeps_shards();
    let mut course = Course { source: Lossy::of(&model), ..Course::default() };
    let compress = recipe.steps.pop_if(|step| matches!(step, Step::Compress(_)));
    let written = std::mem::take(&mut recipe.steps);
    course.take_all(&written, has_ranks, &mut model, context)?;
    if let Some(rename) =
        model.loader.filter(|_| !has_ranks).and_then(|loader| arrange::rename_for(loader, &model))
    {
        course.take(rename, &mut model, context)?;
    }
    model.name_files_for_loader();
    // The source's own choice of modules is not questioned, and a hybrid checks its choice itself.
    let selects = |report: &&StageReport| {
        ["quantize", "dequantize", "hybrid", "merge"].contains(&report.kind) && !report.changed.is_empty()
    };
    if course.stages.iter().rfind(selects).is_some_and(|report| report.kind != "hybrid") {
        loaders::warn_of_split_siblings(&model, context);
    }

    let sharding = match course.split_among_ranks(&mut model, context)? {
        Some(ranks) => ranks,
        None if keeps_shards => {
            Sharding::AsSource(origin.files.iter().map(|file| file.path().into()).collect())
        }
        None => Sharding::BySize,
    };

    let storage = Storage {
        has_ranks,
        is_single_file: stem.is_some(),
        lost: std::mem::take(&mut course.lost),
        ..Storage::default()
    };
    let uncompressed = Claim::new(&model, &storage);
    let compressed =
        compress.is_some().then(|| Claim::new(&model, &Storage { is_compressed: true, ..storage }));
    let layouts = model.layout_names();
    let components = ComponentReport::all_in(&model);
    let mut stored_as = layouts.clone();
    let has_config = config::describes_a_model(&model.config);
    let mut contents = Contents { sharding, ..lower(model, stem)? };
    let mut claim = uncompressed;
    if let (Some(step), Some(mut compressed)) = (compress, compressed) {
        let Step::Compress(options) = &step else { unreachable!("only that step was taken off") };
        let audience = options.apply(&mut contents, context);
        if let Some(audience) = context.keep(audience).flatten() {
            compressed.narrow_to(audience);
            claim = compressed;
            stored_as.insert(df11::NAME);
        }
        context.check()?;
        course.record(step, context);
    }
    claim.require_named(recipe.has_loader_gate)?;
    claim.warn(has_config, written.iter().all(|step| matches!(step, Step::Rename(_))), context);
    contents.loaders = claim.sentence();
    recipe.steps = course.steps;
    let compatibility = claim.compatibility();
    if stem.is_none() {
        let card = Card {
            recipe,
            stages: &course.stages,
            layouts,
            compatibility: &compatibility,
            source: &origin.path,
        };
        card.rewrite(&mut contents.checkpoint, context)?;
    }
    Ok(Converted {
        contents,
        stages: course.stages,
        tiers: course.tiers,
        compatibility,
        layouts: stored_as,
        components,
    })
}

/// The steps that have run, those that the recipe gained included.
#[derive(Default)]
pub(crate) struct Course {
    pub steps: Vec<Step>,
    pub stages: Vec<StageReport>,
    tiers: Vec<TierPlan>,
    source: Lossy,
    /// The parameters that had a tensor until one of the user's renames.
    lost: Vec<String>,
}

impl Course {
    /// Runs the steps that the user has `written`, and the renames that they call for.
    pub fn take_all(
        &mut self,
        written: &[Step],
        has_ranks: bool,
        model: &mut Model,
        context: &mut PlanContext,
    ) -> Result<()> {
        for (index, step) in written.iter().enumerate() {
            if let Some(rename) = arrange::rename_before(&written[index..], model) {
                self.take(rename, model, context)?;
            }
            self.take_written(step.clone(), model, context)?;
            let wanted = arrange::wanted_after(step, &written[index + 1..], model).filter(|_| !has_ranks);
            if let Some(rename) = wanted.and_then(|loader| arrange::rename_for(loader, model)) {
                self.take(rename, model, context)?;
            }
        }
        Ok(())
    }

    /// Runs a step of the user's own.
    fn take_written(&mut self, mut step: Step, model: &mut Model, context: &mut PlanContext) -> Result<()> {
        if matches!(step, Step::Quantize(_) | Step::Hybrid(_)) {
            ckptforge_merge::refuse_adapter(model, step.kind())?;
        }
        if let Step::Quantize(quantize) = &mut step {
            quantize.resolve(model);
        }
        if !matches!(step, Step::Rename(_)) {
            return self.take(step, model, context);
        }
        let before = parameters(model, true);
        self.take(step, model, context)?;
        let after = parameters(model, false);
        self.lost.extend(before);
        self.lost.retain(|name| !after.contains(name));
        Ok(())
    }

    fn take(&mut self, mut step: Step, model: &mut Model, context: &mut PlanContext) -> Result<()> {
        if let Some(stage) = step.stage() {
            model.run(stage, context)?;
        }
        let has_importance = step.importance().is_some_and(|input| input.is_some());
        if has_importance || matches!(step, Step::Hybrid(_)) {
            self.tiers = ckptforge_hybrid::tiers(model, &self.source, has_importance, &context.diagnostics);
        }
        let is_merge = matches!(step, Step::Merge(_));
        context.count_among(&model.weights);
        release_freed_memory();
        self.record(step, context);
        match self.stages.last() {
            Some(stage) if is_merge => all_in_one::check_stayed_inside(stage, model),
            _ => Ok(()),
        }
    }

    /// Divides the model as the last rename asks, if it has `ranks`.
    fn split_among_ranks(
        &mut self,
        model: &mut Model,
        context: &mut PlanContext,
    ) -> Result<Option<Sharding>> {
        let last = self.steps.iter().rev().find_map(Step::rename);
        let Some(ranks) = last.map(Ranks::of).transpose()?.flatten() else { return Ok(None) };
        let stage = self.stages.iter().rposition(|stage| stage.kind == "rename").unwrap_or_default();
        let patterns = ranks.to_decode(model);
        if !patterns.is_empty() {
            self.take(Step::Dequantize(Dequantize::to_bf16().only(patterns)), model, context)?;
        }
        let tensors = ranks.split(model, context)?;
        context.count_among(&model.weights);
        self.stages[stage].changed.extend(context.take_tallies().changed);
        Ok(Some(Sharding::Ranks(tensors)))
    }

    /// Adds what has happened since the last stage to its report.
    pub fn add_to_last(&mut self, context: &mut PlanContext) {
        let Tallies { renamed, changed, left_alone } = context.take_tallies();
        if let Some(last) = self.stages.last_mut() {
            last.renamed.extend(renamed);
            last.changed.extend(changed);
            last.left_alone.extend(left_alone);
        }
    }

    pub fn record(&mut self, step: Step, context: &mut PlanContext) {
        let Tallies { renamed, changed, left_alone } = context.take_tallies();
        self.stages.push(StageReport { kind: step.kind(), component: None, renamed, changed, left_alone });
        self.steps.push(step);
    }
}

/// What transformers would fill from `model`. With `only_if_readable`, nothing if it would not find every weight.
fn parameters(model: &Model, only_if_readable: bool) -> BTreeSet<String> {
    let modules = Modules::of(&model.config);
    let judge = Judge::new(Loader::Transformers, model, &modules);
    if only_if_readable && !judge.misnamed(&[]).is_empty() { BTreeSet::new() } else { judge.parameters() }
}

/// The model that the recipe's first stage gets: with the recipe's config, and decompressed. A recipe
/// that lacks a decompress step is given one if the checkpoint needs it.
pub(crate) fn open(
    recipe: &mut Recipe,
    mut checkpoint: Checkpoint,
    origin: &Origin,
    context: &mut PlanContext,
) -> Result<Model> {
    if origin.is_one_rank {
        return Err(Error::rejected(OneRank(origin.path.clone())));
    }
    context.allow_unmatched = recipe.settings.allow_unmatched;
    // A GGUF's import has taken the config already, and has fitted it to the file.
    if let Some(input) = recipe.settings.config.as_ref().filter(|_| !origin.is_decoded) {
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
    let mut model = lift(checkpoint, origin)?;
    model.loader = recipe.settings.loader;
    model.chosen = all_in_one::chosen(&recipe.settings.component, &model);
    // Another tool's ranks come with the release's config, though they hold some of its quantised weights plain.
    if !origin.ranks.is_empty() && origin.manifest.is_none() && model.has_block() {
        model.describe_anew(context);
    }
    Ok(model)
}

pub(crate) fn read_config(input: &Input, context: &mut PlanContext) -> Result<Config> {
    let contents = input.contents_or(|path| {
        let document = Config::read_record(path)?;
        context.warn_repaired(path, &document.repairs);
        Ok(document.value)
    })?;
    input.parse(contents, "a model's config").map(Config::from_record)
}
