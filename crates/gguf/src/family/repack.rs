//! Which tensors of a GGUF keep their source's FP4, and the scales and keys that go with those.

use std::collections::BTreeMap;

use ckptforge_engine::{Dtype, PlanContext, Spec, Tensor, names, some_of};
use ckptforge_formats::Weight;
use ckptforge_store::gguf::{Array, TensorType, ValueType};

use super::definition::Family;
use super::floats;
use super::fp4::Fp4;
use super::place::Place;
use crate::model::{Entry, Gguf};

const MIXED: &str = "a layer's experts differ in format";

/// Collects what repacking adds to a GGUF besides the blocks.
#[derive(Default)]
pub struct Repacker {
    /// NVFP4's `.scale` and `.input_scale` tensors.
    scales: BTreeMap<String, Entry>,
    /// The NVFP4 tensors whose inputs were not calibrated, and so should not be rounded to FP4.
    uncalibrated: Vec<String>,
    /// The tensors whose FP4 could not be repacked, by the reason.
    decoded: BTreeMap<&'static str, Vec<String>>,
}

impl Repacker {
    /// The blocks of `sources`, or `None` if those are plain or must be decoded. Any that is still quantised is FP4.
    pub fn repack(
        &mut self,
        place: &Place,
        sources: &[(String, Weight)],
        context: &mut PlanContext,
    ) -> Option<Entry> {
        if sources.iter().all(|(_, weight)| weight.quantized().is_none()) {
            return None;
        }
        let (weights, blocks) = match blocks(place, sources) {
            Ok(repacked) => repacked,
            Err(why) => {
                self.decoded.entry(why).or_default().push(place.name.clone());
                return None;
            }
        };
        let kind = weights[0].kind;
        if kind == TensorType::NVFP4 {
            let module = names::module_of(&place.name);
            self.add_scales(format!("{module}.scale"), &weights, |weight| &weight.global_scale, context);
            self.add_scales(format!("{module}.input_scale"), &weights, |weight| &weight.input_scale, context);
            if weights.iter().any(|weight| weight.input_scale.is_none()) {
                self.uncalibrated.push(place.name.clone());
            }
        }
        context.changed(&format!("repacked as {kind}"), &place.name);
        Some(Entry { kind, data: place.arrange(blocks), sources: Vec::new(), keeps_type: false })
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
            let joined = Tensor::joined(Spec::new(Dtype::F32, [factors.len()]), factors);
            self.scales.insert(name, floats::fixed_f32(joined));
        }
    }

    pub fn finish(mut self, family: &Family, gguf: &mut Gguf, context: &mut PlanContext) {
        for (why, names) in &self.decoded {
            context.warn(format!(
                "FP4 is decoded and not repacked where {why}: {}",
                some_of(&names::fold(names))
            ));
        }
        if !family.runs_nvfp4 && self.scales.keys().any(|name| name.ends_with(".scale")) {
            context.warn(format!(
                "llama.cpp b9222 ignores NVFP4's global scales in `{}` models, and gives nonsense; use a later \
                 release that applies them, or dequantize the source first",
                family.architecture
            ));
        }
        gguf.tensors.append(&mut self.scales);
        if !self.uncalibrated.is_empty() {
            self.uncalibrated.sort_unstable();
            let takes_fp4_inputs = Array::new(ValueType::Bool, vec![false; self.uncalibrated.len()]);
            let names = Array::new(ValueType::String, self.uncalibrated);
            gguf.keys.insert("general.tensor_extra.name".into(), names.into());
            gguf.keys.insert("general.tensor_extra.prec_a4".into(), takes_fp4_inputs.into());
        }
    }
}

/// The FP4 of each of `sources`, and its rows of blocks. The error says why they must be decoded instead.
fn blocks(place: &Place, sources: &[(String, Weight)]) -> Result<(Vec<Fp4>, Vec<Tensor>), &'static str> {
    if place.fixed_type().is_some() {
        return Err("llama.cpp needs plain values");
    }
    if place.rule.transpose {
        return Err("the weight is transposed");
    }
    let mut weights: Vec<Fp4> = Vec::new();
    for (name, weight) in sources {
        let weight = Fp4::of(name, weight.quantized().ok_or(MIXED)?);
        weights.push(weight.ok_or("its scales are not MXFP4's or NVFP4's")?);
    }
    let kind = weights[0].kind;
    if weights.iter().any(|weight| weight.kind != kind) {
        return Err(MIXED);
    }
    if place.rule.no_scale && kind == TensorType::NVFP4 {
        return Err("llama.cpp reads no global scale for the tensor");
    }
    let blocks = weights.iter().map(Fp4::blocks).collect::<Option<_>>();
    Ok((weights, blocks.ok_or("a row is no whole number of blocks")?))
}
