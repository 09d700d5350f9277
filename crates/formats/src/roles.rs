//! The general rules of `mappings/roles.toml`: what a weight is for, by its name alone.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use ckptforge_engine::{Config, names};
use regex::bytes::{RegexSet, RegexSetBuilder};
use serde::Deserialize;
use serde_json::Value;

use crate::architecture::{self, Architecture};

/// The key in a config that says whether the head shares the embedding.
pub const TIE_KEY: &str = "tie_word_embeddings";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Head,
    Embedding,
    Norm,
    Router,
    Conv1d,
    /// Any other matrix that loaders keep plain.
    Kept,
    Linear,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    head: Vec<String>,
    embedding: Vec<String>,
    norm: Vec<String>,
    router: Vec<String>,
    conv1d: Vec<String>,
    default: Defaults,
    tied: Tied,
    experts: Experts,
    mtp: Mtp,
    slabs: Vec<Slabs>,
    tier: TierSegments,
    fused: BTreeMap<String, Vec<Vec<String>>>,
}

#[derive(Deserialize)]
struct Defaults {
    router: Vec<String>,
    kept: Vec<String>,
    towers: Vec<String>,
}

#[derive(Deserialize)]
struct Tied {
    head: String,
    embeddings: Vec<String>,
}

#[derive(Deserialize)]
struct Experts {
    spellings: Vec<Vec<String>>,
    stacks: Vec<StackKind>,
    scopes: BTreeMap<String, String>,
}

/// One way to name a stack of experts.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct StackKind {
    ending: String,
    /// Which of an expert's gate, up and down projections share its rows.
    pub parts: Vec<usize>,
    /// Whether it is divided only in the architectures that are known to have it.
    #[serde(default)]
    pub needs_facts: bool,
}

/// The place of the down projection in a spelling of an expert's modules.
pub(crate) const DOWN: usize = 2;

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Slabs {
    model_types: Vec<String>,
    ending: String,
    count: String,
}

#[derive(Deserialize)]
struct Mtp {
    marks: Vec<String>,
    head: [String; 2],
}

#[derive(Deserialize)]
struct TierSegments {
    inside: Vec<String>,
    never: Vec<String>,
}

/// Where a module of a routed expert is.
pub struct Expert<'a> {
    /// All before `.experts.`.
    pub scope: &'a str,
    pub number: u32,
    /// All after the number.
    pub rest: &'a str,
}

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../mappings/roles.toml")).expect("a valid built-in table")
});

/// One regex for each of [`Role::NAMED`].
static ENDINGS: LazyLock<RegexSet> = LazyLock::new(|| {
    let Table { head, embedding, norm, router, conv1d, default, .. } = &*TABLE;
    let lists = [head, embedding, norm, router, conv1d, &default.router, &default.kept];
    let regexes = lists.map(|endings| format!(r"(?:^|\.)(?:{})$", endings.join("|")));
    RegexSetBuilder::new(regexes).unicode(false).build().expect("valid built-in regexes")
});

/// How many runs of rows the weight `name` was quantised in, if its makers did so rank by rank.
pub(crate) fn slabs(name: &str, config: &Config) -> Option<usize> {
    let is_for_model =
        |slabs: &&Slabs| slabs.model_types.iter().any(|own| architecture::model_type(config) == Some(own));
    let slabs = TABLE.slabs.iter().filter(|slabs| name.ends_with(&slabs.ending)).find(is_for_model)?;
    crate::config::stated(config, &slabs.count)?
        .as_u64()
        .filter(|count| *count > 1)
        .map(|count| count as usize)
}

impl Role {
    const NAMED: [Role; 7] =
        [Role::Head, Role::Embedding, Role::Norm, Role::Router, Role::Conv1d, Role::Router, Role::Kept];
    /// How many of those decide what `--include` narrows.
    const FOR_PATTERNS: usize = 5;

