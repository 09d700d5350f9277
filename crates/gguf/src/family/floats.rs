//! Weights as lazy plain values, in the types that llama.cpp reads.

use std::ops::Range;

use ckptforge_codec::Float;
use ckptforge_engine::{
    Dtype, PlanContext, Prepared, Result, Spec, Tensor, Transform, Units, names, rearrange, some_of,
};
use ckptforge_formats::decode::{Decoder, Output};
use ckptforge_formats::{Model, Quantized, Weight};
use ckptforge_quant::as_floats;
use ckptforge_store::gguf::TensorType;

use super::error::FamilyError;
use super::fp4::Fp4;
use crate::model::Entry;

/// Decodes every quantised weight but those of FP4, and removes the tensors that only served the quantisation.
pub fn decode_all(model: &mut Model, context: &mut PlanContext) -> Result<()> {
    let unscaled = names::fold(model.unscaled());
    if !unscaled.is_empty() && model.has_block() {
        return Err(FamilyError::LostScales(unscaled).into());
    }
    if !unscaled.is_empty() {
        context.warn(format!("FP8 with no scale is taken at its face value: {}", some_of(&unscaled)));
    }
    // The decoder borrows the model but seldom needs its weights, so they are copied only then.
    let needs_weights = Decoder::needs_shapes(model);
    let mut weights = if needs_weights { model.weights.clone() } else { std::mem::take(&mut model.weights) };
    let decoder = Decoder::new(model, Default::default(), context.diagnostics.clone());
    for (name, _) in weights.extract_if(.., |_, weight| matches!(weight, Weight::Auxiliary(_))) {
        context.changed("left out, as scales of activations", name);
    }
    for (name, weight) in &mut weights {
        if let Some(quantized) = weight.quantized().filter(|quantized| !Fp4::has_codes(quantized)) {
            *weight = Weight::Plain(decode(&decoder, name, quantized)?);
            context.changed("decoded", name);
        }
    }
    model.weights = weights;
    Ok(())
}

fn decode(decoder: &Decoder, name: &str, weight: &Quantized) -> Result<Tensor, FamilyError> {
    let decoded = decoder.decode(name, weight, Float::F32);
    Ok(decoded.map_err(|cause| FamilyError::Undecodable { name: name.into(), cause })?.values)
}

/// The values of `weight` in BF16, F16 or F32.
pub fn values(name: &str, weight: &Weight, context: &PlanContext) -> Result<Tensor, FamilyError> {
    match weight {
        Weight::Quantized(weight) => {
            let model = Model::default();
            decode(&Decoder::new(&model, Default::default(), context.diagnostics.clone()), name, weight)
        }
        _ => of_tensor(name, weight.tensors()[0]),
    }
}

pub fn of_tensor(name: &str, tensor: &Tensor) -> Result<Tensor, FamilyError> {
    as_floats(name, tensor).ok_or_else(|| wrong_dtype(name, tensor, "floats"))
}

fn wrong_dtype(name: &str, tensor: &Tensor, wanted: &'static str) -> FamilyError {
    FamilyError::Dtype { name: name.into(), spec: tensor.spec.clone(), wanted }
}

pub fn in_f32(name: &str, tensor: Tensor, context: &PlanContext) -> Tensor {
    if tensor.spec.dtype == Dtype::F32 {
        return tensor;
    }
    Output { name: name.into(), float: Float::F32, diagnostics: context.diagnostics.clone() }.cast(&tensor)
}

/// An F32 tensor that no weight of the source is, and that no mix or cast may change.
pub fn fixed_f32(data: Tensor) -> Entry {
    Entry { kind: TensorType::F32, data, sources: Vec::new(), keeps_type: true }
}

/// Brings `tensors` into one type, so that they can be joined.
pub fn alike(name: &str, tensors: Vec<Tensor>, context: &PlanContext) -> Vec<Tensor> {
    if tensors.iter().all(|tensor| tensor.spec.dtype == tensors[0].spec.dtype) {
        return tensors;
    }
    tensors.into_iter().map(|tensor| in_f32(name, tensor, context)).collect()
}

/// Applies `change` to each value of an F32 tensor.
pub fn map(tensor: &Tensor, change: impl Fn(f32) -> f32 + Send + Sync + 'static) -> Tensor {
    rearrange::by_units(tensor, tensor.spec.clone(), [4, 4], move |input, output| {
        for (from, to) in input.as_chunks().0.iter().zip(output.as_chunks_mut().0) {
            *to = change(f32::from_le_bytes(*from)).to_le_bytes();
        }
    })
}

/// A tensor of indices in `dtype`. Both its type and that one are I32 or I64.
pub fn indices(name: &str, tensor: &Tensor, dtype: Dtype) -> Result<Tensor, FamilyError> {
    if ![Dtype::I32, Dtype::I64].contains(&tensor.spec.dtype) {
        return Err(wrong_dtype(name, tensor, "I32 or I64"));
    }
    let spec = Spec::new(dtype, tensor.spec.shape.clone());
    let size = dtype.bitsize() / 8;
    let units = Units { count: spec.values(), cost: 8 };
    let resize = Resize { name: name.into(), size };
    let [resized] = Tensor::computed(resize, [tensor.clone()], units, [(spec, size as u64)]);
    Ok(resized)
}

/// Gives each index so many bytes. A unit is an index.
struct Resize {
    name: String,
    size: usize,
}

impl Transform for Resize {
    fn run(&self, inputs: &[Prepared], units: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let input = inputs[0].read_values(units)?;
        let size = inputs[0].spec().dtype.bitsize() / 8;
        for (from, to) in input.chunks_exact(size).zip(outputs[0].chunks_exact_mut(self.size)) {
            let mut bytes = [0; 8];
            bytes[..size].copy_from_slice(from);
            if i32::try_from(u64::from_le_bytes(bytes)).is_err() {
                return Err(FamilyError::BadIndex(self.name.clone()).into());
            }
            to.copy_from_slice(&bytes[..self.size]);
        }
        Ok(())
    }
}
