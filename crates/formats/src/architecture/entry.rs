//! One architecture's facts as `mappings/models` has them. The README there explains each key.

use std::collections::BTreeMap;

use ckptforge_engine::names;
use include_dir::{Dir, include_dir};
use serde::Deserialize;
use serde_json::Value;
use toml::Table;

use super::renames::RuleText;

static MODELS: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../mappings/models");

/// Modules are named as transformers holds them, without the base model's prefix, and with `*` for each number.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Entry {
    /// Absent for a class that only vLLM has.
    pub prefix: Option<String>,
    pub usual_class: String,
    pub tied_by_default: bool,
    pub towers: Vec<String>,
    pub sizes: Vec<DefaultSize>,
    pub mtp: Vec<String>,
    pub renames: Vec<Renames>,
    pub parts: BTreeMap<String, Part>,
    pub classes: BTreeMap<String, Class>,
    pub linears: Modules,
    pub embeddings: Modules,
    pub heads: Modules,
    pub routers: Modules,
    pub conv1d: Modules,
    pub kept: Modules,
    pub experts: Experts,
    pub transformers: Transformers,
    pub vllm: Vllm,
}

/// A set of modules: the last segments of their names, under all that comes before.
#[derive(Default, Deserialize)]
pub(crate) struct Modules(BTreeMap<String, Vec<String>>);

/// A size that transformers assumes where a config states none.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct DefaultSize {
    pub part: Option<String>,
    pub keys: Vec<String>,
    /// The length of some side of a weight.
    pub side: Option<usize>,
    /// The number of layers.
    pub depth: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Renames {
    pub rules: Vec<RuleText>,
}

/// A part of a model, such as its language model, whose own config may name any model type.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Part {
    pub scope: String,
    /// The type whose modules the entry already has.
    pub model_type: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Class {
    /// The module that holds the base model, if the class wraps one.
    pub prefix: Option<String>,
    /// The class's other top-level modules.
    pub outside: Vec<String>,
    /// An index into [`Entry::renames`].
    pub renames: Option<usize>,
    /// For each head that can be tied, the embedding that it then shares.
    pub tied: BTreeMap<String, String>,
    /// Whether the config's one switch ties other tensors too.
    pub ties_more: bool,
    /// Whether a usual first call, such as `generate`, can reach inner modules before the model's `forward`.
    pub side_entry: bool,
    /// For each tied parameter that `named_parameters` lists under another of its names, that name.
    /// A head of `tied` that is listed under its embedding's name is left out.
    pub aliases: BTreeMap<String, String>,
    /// The method that raises once compressed-tensors has wrapped the class's modules.
    pub fails_compressed: Option<Method>,
    pub vllm: Option<InVllm>,
    /// The keys that vLLM reads from a config, though transformers does not save them by itself.
    pub needs_keys: Vec<String>,
    /// The last segments of the modules that a class which was not probed says it fuses.
    pub packed: Vec<Vec<String>>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Method {
    Forward,
    Generate,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum InVllm {
    /// It was built, and its weights were followed into its parameters.
    Probed,
    /// It is in vLLM's registry, and could not be built without a GPU or a release's own files.
    Listed,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Experts {
    /// The 3-D tensors in which transformers holds a layer's experts.
    pub stacks: Modules,
    /// Whether releases store a stack as [expert, in, out].
    pub transposed: bool,
    /// Whether the rows of the gate and up projections alternate.
    pub interleaved: bool,
    /// The dialect of the key map `experts` that releases have.
    pub dialect: Option<String>,
    /// The dialect for experts one by one, where that is another.
    pub split_dialect: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Transformers {
    pub subclassed: Modules,
    pub own_forward: Modules,
    pub unpacked: Modules,
    pub in_fp32: Modules,
    pub read_directly: Modules,
    pub strided: Modules,
    /// Tensors that keep their names though a rename matches them.
    pub unrenamed: Modules,
    /// The `quant_method`s under which the stacks are replaced by a list of Linears.
    pub unstacks_for: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Vllm {
    /// The modules that make one matrix, in their order.
    pub fused: Vec<Vec<String>>,
    /// The spellings of an expert's gate, up and down projections that it reads.
    pub expert_names: Vec<Vec<String>>,
    /// What it calls the head, where that is not `lm_head`. An empty name is one that no list reaches.
    pub head_names: Vec<String>,
    pub plain: Modules,
    /// Modules whose rows it puts in another order as it loads them.
    pub reordered: Modules,
    /// Modules that no entry of an ignore list reaches.
    pub unlisted: Modules,
    /// Modules as some files name them, and vLLM does not.
    pub unread: Modules,
    /// For a module that an ignore list does not reach under the file's name, the names under which it does.
    pub names: BTreeMap<String, Vec<String>>,
    /// The options of a rename that gives the names which it reads.
    pub rename: Option<Value>,
    /// If not empty, the only layouts that it takes for this architecture.
    pub layouts: Vec<String>,
    /// Whether it takes experts for FP4 unless the config's `expert_dtype` says otherwise.
    pub assumes_fp4_experts: bool,
}

impl Entry {
    /// The generated entry called `name`, with its corrections. No other entry is parsed.
    pub fn read(name: &str) -> Option<Entry> {
        let table = |folder: &str| {
            let text = MODELS.get_file(format!("{folder}/{name}.toml"))?.contents_utf8()?;
            Some(text.parse::<Table>().expect("a valid built-in table"))
        };
        let mut entry = table("generated")?;
        correct(&mut entry, table("corrections").unwrap_or_default());
        Some(entry.try_into().expect("a valid built-in entry"))
    }
}

/// Tables are merged, and any other value replaces the generated one.
fn correct(entry: &mut Table, corrections: Table) {
    for (key, correction) in corrections {
        match (entry.get_mut(&key), correction) {
            (Some(toml::Value::Table(inner)), toml::Value::Table(correction)) => correct(inner, correction),
            (_, correction) => {
                entry.insert(key, correction);
            }
        }
    }
}

impl Modules {
    pub fn contains(&self, template: &str) -> bool {
        let (scope, last) = names::split_last(template);
        self.0.get(scope.trim_end_matches('.')).is_some_and(|lasts| lasts.iter().any(|known| known == last))
    }

    pub fn is_empty(&self) -> bool {
        self.0.values().all(Vec::is_empty)
    }

    pub fn iter(&self) -> impl Iterator<Item = String> {
        let join = |parent: &str, last: &str| {
            if parent.is_empty() { last.into() } else { format!("{parent}.{last}") }
        };
        self.0.iter().flat_map(move |(parent, lasts)| lasts.iter().map(move |last| join(parent, last)))
    }
}

#[cfg(test)]
mod tests {
    use super::super::renames::Rule;
    use super::*;

    #[test]
    fn every_entry_parses_and_every_correction_has_one() {
        let files = MODELS.dirs().flat_map(|folder| folder.files());
        let mut count = 0;
        for name in files.map(|file| file.path().file_stem().unwrap().to_str().unwrap()) {
            let entry = Entry::read(name).unwrap_or_else(|| panic!("{name} is not generated"));
            assert!(entry.classes.contains_key(&entry.usual_class), "{name}");
            for rule in entry.renames.iter().flat_map(|renames| &renames.rules) {
                Rule::new(rule, None);
            }
            count += 1;
        }
        assert!(count > 800, "{count}");
    }
}
