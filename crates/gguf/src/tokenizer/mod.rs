//! A tokenizer's files as the keys under `tokenizer.`, and back.

use std::collections::BTreeMap;

use ckptforge_engine::{Config, PlanContext, Result, SideFile};
use ckptforge_store::gguf::Keys;

/// What a model's family says of its tokenizer.
#[derive(Clone, Default)]
pub struct Vocabulary {
    /// The rows of the embedding. A tokenizer with fewer tokens is padded to this.
    pub size: usize,
    /// Keys that the family sets, whatever the tokenizer's files say.
    pub overrides: Keys,
}

/// `pre_tokenizer` is the user's `--pre-tokenizer`.
pub fn export(
    _files: &BTreeMap<String, SideFile>,
    _config: &Config,
    _vocabulary: &Vocabulary,
    _pre_tokenizer: Option<&str>,
    _context: &mut PlanContext,
) -> Result<Keys> {
    Ok(Keys::new())
}

/// The files from which transformers builds the same tokenizer. Adds the special tokens' ids to `config` if it lacks them.
pub fn import(
    _keys: &Keys,
    _config: &mut Config,
    _context: &mut PlanContext,
) -> Result<BTreeMap<String, SideFile>> {
    Ok(BTreeMap::new())
}
