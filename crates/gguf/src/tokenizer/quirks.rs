//! The table `mappings/gguf/tokenizers.toml`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Quirks {
    control: String,
    pub llamas: Vec<String>,
    pub defaults: Vec<Defaults>,
}

/// Keys, without their prefix, for a Llama with `size` tokens.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Defaults {
    pub size: usize,
    pub flags: BTreeMap<String, bool>,
    pub ids: BTreeMap<String, u32>,
}

pub static QUIRKS: LazyLock<Quirks> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../../mappings/gguf/tokenizers.toml")).expect("a valid built-in table")
});

/// Whether an added token is a control token by its shape alone, as `<|end|>` is.
pub fn looks_like_control(token: &str) -> bool {
    static CONTROL: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(&QUIRKS.control).expect("a valid built-in regex"));
    CONTROL.is_match(token)
}
