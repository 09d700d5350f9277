//! The components of an all-in-one file, from `mappings/diffusion/components.toml`.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use serde::Deserialize;

use crate::component::Component;
use crate::model::Model;

/// The word that `--component` takes for the denoiser, whatever a source calls it.
pub const DENOISER: &str = "denoiser";

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Table {
    denoisers: Vec<String>,
    all_in_one: Vec<Place>,
}

/// Where an all-in-one file keeps a component.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Place {
    prefix: String,
    /// Without a name, the segment after `prefix` names the component, as in `text_encoders.t5xxl.`.
    name: Option<String>,
    /// The module beneath the prefix that holds the model, if it is wrapped.
    #[serde(default)]
    within: String,
}

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../../mappings/diffusion/components.toml"))
        .expect("a valid built-in table")
});

/// Whether a component of this name, in a pipeline or in an all-in-one file, is a denoiser.
pub fn is_denoiser(name: &str) -> bool {
    TABLE.denoisers.iter().any(|known| known == name)
}

impl Model {
    /// The components of an all-in-one file. Any other model has none.
    pub fn components(&self) -> Vec<Component> {
        let components = self.prefixed_components();
        let has_denoiser = components.iter().any(|component| is_denoiser(&component.name));
        if has_denoiser && components.len() > 1 { components } else { Vec::new() }
    }

    /// Every component whose prefix the model has, though it be the only one.
    pub(crate) fn prefixed_components(&self) -> Vec<Component> {
        let mut components = Vec::new();
        for place in &TABLE.all_in_one {
            let mut found = BTreeSet::new();
            for name in self.names_under(&place.prefix) {
                if let Some(own) = &place.name {
                    found.insert((own.as_str(), place.prefix.as_str()));
                    break;
                }
                if let Some((own, _)) = name[place.prefix.len()..].split_once('.') {
                    found.insert((own, &name[..place.prefix.len() + own.len() + 1]));
                }
            }
            for (name, prefix) in found.into_iter().take(MOST_COMPONENTS) {
                let wrapped = format!("{prefix}{}", place.within);
                let is_wrapped = self.names_under(&wrapped).next().is_some();
                let root = if is_wrapped { wrapped } else { prefix.into() };
                components.push(Component { name: name.into(), prefix: prefix.into(), root });
            }
        }
        components
    }

    /// Whether `--component` leaves the weight `name` as it is.
    pub fn is_in_other_component(&self, name: &str) -> bool {
        !self.chosen.is_empty() && !self.chosen.iter().any(|component| name.starts_with(&component.prefix))
    }

    fn names_under<'a>(&'a self, prefix: &str) -> impl Iterator<Item = &'a String> {
        let from = self.weights.range(prefix.to_owned()..).map(|(name, _)| name);
        from.take_while(move |name| name.starts_with(prefix))
    }
}

/// Each weight is tried against every component, so their number under one prefix is bounded. Releases have four at most.
const MOST_COMPONENTS: usize = 16;
