//! What trainers put around a model's own names, from `mappings/training.toml`, which describes each key.

use std::sync::LazyLock;

use serde::Deserialize;

pub(crate) static TRAINING: LazyLock<Training> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../mappings/training.toml")).expect("a valid built-in table")
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Training {
    pub wrappers: Vec<String>,
    pub model_keys: ModelKeys,
    pub state: State,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ModelKeys {
    pub saved: Vec<String>,
    pub distributed: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct State {
    words: Vec<String>,
    keys: Vec<String>,
}

impl State {
    /// Whether the dictionary under `key` holds training state.
    pub fn is_under(&self, key: &String) -> bool {
        self.keys.contains(key) || key.split('_').any(|word| self.words.iter().any(|known| known == word))
    }
}

/// Whether training added this segment to a tensor's name, as `torch.compile` adds `_orig_mod`.
pub fn is_training_wrapper(segment: &str) -> bool {
    TRAINING.wrappers.iter().any(|wrapper| wrapper == segment)
}
