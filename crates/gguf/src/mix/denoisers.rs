//! The table of `mappings/gguf/diffusion.toml`.

use std::sync::LazyLock;

use indexmap::IndexMap;
use serde::Deserialize;

use super::names::Names;
use super::rule::{Role, Rule};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Denoisers {
    pub prefixes: Vec<String>,
    small: usize,
    pub(super) refused: Vec<String>,
    pub(super) roles: IndexMap<Role, Names>,
    pub(super) rules: IndexMap<String, Vec<Rule>>,
    pub architecture: IndexMap<String, Denoiser>,
}

/// One of ComfyUI-GGUF's architectures.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Denoiser {
    #[serde(default)]
    pub families: Vec<String>,
    pub marks: Vec<String>,
    pub(super) never: Names,
    #[serde(default)]
    bare: Names,
    #[serde(default)]
    pub dropped: Names,
    #[serde(default)]
    pub reshaped: bool,
}

pub(crate) static DENOISERS: LazyLock<Denoisers> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../../mappings/gguf/diffusion.toml")).expect("a valid built-in table")
});

impl Denoiser {
    /// Whether the tensor must be F32 or F16. ComfyUI-GGUF decodes other types, BF16 included, only in the weights of
    /// Linear and Conv2d layers. Small tensors would save nothing.
    pub fn needs_plain(&self, name: &str, shape: &[usize]) -> bool {
        let is_decoded = name.ends_with(".weight") && matches!(shape.len(), 2 | 4) && !self.bare.has(name);
        !is_decoded || shape.iter().product::<usize>() <= DENOISERS.small
    }
}
