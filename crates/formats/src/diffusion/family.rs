//! The families of `mappings/diffusion/families.toml`.

use std::sync::LazyLock;

use ckptforge_engine::names;
use serde::Deserialize;

use crate::loaders::Names;
use crate::model::Model;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Table {
    block_endings: Vec<String>,
    family: Vec<Family>,
}

/// One family of models, under one set of names.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Family {
    /// What messages and `mappings/loaders/tested/comfyui.toml` call it.
    pub name: String,
    pub names: Names,
    /// Weights that all its models have.
    marks: Vec<String>,
    /// The top-level modules that hold a denoiser's numbered blocks. Releases quantise nothing else.
    #[serde(default)]
    pub blocks: Vec<String>,
    /// Parts of the names of matrices that belong to no Linear, so that no loader applies their scales.
    #[serde(default)]
    pub bare: Vec<String>,
    /// Parts of the names of weights from whose width ComfyUI tells the model's sizes.
    #[serde(default)]
    pub measured: Vec<String>,
    /// Whether ComfyUI converts these names of diffusers' as it loads. Scales do not follow.
    #[serde(default)]
    pub converted: bool,
    /// Whether ComfyUI builds it from layers that take no scales.
    #[serde(default)]
    pub never_scaled: bool,
    /// The `_class_name`s in the configs of the makers' own code, which are no classes of diffusers.
    #[serde(default)]
    pub own_classes: Vec<String>,
}

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../../mappings/diffusion/families.toml"))
        .expect("a valid built-in table")
});

impl Family {
    /// The family of the weights whose names start with `root`.
    pub fn at(root: &str, model: &Model) -> Option<&'static Family> {
        let has = |mark: &String| model.weights.contains_key(&format!("{root}{mark}"));
        TABLE.family.iter().find(|family| family.marks.iter().all(has))
    }

    pub fn is_denoiser(&self) -> bool {
        !self.blocks.is_empty()
    }

    /// Whether a config of this `_class_name` is for the makers' own code.
    pub fn is_own_class(class: &str) -> bool {
        TABLE.family.iter().flat_map(|family| &family.own_classes).any(|own| own == class)
    }
}

/// Whether `weight` lies beneath a numbered block, such as `blocks.3`, by the general rule.
pub(crate) fn is_in_numbered_block(weight: &str) -> bool {
    let segments: Vec<&str> = names::module_of(weight).split('.').collect();
    let is_list = |segment: &str| TABLE.block_endings.iter().any(|ending| segment.ends_with(ending));
    segments.windows(3).any(|run| is_list(run[0]) && names::number(run[1]).is_some())
}
