//! Goes between config.json and the config of a dialect's own code, by a map's pairs of keys.

use std::collections::BTreeSet;

use ckptforge_engine::{Config, PlanContext, Result, SideFile, limits, names, some_of};
use ckptforge_formats::Model;
use ckptforge_formats::conventions::deepseek;
use serde_json::{Map, Value};

use super::definition::{OwnConfig, Pair, Spelling};
use super::params::at;
use super::table::KeyMap;

type Object = Map<String, Value>;

/// One of the two configs.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    Own,
    Hf,
}

impl KeyMap {
    /// Gives `model`, which now has the names of `dialect`, the configs that it lacks.
    pub(super) fn pair_configs(&self, dialect: usize, model: &mut Model, context: &mut PlanContext) {
        let Some(table) = &self.own_config else { return };
        let paired = table.pair(self.dialect_name(dialect) == table.dialect, model, context);
        if let Err(error) = paired {
            context.warn(format!("no config was made from {}: {error}", table.file));
        }
    }
}

impl OwnConfig {
    fn pair(&self, wants_own: bool, model: &mut Model, context: &mut PlanContext) -> Result<()> {
        let has_hf = model.config.get("model_type").is_some();
        if has_hf && !wants_own {
            return Ok(());
        }
        let stored = model.side_files.get(&self.file).map(|file| file.read_object(&self.file)).transpose()?;
        // Users give the own config to `--config`, or copy it to config.json.
        let is_own_in_place = !has_hf
            && self.pairs.iter().any(|pair| pair.own != pair.hf && model.config.get(&pair.own).is_some());
        let (side, source) = match &stored {
            _ if has_hf => (Side::Hf, model.config.values.clone()),
            _ if is_own_in_place => (Side::Own, model.config.values.clone()),
            Some(stored) => (Side::Own, stored.values.clone()),
            None => {
                let file = &self.file;
                context.warn(format!(
                    "the source has neither a config.json nor {file}; pass either with --config"
                ));
                return Ok(());
            }
        };
        let own = self.read(side, &source, model, context);

        if side == Side::Own && !(wants_own && is_own_in_place) {
            self.warn_of_unknown_keys(&source, context);
            model.config = Config::new(self.in_hf_form(&own));
            model.describe_anew(context);
            context.changed(&format!("made from the config of `{}`", self.dialect), Config::FILE);
        }
        if wants_own && (side == Side::Hf || is_own_in_place) {
            // A stored file came with its code, which may know more keys than the map does.
            let mut made = stored.clone().unwrap_or_default();
            if side == Side::Own {
                self.warn_of_unknown_keys(&source, context);
                made.values.extend(source.into_iter().filter(|(key, _)| self.unpaired.contains(key)));
            }
            made.values.extend(own);
            if stored.is_none_or(|stored| stored.values != made.values) {
                model.side_files.insert(self.file.clone(), SideFile::Text(made.render().unwrap_or_default()));
                context.changed("made from config.json", &self.file);
            }
            deepseek::update_inference_config(model);
        }
        Ok(())
    }

    /// The values that `source` gives or implies, under their own keys.
    fn read(&self, side: Side, source: &Object, model: &Model, context: &mut PlanContext) -> Object {
        let source = Value::Object(source.clone());
        let mut own = Object::new();
        let mut assumed = Vec::new();
        let mut lacking = Vec::new();
        for pair in &self.pairs {
            if self.is_off(pair.with.as_ref(), &own) {
                continue;
            }
            let (key, default) = match side {
                Side::Own => (&pair.own, &pair.own_default),
                Side::Hf => (&pair.hf, &pair.hf_default),
            };
            let others = pair.also.iter().filter(|_| side == Side::Hf);
            let stated =
                || others.clone().find_map(|other| other.read(&source)).or_else(|| at(&source, key).cloned());
            let counted = pair.blocks.as_ref().map(|module| count_blocks(module, model).into());
            let value = match (counted.or_else(stated).or(pair.off.clone()), default) {
                (Some(value), _) => value,
                (None, Some(default)) => {
                    assumed.push(format!("{key} = {default}"));
                    default.clone()
                }
                (None, None) => {
                    lacking.push(key);
                    continue;
                }
            };
            let value = pair.padded(value, &own);
            own.insert(pair.own.clone(), value);
        }
        if !assumed.is_empty() {
            let assumed = assumed.join(", ");
            context.warn(format!(
                "the source's config lacks keys, which get the values that its own loader assumes: {assumed}"
            ));
        }
        if !lacking.is_empty() {
            let lacking = Vec::from_iter(lacking.into_iter().map(String::as_str)).join(", ");
            context.warn(format!("the source's config lacks keys, so the one made from it does too; add them by hand: {lacking}"));
        }
        own
    }

