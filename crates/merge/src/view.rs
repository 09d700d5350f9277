//! One component of the model under the names that an adapter may use: its own, or those of another dialect.
//!
//! For another dialect the component is renamed lazily, the adapter is added there, and the result is renamed back.
//! So whatever a key map does to a weight, such as a split or a RoPE permute, needs no code here.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_codec::Float;
use ckptforge_engine::{Input, NameMap, PlanContext, Result, Tensor, parse_value};
use ckptforge_formats::{Model, Stage, Weight};
use ckptforge_rename::{Rename, identify, maps};
use serde_json::json;

use crate::base::Base;
use crate::edit::converted;
use crate::error::{Fault, Problem};

pub(crate) struct View {
    /// What the names of the component's weights start with in the model.
    prefix: String,
    translation: Option<Translation>,
}

struct Translation {
    route: Route,
    /// The component's floats under its own names.
    own: Model,
    renamed: Model,
    /// For each of the own names, the weights of `renamed` that have its values.
    moves: NameMap,
}

/// A key map, the model's dialect in it, and the adapter's.
#[derive(Clone)]
struct Route {
    map: String,
    own: String,
    other: String,
}

impl View {
    pub fn stored(prefix: &str) -> View {
        View { prefix: prefix.into(), translation: None }
    }

    /// The component in each other dialect of each built-in map that accounts for all its names. With `is_wide`, its
    /// floats are F32, so that weights which an earlier adapter has changed can be joined with those that it has not.
    pub fn translated(
        base: &Base,
        prefix: &str,
        is_wide: bool,
    ) -> Result<impl Iterator<Item = View> + use<>> {
        let mut own = Model::default();
        own.config = base.model.config.clone();
        own.side_files = base.model.side_files.clone();
        for name in base.names() {
            let Some(within) = name.strip_prefix(prefix) else { continue };
            let Ok(mut tensor) = base.values(name) else { continue };
            if is_wide {
                tensor = converted(&tensor, &base.output_in(name, Float::F32));
            }
            own.weights.insert(within.into(), Weight::Plain(tensor));
        }
        let mut found = routes(&own)?;
        // An absent head has transformers' name, which the model's dialect may not know.
        if let Some((head, _)) = base.absent_head.as_ref().filter(|_| found.is_empty()) {
            own.weights.remove(head);
            found = routes(&own)?;
        }
        let prefix = prefix.to_owned();
        Ok(found.into_iter().filter_map(move |route| {
            let (renamed, moves) = rename(&own, &route.map, &route.own, &route.other).ok()?;
            let translation = Translation { route, own: own.clone(), renamed, moves };
            Some(View { prefix: prefix.clone(), translation: Some(translation) })
        }))
    }

    /// How the names were found, for the summary. It is empty for the model's own names.
    pub fn description(&self) -> String {
        self.translation.as_ref().map_or(String::new(), |Translation { route, .. }| {
            format!(", by the names of {} `{}`", route.map, route.other)
        })
    }

    pub fn names<'a>(&'a self, base: &'a Base) -> Vec<&'a str> {
        match &self.translation {
            Some(translation) => translation.renamed.weights.keys().map(String::as_str).collect(),
            None => base.names().filter_map(|name| name.strip_prefix(&self.prefix)).collect(),
        }
    }

    pub fn values(&self, base: &Base, name: &str) -> Result<Tensor, Fault> {
        match &self.translation {
            Some(translation) => Ok(translation.renamed.weights[name].tensors()[0].clone()),
            None => base.values(&format!("{}{name}", self.prefix)),
        }
    }

    /// The model's own name for the weight `name`, if the view has not been renamed.
    pub fn stored_name(&self, name: &str) -> Option<String> {
        self.translation.is_none().then(|| format!("{}{name}", self.prefix))
    }

