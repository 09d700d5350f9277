//! What a weight is for, by the names in `mappings/roles.toml`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use ckptforge_engine::{Config, names};
use regex::bytes::{RegexSet, RegexSetBuilder};
use serde::Deserialize;
use serde_json::Value;

/// The key in a config that says whether the head shares the embedding.
pub const TIE_KEY: &str = "tie_word_embeddings";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Head,
    Embedding,
    Norm,
    Router,
    Conv1d,
    Linear,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    head: Vec<String>,
    embedding: Vec<String>,
    norm: Vec<String>,
    router: Vec<String>,
    conv1d: Conv1d,
    tied: Tied,
    stacks: Stacks,
    tier: TierSegments,
    fused: BTreeMap<String, Vec<Vec<String>>>,
}

#[derive(Deserialize)]
struct Conv1d {
    model_types: Vec<String>,
    modules: Vec<String>,
}

#[derive(Deserialize)]
struct Tied {
    head: String,
    embeddings: Vec<String>,
}

#[derive(Deserialize)]
struct Stacks {
    endings: BTreeMap<String, Vec<String>>,
    numbered: Numbered,
    whole: Vec<String>,
    transposed: Vec<String>,
}

#[derive(Deserialize)]
struct Numbered {
    model_types: Vec<String>,
    names: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct TierSegments {
    inside: Vec<String>,
    never: Vec<String>,
    mtp: Vec<String>,
}

/// Where a module of a routed expert is.
pub struct Expert<'a> {
    /// All before `.experts.`.
    pub scope: &'a str,
    pub layer: Option<u32>,
    pub number: u32,
}

/// How a 3-D tensor of experts may be quantised.
pub enum Stack {
    /// Cut into these modules of each expert.
    Divisible(Vec<&'static str>),
    Whole,
    /// Not at all: its rows are not outputs.
    Transposed,
}

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../mappings/roles.toml")).expect("a valid built-in table")
});

/// One regex for each of [`Role::NAMED`].
static ENDINGS: LazyLock<RegexSet> = LazyLock::new(|| {
    let lists = [&TABLE.head, &TABLE.embedding, &TABLE.norm, &TABLE.router, &TABLE.conv1d.modules];
    let regexes = lists.map(|endings| format!(r"(?:^|\.)(?:{})$", endings.join("|")));
    RegexSetBuilder::new(regexes).unicode(false).build().expect("valid built-in regexes")
});

impl Role {
    const NAMED: [Role; 5] = [Role::Head, Role::Embedding, Role::Norm, Role::Router, Role::Conv1d];

    pub fn of(module: &str, config: &Config) -> Role {
        let has_conv1d = || {
            config
                .get("model_type")
                .is_some_and(|kind| TABLE.conv1d.model_types.iter().any(|known| kind == known))
        };
        let named = ENDINGS.matches(module.as_bytes()).iter().next().map(|at| Role::NAMED[at]);
        named.filter(|role| *role != Role::Conv1d || has_conv1d()).unwrap_or(Role::Linear)
    }

    pub fn name(self) -> &'static str {
        match self {
            Role::Head => "output head",
            Role::Embedding => "embedding",
            Role::Norm => "norm",
            Role::Router => "router",
            Role::Conv1d => "Conv1D, which no quantised loader reads",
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

/// `None` unless the tensor `name` is a stack of experts.
pub fn stack(name: &str, shape: &[usize], config: &Config) -> Option<Stack> {
    let Stacks { endings, numbered, whole, transposed } = &TABLE.stacks;
    let ends_in = |ending: &String| {
        shape.len() == 3 && name.strip_suffix(ending).is_some_and(|scope| scope.ends_with('.'))
    };
    let is_one_of = |kinds: &[String]| {
        config.get("model_type").is_some_and(|kind| kinds.iter().any(|known| kind == known))
    };
    let renamed = |part: &'static String| {
        numbered.names.get(part).filter(|_| is_one_of(&numbered.model_types)).unwrap_or(part).as_str()
    };
    match endings.iter().find(|(ending, _)| ends_in(ending)) {
        Some(_) if is_one_of(transposed) => Some(Stack::Transposed),
        Some((_, parts)) => Some(Stack::Divisible(parts.iter().map(renamed).collect())),
        None => whole.iter().any(ends_in).then_some(Stack::Whole),
    }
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
    has_segment(name, &TABLE.tier.mtp)
}

/// The number after `layers`, outside an `mtp` block.
pub fn layer_of(name: &str) -> Option<u32> {
    let mut segments =
        name.split('.').take_while(|segment| *segment != "mtp").skip_while(|segment| *segment != "layers");
    names::number(segments.nth(1)?)
}

pub fn expert(module: &str) -> Option<Expert<'_>> {
    let (scope, rest) = module.split_once(".experts.")?;
    Some(Expert { scope, layer: layer_of(scope), number: names::number(names::parent(rest)?)? })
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
