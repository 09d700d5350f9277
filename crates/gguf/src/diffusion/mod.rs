//! Denoisers as ComfyUI-GGUF reads them.

use ckptforge_engine::{Checkpoint, Config, PlanContext, Result};
use ckptforge_formats::Model;

use crate::model::Gguf;

/// Whether `model` is a denoiser or holds one, so that it is for [`export`] to convert or to refuse.
pub fn is_denoiser(_model: &Model) -> bool {
    false
}

/// Whether this `general.architecture` is a denoiser's.
pub fn is_architecture(_name: &str) -> bool {
    false
}

/// Gives all keys but the file's type, and every tensor, in floats.
pub fn export(_model: Model, _context: &mut PlanContext) -> Result<Gguf> {
    todo!()
}

/// Gives the tensors in their own shapes. Every tensor of `gguf` is plain. `config` is the user's, if any.
pub fn import(_gguf: &Gguf, _config: Option<Config>, _context: &mut PlanContext) -> Result<Checkpoint> {
    todo!()
}
