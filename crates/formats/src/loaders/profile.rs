//! What each loader takes, from `mappings/loaders`. The README in `mappings/models` explains each key.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::OnceLock;

use clap::ValueEnum;
use include_dir::{Dir, include_dir};
use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

static LOADERS: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../mappings/loaders");

/// A program that opens checkpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Loader {
    Transformers,
    Vllm,
    Quanto,
    Diffusers,
    Comfyui,
    Mmgp,
    Dfloat11,
    Deepseek,
    #[serde(rename = "llama.cpp")]
    #[value(name = "llama.cpp")]
    LlamaCpp,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Profile {
    /// What a sentence calls it.
    pub title: String,
    /// What a user must know to load with it.
    pub note: Option<String>,
    /// What `tested` means for it. It completes the sentence "This class passed a test".
    pub tested_by: String,
    pub builds: Builds,
    /// The `quant_method`s that it reads. If there are any, it needs a config block.
    pub methods: Vec<String>,
    /// Why it opens nothing that ckptforge writes, if that is so.
    pub refusal: Option<String>,
    /// A key that the config must have.
    pub config_key: Option<String>,
    /// Whether it takes only a single file, or only a folder.
    pub single_file: Option<bool>,
    /// What it asks of the files of tensor-parallel ranks, if it reads those and nothing else.
    pub ranks: Option<TakesRanks>,
    /// What it asks of diffusion models, if it is a loader of those.
    pub diffusion: Option<TakesDiffusion>,
    /// Whether it raises on a tied parameter under any name but the first that its class has for it.
    pub one_name_each: bool,
    /// The options of each rename that may give the names which it reads.
    pub renames: Vec<Value>,
    /// Parts of the names of weights that it cannot take quantised.
    pub plain_within: Vec<String>,
    /// What it takes, the best first, by the layouts' keys and `plain` and `df11`.
    pub layouts: IndexMap<String, Takes>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TakesRanks {
    /// A tensor that all its models have.
    pub needs: String,
    /// Parts of the names of tensors that it raises on.
    pub rejects: Vec<String>,
    /// Parts of the names of the weights that are quantised if any is.
    pub quantized: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct TakesDiffusion {
    pub names: Names,
    /// Whether it also loads into a class of the user's own, which may have any names.
    #[serde(default)]
    pub any_class: bool,
    /// Whether it finds the components of an all-in-one file by their prefixes.
    #[serde(default)]
    pub all_in_one: bool,
    /// What a folder's weights files must be called, before any shard number and suffix.
    pub file: Option<String>,
    /// Whether its config block names the plain layers by the last segment of their names.
    #[serde(default)]
    pub by_last_segment: bool,
    /// For each class, the segments of the names of Linears that it keeps in F32.
    #[serde(default)]
    pub in_f32: BTreeMap<String, Vec<String>>,
    /// Whether it builds the model from a config in the file's header.
    #[serde(default)]
    pub embeds_config: bool,
}

/// Whose names a diffusion model has.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Names {
    /// Those of its makers' files, which ComfyUI reads.
    Native,
    Diffusers,
    /// The two are the same.
    Both,
    /// Those of its makers' code, where neither loader reads them.
    Neither,
}

/// Where a loader's model comes from, which decides the names that it needs.
#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Builds {
    /// `from_pretrained` builds it, and renames and stacks the file's tensors.
    Pretrained,
    /// It is a class of transformers, but the file must have that class's names already.
    Bare,
    Vllm,
    /// Code of which there are no facts.
    #[default]
    Other,
}

/// What a loader asks of one layout.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Takes {
    /// The `--format` and `--layout` that write it. Without a format, it is never chosen or advised.
    pub format: Option<String>,
    pub layout: Option<String>,
    /// Whether it is taken only for architectures that list it.
    pub where_listed: bool,
    pub no_experts: bool,
    pub no_head: bool,
    /// Whether it quantises the head unless a list names it.
    pub head_is_linear: bool,
    /// Whether blocks may not be cut short at a matrix's edge.
    pub whole_blocks: bool,
    /// Whether the codes are not called `weight`.
    pub packed: bool,
    /// Whether only modules whose class is exactly Linear are replaced.
    pub exact_class: bool,
    /// Whether its kernel rejects an input that is not contiguous.
    pub contiguous_inputs: bool,
    pub dtype: Option<DtypeRule>,
    pub plain_within: Vec<String>,
    /// Parts of the names of weights that it keeps plain, but decodes from this layout as it loads them.
    pub decodes: Vec<String>,
}

/// The dtype that a config must state.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DtypeRule {
    Bfloat16,
    OfScales,
    /// Whichever the model has.
    Any,
}

/// For each class, the layouts in which it ran right.
type Tested = BTreeMap<String, Vec<String>>;

fn read<T: DeserializeOwned>(path: &str) -> Option<T> {
    Some(toml::from_str(LOADERS.get_file(path)?.contents_utf8()?).expect("a valid built-in table"))
}

impl Loader {
    pub fn all() -> impl Iterator<Item = Loader> {
        Loader::value_variants().iter().copied()
    }

    pub fn profile(self) -> &'static Profile {
        static PROFILES: OnceLock<Vec<Profile>> = OnceLock::new();
        let profile = |loader| read(&format!("{loader}.toml")).expect("a table for each loader");
        &PROFILES.get_or_init(|| Loader::all().map(profile).collect())[self as usize]
    }

    /// Whether the matrix of tests has loaded `class` in `layout` with this loader, and found it right.
    pub(super) fn is_tested(self, class: &str, layout: &str) -> bool {
        let tested: Tested = read(&format!("tested/{self}.toml")).unwrap_or_default();
        tested.get(class).is_some_and(|layouts| layouts.iter().any(|tested| tested == layout))
    }
}

/// As `--loader` spells it.
impl fmt::Display for Loader {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.to_possible_value().expect("no loader is hidden").get_name())
    }
}

impl Profile {
    /// Whether the facts about an architecture are facts about this loader's models.
    pub fn builds_models(&self) -> bool {
        self.builds != Builds::Other
    }
}

impl Takes {
    /// The options that write it, such as `--format nvfp4 --layout modelopt`.
    pub fn options(&self) -> Option<String> {
        let layout = self.layout.as_ref().map_or(String::new(), |layout| format!(" --layout {layout}"));
        Some(format!("--format {}{layout}", self.format.as_ref()?))
    }
}
