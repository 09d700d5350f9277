//! A chain of stages, from a file or from one command.

use std::path::{Path, PathBuf};

use ckptforge_engine::{self as engine, Input, PlanContext, Size, document, format, limits, parse_value};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::error::Error;
use crate::step::Step;

static BUILT_IN: include_dir::Dir = include_dir::include_dir!("$CARGO_MANIFEST_DIR/../../mappings/recipes");

const DEFAULT_SHARD_SIZE: Size = Size(5_000_000_000);

/// The options that shape the output and belong to no stage.
#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
#[group(skip)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    /// The most tensor data in one file of a folder; GB is 10^9, GiB 2^30 [default: 5GB]
    #[arg(long, value_name = "SIZE")]
    pub(crate) max_shard_size: Option<Size>,

    /// The model's config.json, in place of the source's
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<Input>,

    /// Only warn of a pattern or entry that matches nothing
    #[arg(long)]
    pub(crate) allow_unmatched: bool,

    /// Write only what changed; `ckptforge apply` makes the model from that and the source
    #[arg(long)]
    pub(crate) overlay: bool,
}

impl Settings {
    pub(crate) fn shard_bytes(&self) -> u64 {
        self.max_shard_size.unwrap_or(DEFAULT_SHARD_SIZE).0
    }
}

