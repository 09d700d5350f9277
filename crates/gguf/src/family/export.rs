//! A language model as a GGUF's keys and tensors.

use std::collections::{BTreeMap, HashSet};

use ckptforge_engine::{Dtype, PlanContext, Result, Spec, Tensor, names, some_of};
use ckptforge_formats::{Model, Weight};
use ckptforge_store::gguf::{Keys, TensorType};

use super::definition::{Family, FixedType};
use super::dialect::{self, Origins};
use super::error::FamilyError;
use super::fp4::Fp4;
use super::place::{Misfits, Place};
use super::scope::Scope;
use super::{floats, keys, rope};
use crate::model::{ARCHITECTURE, Entry, Gguf};
use crate::tokenizer::Vocabulary;

/// A source weight with its name.
type Source = (String, Weight);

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
    let vocabulary = Vocabulary { size: scope.size("vocab_size")?, ..Vocabulary::default() };

    family.adopt(&mut model, &scope, &mut origins, context)?;
    let places = family.places(&scope)?;
    check_weights(&family, &places, &model.weights, context)?;

    let mut tensors = Tensors { entries: BTreeMap::new(), origins, decoded: BTreeMap::new() };
    for place in &places {
        // Taking a weight frees it, but one that is cut serves several places.
        let take = |name: String| match place.is_cut() {
            true => Some((name.clone(), model.weights.get(&name)?.clone())),
            false => model.weights.remove_entry(&name),
        };
        let sources: Vec<Source> = place.sources().filter_map(take).collect();
        if !sources.is_empty() {
            tensors.add(place, sources, context)?;
        }
    }
    if let Some(divisors) = rope::tensor(&scope)? {
        tensors.add_f32(rope::TENSOR.into(), divisors);
    }
    for (why, names) in &tensors.decoded {
        context
            .warn(format!("FP4 is decoded and not repacked where {why}: {}", some_of(&names::fold(names))));
    }
    Ok((Gguf { keys, tensors: tensors.entries }, vocabulary))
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

/// The GGUF's tensors so far.
struct Tensors {
    entries: BTreeMap<String, Entry>,
    origins: Origins,
    /// The tensors whose FP4 could not be repacked, by the reason.
    decoded: BTreeMap<&'static str, Vec<String>>,
}

impl Tensors {
    fn add(&mut self, place: &Place, sources: Vec<Source>, context: &mut PlanContext) -> Result<()> {
        let mut entry = None;
        if sources.iter().any(|(_, weight)| weight.quantized().is_some()) {
            match self.repack(place, &sources, context) {
                Ok(repacked) => entry = Some(repacked),
                Err(why) => self.decoded.entry(why).or_default().push(place.name.clone()),
            }
        }
        let mut entry = entry.map_or_else(|| plain(place, &sources, context), Ok)?;
        entry.sources = sources.into_iter().flat_map(|(name, _)| self.origins.of(name)).collect();
        entry.sources.dedup();
        self.entries.insert(place.name.clone(), entry);
        Ok(())
    }

    fn add_f32(&mut self, name: String, data: Tensor) {
        self.entries
            .insert(name, Entry { kind: TensorType::F32, data, sources: Vec::new(), keeps_type: true });
    }

    /// Returns the blocks of FP4 `sources`, and adds their scales. The error says why they must be decoded instead.
    fn repack(
        &mut self,
        place: &Place,
        sources: &[Source],
        context: &mut PlanContext,
    ) -> Result<Entry, &'static str> {
        if place.fixed_type().is_some() {
            return Err("llama.cpp needs plain values");
        }
        if place.rule.transpose {
            return Err("the weight is transposed");
        }
        if sources.iter().any(|(_, weight)| weight.quantized().is_none()) {
            return Err(MIXED);
        }
        let weights = sources.iter().map(|(name, weight)| Fp4::of(name, weight.quantized()?));
        let weights: Vec<Fp4> =
            weights.collect::<Option<_>>().ok_or("its scales are not MXFP4's or NVFP4's")?;
        let kind = weights[0].kind;
        if weights.iter().any(|weight| weight.kind != kind) {
            return Err(MIXED);
        }
        if place.rule.no_scale && kind == TensorType::NVFP4 {
            return Err("llama.cpp reads no global scale for the tensor");
        }
        let blocks = weights
            .iter()
            .map(Fp4::blocks)
            .collect::<Option<_>>()
            .ok_or("a row is no whole number of blocks")?;
        if kind == TensorType::NVFP4 {
            let module = names::module_of(&place.name);
            self.add_scales(format!("{module}.scale"), &weights, |weight| &weight.global_scale, context);
            self.add_scales(format!("{module}.input_scale"), &weights, |weight| &weight.input_scale, context);
        }
        context.changed(&format!("repacked as {kind}"), &place.name);
        Ok(Entry { kind, data: place.arrange(blocks), sources: Vec::new(), keeps_type: false })
    }

    /// Adds a tensor with the factor that `pick` gives of each of `weights`, unless all of them are 1.
    fn add_scales(
        &mut self,
        name: String,
        weights: &[Fp4],
        pick: fn(&Fp4) -> &Option<Tensor>,
        context: &PlanContext,
    ) {
        let one = Tensor::inline(Spec::new(Dtype::F32, [1]), 1f32.to_le_bytes());
        let factor = |weight: &Fp4| {
            let Some(scale) = pick(weight) else { return one.clone() };
            let scale = floats::in_f32(&name, scale.clone(), context).viewed_as(one.spec.clone());
            if weight.scales_divide { floats::map(&scale, f32::recip) } else { scale }
        };
        let factors: Vec<Tensor> = weights.iter().map(factor).collect();
        if !factors.iter().all(|factor| factor.is_known_to_equal(&one)) {
            self.add_f32(name, Tensor::joined(Spec::new(Dtype::F32, [factors.len()]), factors));
        }
    }
}

const MIXED: &str = "a layer's experts differ in format";

fn plain(place: &Place, sources: &[Source], context: &PlanContext) -> Result<Entry> {
    let values = |(name, weight): &Source| match place.fixed_type() {
        Some(FixedType::I32) => floats::indices(name, weight.tensors()[0], Dtype::I32),
        Some(FixedType::F32) => Ok(floats::in_f32(name, floats::values(name, weight, context)?, context)),
        None => floats::values(name, weight, context),
    };
    let values = sources.iter().map(values).collect::<Result<_, _>>()?;
    let mut data = place.arrange(floats::alike(&place.name, values, context));
    if let Some(offset) = place.offset {
        data = floats::map(&data, move |value| value + offset);
    }
    let entry = Entry::plain(data).expect("GGUF has a type for floats and for I32");
    Ok(Entry { keeps_type: place.fixed_type().is_some(), ..entry })
}
