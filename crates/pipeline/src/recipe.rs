//! A chain of stages, from a file or from one command.

mod error;
mod overrides;
pub(crate) mod read;
pub(crate) mod table;

use std::path::PathBuf;

use ckptforge_engine::{Input, Size, one_or_many};
use ckptforge_formats::loaders::Loader;
use ckptforge_rename::Rename;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::gates::{Gates, max_error_key};
use crate::step::Step;

pub(crate) const DEFAULT_SHARD_SIZE: Size = Size(5_000_000_000);

/// The options that shape the output and belong to no stage.
#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
#[group(skip)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    /// The most tensor data in one output file, such as 2GB or 512MiB [default: 5GB; a GGUF is not split]
    #[arg(long, value_name = "SIZE")]
    pub(crate) max_shard_size: Option<Size>,

    /// The model's config.json, in place of the source's
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<Input>,

    /// Choose the format, layout, names and config for this loader, and refuse if it could not open the output
    #[arg(long, value_enum, value_name = "NAME")]
    pub(crate) loader: Option<Loader>,

    /// Convert this component of a pipeline or an all-in-one file; may be repeated [default: the denoiser; for cast, all]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_many")]
    pub(crate) component: Vec<String>,

    /// For a GGUF: the name of llama.cpp's pre-tokenizer, or `none` for no vocabulary [default: detected from tokenizer.json]
    #[arg(long, value_name = "NAME")]
    pub(crate) pre_tokenizer: Option<String>,

    /// Warn, rather than fail, when a pattern or an entry of a map matches nothing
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

impl Recipe {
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

/// The options that are not at their defaults.
fn given(mut options: Value) -> Value {
    if let Some(options) = options.as_object_mut() {
        options.retain(|_, value| ![Value::Null, json!(false), json!([])].contains(value));
    }
    options
}