    fn among(count: usize, module: &str, config: &Config) -> Role {
        let has_conv1d =
            || Architecture::of(config).is_some_and(|architecture| !architecture.entry.conv1d.is_empty());
        let named = ENDINGS
            .matches(module.as_bytes())
            .iter()
            .next()
            .filter(|at| *at < count)
            .map(|at| Role::NAMED[at]);
        named.filter(|role| *role != Role::Conv1d || has_conv1d()).unwrap_or(Role::Linear)
    }

    /// The role by which patterns select. It stays as it was released, so that a pattern keeps its meaning.
    pub fn of(module: &str, config: &Config) -> Role {
        Role::among(Role::FOR_PATTERNS, module, config)
    }

    /// The best guess for a module that no facts know.
    pub(crate) fn guessed(module: &str, shape: &[usize], config: &Config) -> Role {
        /// A router has a row for each expert, and no release has more.
        const MOST_ROUTER_ROWS: usize = 1024;
        match Role::among(Role::NAMED.len(), module, config) {
            Role::Router if shape[0] > MOST_ROUTER_ROWS || shape[0] > shape[shape.len() - 1] => Role::Linear,
            role => role,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Role::Head => "output head",
            Role::Embedding => "embedding",
            Role::Norm => "norm",
            Role::Router => "router",
            Role::Conv1d => "Conv1D, which no quantised loader reads",
            Role::Kept => "kept plain by releases and their loaders",
            Role::Linear => "linear layer",
        }
    }
}

/// The usual name of the output head's module.
pub fn head_module() -> &'static str {
    &TABLE.tied.head
}

/// Fused modules by name, each with the spellings of its parts. The first may be empty.
pub fn fused_modules() -> &'static BTreeMap<String, Vec<Vec<String>>> {
    &TABLE.fused
}

/// The modules that a server fuses `module` with, itself included, whether or not they exist.
pub fn siblings(module: &str) -> Vec<String> {
    let (scope, last) = names::split_last(module);
    let parts = TABLE.fused.values().flatten().find(|parts| parts.iter().any(|part| part == last));
    parts.map_or(vec![module.into()], |parts| parts.iter().map(|part| format!("{scope}{part}")).collect())
}

/// The spellings of an expert's gate, up and down projections, the usual one first.
pub(crate) fn expert_spellings() -> &'static [Vec<String>] {
    &TABLE.experts.spellings
}

/// If `name` is that of a stack, all before its ending, and its kind.
pub(crate) fn stack_kind(name: &str) -> Option<(&str, &'static StackKind)> {
    let mut kinds = TABLE.experts.stacks.iter();
    kinds.find_map(|kind| Some((name.strip_suffix(&kind.ending).filter(|scope| scope.ends_with('.'))?, kind)))
}

/// The name of the stack that would hold an expert's weight, and the weight's place among those that share its rows.
pub(crate) fn stack_of(expert: &Expert) -> Option<(String, usize)> {
    let module = names::module_of_weight(expert.rest)?;
    let part =
        expert_spellings().iter().find_map(|spelling| spelling.iter().position(|known| known == module))?;
    TABLE.experts.stacks.iter().find_map(|kind| {
        let place = kind.parts.iter().position(|own| *own == part)?;
        Some((format!("{}.{}", expert.scope, kind.ending), place))
    })
}

