//! A config.json made from a params.json.

use ckptforge_engine::{Config, PlanContext, names, some_of};
use ckptforge_formats::{Model, roles};
use serde_json::{Map, Value};

use super::params::{Facts, at};
use super::table::KeyMap;

impl KeyMap {
    /// Gives `model`, which has its new names, a config if it lacks one and the map knows how.
    pub(super) fn make_config(
        &self,
        dialect: usize,
        facts: &Facts,
        model: &mut Model,
        context: &mut PlanContext,
    ) {
        let applies =
            |when: &Option<String>| when.as_ref().is_none_or(|key| at(&facts.params, key).is_some());
        let recipes: Vec<_> = self
            .config
            .iter()
            .filter(|recipe| recipe.dialect == self.dialect_name(dialect) && applies(&recipe.when))
            .collect();
        if recipes.is_empty() || facts.has_config() {
            return;
        }
        let keys = || recipes.iter().flat_map(|recipe| &recipe.keys);
        let lookup = |path: &String| {
            facts
                .given
                .get(path)
                .map(|given| Value::from(*given))
                .or_else(|| at(&facts.params, path).cloned())
        };
        if !keys().flat_map(|(_, paths)| paths).any(|path| at(&facts.params, path).is_some()) {
            context.warn("the source has no config.json, and no params.json to make one from; pass either with --config");
            return;
        }

        let shapes = model.shapes();
        let mut config = Map::new();
        for recipe in &recipes {
            config.extend(recipe.values.clone());
            config.extend(recipe.null.iter().map(|key| (key.clone(), Value::Null)));
            config.extend(
                recipe
                    .keys
                    .iter()
                    .filter_map(|(key, paths)| Some((key.clone(), paths.iter().find_map(lookup)?))),
            );
            config.extend(
                recipe
                    .rows
                    .iter()
                    .filter_map(|(key, tensor)| Some((key.clone(), (*shapes.get(tensor)?.first()?).into()))),
            );
        }
        let is_tied = !shapes.contains_key(&names::weight_of(roles::head_module()));
        config.insert(roles::TIE_KEY.into(), is_tied.into());
        model.config = Config::new(config);
        context.changed("made from params.json", Config::FILE);

        let known: Vec<&String> = keys()
            .flat_map(|(_, paths)| paths)
            .chain(recipes.iter().flat_map(|recipe| &recipe.unneeded))
            .collect();
        let is_lost = |(key, value): &(&String, &Value)| {
            !value.is_null()
                && **value != false
                && !known.iter().any(|path| path.split('.').next() == Some(key))
        };
        let lost: Vec<&String> =
            facts.params.as_object().into_iter().flatten().filter(is_lost).map(|(key, _)| key).collect();
        if !lost.is_empty() {
            context.warn(format!("the config.json that was made has nothing for these keys of params.json; add what they mean by hand: {}", some_of(&lost)));
        }
    }
}
