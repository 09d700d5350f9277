//! How adapters name their tensors, from `mappings/adapters.toml`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use ckptforge_store::is_training_wrapper;
use serde::Deserialize;

pub(crate) static SPELLINGS: LazyLock<Spellings> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../mappings/adapters.toml")).expect("a valid built-in table")
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Spellings {
    pub peft_prefix: String,
    wrappers: Vec<String>,
    pub weight_endings: Vec<String>,
    pub respellings: Vec<(String, String)>,
    endings: BTreeMap<Role, Vec<String>>,
    other_kinds: BTreeMap<String, Vec<String>>,
    #[serde(rename = "component")]
    pub components: Vec<Component>,
    pub peft: PeftKeys,
}

/// What a tensor is to its module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Role {
    /// `[rank, inputs]`, which PEFT calls A.
    Down,
    /// `[outputs, rank]`, which PEFT calls B.
    Up,
    EmbeddingDown,
    EmbeddingUp,
    /// A convolution's kernel, `[rank, rank, height, width]`, between a down and an up of size 1x1.
    Mid,
    UpBias,
    Alpha,
    /// PEFT's DoRA magnitude.
    Magnitude,
    /// kohya's DoRA magnitude.
    DoraScale,
    Difference,
    BiasDifference,
    Replacement,
}

/// A component of a diffusion model, such as its denoiser.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Component {
    pub folder: String,
    adapter: Vec<String>,
    underscored: Vec<String>,
    pub file: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct PeftKeys {
    pub ignored: Vec<String>,
    pub unset: Vec<String>,
    pub initializations: Vec<String>,
}

/// A module or a parameter, as an adapter names it.
#[derive(Clone)]
pub(crate) struct Address {
    /// The name without PEFT's prefix and wrappers.
    pub whole: String,
    /// The length of the component's prefix in `whole`.
    prefix: usize,
    /// An index into [`Spellings::components`].
    pub component: usize,
    pub is_underscored: bool,
}

impl Address {
    /// The name of its component in a pipeline.
    pub fn folder(&self) -> &'static str {
        &SPELLINGS.components[self.component].folder
    }

    pub fn within_component(&self) -> &str {
        &self.whole[self.prefix..]
    }
}

impl Spellings {
    /// The module of the tensor `name`, and what the tensor is to it.
    pub fn split<'a>(&self, name: &'a str) -> Option<(&'a str, Role)> {
        self.endings.iter().find_map(|(role, endings)| {
            Some((endings.iter().find_map(|ending| name.strip_suffix(ending))?, *role))
        })
    }

    /// The kind of adapter that the tensor `name` belongs to, if that is known to be no LoRA.
    pub fn other_kind(&self, name: &str) -> Option<&str> {
        let is_in_name = |segment: &String| name.split('.').any(|own| own == segment);
        self.other_kinds.iter().find(|(_, segments)| segments.iter().any(is_in_name)).map(|(kind, _)| &**kind)
    }

    pub fn address(&self, name: &str) -> Address {
        let is_wrapper =
            |segment: &str| is_training_wrapper(segment) || self.wrappers.iter().any(|own| own == segment);
        let segments = name.split('.').filter(|segment| !is_wrapper(segment));
        let unwrapped = segments.collect::<Vec<_>>().join(".");
        let whole = unwrapped.strip_prefix(&self.peft_prefix).unwrap_or(&unwrapped).to_owned();
        for (component, spelling) in self.components.iter().enumerate() {
            for (prefixes, is_underscored) in [(&spelling.adapter, false), (&spelling.underscored, true)] {
                if let Some(prefix) = prefixes.iter().find(|prefix| whole.starts_with(*prefix)) {
                    return Address { whole, prefix: prefix.len(), component, is_underscored };
                }
            }
        }
        Address { whole, prefix: 0, component: 0, is_underscored: false }
    }
}

#[cfg(test)]
mod tests {
    use ckptforge_engine::{Dtype, Spec, Tensor};
    use ckptforge_formats::{Model, Weight};

    use super::*;

    #[test]
    fn each_prefix_in_a_file_lies_in_a_component_that_can_be_chosen() {
        for prefix in SPELLINGS.components.iter().flat_map(|component| &component.file) {
            let mut model = Model::default();
            for own in [prefix, "model.diffusion_model.", "vae."] {
                let tensor = Tensor::inline(Spec::new(Dtype::U8, [1]), vec![0]);
                model.weights.insert(format!("{own}weight"), Weight::Plain(tensor));
            }
            assert!(
                model.components().iter().any(|component| prefix.starts_with(&component.prefix)),
                "{prefix}"
            );
        }
    }
}
