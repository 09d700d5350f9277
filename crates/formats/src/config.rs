//! What a model's config says, apart from its quantisation.

use ckptforge_engine::{Checkpoint, Config};
use serde_json::Value;

use crate::{block, df11, homes};

/// Whether a key of a config holds the config of one of the model's parts, such as `vision_config`.
pub fn is_part_key(key: &str) -> bool {
    key.ends_with("_config") && key != block::KEY
}

/// The value of `key` for the model, or else for its text part.
pub fn stated<'a>(config: &'a Config, key: &str) -> Option<&'a Value> {
    config.get(key).or_else(|| text_part(config)?.get(key))
}

/// The config of the language model within a model that has other parts too.
pub fn text_part(config: &Config) -> Option<&Value> {
    config.get("text_config")
}

/// Whether `config` says anything about the model besides how it is stored.
pub fn describes_a_model(config: &Config) -> bool {
    config.values.keys().any(|key| ![block::KEY, df11::CONFIG_KEY].contains(&key.as_str()))
}

/// Gives `checkpoint` another config. How the tensors are stored is a fact about the files, so the old
/// config's account of that is kept unless the new one has its own.
pub fn replace(checkpoint: &mut Checkpoint, config: Config) {
    let mut old = std::mem::replace(&mut checkpoint.config, config);
    let new = &mut checkpoint.config.values;
    if let Some(groups) = old.values.shift_remove(df11::CONFIG_KEY) {
        new.entry(df11::CONFIG_KEY).or_insert(groups);
    }
    if let Some(block) = homes::first_in(&old.values).filter(|_| homes::first_in(new).is_none()) {
        new.insert(block::KEY.into(), block.into());
    }
}
