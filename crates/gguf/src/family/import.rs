//! A GGUF's language model as transformers saves it.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::{
    Checkpoint, Config, Dtype, PlanContext, Result, Spec, Tensor, clipped, names, rearrange, some_of,
};
use ckptforge_formats::{Model, Weight, config};
use serde_json::json;

use super::definition::{Family, FixedType};
use super::error::FamilyError;
use super::place::{Misfits, Place};
use super::rebuild::Stored;
use super::scope::Scope;
use super::{floats, rope};
use crate::model::Gguf;

/// Gives the tensors and config for transformers. Every tensor of `gguf` is plain. `config` is the user's, if any.
pub fn import(gguf: &Gguf, config: Option<Config>, context: &mut PlanContext) -> Result<Checkpoint> {
    let recognised = recognise(gguf)?;
    let (family, given) = match config {
        Some(config) => of_language_model(config).map(|(family, config)| (family, Some(config)))?,
        None => (recognised, None),
    };
    let architecture = gguf.architecture().unwrap_or_default();
    if family.architecture != architecture {
        let architecture = architecture.into();
        return Err(FamilyError::OtherArchitecture { model_type: family.model_type, architecture }.into());
    }
    let config = checked_config(&family, gguf, given, context)?;
    let places = family.places(&Scope::of(&family, &config)?)?;
    check_tensors(&family, &places, gguf, context)?;

    let mut model = Model::default();
    model.weights = weights(&places, gguf, context)?;
    model.config = config.clone();
    family.name_as_saved(&mut model)?;
    let tensors = model.weights.into_iter().flat_map(|(name, weight)| weight.into_tensors(&name)).collect();
    Ok(Checkpoint { tensors, config, ..Checkpoint::default() })
}

fn recognise(gguf: &Gguf) -> Result<Family, FamilyError> {
    let stated = gguf.architecture().unwrap_or_default();
    let mut known = BTreeSet::new();
    for family in Family::all() {
        if family.architecture == stated && Stored::new(&family, gguf)?.scope.holds(&family.recognised_by)? {
            return Ok(family);
        }
        known.insert(family.architecture);
    }
    Err(FamilyError::UnknownArchitecture { stated: clipped(stated), known: known.into_iter().collect() })
}

/// The family and config of the language model that the user's `config` describes, unquantised.
fn of_language_model(mut config: Config) -> Result<(Family, Config), FamilyError> {
    let mut family = Family::of(&config)?;
    if let Some(text_model) = &family.text_model {
        family = Family::named(text_model);
        let text_part = config::text_part(&config).and_then(|part| part.as_object()).cloned();
        config.values.retain(|key, _| !config::is_part_key(key));
        config.values.extend(text_part.unwrap_or_default());
        config.values.insert("architectures".into(), json!([family.class]));
        config.values.insert("model_type".into(), json!(family.model_type));
    }
    let dtype = config::stated_dtype(&config);
    config.values.retain(|key, _| !config::is_storage_key(key));
    if let Some(dtype) = dtype {
        config::set_dtype(&mut config, dtype);
    }
    Ok((family, config))
}

/// The `given` config or a rebuilt one, which agrees with the GGUF's keys.
fn checked_config(
    family: &Family,
    gguf: &Gguf,
    given: Option<Config>,
    context: &mut PlanContext,
) -> Result<Config> {
    let stored = Stored::new(family, gguf)?;
    let unknown = stored.unknown_keys();
    let is_rebuilt = given.is_none();
    if !unknown.is_empty() && is_rebuilt {
        return Err(FamilyError::UnknownKeys(unknown).into());
    }
    if !unknown.is_empty() {
        context.warn(format!(
            "the config was not checked against these keys of the GGUF: {}",
            some_of(&unknown)
        ));
    }
    let mut config = given.map_or_else(|| stored.config(), Ok)?;
    let mut scope = Scope::of(family, &config)?;
    let divisors = gguf.tensors.get(rope::TENSOR).map(|entry| rope::read(&entry.data, &scope)).transpose()?;
    if is_rebuilt && let Some(divisors) = &divisors {
        config.values.insert("rope_scaling".into(), rope::fit(divisors, &scope)?);
        scope = Scope::of(family, &config)?;
    }
    stored.check(&scope, context)?;
    rope::check(divisors.as_deref(), &scope)?;
    scope.require(family, context)?;
    if is_rebuilt {
        context.changed("made from the GGUF's keys", Config::FILE);
    }
    Ok(config)
}

/// Fails unless the GGUF's tensors are exactly those of the places.
fn check_tensors(family: &Family, places: &[Place], gguf: &Gguf, context: &mut PlanContext) -> Result<()> {
    let mut unknown: BTreeSet<&str> = gguf.tensors.keys().map(String::as_str).collect();
    unknown.remove(rope::TENSOR);
    let mut misfits = Misfits::default();
    for place in places {
        unknown.remove(place.name.as_str());
        let shape = gguf.tensors.get(&place.name).map(|entry| &entry.data.spec.shape[..]);
        misfits.fits(place, &place.name, shape, &place.shape_in_gguf());
    }
    if !unknown.is_empty() {
        let model_type = family.model_type.clone();
        context.problem(FamilyError::UnknownTensors { model_type, names: names::fold(unknown) });
    }
    misfits.report(context)?;
    ckptforge_engine::check_tensor_count(places.iter().map(|place| place.experts.unwrap_or(1)).sum())
}

fn weights(places: &[Place], gguf: &Gguf, context: &PlanContext) -> Result<BTreeMap<String, Weight>> {
    let mut weights = Vec::new();
    let mut cuts: BTreeMap<&str, (&Place, Vec<Tensor>)> = BTreeMap::new();
    for place in places {
        let Some(entry) = gguf.tensors.get(&place.name) else { continue };
        let mut values = match place.fixed_type() {
            Some(FixedType::I32) => floats::indices(&place.name, &entry.data, Dtype::I64)?,
            _ => floats::of_tensor(&place.name, &entry.data)?,
        };
        if let Some(offset) = place.offset {
            values = floats::map(&floats::in_f32(&place.name, values, context), move |value| value - offset);
        }
        let tensors = place.take_apart(values);
        if place.is_cut() {
            cuts.entry(&place.source).or_insert((place, Vec::new())).1.extend(tensors);
        } else {
            weights.extend(place.sources().zip(tensors.into_iter().map(Weight::Plain)));
        }
    }
    for (name, (place, parts)) in cuts {
        let parts = floats::alike(name, parts, context);
        let whole = rearrange::concatenate(&Vec::from_iter(&parts), 1);
        let spec = Spec::new(whole.spec.dtype, place.shape.clone());
        weights.push((name.into(), Weight::Plain(whole.viewed_as(spec))));
    }
    Ok(BTreeMap::from_iter(weights))
}
