//! One rule of a mix: the type that tensors get under some conditions. `mappings/gguf/mixes.toml` explains those.

use ckptforge_codec::ggml::BlockType;
use ckptforge_store::gguf::TensorType;
use serde::Deserialize;

use super::names::Names;

/// A block type that ckptforge encodes.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Encoding {
    pub kind: TensorType,
    pub codec: BlockType,
}

impl TryFrom<String> for Encoding {
    type Error = String;

    fn try_from(name: String) -> Result<Encoding, String> {
        match (TensorType::named(&name), BlockType::named(&name)) {
            (Some(kind), Some(codec)) => Ok(Encoding { kind, codec }),
            _ => Err(format!("`{name}` is no block type")),
        }
    }
}

/// The kinds of tensor that rules tell apart.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Role {
    Head,
    Embedding,
    AttnK,
    AttnV,
    AttnQkv,
    AttnOutput,
    FfnDown,
}

/// What rules ask about the model and the job.
#[derive(Default)]
pub(super) struct Facts<'a> {
    pub mix: &'a str,
    pub architecture: &'a str,
    pub layers: u64,
    pub experts: u64,
    /// How many attention heads share a key and a value.
    pub shared_by: u64,
    pub has_importance: bool,
}

/// What rules ask about one tensor.
pub(super) struct Place<'a> {
    pub name: &'a str,
    pub role: Option<Role>,
    /// Its layer, counted as llama-quantize does for its role.
    pub layer: u64,
    /// How many layers there are by that count.
    pub layers: u64,
}

impl Place<'_> {
    fn is_in_spread(&self) -> bool {
        let eighth = self.layers / 8;
        self.layer < eighth || self.layer >= 7 * self.layers / 8 || (self.layer - eighth) % 3 == 2
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Rule {
    #[serde(rename = "type")]
    pub encoding: Encoding,
    role: Option<Role>,
    names: Option<Names>,
    architectures: Option<Vec<String>>,
    mixes: Option<Vec<String>>,
    was: Option<Vec<Encoding>>,
    first: Option<u64>,
    first_part: Option<u64>,
    spread: Option<bool>,
    layers: Option<u64>,
    experts: Option<u64>,
    shared_by: Option<u64>,
    importance: Option<bool>,
}

impl Rule {
    /// `so_far` is the type that the tensor has without this rule.
    pub fn holds(&self, facts: &Facts, place: &Place, so_far: Encoding) -> bool {
        let allows = |list: &Option<Vec<String>>, name| {
            list.as_ref().is_none_or(|list| list.iter().any(|own| own == name))
        };
        self.role.is_none_or(|role| Some(role) == place.role)
            && allows(&self.architectures, facts.architecture)
            && allows(&self.mixes, facts.mix)
            && self.names.as_ref().is_none_or(|names| names.has(place.name))
            && self.was.as_ref().is_none_or(|types| types.contains(&so_far))
            && self.first.is_none_or(|first| place.layer < first)
            && self.first_part.is_none_or(|parts| place.layer < place.layers / parts)
            && self.spread.is_none_or(|spread| spread == place.is_in_spread())
            && self.layers.is_none_or(|layers| layers == facts.layers)
            && self.experts.is_none_or(|experts| experts == facts.experts)
            && self.shared_by.is_none_or(|least| least <= facts.shared_by)
            && self.importance.is_none_or(|importance| importance == facts.has_importance)
    }
}