/// The stages of a conversion, in order.
#[derive(Clone, Debug, Default)]
pub struct Recipe {
    pub(crate) steps: Vec<Step>,
    pub(crate) settings: Settings,
    pub(crate) path: Option<PathBuf>,
    pub(crate) warnings: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
enum BadRecipe {
    #[error("{origin}: {problem}")]
    Whole { origin: String, problem: String },
    #[error("{origin}: stage {number}: {problem}")]
    Stage { origin: String, number: usize, problem: String },
    #[error("--set {assignment}: {problem}")]
    Override { assignment: String, problem: String },
}

type Table = Map<String, Value>;

impl Recipe {
    /// Reads a recipe in TOML or JSON, or a built-in one by its name. Paths in it count from its folder.
    ///
    /// Each of `overrides` is `STAGE.KEY=VALUE`, where `STAGE` is a kind or a number from 1.
    pub fn from_file(path: impl AsRef<Path>, overrides: &[String]) -> Result<Recipe, Error> {
        let (path, mut context) = (path.as_ref(), PlanContext::default());
        let document = built_in(path)
            .map_or_else(
                || document::read_toml(path),
                |text| document::toml_from_str(text).map_err(|fault| fault.at(path)),
            )
            .map_err(Error::new)?;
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

    #[doc(hidden)]
    pub fn of_one(step: Step) -> Recipe {
        Recipe { steps: vec![step], ..Recipe::default() }
    }

    /// What `settings` gives replaces the recipe's own.
    #[doc(hidden)]
    pub fn with(mut self, settings: Settings) -> Recipe {
        self.settings.max_shard_size = settings.max_shard_size.or(self.settings.max_shard_size);
        self.settings.config = settings.config.or(self.settings.config);
        self.settings.overlay |= settings.overlay;
        self.settings.allow_unmatched |= settings.allow_unmatched;
        self
    }

    pub(crate) fn from_value(
        value: Value,
        path: Option<&Path>,
        overrides: &[String],
        context: &mut PlanContext,
    ) -> engine::Result<Recipe> {
        let origin = path.map_or("the recipe".into(), |path| path.display().to_string());
        let whole =
            |problem: String| engine::Error::rejected(BadRecipe::Whole { origin: origin.clone(), problem });
        let folder = path.and_then(Path::parent).unwrap_or(Path::new(""));

        format::check(&value, origin.as_ref())?;
        let mut top = table(value).map_err(whole)?;
        if top.shift_remove("format-version").is_some_and(|version| !version.is_u64()) {
            context.keep::<()>(Err(whole("`format-version` must be a whole number".into())));
        }
        let stages = top.shift_remove("stage");
        let settings = parse_value::<Settings>(&Value::Object(top))
            .map_err(|problem| whole(format!("{problem}, or `stage`")));
        let mut settings = context.keep(settings).unwrap_or_default();
        settings.config.iter_mut().for_each(|config| config.set_folder(folder));

        let stages = stages
            .and_then(|stages| Vec::<Value>::deserialize(stages).ok())
            .filter(|stages| !stages.is_empty());
        let stages = stages
            .ok_or_else(|| "it needs at least one [[stage]]".to_owned())
            .and_then(|stages| stages.into_iter().map(table).collect());
        let mut stages: Vec<Table> = context.keep(stages.map_err(whole)).unwrap_or_default();
        // A recorded recipe may have a decompress stage that its author did not write.
        let written = stages.iter().filter(|stage| stage.get("kind").is_none_or(|kind| kind != "decompress"));
        limits::STAGES.check(written.count()).map_err(|limit| whole(limit.to_string()))?;
        let overridden: Vec<(usize, String)> =
            overrides.iter().filter_map(|assignment| context.keep(set(&mut stages, assignment))).collect();

        let (mut steps, count) = (Vec::new(), stages.len());
        for (index, options) in stages.into_iter().enumerate() {
            match parse_step(options, index, count) {
                Ok(mut step) => {
                    // A path from the command line counts from the current folder.
                    let own = step
                        .stage()
                        .inputs()
                        .into_iter()
                        .filter(|(key, _)| !overridden.contains(&(index, key.to_string())));
                    own.for_each(|(_, input)| input.set_folder(folder));
                    steps.push(step);
                }
                Err(problem) => {
                    context.problem(BadRecipe::Stage { origin: origin.clone(), number: index + 1, problem })
                }
            }
        }
        context.check().map(|()| Recipe {
            steps,
            settings,
            path: path.map(Path::to_owned),
            warnings: Vec::new(),
        })
    }

    /// The recipe in a manifest. It holds its maps, so one that names a file is not ckptforge's.
    pub(crate) fn from_record(record: &Value, context: &mut PlanContext) -> engine::Result<Recipe> {
        let mut recipe = Recipe::from_value(record.clone(), None, &[], context)?;
        let named = recipe.inputs().find_map(|(_, input)| input.path());
        named.map_or(Ok(recipe), |path| {
            let problem = format!("it names the file {}, where it should hold its contents", path.display());
            Err(engine::Error::rejected(BadRecipe::Whole { origin: "the manifest's recipe".into(), problem }))
        })
    }

    /// Every option that may name a file, with its key.
    pub(crate) fn inputs(&mut self) -> impl Iterator<Item = (&'static str, &mut Input)> {
        let config = self.settings.config.as_mut().map(|config| ("config", config));
        self.steps.iter_mut().flat_map(|step| step.stage().inputs()).chain(config)
    }

    /// The files that the recipe reads, which no output may touch.
    pub(crate) fn paths(&mut self) -> Vec<PathBuf> {
        let own = self.path.clone();
        self.inputs().filter_map(|(_, input)| input.path()).chain(own).filter(|path| path.exists()).collect()
    }

    /// The recipe as a manifest keeps it: a recipe again, with the contents of the files that it read.
    pub(crate) fn record(&self) -> Value {
        let mut record = given(json!(Settings {
            max_shard_size: Some(Size(self.settings.shard_bytes())),
            ..self.settings.clone()
        }));
        record["stage"] = self.steps.iter().map(|step| given(json!(step))).collect();
        record
    }
}

/// The text of the built-in recipe called `name`.
pub(crate) fn built_in(name: &Path) -> Option<&'static str> {
    BUILT_IN.get_file(format!("{}.toml", name.display())).filter(|_| !name.starts_with("."))?.contents_utf8()
}

/// The options that are not at their defaults.
fn given(mut options: Value) -> Value {
    if let Some(options) = options.as_object_mut() {
        options.retain(|_, value| ![Value::Null, json!(false), json!([])].contains(value));
    }
    options
}

/// A table of options, in which `_` in a key means `-`.
pub(crate) fn table(value: Value) -> Result<Table, String> {
    let Value::Object(options) = value else { return Err("expected a table of options".into()) };
    let mut table = Table::new();
    for (key, value) in options {
        if table.insert(key.replace('_', "-"), value).is_some() {
            return Err(format!("duplicate key `{key}`"));
        }
    }
    Ok(table)
}

fn parse_step(mut options: Table, index: usize, count: usize) -> Result<Step, String> {
    let kind = options.shift_remove("kind").unwrap_or_default();
    match Step::parse(kind.as_str().unwrap_or_default(), &Value::Object(options))? {
        Step::Compress(_) if index + 1 < count => Err("compress must be the last stage".into()),
        Step::Decompress(_) if index > 0 => Err("decompress must be the first stage".into()),
        step => Ok(step),
    }
}

/// Applies `STAGE.KEY=VALUE`, and returns the stage's index and the key.
fn set(stages: &mut [Table], assignment: &str) -> engine::Result<(usize, String)> {
    let bad = |problem: &str| {
        engine::Error::rejected(BadRecipe::Override {
            assignment: assignment.into(),
            problem: problem.into(),
        })
    };
    let parts = assignment.split_once('=').and_then(|(target, value)| Some((target.split_once('.')?, value)));
    let ((stage, key), text) = parts.ok_or_else(|| bad("expected STAGE.KEY=VALUE"))?;
    let is_meant = |index: &usize| {
        stage.parse() == Ok(index + 1) || stages[*index].get("kind").is_some_and(|kind| kind == stage)
    };
    let index = match (0..stages.len()).filter(is_meant).collect::<Vec<_>>()[..] {
        [index] => index,
        [] => return Err(bad("the recipe has no such stage; give its kind, or its number from 1")),
        _ => return Err(bad("the recipe has several stages of that kind; give the number of one, from 1")),
    };
    let typed = document::toml_from_str(&format!("value = {text}"))
        .ok()
        .map(|mut document| document.value["value"].take());
    let key = key.replace('_', "-");
    stages[index].insert(key.clone(), typed.unwrap_or(text.into()));
    Ok((index, key))
}
