//! A config from a GGUF's keys, and the check of any config against them.

use ckptforge_engine::{Config, PlanContext, Result, clipped, names};
use ckptforge_store::gguf::Value;
use serde_json::{Map, Value as Json, json};

use super::definition::Family;
use super::error::FamilyError;
use super::scope::{MAX_LAYERS, Scope};
use crate::model::Gguf;

/// What a GGUF says of its model, in one family's terms.
pub struct Stored<'a> {
    family: &'a Family,
    gguf: &'a Gguf,
    /// The family's keys by their short names, as the file has them or else as llama.cpp assumes them.
    keys: Map<String, Json>,
    /// Has those as `keys`, and the tensors' shapes as `tensors`, with `*` for a layer's number.
    pub scope: Scope,
}

impl<'a> Stored<'a> {
    pub fn new(family: &'a Family, gguf: &'a Gguf) -> Result<Stored<'a>, FamilyError> {
        let mut stored = Stored { family, gguf, keys: Map::new(), scope: Scope::default() };
        let shapes = gguf.tensors.iter().map(|(name, entry)| (names::template(name), entry.shape()));
        stored.scope.set("tensors", &shapes.collect());
        for (name, key) in &family.keys {
            let value = match (gguf.own_key(name), &key.absent) {
                (Some(Value::Array(array)), _) if array.len() > MAX_LAYERS => {
                    return Err(FamilyError::LongKey(stored.full_name(name)));
                }
                (Some(value), _) => as_json(value),
                (None, Some(absent)) => stored.scope.json(absent).unwrap_or_default(),
                (None, None) => continue,
            };
            stored.keys.insert(name.clone(), value);
            stored.scope.set("keys", &stored.keys.clone().into());
        }
        Ok(stored)
    }

    fn full_name(&self, key: &str) -> String {
        format!("{}.{key}", self.family.architecture)
    }

    /// The keys under the architecture's name that the family does not have.
    pub fn unknown_keys(&self) -> Vec<String> {
        let prefix = self.full_name("");
        let is_unknown = |name: &&String| {
            name.strip_prefix(&prefix).is_some_and(|name| !self.family.keys.contains_key(name))
        };
        self.gguf.keys.keys().filter(is_unknown).cloned().collect()
    }

    /// A config that gives these keys. It spells the rope as transformers 4 does, which version 5 reads too.
    pub fn config(&self) -> Result<Config, FamilyError> {
        let family = self.family;
        let mut values = Map::new();
        values.insert("architectures".into(), json!([family.class]));
        values.insert("model_type".into(), json!(family.model_type));
        for (name, key) in &family.keys {
            let config_key = key.value.formula();
            if !family.defaults.contains_key(config_key) || family.read_back.contains_key(config_key) {
                continue;
            }
            let value = self.keys.get(name).ok_or_else(|| FamilyError::MissingKey(self.full_name(name)))?;
            values.insert(config_key.into(), value.clone());
        }
        for (config_key, formula) in &family.read_back {
            let mut value = self.scope.json(formula)?;
            if let Some(table) = value.as_object_mut() {
                table.retain(|_, value| !value.is_null());
            }
            values.insert(config_key.clone(), value);
        }
        // A null is written only where it overrides a default.
        let has_default = |key: &str| family.defaults.get(key).is_some_and(|default| *default != json!({}));
        values.retain(|key, value| !value.is_null() || has_default(key));
        Ok(Config::new(values))
    }

    /// Fails unless the config whose `scope` this is would be written with the keys that the GGUF has.
    pub fn check(&self, scope: &Scope, context: &mut PlanContext) -> Result<()> {
        for (name, key) in &self.family.keys {
            let Some(stored) = self.keys.get(name) else { continue };
            let computed = match (key.compute(scope)?, &key.absent) {
                (Some(value), _) => as_json(&value),
                (None, Some(absent)) => self.scope.json(absent)?,
                (None, None) => Json::Null,
            };
            if !agree(stored, &computed) {
                context.problem(FamilyError::Disagreement {
                    key: self.full_name(name),
                    stored: clipped(&stored.to_string()),
                    computed: clipped(&computed.to_string()),
                });
            }
        }
        context.check()
    }
}

fn as_json(value: &Value) -> Json {
    match value {
        // The shortest digits that give an F32 are most likely those that the config had.
        Value::F32(number) => number.to_string().parse::<f64>().ok().into(),
        Value::F64(number) => (*number).into(),
        Value::Bool(flag) => (*flag).into(),
        Value::String(text) => clipped(text).into(),
        Value::Array(array) => array.iter().map(|value| as_json(&value)).collect(),
        integer => integer.as_u64().map_or_else(|| integer.as_f64().into(), Json::from),
    }
}

fn agree(stored: &Json, computed: &Json) -> bool {
    match (stored, computed) {
        // A file may also have values for layers that only predict further tokens.
        (Json::Array(stored), Json::Array(computed)) => {
            stored.len() >= computed.len()
                && stored.iter().zip(computed).all(|(stored, computed)| agree(stored, computed))
        }
        _ if stored.is_f64() || computed.is_f64() => {
            let pair = stored.as_f64().zip(computed.as_f64());
            pair.is_some_and(|(stored, computed)| (stored - computed).abs() <= 1e-6 * stored.abs())
        }
        _ => stored == computed,
    }
}