    /// The view's name for the model's weight `name`, if it has that weight whole.
    pub fn name_of<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        let within = name.strip_prefix(&self.prefix)?;
        let Some(translation) = &self.translation else { return Some(within) };
        if let [renamed] = &translation.moves.get(within)?[..] { Some(renamed) } else { None }
    }

    /// For each weight of the view, the model's weights whose values it has.
    pub fn sources<'a>(&self, names: impl Iterator<Item = &'a String>) -> BTreeMap<&'a str, Vec<String>> {
        let mut sources: BTreeMap<&str, Vec<String>> =
            names.map(|name| (name.as_str(), Vec::from_iter(self.stored_name(name)))).collect();
        for (own, targets) in self.translation.iter().flat_map(|translation| &translation.moves) {
            for target in targets {
                if let Some(sources) = sources.get_mut(target.as_str()) {
                    sources.push(format!("{}{own}", self.prefix));
                }
            }
        }
        sources
    }

    /// Takes the `changed` weights of the view to the model's names. A fused weight is returned whole.
    pub fn restore(self, changed: BTreeMap<String, Tensor>) -> Result<Vec<(String, Tensor)>, Problem> {
        let in_model = |name: &str| format!("{}{name}", self.prefix);
        let Some(Translation { route, own, mut renamed, moves }) = self.translation else {
            return Ok(changed.into_iter().map(|(name, tensor)| (in_model(&name), tensor)).collect());
        };
        let is_changed = |targets: &[String]| targets.iter().any(|target| changed.contains_key(target));
        let wanted: BTreeSet<&String> =
            moves.iter().filter(|(_, targets)| is_changed(targets)).map(|(name, _)| name).collect();
        renamed.weights.extend(changed.into_iter().map(|(name, tensor)| (name, Weight::Plain(tensor))));
        renamed.config = own.config.clone();
        renamed.side_files = own.side_files.clone();
        let failed = |error: ckptforge_engine::Error| Problem::NoWayBack(error.to_string());
        let (back, _) = rename(&renamed, &route.map, &route.other, &route.own).map_err(failed)?;
        // A rename writes each name in its usual spelling, where the model may have an alias.
        let (_, usual) = rename(&own, &route.map, &route.own, &route.own).map_err(failed)?;
        let restored = |name: &String| {
            let tensor = usual.get(name).and_then(|names| back.tensor(names.first()?));
            let tensor = tensor.ok_or_else(|| Problem::NoWayBack(format!("`{name}` is lost")))?;
            Ok((in_model(name), tensor.clone()))
        };
        wanted.into_iter().map(restored).collect()
    }
}

/// The map that `inspect` names for the model comes first.
fn routes(model: &Model) -> Result<Vec<Route>> {
    let family = identify(model).map(|family| family.map);
    let mut maps = maps(None)?;
    maps.sort_by_key(|map| Some(&map.name) != family.as_ref());
    let mut routes = Vec::new();
    for map in maps {
        let towards = Rename::towards(Input::named(&map.name), model, &mut PlanContext::default());
        let Some(own) = towards.ok().and_then(|rename| rename.target_dialect().map(str::to_owned)) else {
            continue;
        };
        for dialect in map.dialects.into_iter().filter(|dialect| !dialect.input_only && dialect.name != own) {
            routes.push(Route { map: map.name.clone(), own: own.clone(), other: dialect.name });
        }
    }
    Ok(routes)
}

/// Returns the renamed model, and where each weight went. Its config is not used, so what a rename says of that is
/// dropped. A problem with a tensor still fails it.
fn rename(model: &Model, map: &str, from: &str, to: &str) -> Result<(Model, NameMap)> {
    let stage: Rename = parse_value(&json!({"map": map, "from": from, "to": to})).expect("valid options");
    let mut renamed = model.clone();
    let mut context = PlanContext::default();
    context.name_map = Some(model.weights.keys().map(|name| (name.clone(), vec![name.clone()])).collect());
    stage.apply(&mut renamed, &mut context)?;
    Ok((renamed, context.name_map.unwrap_or_default()))
}
