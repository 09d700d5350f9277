//! A chain of stages, from a file or from one command.

use std::path::{Path, PathBuf};

use ckptforge_engine::{
    self as engine, Input, ParseError, PlanContext, Size, document, format, limits, one_or_many, parse_value,
};
use ckptforge_formats::loaders::Loader;
use ckptforge_rename::Rename;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::error::Error;
use crate::gates::{Gates, max_error_key};
use crate::step::{Step, StepError};

static BUILT_IN: include_dir::Dir = include_dir::include_dir!("$CARGO_MANIFEST_DIR/../../mappings/recipes");

pub(crate) const DEFAULT_SHARD_SIZE: Size = Size(5_000_000_000);

/// The options that shape the output and belong to no stage.
#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
#[group(skip)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    /// The most tensor data in one file of a folder, or in one split of a GGUF; GB is 10^9, GiB 2^30 [default: 5GB; a GGUF is not split]
    #[arg(long, value_name = "SIZE")]
    pub(crate) max_shard_size: Option<Size>,

    /// The model's config.json, in place of the source's
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<Input>,

    /// The output must open in this loader: choose the format, layout, names and config for it, or refuse
    #[arg(long, value_enum, value_name = "NAME")]
    pub(crate) loader: Option<Loader>,

    /// Of a pipeline or an all-in-one file, convert this component; repeat it for more [default: the denoiser; for cast, all]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_many")]
    pub(crate) component: Vec<String>,

    /// For a GGUF: llama.cpp's name for the tokenizer's way to split text, or `none` to leave the vocabulary out [default: by its definition]
    #[arg(long, value_name = "NAME")]
    pub(crate) pre_tokenizer: Option<String>,

    /// Only warn of a pattern or entry that matches nothing
    #[arg(long)]
    pub(crate) allow_unmatched: bool,

    /// Write only what changed; `ckptforge apply` makes the model from that and the source
    #[arg(long)]
    pub(crate) overlay: bool,

    /// With --overlay: write only what differs from this checkpoint, and not from SRC
    #[arg(long, value_name = "OLD")]
    #[serde(skip_serializing)]
    pub(crate) base: Option<Input>,

    // The gates change no byte, so they are not recorded. Their flags are those of `Gates`.
    #[arg(skip)]
    #[serde(skip_serializing)]
    pub(crate) verify: bool,
    #[arg(skip)]
    #[serde(skip_serializing, deserialize_with = "max_error_key")]
    max_error: Option<f64>,
    #[arg(skip)]
    #[serde(skip_serializing)]
    max_size: Option<Size>,
    #[arg(skip)]
    #[serde(skip_serializing)]
    strict: bool,
}

impl Settings {
    /// The options that may name a file, with their keys.
    pub(crate) fn inputs(&mut self) -> Vec<(&'static str, &mut Input)> {
        Input::given([("config", &mut self.config), ("base", &mut self.base)])
    }

    pub(crate) fn gates(&self) -> Gates {
        Gates { max_error: self.max_error, max_size: self.max_size, strict: self.strict }
    }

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
    /// Whether a file named the loader, so that missing it is a failed check. After a flag it is bad usage.
    pub(crate) has_loader_gate: bool,
}

#[derive(Debug, thiserror::Error)]
enum BadRecipe {
    #[error("{origin}: {problem}")]
    Whole { origin: String, problem: RecipeError },
    #[error("{origin}: stage {number}: {problem}")]
    Stage { origin: String, number: usize, problem: StepError },
    #[error("--set {assignment}: {problem}")]
    Override { assignment: String, problem: OverrideError },
}

