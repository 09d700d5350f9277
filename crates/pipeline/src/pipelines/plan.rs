//! The plan for a pipeline's folder: the chosen components converted, and all other files copied.

use std::collections::BTreeMap;
use std::path::Path;

use ckptforge_engine::{Checkpoint, Error, Manifest, Origin, Plan, PlanContext, Result, SideFile, digest};
use ckptforge_formats::df11;
use ckptforge_formats::loaders::{Loader, Status};
use ckptforge_quant::Quantize;
use ckptforge_rename::ranks;
use ckptforge_store::{Destination, PipelineFolder};
use serde_json::json;

use super::inspect::Stored;
use super::{adapters, claim};
use crate::card::Card;
use crate::components::{ComponentError, choose, in_component};
use crate::options::Options;
use crate::planned::Planned;
use crate::recipe::Recipe;
use crate::report::{ComponentReport, Report, StageReport, Totals, forecast};
use crate::stages::{self, Converted};
use crate::step::Step;

/// A pipeline's output, as far as it is planned.
struct Whole<'a> {
    pipeline: &'a PipelineFolder,
    destination: Destination,
    plans: Vec<(String, Plan)>,
    /// The library that loads each of the report's components.
    libraries: Vec<Loader>,
    /// The converted components, each with its recipe as it ran.
    converted: BTreeMap<String, Recipe>,
    origin: Origin,
    report: Report,
}

pub(crate) fn plan(
    pipeline: &PipelineFolder,
    destination: &Path,
    recipe: &mut Recipe,
    options: &Options,
    context: &mut PlanContext,
) -> Result<Planned> {
    check_options(recipe, options)?;
    context.warnings.extend(pipeline.warnings.iter().cloned());
    let steps = steps_by_component(pipeline, recipe)?;
    if recipe.settings.config.is_some() {
        choose::only(steps.keys().cloned().collect(), "--config")?;
    }
    let mut inputs = recipe.paths();
    inputs.push(pipeline.folder.clone());
    inputs.extend(pipeline.components.iter().map(|name| pipeline.path_of(name)));
    let mut whole = Whole {
        pipeline,
        destination: options.destination(destination, &inputs)?,
        plans: Vec::new(),
        libraries: Vec::new(),
        converted: BTreeMap::new(),
        origin: Origin::default(),
        report: Report::default(),
    };

    let mut carried = Vec::new();
    for name in &pipeline.components {
        if let Some(steps) = steps.get(name) {
            let own = Recipe { steps: steps.clone(), ..recipe.clone() };
            whole.convert(name, own, context).map_err(|error| in_component(name, error))?;
        } else if let Some(stored) = Stored::open(pipeline, name, &mut context.warnings)? {
            whole.report.input.extend(stored.report.size);
            whole.report.components.push(ComponentReport { converted: Some(false), ..stored.report });
            whole.libraries.push(stored.library);
            carried.extend(stored.inspection.tensors);
        }
    }
    whole.judge(recipe, context)?;
    let side_files = whole.side_files(context)?;
    let Whole { destination, plans, converted, origin, mut report, .. } = whole;
    report.recipe_digest = digest(&Vec::from_iter(converted.iter().map(|(name, own)| (name, own.record()))));
    // Each converted component has its recipe in a manifest of its own.
    let plan = Plan::nest(plans, side_files, json!({"component": Vec::from_iter(converted.keys())}));
    Ok(Planned {
        plan,
        origin,
        destination,
        report,
        carried,
        tiers: Vec::new(),
        map_file: None,
        has_other_base: false,
    })
}

fn check_options(recipe: &Recipe, options: &Options) -> Result<()> {
    let refused = [
        (recipe.settings.overlay || recipe.settings.base.is_some(), "--overlay"),
        (recipe.writes_ranks(), "--ranks"),
        (options.emit_map.is_some(), "--emit-map"),
    ];
    match refused.into_iter().find(|(is_given, _)| *is_given) {
        Some((_, option)) => Err(Error::rejected(ComponentError::NotForPipeline(option))),
        None => Ok(()),
    }
}

/// The steps for each component that has any. Without `--component`, each kind of step has its own default.
fn steps_by_component(pipeline: &PipelineFolder, recipe: &Recipe) -> Result<BTreeMap<String, Vec<Step>>> {
    let words = &recipe.settings.component;
    let known = &pipeline.components;
    let mut steps: BTreeMap<String, Vec<Step>> = BTreeMap::new();
    for step in &recipe.steps {
        if let Step::Merge(merge) = step {
            for (name, own) in adapters::share(merge, words, known)? {
                steps.entry(name).or_default().push(Step::Merge(own));
            }
            continue;
        }
        let with = |is_wanted: &dyn Fn(&ComponentReport) -> bool| -> Result<Vec<String>> {
            let mut chosen = Vec::new();
            for name in known {
                let quantizes = |step: &Step| matches!(step, Step::Quantize(_) | Step::Hybrid(_));
                let was_quantized = steps.get(name).is_some_and(|earlier| earlier.iter().any(quantizes));
                let stored = Stored::open(pipeline, name, &mut Vec::new())?;
                if was_quantized || stored.is_some_and(|stored| is_wanted(&stored.report)) {
                    chosen.push(name.clone());
                }
            }
            if chosen.is_empty() {
                Err(Error::rejected(ComponentError::NothingTo(step.kind())))
            } else {
                Ok(chosen)
            }
        };
        let chosen = match step {
            Step::Cast(_) if words.is_empty() => known.clone(),
            Step::Dequantize(_) if words.is_empty() => {
                with(&|stored| stored.layouts.iter().any(|layout| *layout != df11::NAME))?
            }
            Step::Decompress(_) if words.is_empty() => with(&|stored| stored.layouts.contains(df11::NAME))?,
            _ => choose::named_or_denoisers(words, known)?,
        };
        for name in chosen {
            steps.entry(name).or_default().push(step.clone());
        }
    }
    Ok(steps)
}

