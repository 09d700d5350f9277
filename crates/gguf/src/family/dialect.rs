//! Brings a model's weights to the names that its family's rules have, through the key maps.

use std::collections::{BTreeMap, HashMap, HashSet};

use ckptforge_engine::{NameMap, PlanContext, Result, names, some_of};
use ckptforge_formats::{Model, Stage};
use ckptforge_rename::Rename;
use regex::Regex;
use serde_json::{Value, json};

use super::definition::Family;
use super::error::FamilyError;
use super::scope::Scope;

/// For each weight that was renamed, the source's weights that it comes from.
#[derive(Default)]
pub struct Origins(HashMap<String, Vec<String>>);

impl Origins {
    pub fn of(&self, name: String) -> Vec<String> {
        self.0.get(&name).cloned().unwrap_or_else(|| vec![name])
    }

    /// Runs the rename with these `options`, and returns its warnings.
    fn rename(&mut self, model: &mut Model, options: Value) -> Result<Vec<String>> {
        // A rename follows tensors, so each weight is followed by its first one.
        let first_tensor = |(name, weight): (&String, &ckptforge_formats::Weight)| {
            (name.clone(), weight.tensor_names(name)[..1].to_vec())
        };
        let mut context = PlanContext::default();
        context.name_map = Some(model.weights.iter().map(first_tensor).collect::<NameMap>());
        rename(model, options, &mut context)?;

        let mut by_tensor: HashMap<String, Vec<String>> = HashMap::new();
        for (old, tensors) in context.name_map.take().unwrap_or_default() {
            for tensor in tensors {
                by_tensor.entry(tensor).or_default().extend(self.of(old.clone()));
            }
        }
        let followed = model.weights.iter().map(first_tensor);
        self.0 = followed.filter_map(|(name, first)| Some((name, by_tensor.remove(&first[0])?))).collect();
        Ok(context.warnings)
    }
}

fn rename(model: &mut Model, options: Value, context: &mut PlanContext) -> Result<()> {
    let rename: Rename = serde_json::from_value(options).expect("these are options of a rename");
    rename.apply(model, context)?;
    context.check()
}

/// Gives a model that has only its maker's own config, such as a params.json, the names and config of transformers.
pub fn make_config(model: &mut Model, origins: &mut Origins) -> Result<()> {
    let has_config = !model.config.values.is_empty();
    let warnings = origins.rename(model, json!({"to": "hf"})).map_err(|_| FamilyError::NoModelType)?;
    // The warnings are about keys that were lost or assumed, with which the GGUF would run otherwise.
    match warnings.into_iter().next() {
        Some(_) if has_config => Err(FamilyError::NoModelType.into()),
        Some(warning) => Err(FamilyError::NoConfig(warning).into()),
        None => Ok(()),
    }
}

impl Family {
    /// Removes the weights that are left out on purpose, and renames the others as far as the key maps know them.
    pub fn adopt(
        &self,
        model: &mut Model,
        scope: &Scope,
        origins: &mut Origins,
        context: &mut PlanContext,
    ) -> Result<()> {
        self.replace_prefixes(model, origins);
        self.leave_out(model, scope, context)?;
        let templates: HashSet<String> = self.source_templates().collect();
        for (map, dialect) in &self.key_maps {
            // Most sources need no rename, which takes much memory for a model with many experts.
            if model.weights.keys().all(|name| templates.contains(&names::template(name))) {
                break;
            }
            // The warnings are about loaders of the renamed model, which is never written.
            origins.rename(model, json!({"map": map, "to": dialect, "unmapped": "keep"}))?;
            self.leave_out(model, scope, context)?;
        }
        Ok(())
    }

    /// Gives weights that have the names in the family's rules the names that transformers saves.
    pub fn name_as_saved(&self, model: &mut Model) -> Result<()> {
        for (map, dialect) in &self.saved_as {
            rename(model, json!({"map": map, "to": dialect}), &mut PlanContext::default())?;
        }
        Ok(())
    }

    fn replace_prefixes(&self, model: &mut Model, origins: &mut Origins) {
        for (prefix, replacement) in &self.prefixes {
            let old_names: Vec<String> =
                model.weights.keys().filter(|name| name.starts_with(prefix)).cloned().collect();
            for old in old_names {
                let new = old.replacen(prefix, replacement, 1);
                // If the new name is taken, the weight keeps its own, and is refused under that.
                if !model.weights.contains_key(&new)
                    && let Some(weight) = model.weights.remove(&old)
                {
                    origins.0.insert(new.clone(), origins.of(old));
                    model.weights.insert(new, weight);
                }
            }
        }
    }

    fn leave_out(&self, model: &mut Model, scope: &Scope, context: &mut PlanContext) -> Result<()> {
        for (what, rule) in &self.left_out {
            let regex = Regex::new(&rule.names).expect("a valid built-in regex");
            let mut by_layer: BTreeMap<u32, Vec<&String>> = BTreeMap::new();
            for name in model.weights.keys().filter(|name| regex.is_match(name)) {
                by_layer.entry(names::numbers(name).next().unwrap_or(0)).or_default().push(name);
            }
            let mut unwanted: Vec<String> = Vec::new();
            for (layer, names) in by_layer {
                if scope.in_layer(layer as usize).allows(&rule.when)? {
                    unwanted.extend(names.into_iter().cloned());
                }
            }
            if rule.warn && !unwanted.is_empty() {
                context.warn(format!("the GGUF does not hold {what}: {}", some_of(&names::fold(&unwanted))));
            }
            let heading = format!("left out, as {what}");
            for name in unwanted {
                model.weights.remove(&name);
                context.changed(&heading, name);
            }
        }
        Ok(())
    }
}
