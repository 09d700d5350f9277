//! A GGUF's denoiser as a checkpoint, under the names that the GGUF has.

use ckptforge_engine::{Checkpoint, Config, PlanContext, Result, clipped};

use super::error::DenoiserError;
use super::header;
use super::reshape::{SHAPE_KEY, restore};
use crate::model::Gguf;

/// Gives the tensors in their own shapes. Every tensor of `gguf` is plain. `config` is the user's, if any.
pub fn import(gguf: &Gguf, config: Option<Config>, context: &mut PlanContext) -> Result<Checkpoint> {
    let mut checkpoint = Checkpoint {
        tensors: gguf.tensors.iter().map(|(name, entry)| (name.clone(), entry.data.clone())).collect(),
        metadata: header::import(&gguf.keys),
        config: config.unwrap_or_default(),
        ..Checkpoint::default()
    };
    for (key, recorded) in &gguf.keys {
        let Some(name) = key.strip_prefix(SHAPE_KEY) else { continue };
        let restored = checkpoint.tensors.get(name).and_then(|tensor| restore(name, tensor, recorded));
        let restored = restored.ok_or_else(|| DenoiserError::WrongShape(clipped(key)))?;
        checkpoint.tensors.insert(name.into(), restored);
        context.changed("given their own shapes again", name);
    }
    Ok(checkpoint)
}
