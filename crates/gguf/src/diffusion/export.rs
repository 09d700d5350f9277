//! A denoiser as a GGUF of floats.

use ckptforge_codec::Float;
use ckptforge_engine::{PlanContext, Result, names};
use ckptforge_formats::Model;
use ckptforge_quant::as_floats;

use super::error::DenoiserError;
use super::native::{Found, make_native};
use super::{header, reshape};
use crate::mix::cast_entry;
use crate::model::{ARCHITECTURE, Entry, Gguf};

/// Gives all keys but the file's type, and every tensor, in floats.
pub fn export(mut model: Model, context: &mut PlanContext) -> Result<Gguf> {
    let (Found { architecture, denoiser, .. }, mut sources) = make_native(&mut model, context)?;
    let mut gguf = Gguf::default();
    gguf.keys.insert(ARCHITECTURE.into(), architecture.into());
    header::export(&model.metadata, &mut gguf.keys, context);

    let mut unloadable = Vec::new();
    for (name, weight) in &model.weights {
        if denoiser.dropped.has(name) {
            context.changed("dropped, since only training uses them", name);
            continue;
        }
        let shape = weight.shape();
        let values = weight.plain().filter(|_| !shape.is_empty());
        let Some(mut entry) = values.and_then(|tensor| Entry::plain(as_floats(name, tensor)?)) else {
            unloadable.push(name);
            continue;
        };
        entry.sources = sources.remove(name).unwrap_or_default();
        // ComfyUI-GGUF's converter leaves F16 as it is, except above the four dimensions of llama.cpp.
        let stays_f16 = entry.data.spec.float() == Some(Float::F16) && shape.len() <= 4;
        if denoiser.needs_plain(name, shape) && !stays_f16 {
            cast_entry(name, &mut entry, Float::F32, context);
            entry.keeps_type = true;
        }
        if denoiser.reshaped {
            entry.data = reshape::cut_into_rows(name, entry.data, &mut gguf.keys)?;
        }
        gguf.tensors.insert(name.clone(), entry);
    }
    if unloadable.is_empty() {
        Ok(gguf)
    } else {
        Err(DenoiserError::Unloadable(names::fold(unloadable)).into())
    }
}
