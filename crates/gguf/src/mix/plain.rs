//! A GGUF of floats, as llama.cpp's converter writes it.

use ckptforge_codec::Float;
use ckptforge_engine::{PlanContext, Result, dtype_of};
use ckptforge_formats::decode::Output;
use ckptforge_store::gguf::{TensorType, Value};

use super::choice::Choice;
use super::keys::{self, BLOCKS_VERSION, FILE_TYPE, QUANTIZATION_VERSION};
use super::types::{denoiser_of, reason_to_skip};
use crate::model::{Entry, Gguf};

pub(super) const NEEDED_AS_IT_IS: &str = "the loader needs its type";
pub(super) const NO_FLOAT: &str = "not BF16, F16 or F32";

/// The `general.file_type` of a file that has any tensor of this type. The first that applies counts.
const FP4_FILE_TYPES: [(TensorType, u32); 2] = [(TensorType::NVFP4, 39), (TensorType::MXFP4, 38)];

/// The `general.file_type` of a file whose matrices are mostly of this type.
const FLOAT_FILE_TYPES: [(TensorType, u32); 3] =
    [(TensorType::F32, 0), (TensorType::F16, 1), (TensorType::BF16, 32)];

/// Makes a plain file: casts the float matrices to `float`, or leaves them in their types, and sets the file's type.
pub fn cast(gguf: &mut Gguf, float: Option<Float>, choice: Choice, context: &mut PlanContext) -> Result<()> {
    if let Some(float) = float {
        let left_out = choice.left_out(
            gguf,
            |name, entry| reason_to_keep(gguf, name, entry, float).is_none(),
            context,
        )?;
        let reason = |(name, entry): (&String, _)| {
            reason_to_keep(gguf, name, entry, float).or(left_out.get(name).copied())
        };
        let reasons: Vec<_> = gguf.tensors.iter().map(reason).collect();
        let dtype = dtype_of(float);
        for ((name, entry), reason) in gguf.tensors.iter_mut().zip(reasons) {
            if let Some(why) = reason {
                context.left_alone(why, name);
            } else if entry.data.spec.dtype == dtype {
                context.left_alone(&format!("{dtype} already"), name);
            } else {
                cast_entry(name, entry, float, context);
                context.changed(&format!("cast to {dtype}"), name);
            }
        }
    }
    if let Some(file_type) = file_type(gguf) {
        gguf.keys.insert(FILE_TYPE.into(), Value::U32(file_type));
    }
    gguf.keys.insert(QUANTIZATION_VERSION.into(), Value::U32(BLOCKS_VERSION));
    if !gguf.tensors.values().any(Entry::is_in_blocks) {
        keys::forget_imatrix(&mut gguf.keys);
    }
    Ok(())
}

/// Casts an entry of floats. A finite value that would become infinite is refused when the tensor is written.
pub(crate) fn cast_entry(name: &str, entry: &mut Entry, float: Float, context: &PlanContext) {
    if entry.data.spec.float() != Some(float) {
        let output = Output { name: name.into(), float, diagnostics: context.diagnostics.clone() };
        entry.data = output.cast(&entry.data);
        entry.kind = TensorType::of_dtype(dtype_of(float)).expect("GGUF has every float type");
    }
}

/// Why the tensor is not cast to `float`, or `None` if it may be.
fn reason_to_keep(gguf: &Gguf, name: &str, entry: &Entry, float: Float) -> Option<&'static str> {
    if entry.is_in_blocks() {
        return Some("quantised");
    }
    if entry.data.spec.float().is_none() {
        return Some(NO_FLOAT);
    }
    // A GGUF does not say which tensors its loader needs as they are. For llama.cpp, no mix takes any of those.
    let shape = entry.shape();
    let is_delicate = match denoiser_of(gguf) {
        Some(denoiser) => denoiser.needs_plain(name, &shape),
        None => entry.sources.is_empty() && reason_to_skip(gguf, name, &shape).is_some(),
    };
    (entry.keeps_type || (is_delicate && float != Float::F32)).then_some(NEEDED_AS_IT_IS)
}

/// `None` if the source's own file type is still true, since the blocks of its mix remain.
fn file_type(gguf: &Gguf) -> Option<u32> {
    let entries = || gguf.tensors.values();
    if gguf.keys.contains_key(FILE_TYPE) && entries().any(Entry::is_in_blocks) {
        return None;
    }
    let fp4 = FP4_FILE_TYPES.into_iter().find(|(kind, _)| entries().any(|entry| entry.kind == *kind));
    let values = |(kind, _): &(TensorType, u32)| -> u128 {
        let matrices = entries().filter(|entry| entry.kind == *kind && entry.shape().len() > 1);
        matrices.map(|entry| u128::from(entry.data.spec.values())).sum()
    };
    let (_, file_type) = fp4.or_else(|| FLOAT_FILE_TYPES.into_iter().rev().max_by_key(values))?;
    Some(file_type)
}
