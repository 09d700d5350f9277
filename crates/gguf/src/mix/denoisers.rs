//! The table of `mappings/gguf/diffusion.toml`.

use std::sync::LazyLock;

use indexmap::IndexMap;
use serde::Deserialize;

use super::names::Names;
use super::rule::{Role, Rule};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Denoisers {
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
    pub(super) never: Names,
    #[serde(default)]
    f32: Names,
}

pub(crate) static DENOISERS: LazyLock<Denoisers> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../../mappings/gguf/diffusion.toml")).expect("a valid built-in table")
});

impl Denoiser {
    /// Whether ComfyUI-GGUF's converter writes this tensor in F32.
    pub fn wants_f32(&self, name: &str, shape: &[usize]) -> bool {
        !(2..=4).contains(&shape.len())
            || shape.iter().product::<usize>() <= DENOISERS.small
            || self.f32.has(name)
    }
}
