//! A language model as a GGUF's keys and tensors.

use std::collections::{BTreeMap, HashSet};

use ckptforge_engine::{Dtype, PlanContext, Result, names};
use ckptforge_formats::{Model, Weight};
use ckptforge_store::gguf::Keys;

use super::definition::{Family, FixedType};
use super::dialect::{self, Origins};
use super::error::FamilyError;
use super::place::{Misfits, Place};
use super::repack::Repacker;
use super::scope::Scope;
use super::{floats, keys, rope};
use crate::model::{ARCHITECTURE, Entry, Gguf};
use crate::tokenizer::Vocabulary;

/// Gives `general.architecture`, the keys under the architecture's name, and every tensor. Matrices keep their float
/// type, FP4 is repacked, and other quantised weights are decoded.
pub fn export(mut model: Model, context: &mut PlanContext) -> Result<(Gguf, Vocabulary)> {
    model.require_understood("write a GGUF of")?;
    floats::decode_all(&mut model, context)?;
    let mut origins = Origins::default();
    if model.config.get("model_type").is_none() {
        dialect::make_config(&mut model, &mut origins)?;
    }
    let family = Family::of(&model.config)?;
    let scope = Scope::of(&family, &model.config)?;
    scope.require(&family, context)?;
    scope.expect(&family, context)?;

    let mut keys = Keys::from([(ARCHITECTURE.into(), family.architecture.as_str().into())]);
    keys.extend(keys::written(&family, &scope)?);
    let vocabulary = Vocabulary { size: scope.size("vocab_size")? };

    family.adopt(&mut model, &scope, &mut origins, context)?;
    let places = family.places(&scope)?;
    check_weights(&family, &places, &model.weights, context)?;

    let mut gguf = Gguf { keys, tensors: BTreeMap::new() };
    let mut repacker = Repacker::default();
    for place in &places {
        // Taking a weight frees it, but one that is cut serves several places.
        let take = |name: String| {
            if place.is_cut() {
                model.weights.get(&name).cloned().map(|weight| (name, weight))
            } else {
                model.weights.remove_entry(&name)
            }
        };
        let sources: Vec<(String, Weight)> = place.sources().filter_map(take).collect();
        if sources.is_empty() {
            continue;
        }
        let mut entry = match repacker.repack(place, &sources, context) {
            Some(entry) => entry,
            None => plain(place, &sources, context)?,
        };
        entry.sources = sources.into_iter().flat_map(|(name, _)| origins.of(name)).collect();
        entry.sources.dedup();
        gguf.tensors.insert(place.name.clone(), entry);
    }
    repacker.finish(&family, &mut gguf, context);
    if let Some(divisors) = rope::tensor(&scope)? {
        gguf.tensors.insert(rope::TENSOR.into(), floats::fixed_f32(divisors));
    }
    Ok((gguf, vocabulary))
}

/// Fails unless the weights are exactly those that the places call for.
fn check_weights(
    family: &Family,
    places: &[Place],
    weights: &BTreeMap<String, Weight>,
    context: &mut PlanContext,
) -> Result<()> {
    let mut unplaced: HashSet<&str> = weights.keys().map(String::as_str).collect();
    let mut misfits = Misfits::default();
    for place in places {
        for name in place.sources() {
            let shape = weights.get(&name).map(Weight::shape);
            unplaced.remove(name.as_str());
            misfits.fits(place, &name, shape, &place.shape);
            // A config may call for millions of experts, and the first that is missing says enough.
            if shape.is_none() {
                break;
            }
        }
    }
    if !unplaced.is_empty() && !misfits.lacks_experts {
        let mut unplaced = Vec::from_iter(unplaced);
        unplaced.sort_unstable();
        context.problem(FamilyError::NoPlace {
            model_type: family.model_type.clone(),
            names: names::fold(unplaced),
        });
    }
    misfits.report(context)
}

fn plain(place: &Place, sources: &[(String, Weight)], context: &PlanContext) -> Result<Entry> {
    let values = |(name, weight): &(String, Weight)| match place.fixed_type() {
        Some(FixedType::I32) => floats::indices(name, weight.tensors()[0], Dtype::I32),
        Some(FixedType::F32) => Ok(floats::in_f32(name, floats::values(name, weight, context)?, context)),
        Some(FixedType::Source) | None => floats::values(name, weight, context),
    };
    let values = sources.iter().map(values).collect::<Result<_, _>>()?;
    let mut data = place.arrange(floats::alike(&place.name, values, context));
    if let Some(offset) = place.offset {
        data = floats::map(&data, move |value| value + offset);
    }
    let entry = Entry::plain(data).expect("GGUF has a type for floats and for I32");
    Ok(Entry { keeps_type: place.fixed_type().is_some(), ..entry })
}
