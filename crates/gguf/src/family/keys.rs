//! A GGUF's typed keys, from a config's values.

use ckptforge_store::gguf::{Array, Keys, Value};

use super::definition::{Family, Key, Typed};
use super::error::FamilyError;
use super::scope::Scope;

/// The keys under the architecture's name.
pub fn written(family: &Family, scope: &Scope) -> Result<Keys, FamilyError> {
    let mut written = Keys::new();
    for (name, key) in &family.keys {
        if scope.allows(&key.when)?
            && let Some(value) = key.compute(scope)?
        {
            written.insert(format!("{}.{name}", family.architecture), value);
        }
    }
    Ok(written)
}

impl Key {
    pub fn compute(&self, scope: &Scope) -> Result<Option<Value>, FamilyError> {
        if self.per_layer {
            let values = (0..scope.layers()?).map(|layer| self.value.compute(&scope.in_layer(layer)));
            let values = values.collect::<Result<Vec<_>, _>>()?;
            return Ok(values[0].kind().map(|kind| Array::new(kind, values).into()));
        }
        if scope.json(self.value.formula())?.is_null() {
            return Ok(None);
        }
        self.value.compute(scope).map(Some)
    }
}

impl Typed {
    fn compute(&self, scope: &Scope) -> Result<Value, FamilyError> {
        match self {
            Typed::U32(formula) => Ok(Value::U32(scope.count(formula)? as u32)),
            Typed::I32(formula) => scope.read(formula, "a whole number below 2^31", |value| {
                Some(Value::I32(value.as_i64()?.try_into().ok()?))
            }),
            Typed::F32(formula) => scope.read(formula, "a number that F32 holds", |value| {
                Some(value.as_f64()? as f32).filter(|number| number.is_finite()).map(Value::F32)
            }),
            Typed::Bool(formula) => Ok(scope.holds(formula)?.into()),
            Typed::String(formula) => {
                scope.read(formula, "a string", |value| value.as_str().map(Value::from))
            }
        }
    }
}
