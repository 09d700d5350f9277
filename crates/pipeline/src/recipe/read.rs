//! Reads a recipe from a file, from text or from a manifest.

use std::path::Path;

use ckptforge_engine::{self as engine, PlanContext, document, format, limits, parse_value};
use serde_json::Value;

use super::error::{BadRecipe, RecipeError};
use super::overrides::{Override, set};
use super::table::{Table, table};
use super::{Recipe, Settings};
use crate::error::Error;
use crate::step::{Step, StepError};

static BUILT_IN: include_dir::Dir = include_dir::include_dir!("$CARGO_MANIFEST_DIR/../../mappings/recipes");

impl Recipe {
    /// Reads a recipe in TOML or JSON, or a built-in one by its name. Paths in it count from its folder.
    ///
    /// Each of `overrides` is `STAGE.KEY=VALUE`, where `STAGE` is a kind or a number from 1.
    pub fn from_file(path: impl AsRef<Path>, overrides: &[String]) -> Result<Recipe, Error> {
        let path = path.as_ref();
        let mut context = PlanContext::default();
        let document = match built_in(path) {
            Some(text) => document::toml_from_str(text).map_err(|fault| fault.at(path)),
            None => document::read_toml(path),
        };
        let document = document.map_err(Error::new)?;
        context.warn_repaired(path, &document.repairs);
        let recipe = Recipe::from_value(document.value, Some(path), overrides, &mut context);
        match recipe {
            Ok(recipe) => Ok(Recipe { warnings: context.warnings, ..recipe }),
            Err(error) => Err(Error::after(context.warnings, error)),
        }
    }

    /// Reads a recipe from TOML text. Paths in it count from the current folder.
    pub fn from_toml(text: &str) -> Result<Recipe, Error> {
        let document =
            document::toml_from_str(text).map_err(|fault| Error::new(fault.at("the recipe".as_ref())))?;
        Recipe::from_value(document.value, None, &[], &mut PlanContext::default()).map_err(Error::new)
    }

    pub(crate) fn from_value(
        value: Value,
        path: Option<&Path>,
        overrides: &[String],
        context: &mut PlanContext,
    ) -> engine::Result<Recipe> {
        let origin = path.map_or("the recipe".into(), |path| path.display().to_string());
        let whole = |problem: RecipeError| {
            engine::Error::rejected(BadRecipe::Whole { origin: origin.clone(), problem })
        };
        let folder = path.and_then(Path::parent).unwrap_or(Path::new(""));

        format::check(&value, origin.as_ref())?;
        let mut top = table(value).map_err(|error| whole(error.into()))?;
        if top.shift_remove("format-version").is_some_and(|version| !version.is_u64()) {
            context.problem(BadRecipe::Whole { origin: origin.clone(), problem: RecipeError::Version });
        }
        let stages = top.shift_remove("stage");
        let settings = parse_value::<Settings>(&Value::Object(top))
            .map_err(|problem| whole(RecipeError::Settings(problem)));
        let mut settings = context.keep(settings).unwrap_or_default();
        for (_, input) in settings.inputs() {
            input.set_folder(folder);
        }

        let mut stages = context.keep(stage_tables(stages).map_err(whole)).unwrap_or_default();
        // A recorded recipe may have a decompress stage that its author did not write.
        let written = stages.iter().filter(|stage| stage.get("kind").is_none_or(|kind| kind != "decompress"));
        limits::STAGES.check(written.count()).map_err(|limit| whole(RecipeError::Limit(limit)))?;
        let overridden: Vec<Override> =
            overrides.iter().filter_map(|assignment| context.keep(set(&mut stages, assignment))).collect();

        let count = stages.len();
        let mut steps = Vec::new();
        for (index, options) in stages.into_iter().enumerate() {
            match parse_step(options, index, count) {
                Ok(mut step) => {
                    for (key, input) in step.inputs() {
                        // A path from `--set` is relative to the current folder, and not to the recipe's.
                        if !overridden.iter().any(|set| set.stage == index && set.key == key) {
                            input.set_folder(folder);
                        }
                    }
                    steps.push(step);
                }
                Err(problem) => {
                    context.problem(BadRecipe::Stage { origin: origin.clone(), number: index + 1, problem })
                }
            }
        }
        context.check()?;
        Ok(Recipe {
            steps,
            has_loader_gate: settings.loader.is_some(),
            settings,
            path: path.map(Path::to_owned),
            warnings: Vec::new(),
        })
    }

    /// Reads the recipe in a manifest. ckptforge records the contents of every file, so a recipe that names
    /// a file was written by someone else, and is refused.
    pub(crate) fn from_record(record: &Value, context: &mut PlanContext) -> engine::Result<Recipe> {
        let mut recipe = Recipe::from_value(record.clone(), None, &[], context)?;
        if let Some(path) = recipe.inputs().find_map(|(_, input)| input.path()) {
            let origin = "the manifest's recipe".into();
            return Err(engine::Error::rejected(BadRecipe::Whole {
                origin,
                problem: RecipeError::NamesFile(path),
            }));
        }
        Ok(recipe)
    }
}

/// The text of the built-in recipe called `name`.
pub(crate) fn built_in(name: &Path) -> Option<&'static str> {
    BUILT_IN.get_file(format!("{}.toml", name.display())).filter(|_| !name.starts_with("."))?.contents_utf8()
}

/// The options of each stage, from the value of the recipe's `stage` key.
fn stage_tables(stages: Option<Value>) -> Result<Vec<Table>, RecipeError> {
    match stages {
        Some(Value::Array(stages)) if !stages.is_empty() => {
            Ok(stages.into_iter().map(table).collect::<Result<_, _>>()?)
        }
        Some(Value::Object(_)) => Err(RecipeError::StageNotListed),
        _ => Err(RecipeError::NoStages),
    }
}

fn parse_step(mut options: Table, index: usize, count: usize) -> Result<Step, StepError> {
    let kind = options.shift_remove("kind").unwrap_or_default();
    match Step::parse(kind.as_str().unwrap_or_default(), &Value::Object(options))? {
        Step::Compress(_) if index + 1 < count => Err(StepError::CompressNotLast),
        Step::Decompress(_) if index > 0 => Err(StepError::DecompressNotFirst),
        step => Ok(step),
    }
}