/// A fault in a recipe that belongs to no single stage.
#[derive(Debug, thiserror::Error)]
enum RecipeError {
    #[error(transparent)]
    Table(#[from] TableError),
    #[error("`format-version` must be a whole number")]
    Version,
    /// The parser's message ends in a list of the settings, to which this adds the one other key.
    #[error("{0}, or `stage`")]
    Settings(ParseError),
    #[error("it needs at least one [[stage]]")]
    NoStages,
    #[error(transparent)]
    Limit(limits::Exceeded),
    #[error("it names the file {}, where it should hold its contents", .0.display())]
    NamesFile(PathBuf),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum TableError {
    #[error("expected a table of options")]
    NotATable,
    #[error("duplicate key `{0}`")]
    DuplicateKey(String),
}

#[derive(Debug, thiserror::Error)]
enum OverrideError {
    #[error("expected STAGE.KEY=VALUE")]
    Syntax,
    #[error("the recipe has no such stage; give its kind, or its number from 1")]
    NoSuchStage,
    #[error("the recipe has several stages of that kind; give the number of one, from 1")]
    SeveralStages,
}

/// An option that `--set` gave.
struct Override {
    /// The stage's index, from 0.
    stage: usize,
    key: String,
}

type Table = Map<String, Value>;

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

    #[doc(hidden)]
    pub fn of_one(step: Step) -> Recipe {
        Recipe { steps: vec![step], ..Recipe::default() }
    }

    /// Returns the recipe with its own settings replaced by those that `settings` gives.
    #[doc(hidden)]
    pub fn with(mut self, settings: Settings) -> Recipe {
        self.settings.max_shard_size = settings.max_shard_size.or(self.settings.max_shard_size);
        self.settings.config = settings.config.or(self.settings.config);
        self.settings.pre_tokenizer = settings.pre_tokenizer.or(self.settings.pre_tokenizer);
        self.settings.base = settings.base.or(self.settings.base);
        if !settings.component.is_empty() {
            self.settings.component = settings.component;
        }
        self.has_loader_gate &= settings.loader.is_none();
        self.settings.loader = settings.loader.or(self.settings.loader);
        self.settings.max_error = settings.max_error.or(self.settings.max_error);
        self.settings.max_size = settings.max_size.or(self.settings.max_size);
        self.settings.verify |= settings.verify;
        self.settings.strict |= settings.strict;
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

    pub(crate) fn renames(&self) -> Vec<&Rename> {
        self.steps.iter().filter_map(Step::rename).collect()
    }

    /// Every option that may name a file, with its key.
    pub(crate) fn inputs(&mut self) -> impl Iterator<Item = (&'static str, &mut Input)> {
        self.steps.iter_mut().flat_map(|step| step.inputs()).chain(self.settings.inputs())
    }

    /// The files that the recipe reads, which no output may touch. A bare word that names no file is a built-in one.
    pub(crate) fn paths(&mut self) -> Vec<PathBuf> {
        let mut paths = Vec::from_iter(self.path.clone().filter(|path| path.exists()));
        for (key, input) in self.inputs() {
            let is_word = input.name().is_some_and(|name| !name.contains(['.', '/', '\\']));
            let may_be_built_in = is_word && ["map", "patterns"].contains(&key);
            paths.extend(input.path().filter(|path| !may_be_built_in || path.exists()));
        }
        paths
    }

    pub(crate) fn importance_files(&mut self) -> Vec<PathBuf> {
        self.steps.iter_mut().filter_map(|step| step.importance()?.as_ref()?.path()).collect()
    }

    /// The adapters that it merges, each as `FILE[:STRENGTH]`.
    pub(crate) fn adapters(&self) -> Vec<PathBuf> {
        let merges = self
            .steps
            .iter()
            .filter_map(|step| if let Step::Merge(merge) = step { Some(merge) } else { None });
        merges.flat_map(|merge| &merge.lora).filter_map(|lora| lora.argument()).collect()
    }

    /// The recipe as a manifest keeps it: a recipe again, with the contents of the files that it read.
    pub(crate) fn record(&self) -> Value {
        self.record_with(Some(Size(self.settings.shard_bytes())))
    }

    pub(crate) fn record_with(&self, max_shard_size: Option<Size>) -> Value {
        let mut record = given(json!(Settings { max_shard_size, ..self.settings.clone() }));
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
pub(crate) fn table(value: Value) -> Result<Table, TableError> {
    let Value::Object(options) = value else { return Err(TableError::NotATable) };
    let mut table = Table::new();
    for (key, value) in options {
        if table.insert(key.replace('_', "-"), value).is_some() {
            return Err(TableError::DuplicateKey(key));
        }
    }
    Ok(table)
}

/// The options of each stage, from the value of the recipe's `stage` key.
fn stage_tables(stages: Option<Value>) -> Result<Vec<Table>, RecipeError> {
    match stages {
        Some(Value::Array(stages)) if !stages.is_empty() => {
            Ok(stages.into_iter().map(table).collect::<Result<_, _>>()?)
        }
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

/// Applies `STAGE.KEY=VALUE` to `stages`.
fn set(stages: &mut [Table], assignment: &str) -> engine::Result<Override> {
    let bad =
        |problem| engine::Error::rejected(BadRecipe::Override { assignment: assignment.into(), problem });
    let (target, text) = assignment.split_once('=').ok_or_else(|| bad(OverrideError::Syntax))?;
    let (stage, key) = target.split_once('.').ok_or_else(|| bad(OverrideError::Syntax))?;
    let is_meant = |index: &usize| {
        stage.parse() == Ok(index + 1) || stages[*index].get("kind").is_some_and(|kind| kind == stage)
    };
    let index = match (0..stages.len()).filter(is_meant).collect::<Vec<_>>()[..] {
        [index] => index,
        [] => return Err(bad(OverrideError::NoSuchStage)),
        _ => return Err(bad(OverrideError::SeveralStages)),
    };
    // A value that is not valid TOML, such as `f16` without quotes, is taken as a string.
    let typed = document::toml_from_str(&format!("value = {text}"))
        .ok()
        .map(|mut document| document.value["value"].take());
    let key = key.replace('_', "-");
    stages[index].insert(key.clone(), typed.unwrap_or(text.into()));
    Ok(Override { stage: index, key })
}