impl StackKind {
    pub fn modules(&self, spelling: &'static [String]) -> Vec<&'static str> {
        self.parts.iter().map(|part| spelling[*part].as_str()).collect()
    }
}

/// Whether `scope` may hold the experts in this dialect of the key map `experts`.
pub(crate) fn is_scope_of(dialect: &str, scope: &str) -> bool {
    TABLE.experts.scopes.get(dialect).is_none_or(|last| names::split_last(scope).1 == last)
}

pub(crate) fn is_in_tower(module: &str) -> bool {
    has_segment(module, &TABLE.default.towers)
}

/// What vLLM's lists call `module`, if that is the head of a layer that predicts further tokens.
pub(crate) fn mtp_head_name(module: &str) -> Option<String> {
    let [in_files, in_lists] = &TABLE.mtp.head;
    Some([module.strip_suffix(in_files)?, in_lists].concat())
}

fn has_segment(name: &str, segments: &[String]) -> bool {
    name.split('.').any(|segment| segments.iter().any(|known| known == segment))
}

/// Whether a Linear `module` is an attention projection, a shared expert or a dense MLP.
pub fn is_dense_tier(module: &str) -> bool {
    has_segment(module, &TABLE.tier.inside) && !has_segment(module, &TABLE.tier.never)
}

/// Whether `name` shows that its layer predicts further tokens.
pub fn marks_mtp(name: &str) -> bool {
    has_segment(name, &TABLE.mtp.marks)
}

/// The number after `layers`, outside an `mtp` block.
pub fn layer_of(name: &str) -> Option<u32> {
    let mut segments =
        name.split('.').take_while(|segment| *segment != "mtp").skip_while(|segment| *segment != "layers");
    names::number(segments.nth(1)?)
}

/// `module` may also be the name of one of the module's tensors.
pub fn expert(module: &str) -> Option<Expert<'_>> {
    const MARK: &[u8] = b".experts.";
    // Every pass over a model asks this of every weight, and `str::find` takes longer to start than this to end.
    let at = module.as_bytes().windows(MARK.len()).position(|window| window == MARK)?;
    let rest = &module[at + MARK.len()..];
    let dot = rest.bytes().position(|byte| byte == b'.')?;
    Some(Expert { scope: &module[..at], number: names::number(&rest[..dot])?, rest: &rest[dot + 1..] })
}

impl Expert<'_> {
    pub fn layer(&self) -> Option<u32> {
        layer_of(self.scope)
    }
}

/// Whether `module` is a language model's token embedding or output head.
pub fn is_end(module: &str) -> bool {
    [TABLE.tied.embeddings[0].as_str(), head_module()].contains(&names::split_last(module).1)
}

/// Which of `weights` is the embedding that the output head shares, if the head is not among them.
pub fn tied_embedding<'a>(
    config: &Config,
    weights: impl Iterator<Item = &'a String> + Clone,
) -> Option<&'a String> {
    let generates = |name: &Value| {
        name.as_str().is_some_and(|name| ["LM", "Generation"].iter().any(|mark| name.contains(mark)))
    };
    let is_tied = match config.get(TIE_KEY) {
        Some(stated) => stated == true,
        None => config
            .get("architectures")
            .and_then(Value::as_array)
            .is_some_and(|names| names.iter().any(generates)),
    };
    let has_head = || weights.clone().any(|name| name.split('.').any(|segment| segment == head_module()));
    if !is_tied || has_head() {
        return None;
    }
    let is_embedding =
        |name: &str| TABLE.tied.embeddings.iter().any(|last| name.rsplit('.').next() == Some(last));
    weights
        .filter(|name| names::module_of_weight(name).is_some_and(is_embedding))
        .min_by_key(|name| name.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modules_of_real_models_get_their_roles() {
        for (role, modules) in [
            (Role::Head, "lm_head head output model.layers.61.shared_head.head embed_out"),
            (
                Role::Embedding,
                "model.embed_tokens embed shared token_embedding blocks.0.pos_embedding.embedding transformer.wte",
            ),
            (Role::Router, "layers.0.ffn.gate model.layers.1.block_sparse_moe.router.layer"),
            (Role::Norm, "h.0.ln_1 a.input_layernorm"),
            (
                Role::Linear,
                "blocks.0.ffn.gate.0 mlp.gate_proj layer.0.output.dense blocks.0.norm1.linear blocks.0.proj_out h.0.c_fc",
            ),
        ] {
            for module in modules.split(' ') {
                assert_eq!(Role::of(module, &Config::default()), role, "{module}");
            }
        }
    }
}
