//! Numbers that a map needs and shapes cannot give, such as a head's size. They are never guessed.

use std::collections::BTreeMap;

use ckptforge_engine::Result;
use ckptforge_formats::{Model, config};
use serde_json::Value;

use super::definition::{Interleave, Number, Side};
use super::shape_config::CLASS_KEYS;
use super::table::KeyMap;
use crate::obstacle::Obstacle;

const PARAMS_FILE: &str = "params.json";

/// What a checkpoint and its user say about the model.
pub struct Facts {
    pub given: BTreeMap<String, usize>,
    config: Value,
    text_config: Value,
    /// The contents of params.json. A config without a `model_type` stands in for it, since it may be one.
    pub params: Value,
}

/// The value at a dotted `path`.
pub fn at<'a>(value: &'a Value, path: &str) -> Option<&'a Value> {
    path.split('.').try_fold(value, |value, key| value.get(key)).filter(|value| !value.is_null())
}

impl Facts {
    pub fn new(model: &Model, given: BTreeMap<String, usize>) -> Result<Facts> {
        let config = Value::Object(model.config.values.clone());
        let params = match model.side_files.get(PARAMS_FILE) {
            Some(file) => Value::Object(file.read_object(PARAMS_FILE)?.values),
            None if model.config.get("model_type").is_none() => config.clone(),
            None => Value::Null,
        };
        let text_config = config::text_part(&model.config).cloned().unwrap_or_default();
        Ok(Facts { given, config, text_config, params })
    }

    pub fn is_one_of(&self, model_types: &[String]) -> bool {
        model_types.iter().any(|kind| CLASS_KEYS.iter().any(|key| self.config[key] == **kind))
    }

    pub fn has_config(&self) -> bool {
        at(&self.config, "model_type").is_some()
    }

    /// Evaluates a key, or a quotient such as `hidden_size / num_attention_heads`, which must be exact.
    /// A plain number stands for itself.
    pub fn evaluate(&self, expression: &str) -> Option<usize> {
        if let Ok(number) = expression.parse() {
            return Some(number);
        }
        let Some((dividend, divisor)) = expression.split_once('/') else { return self.look_up(expression) };
        let dividend = self.look_up(dividend)?;
        let divisor = self.look_up(divisor)?;
        dividend.checked_div(divisor).filter(|_| dividend.is_multiple_of(divisor))
    }

    fn look_up(&self, key: &str) -> Option<usize> {
        let key = key.trim();
        let stated = || {
            [&self.config, &self.text_config, &self.params]
                .into_iter()
                .find_map(|source| at(source, key)?.as_u64())
        };
        self.given.get(key).copied().or_else(|| stated()?.try_into().ok())
    }
}

impl KeyMap {
    /// The value of a param, if anything gives it.
    pub fn param(&self, name: &str, facts: &Facts) -> Option<usize> {
        self.number(&Number::Param(name.into()), facts).ok()
    }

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
        let forms = || self.rules.iter().flat_map(|rule| rule.cells.iter().flatten()).map(|cell| &cell.form);
        let ropes = forms().filter_map(|form| form.rope.as_ref());
        let rounds = forms().filter_map(|form| match &form.interleave {
            Interleave::Rounds(rounds) => Some(rounds),
            Interleave::ByRow(_) => None,
        });
        let reshapes = forms().filter_map(|form| form.reshape.as_ref());
        let sides = reshapes.flat_map(|reshape| reshape.from.iter().chain(&reshape.to));
        let numbers = self
            .rules
            .iter()
            .flat_map(|rule| rule.sizes.iter().chain(&rule.count))
            .chain(ropes.flat_map(|rope| rope.heads.iter().chain([&rope.head_size])))
            .chain(rounds);
        let named = numbers
            .filter_map(|number| if let Number::Param(name) = number { Some(name.as_str()) } else { None });
        let mut names: Vec<&str> = named
            .chain(
                sides
                    .filter_map(|side| if let Side::Param(name) = side { Some(name.as_str()) } else { None }),
            )
            .chain(self.sharing.iter().flat_map(|sharing| &sharing.divides).map(String::as_str))
            .chain(self.params.values().flatten().flat_map(|way| way.split('/').map(str::trim)))
            .collect();
        names.sort_unstable();
        names.dedup();
        names
    }
}
