//! Language models between Hugging Face's names and config, and llama.cpp's names and keys.

use ckptforge_engine::{Checkpoint, Config, PlanContext, Result};
use ckptforge_formats::Model;

use crate::model::Gguf;
use crate::tokenizer::Vocabulary;

/// Gives `general.architecture`, the keys under the architecture's name, and every tensor. Matrices keep their float
/// type, FP4 is repacked, and other quantised weights are decoded.
pub fn export(_model: Model, _context: &mut PlanContext) -> Result<(Gguf, Vocabulary)> {
    todo!()
}

/// Gives the tensors and config for transformers. Every tensor of `gguf` is plain. `config` is the user's, if any.
pub fn import(_gguf: &Gguf, _config: Option<Config>, _context: &mut PlanContext) -> Result<Checkpoint> {
    todo!()
}