    /// Whether the own key `key` has the value that turns its feature off.
    fn is_off(&self, key: Option<&String>, own: &Object) -> bool {
        let pair = key.and_then(|key| self.pairs.iter().find(|pair| pair.own == *key));
        pair.is_some_and(|pair| pair.off.is_some() && own.get(&pair.own) == pair.off.as_ref())
    }

    fn in_hf_form(&self, own: &Object) -> Object {
        let mut config = self.values.clone();
        for pair in self.pairs.iter().filter(|pair| !self.is_off(Some(&pair.own), own)) {
            let Some(value) = own.get(&pair.own) else { continue };
            // transformers checks types, and takes no integer for a float.
            let is_float = pair.hf_default.as_ref().or(pair.own_default.as_ref()).is_some_and(Value::is_f64);
            let as_float = value.as_f64().filter(|_| is_float).map(Value::from);
            set(&mut config, &pair.hf, as_float.unwrap_or_else(|| value.clone()));
            for (path, value) in &pair.adds {
                set(&mut config, path, value.clone());
            }
        }
        config
    }

    fn warn_of_unknown_keys(&self, source: &Object, context: &mut PlanContext) {
        let is_known =
            |key: &String| self.unpaired.contains(key) || self.pairs.iter().any(|pair| pair.own == *key);
        let unknown: Vec<&String> = source.keys().filter(|key| !is_known(key)).collect();
        if !unknown.is_empty() {
            context.warn(format!(
                "the key map does not know these keys of the source's config, so the one made from it lacks them: {}",
                some_of(&unknown)
            ));
        }
    }
}

impl Pair {
    fn padded(&self, mut value: Value, own: &Object) -> Value {
        let length = self.length.iter().filter_map(|key| own.get(key)?.as_u64()).fold(0, u64::saturating_add);
        if let Value::Array(list) = &mut value {
            list.resize(list.len().max(length.min(limits::EXPERTS.most) as usize), 0.into());
        }
        value
    }
}

impl Spelling {
    fn read(&self, config: &Value) -> Option<Value> {
        match self {
            Spelling::Key(path) => at(config, path).cloned(),
            Spelling::Count { count, r#in } => {
                Some(at(config, r#in)?.as_array()?.iter().filter(|entry| *entry == count).count().into())
            }
            Spelling::Each { each, r#as } => {
                let choose =
                    |choice: &Value| choice.as_str().map_or(Some(choice), |path| at(config, path)).cloned();
                let replace = |entry: &Value| r#as.get(entry.as_str()?)?.iter().find_map(choose);
                at(config, each)?.as_array()?.iter().map(replace).collect()
            }
            Spelling::Product { product } => {
                let product: Option<f64> = product.iter().map(|path| at(config, path)?.as_f64()).product();
                Some((product? as u64).into())
            }
        }
    }
}

/// How many numbered blocks lie directly beneath `module`.
fn count_blocks(module: &str, model: &Model) -> usize {
    let number =
        |name: &String| names::number(name.strip_prefix(module)?.strip_prefix('.')?.split('.').next()?);
    model.weights.keys().filter_map(number).collect::<BTreeSet<_>>().len()
}

/// Sets the value at a dotted `path`, and makes the objects on the way.
fn set(object: &mut Object, path: &str, value: Value) {
    let Some((key, rest)) =
        path.split_once('.').filter(|_| limits::NESTING.check(path.matches('.').count()).is_ok())
    else {
        object.insert(path.into(), value);
        return;
    };
    if let Value::Object(inner) = object.entry(key).or_insert(Object::new().into()) {
        set(inner, rest, value);
    }
}
