//! Tells an adapter from a model, for the stages that would ruin one.

use ckptforge_engine::{Error, Result, names};
use ckptforge_formats::{Model, config};

use crate::error::MergeError;
use crate::peft::CONFIG_FILE;
use crate::spellings::{Role, SPELLINGS};

/// Fails if `model` is an adapter. `stage` is the kind of stage that was asked for.
///
/// Some models have low-rank matrices of their own, under an adapter's names. They also have full matrices in their
/// numbered blocks, or a model's config.
pub fn refuse_adapter(model: &Model, stage: &'static str) -> Result<()> {
    let has_settings =
        model.side_files.contains_key(CONFIG_FILE) && !config::describes_a_model(&model.config);
    let is_factor = |name: &String| {
        matches!(SPELLINGS.split(name), Some((_, Role::Down | Role::EmbeddingDown | Role::Difference)))
            || SPELLINGS.other_kind(name).is_some()
    };
    let has_blocks = || {
        model.weights.iter().any(|(name, weight)| {
            let is_in_adapter = SPELLINGS.split(name).is_some() || SPELLINGS.other_kind(name).is_some();
            weight.shape().len() > 1 && names::is_numbered(name) && !is_in_adapter
        })
    };
    if has_settings || (!has_blocks() && model.weights.keys().any(is_factor)) {
        return Err(Error::rejected(MergeError::AdapterAsSource(stage)));
    }
    Ok(())
}
