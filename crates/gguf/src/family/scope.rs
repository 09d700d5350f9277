//! The values that a family's formulas read, and their evaluation.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use ckptforge_engine::{Config, PlanContext, Result, clipped, document};
use ckptforge_formats::config;
use minijinja::value::Serde;
use minijinja::{Environment, UndefinedBehavior, Value};
use serde_json::Value as Json;

use super::definition::{Check, Family, Formula};
use super::error::FamilyError;

/// The most layers that llama.cpp loads.
pub const MAX_LAYERS: usize = 512;

const LAYERS: &str = "num_hidden_layers";

/// In a default, the key for the value of a config key that may also be null.
const OR_NULL: &str = "or-null";

static JINJA: LazyLock<Environment> = LazyLock::new(|| {
    let mut jinja = Environment::new();
    jinja.set_undefined_behavior(UndefinedBehavior::Chainable);
    jinja
});

#[derive(Clone, Default)]
pub struct Scope(BTreeMap<String, Value>);

impl Scope {
    /// What `config` states, with the family's defaults and the values that it computes.
    pub fn of(family: &Family, config: &Config) -> Result<Scope, FamilyError> {
        let text_part = config::text_part(config).filter(|_| family.text_model.is_some());
        let mut scope = Scope::default();
        for (key, default) in &family.defaults {
            let stated = text_part.and_then(|part| part.get(key)).or_else(|| config.values.get(key));
            scope.set(key, settled(key, stated, default)?);
        }
        scope.layers()?;
        for (name, formula) in &family.values {
            let value = scope.evaluate(formula)?;
            scope.0.insert(name.clone(), value);
        }
        Ok(scope)
    }

    pub fn set(&mut self, name: &str, value: &Json) {
        self.0.insert(name.into(), Serde(value).into());
    }

    pub fn in_layer(&self, layer: usize) -> Scope {
        let mut scope = self.clone();
        scope.set("layer", &layer.into());
        scope
    }

    pub fn layers(&self) -> Result<usize, FamilyError> {
        let is_loaded = |layers: &usize| (1..=MAX_LAYERS).contains(layers);
        self.read(LAYERS, "from 1 to 512", |value| whole(value).filter(is_loaded))
    }

    fn evaluate(&self, formula: &str) -> Result<Value, FamilyError> {
        let value = JINJA.compile_expression(formula).and_then(|compiled| compiled.eval(self.0.clone()));
        value.map_err(|error| FamilyError::Formula {
            formula: formula.into(),
            cause: clipped(error.detail().unwrap_or(&error.kind().to_string())),
        })
    }

    /// The value of `formula`, which is null if it reads what the config lacks.
    pub fn json(&self, formula: &str) -> Result<Json, FamilyError> {
        Ok(serde_json::to_value(self.evaluate(formula)?).unwrap_or_default())
    }

    /// The value of `formula`, which must be one that `convert` takes. `wanted` says which those are.
    pub fn read<T>(
        &self,
        formula: &str,
        wanted: &'static str,
        convert: impl Fn(&Json) -> Option<T>,
    ) -> Result<T, FamilyError> {
        let value = self.json(formula)?;
        convert(&value).ok_or_else(|| bad_value(formula, &value, wanted))
    }

    pub fn count(&self, formula: &str) -> Result<usize, FamilyError> {
        self.read(formula, "a whole number below 2^32", whole)
    }

    pub fn size(&self, formula: &str) -> Result<usize, FamilyError> {
        self.read(formula, "a whole number above 0 and below 2^32", |value| {
            whole(value).filter(|size| *size > 0)
        })
    }

    pub fn holds(&self, formula: &str) -> Result<bool, FamilyError> {
        Ok(self.evaluate(formula)?.is_true())
    }

    /// Whether `condition` holds, if there is one.
    pub fn allows(&self, condition: &Option<Formula>) -> Result<bool, FamilyError> {
        condition.as_ref().map_or(Ok(true), |condition| self.holds(condition))
    }

