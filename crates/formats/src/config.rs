//! What a model's config says, apart from its quantisation.

use ckptforge_engine::{Checkpoint, Config, Dtype};
use serde_json::{Map, Value};

use crate::{block, df11, homes};

/// The key of transformers 5, and that of earlier versions.
const DTYPE_KEYS: [&str; 2] = ["dtype", "torch_dtype"];

/// The names that configs have for each type, the usual one first.
const DTYPE_NAMES: [(Dtype, &[&str]); 3] = [
    (Dtype::BF16, &["bfloat16", "bf16"]),
    (Dtype::F16, &["float16", "f16", "fp16"]),
    (Dtype::F32, &["float32", "f32", "fp32"]),
];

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

/// Whether a key of a config says how the weights are stored, and not what the model is.
pub fn is_storage_key(key: &str) -> bool {
    DTYPE_KEYS.contains(&key) || [block::KEY, block::EXPERT_KEY].contains(&key)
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

pub fn dtype_name(dtype: Dtype) -> Option<&'static str> {
    DTYPE_NAMES.iter().find(|(known, _)| *known == dtype).map(|(_, names)| names[0])
}

/// The type in which a loader builds the model.
pub fn stated_dtype(config: &Config) -> Option<Dtype> {
    let named =
        |name: &str| DTYPE_NAMES.iter().find(|(_, names)| names.contains(&name)).map(|(dtype, _)| *dtype);
    DTYPE_KEYS.iter().find_map(|key| named(stated(config, key)?.as_str()?))
}

/// Sets the dtype in a model's config, and in those of its parts that state one.
pub fn set_dtype(config: &mut Config, dtype: Dtype) {
    fn replace(config: &mut Map<String, Value>, name: &str) {
        for (key, value) in config {
            match value {
                Value::Object(part) if is_part_key(key) => replace(part, name),
                _ if DTYPE_KEYS.contains(&key.as_str()) => *value = name.into(),
                _ => {}
            }
        }
    }
    let Some(name) = dtype_name(dtype) else { return };
    replace(&mut config.values, name);
    if config.get("model_type").is_some() && !DTYPE_KEYS.iter().any(|key| config.values.contains_key(*key)) {
        config.values.insert(DTYPE_KEYS[0].into(), name.into());
    }
}
