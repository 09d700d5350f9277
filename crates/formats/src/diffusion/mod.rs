//! What is known of diffusion models, by the facts in `mappings/diffusion`.

mod components;
mod family;

use ckptforge_engine::Config;

pub use self::components::{DENOISER, is_denoiser};
pub(crate) use self::family::{Family, is_in_numbered_block};
use crate::model::Model;

/// The key under which diffusers' configs name their class.
pub const CLASS_KEY: &str = "_class_name";

/// The class that a config of diffusers' kind names.
pub fn class_name(config: &Config) -> Option<&str> {
    config.get(CLASS_KEY)?.as_str()
}

/// One model in a checkpoint.
pub(crate) struct Member {
    /// What stands before its own names.
    pub root: String,
    pub family: Option<&'static Family>,
    pub is_denoiser: bool,
}

/// The diffusion models and text encoders in one checkpoint. For a language model there are none.
pub struct Diffusion {
    members: Vec<Member>,
}

impl Diffusion {
    pub fn of(model: &Model) -> Diffusion {
        let member = |root: String, is_named_denoiser: bool| {
            let family = Family::at(&root, model);
            Member { family, is_denoiser: family.map_or(is_named_denoiser, Family::is_denoiser), root }
        };
        let components = model.prefixed_components().into_iter();
        let mut members: Vec<Member> =
            components.map(|component| member(component.root, is_denoiser(&component.name))).collect();
        members.push(member(String::new(), class_name(&model.config).is_some()));
        members.retain(|member| member.is_denoiser || member.family.is_some());
        Diffusion { members }
    }

    pub fn has_denoiser(&self) -> bool {
        self.denoiser().is_some()
    }

    /// Whether the denoiser is of a known family.
    pub fn has_facts(&self) -> bool {
        self.denoiser().is_some_and(|member| member.family.is_some())
    }

    /// The name of the denoiser's family, if it is known.
    pub fn family_name(&self) -> Option<&'static str> {
        Some(&self.denoiser()?.family?.name)
    }

    pub(crate) fn denoiser(&self) -> Option<&Member> {
        self.members.iter().find(|member| member.is_denoiser)
    }

    /// The denoiser, or else the text encoder of a file that has only that.
    pub(crate) fn main(&self) -> Option<&Member> {
        self.denoiser().or(self.members.first())
    }

    pub(crate) fn member_of(&self, weight: &str) -> Option<&Member> {
        self.members.iter().find(|member| weight.starts_with(&member.root))
    }

    pub(crate) fn family_of(&self, weight: &str) -> Option<&'static Family> {
        self.member_of(weight)?.family
    }

    /// Whether the matrix `weight` is known to belong to no Linear.
    pub fn is_bare(&self, weight: &str) -> bool {
        self.family_of(weight).is_some_and(|family| family.bare.iter().any(|part| weight.contains(part)))
    }

    /// Whether `weight` is a denoiser's and lies outside its numbered blocks, where embedders and bare parameters are.
    /// With `is_for_denoisers`, a weight of no known model is taken for a denoiser's.
    pub fn is_outside_blocks(&self, weight: &str, is_for_denoisers: bool) -> bool {
        match self.member_of(weight) {
            Some(Member { family: Some(family), root, .. }) => {
                let top = weight[root.len()..].split('.').next().unwrap_or_default();
                family.is_denoiser() && !family.blocks.iter().any(|block| block == top)
            }
            Some(_) => !is_in_numbered_block(weight),
            None => is_for_denoisers && !is_in_numbered_block(weight),
        }
    }
}
