//! Numbers that shapes cannot give. They are looked up, and never guessed.

use std::collections::BTreeMap;

use ckptforge_engine::{Checkpoint, Config, Result};
use serde_json::Value;

use super::KeyMap;
use super::definition::Number;
use crate::obstacle::Obstacle;

const PARAMS_FILE: &str = "params.json";

/// What a checkpoint and its user say about the model.
pub struct Facts {
    pub given: BTreeMap<String, usize>,
    config: Value,
    /// A params.json, or a config that names no model type and so may be one.
    pub params: Value,
}

/// The value at a dotted `path`.
pub fn at<'a>(value: &'a Value, path: &str) -> Option<&'a Value> {
    path.split('.').try_fold(value, |value, key| value.get(key)).filter(|value| !value.is_null())
}

impl Facts {
    pub fn new(checkpoint: &Checkpoint, given: BTreeMap<String, usize>) -> Result<Facts> {
        let config = Value::Object(checkpoint.config.values.clone());
        let params = match checkpoint.side_files.get(PARAMS_FILE) {
            Some(path) => Value::Object(Config::read(path)?.values),
            None if checkpoint.config.get("model_type").is_none() => config.clone(),
            None => Value::Null,
        };
        Ok(Facts { given, config, params })
    }

    pub fn is_one_of(&self, model_types: &[String]) -> bool {
        model_types.iter().any(|kind| self.config["model_type"] == **kind)
    }

    pub fn has_config(&self) -> bool {
        at(&self.config, "model_type").is_some()
    }

    /// A key, or one key over another.
    fn evaluate(&self, expression: &str) -> Option<usize> {
        let Some((above, below)) = expression.split_once('/') else { return self.look_up(expression) };
        let (above, below) = (self.look_up(above)?, self.look_up(below)?);
        above.checked_div(below).filter(|_| above.is_multiple_of(below))
    }

    fn look_up(&self, key: &str) -> Option<usize> {
        let key = key.trim();
        let stated = || {
            [&self.config, &self.config["text_config"], &self.params]
                .into_iter()
                .find_map(|source| at(source, key)?.as_u64())
        };
        self.given.get(key).copied().or_else(|| stated()?.try_into().ok())
    }
}

impl KeyMap {
    pub(super) fn number(&self, number: &Number, facts: &Facts) -> Result<usize, Obstacle> {
        let name = match number {
            Number::Given(number) => return Ok(*number),
            Number::Param(name) => name,
        };
        let ways = self.params.get(name).map_or(std::slice::from_ref(name), Vec::as_slice);
        let found =
            facts.given.get(name).copied().or_else(|| ways.iter().find_map(|way| facts.evaluate(way)));
        found.ok_or_else(|| Obstacle::MissingParam(name.clone()))
    }

    /// The names that `--param` can usefully set.
    pub fn param_names(&self) -> Vec<&str> {
        let forms = self
            .rules
            .iter()
            .flat_map(|rule| rule.cells.iter().flatten())
            .filter_map(|cell| cell.form.rope.as_ref());
        let numbers = self
            .rules
            .iter()
            .flat_map(|rule| rule.sizes.iter().chain(&rule.count))
            .chain(forms.flat_map(|(size, heads)| heads.iter().chain([size])));
        let named = numbers
            .filter_map(|number| if let Number::Param(name) = number { Some(name.as_str()) } else { None });
        let mut names: Vec<&str> = named
            .chain(self.params.values().flatten().flat_map(|way| way.split('/').map(str::trim)))
            .collect();
        names.sort_unstable();
        names.dedup();
        names
    }
}
