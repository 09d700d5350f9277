//! Which tensors a mix takes, and the type that it gives each. Only a GGUF's names, shapes and keys count.

use std::collections::{BTreeMap, HashMap};

use ckptforge_engine::{Result, clipped, names};
use ckptforge_store::gguf::Value;

use super::denoisers::{DENOISERS, Denoiser};
use super::error::MixError;
use super::rule::{Encoding, Facts, Place, Role};
use super::table::{Mix, TABLE};
use crate::model::{ARCHITECTURE, Gguf};

const NEVER: &str = "never quantised in a GGUF";

/// What a mix makes of one tensor.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub role: Option<Role>,
    /// The type by the rules.
    pub wanted: Encoding,
    /// That type, or its fallback if the rows do not fit. `None` if nothing fits, so that the tensor is F16.
    pub fitting: Option<Encoding>,
}

pub(super) fn denoiser_of(gguf: &Gguf) -> Option<&'static Denoiser> {
    DENOISERS.architecture.get(gguf.architecture()?)
}

/// Why no mix takes the tensor, or `None` if mixes do.
pub(super) fn reason_to_skip(gguf: &Gguf, name: &str, shape: &[usize]) -> Option<&'static str> {
    // To llama.cpp, leading sides of 1 are no dimensions.
    let rank = shape.iter().skip_while(|side| **side == 1).count();
    if rank < 2 || shape.contains(&0) || !name.ends_with("weight") {
        return Some("no weight matrix");
    }
    let own = match denoiser_of(gguf) {
        Some(_) if rank > 2 => return Some("more than two dimensions"),
        Some(denoiser) if denoiser.needs_plain(name, shape) => return Some(NEVER),
        Some(denoiser) => Some(&denoiser.never),
        None => gguf.architecture().and_then(|architecture| TABLE.never_in.get(architecture)),
    };
    let is_never = TABLE.never.has(name) || own.is_some_and(|names| names.has(name));
    is_never.then_some(NEVER)
}

impl Mix {
    /// The target of each tensor that the mix takes.
    pub(super) fn targets(&self, gguf: &Gguf, has_importance: bool) -> Result<BTreeMap<String, Target>> {
        let facts = Facts { mix: &self.name, has_importance, ..facts_of(gguf)? };
        let is_denoiser = denoiser_of(gguf).is_some();
        if is_denoiser && DENOISERS.refused.contains(&self.name) {
            return Err(MixError::NotForDenoisers(self.name.clone()).into());
        }
        let target = |place: Place| {
            let width = gguf.tensors[place.name].shape().pop().unwrap_or_default();
            let fits = |encoding: &Encoding| width.is_multiple_of(encoding.kind.block_values);
            let wanted = if is_denoiser {
                self.for_denoiser(&facts, &place)
            } else {
                self.for_llama_cpp(&facts, &place)
            };
            let fallback = TABLE.fallbacks.get(wanted.kind.name).filter(|_| !is_denoiser);
            let fitting = [&wanted].into_iter().chain(fallback).copied().find(fits);
            (place.name.to_owned(), Target { role: place.role, wanted, fitting })
        };
        Ok(places(gguf, &facts).into_iter().map(target).collect())
    }

    fn for_llama_cpp(&self, facts: &Facts, place: &Place) -> Encoding {
        let mut encoding = match self.rules.iter().find(|rule| rule.holds(facts, place, self.base)) {
            Some(rule) => rule.encoding,
            None if place.role == Some(Role::Head) => self.head,
            None => self.base,
        };
        for rule in &TABLE.overrides {
            if rule.holds(facts, place, encoding) {
                encoding = rule.encoding;
            }
        }
        encoding
    }

    fn for_denoiser(&self, facts: &Facts, place: &Place) -> Encoding {
        let mut rules = DENOISERS.rules.get(&self.name).into_iter().flatten();
        rules.find(|rule| rule.holds(facts, place, self.base)).map_or(self.base, |rule| rule.encoding)
    }
}

fn facts_of(gguf: &Gguf) -> Result<Facts<'_>> {
    let architecture = gguf.architecture().ok_or(MixError::NoKey(ARCHITECTURE.into()))?;
    if denoiser_of(gguf).is_some() || TABLE.without_layers.iter().any(|own| own == architecture) {
        return Ok(Facts { architecture, ..Facts::default() });
    }
    let full_name = |key: &str| format!("{}.{key}", clipped(architecture));
    let count = |key: &str| {
        let count = gguf
            .own_key(key)
            .map(|value| first_count(value).ok_or_else(|| MixError::NoCount(full_name(key))));
        count.transpose()
    };
    let layers = count("block_count")?.ok_or_else(|| MixError::NoKey(full_name("block_count")))?;
    let experts = count("expert_count")?.unwrap_or(0);
    let heads = count("attention.head_count")?.unwrap_or(0);
    let key_heads = count("attention.head_count_kv")?.unwrap_or(heads);
    let shared_by = heads.checked_div(key_heads).unwrap_or(0);
    Ok(Facts { architecture, layers, experts, shared_by, ..Facts::default() })
}

/// A count, or the first layer's where each layer has its own.
fn first_count(value: &Value) -> Option<u64> {
    let count = match value.as_array() {
        Some(array) => array.iter().next()?.as_u64(),
        None => value.as_u64(),
    };
    count.filter(|count| *count <= u32::MAX.into())
}

/// The place of each tensor that mixes take.
fn places<'a>(gguf: &'a Gguf, facts: &Facts) -> Vec<Place<'a>> {
    let roles = if denoiser_of(gguf).is_some() { &DENOISERS.roles } else { &TABLE.roles };
    let role_of = |name: &str| roles.iter().find(|(_, names)| names.has(name)).map(|(role, _)| *role);
    let mut tensors: Vec<_> = gguf.tensors.iter().map(|(name, entry)| (name, entry, role_of(name))).collect();
    tensors.sort_by_key(|(name, ..)| block_of(name));
    let count = |wanted| tensors.iter().filter(|(.., role)| *role == Some(wanted)).count() as u64;
    let is_tied = count(Role::Head) == 0;
    let attention_layers = count(Role::AttnV);

    // llama-quantize takes a tensor's turn among those of its role for its layer. Only for experts, where a layer can
    // have several ffn_down, does it read the layer from the name.
    let mut turns: HashMap<Option<Role>, u64> = HashMap::new();
    let mut places = Vec::new();
    for (name, entry, role) in tensors {
        if reason_to_skip(gguf, name, &entry.shape()).is_some() {
            continue;
        }
        let turn = turns.entry(role).or_default();
        let mut place = Place { name, role, layer: *turn, layers: facts.layers };
        *turn += 1;
        match role {
            Some(Role::Embedding) if is_tied => place.role = Some(Role::Head),
            Some(Role::AttnV) => place.layers = attention_layers,
            Some(Role::FfnDown) if facts.experts > 1 => {
                place.layer = block_of(name).map_or(place.layer, u64::from)
            }
            _ => {}
        }
        places.push(place);
    }
    places
}

/// The N of `blk.N.`.
fn block_of(name: &str) -> Option<u32> {
    names::number(name.strip_prefix("blk.")?.split_once('.')?.0)
}