impl Whole<'_> {
    fn convert(&mut self, name: &str, mut recipe: Recipe, context: &mut PlanContext) -> Result<()> {
        let (checkpoint, origin) = ranks::open(&self.pipeline.path_of(name), &recipe.renames())?;
        self.report.input.extend(Totals::as_stored(&checkpoint, &origin));
        let library = claim::library(&checkpoint.config);
        recipe.settings.component.clear();
        recipe.settings.loader = loader_for(library, &recipe);

        let mut own = context.for_part(name);
        own.warnings.clone_from(&origin.warnings);
        let converted = stages::run(&mut recipe, checkpoint, &origin, None, &mut own);
        let converted = own.keep(converted);
        context.take_warnings_of(name, &own);
        own.check()?;
        let Converted { contents, stages, compatibility, layouts, .. } =
            converted.expect("it is there or was a problem");

        let plan = Plan::new(contents, &self.destination, recipe.settings.shard_bytes(), recipe.record())?;
        let size = forecast(&plan).0;
        self.report.components.push(ComponentReport {
            name: name.into(),
            converted: Some(true),
            size,
            layouts,
            compatibility,
        });
        self.report
            .stages
            .extend(stages.into_iter().map(|stage| StageReport { component: Some(name.into()), ..stage }));
        self.report.not_copied.extend(origin.left_out.iter().map(|file| format!("{name}/{file}")));
        self.libraries.push(library);
        self.origin.files.extend(origin.files);
        self.converted.insert(name.into(), recipe);
        self.plans.push((name.into(), plan));
        Ok(())
    }

    /// Says whether diffusers opens the whole, and fails if it must and does not.
    fn judge(&mut self, recipe: &Recipe, context: &mut PlanContext) -> Result<()> {
        let verdict = claim::verdict(self.report.components.iter().zip(self.libraries.iter().copied()));
        let opens = verdict.status != Status::No;
        match recipe.settings.loader {
            _ if opens => {}
            Some(Loader::Diffusers) => {
                let miss = ComponentError::WouldNotOpen(verdict.reason);
                return Err(if recipe.has_loader_gate {
                    Error::check_failed(miss)
                } else {
                    Error::rejected(miss)
                });
            }
            Some(_) => {}
            None => context.warn(format!("diffusers does not open the pipeline: {}", verdict.reason)),
        }
        let own = self.plans.iter().map(|(name, plan)| format!("; {name} by itself: {}", plan.loaders));
        self.report.loaders =
            if opens { "diffusers".into() } else { format!("not diffusers{}", own.collect::<String>()) };
        self.report.compatibility.insert(Loader::Diffusers.to_string(), verdict);
        Ok(())
    }

    /// Every file that is copied, and the card.
    fn side_files(&mut self, context: &mut PlanContext) -> Result<BTreeMap<String, SideFile>> {
        let mut files = self
            .pipeline
            .other_files(&Vec::from_iter(self.converted.keys().cloned()), &mut context.warnings)?;
        files.copied.remove(Manifest::FILE);
        self.report.not_copied.extend(files.left_out);
        let side_files =
            files.copied.into_iter().map(|(name, path)| (name, SideFile::Copied(path))).collect();
        let mut top = Checkpoint { side_files, ..Checkpoint::default() };
        // The card shows the longest of the recipes, which as a rule is the denoiser's and includes the others.
        let longest = self.converted.iter().max_by_key(|(_, recipe)| recipe.steps.len());
        let Some((name, recipe)) = longest else { return Ok(top.side_files) };
        let is_own = |stage: &&StageReport| stage.component.as_ref() == Some(name);
        let card = Card {
            recipe,
            stages: &Vec::from_iter(self.report.stages.iter().filter(is_own).cloned()),
            layouts: self
                .report
                .components
                .iter()
                .flat_map(|component| &component.layouts)
                .copied()
                .collect(),
            compatibility: &self.report.compatibility,
            source: &self.pipeline.folder,
        };
        card.rewrite(&mut top, context)?;
        Ok(top.side_files)
    }
}

/// The loader that must open one component. diffusers leaves a text encoder to transformers, which reads other formats,
/// so a format that the user has left open is chosen for that.
fn loader_for(library: Loader, recipe: &Recipe) -> Option<Loader> {
    let quantizes = |is_wanted: fn(&Quantize) -> bool| {
        recipe.steps.iter().any(|step| matches!(step, Step::Quantize(options) if is_wanted(options)))
    };
    match recipe.settings.loader {
        Some(Loader::Diffusers) if library == Loader::Transformers => quantizes(|_| true).then_some(library),
        None if library == Loader::Transformers => {
            quantizes(|options| !options.has_format()).then_some(library)
        }
        named => named,
    }
}