    /// Fails if llama.cpp would run the model otherwise than transformers does.
    pub fn require(&self, family: &Family, context: &mut PlanContext) -> Result<()> {
        for (subject, check) in &family.requires {
            if let Some(fault) = self.fault(subject, check)? {
                context.problem(FamilyError::RunsOtherwise(fault));
            }
        }
        context.check()
    }

    /// Warns if llama.cpp would run the model otherwise only at times, as on long texts, or only a little.
    pub fn expect(&self, family: &Family, context: &mut PlanContext) -> Result<()> {
        for (subject, check) in &family.expects {
            if let Some(fault) = self.fault(subject, check)? {
                context.warn(fault);
            }
        }
        Ok(())
    }

    fn fault(&self, subject: &str, check: &Check) -> Result<Option<String>, FamilyError> {
        for layer in 0..if check.per_layer { self.layers()? } else { 1 } {
            if !self.in_layer(layer).holds(&check.that)? {
                let value = clipped(&self.json(subject)?.to_string());
                return Ok(Some(format!("the config's `{subject}` is {value}, but {}", check.but)));
            }
        }
        Ok(None)
    }
}

fn whole(value: &Json) -> Option<usize> {
    Some(u32::try_from(value.as_u64()?).ok()? as usize)
}

fn bad_value(what: &str, value: &Json, wanted: &'static str) -> FamilyError {
    FamilyError::BadValue { what: what.into(), value: clipped(&document::as_written(value)), wanted }
}

/// The value that a config key has: as `stated`, which must be of the default's type, or else by default.
fn settled<'a>(key: &str, stated: Option<&'a Json>, default: &'a Json) -> Result<&'a Json, FamilyError> {
    let may_be_null = default.is_object();
    let default = if may_be_null { &default[OR_NULL] } else { default };
    let stated = match stated {
        Some(Json::Null) if may_be_null => return Ok(&Json::Null),
        Some(Json::Null) | None => return Ok(default),
        Some(stated) => stated,
    };
    let (fits, wanted) = match default {
        Json::Number(number) if number.is_u64() => (whole(stated).is_some(), "a whole number below 2^32"),
        Json::Number(_) => (stated.is_number(), "a number"),
        Json::Bool(_) => (stated.is_boolean(), "true or false"),
        Json::String(_) => (stated.is_string(), "a string"),
        Json::Array(_) => (stated.is_array(), "a list"),
        // Jinja would multiply a string by repeating it.
        Json::Null | Json::Object(_) => (!stated.is_string(), "no string"),
    };
    if fits { Ok(stated) } else { Err(bad_value(key, stated, wanted)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Jinja takes an unknown name for a missing value, so a misspelt one would pass for a key that the config lacks.
    #[test]
    fn formulas_read_only_names_that_their_family_declares() {
        for family in Family::all() {
            let mut formulas = vec![family.recognised_by.as_str()];
            formulas.extend(family.values.values().chain(family.read_back.values()).map(String::as_str));
            for (subject, check) in family.requires.iter().chain(&family.expects) {
                formulas.extend([subject.as_str(), &check.that]);
            }
            for key in family.keys.values() {
                formulas.push(key.value.formula());
                formulas.extend(key.when.iter().chain(&key.absent).map(String::as_str));
            }
            for rule in family.tensors.values() {
                let cut = rule.cut.iter().flat_map(|cut| [&cut.heads, &cut.start, &cut.end]);
                let all = rule.shape.iter().chain(&rule.when).chain(&rule.optional).chain(&rule.rope);
                formulas.extend(all.chain(cut).map(String::as_str));
            }
            formulas.extend(family.left_out.values().filter_map(|left_out| left_out.when.as_deref()));
            for formula in formulas {
                for name in JINJA.compile_expression(formula).unwrap().undeclared_variables(false) {
                    let is_known = family.defaults.contains_key(&name)
                        || family.values.contains_key(&name)
                        || ["layer", "keys", "tensors"].contains(&name.as_str());
                    assert!(is_known, "{}: `{name}` in `{formula}`", family.model_type);
                }
            }
        }
    }
}
