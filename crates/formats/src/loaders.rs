//! Which loaders open a model's quantised weights.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::{names, some_of};

use crate::conventions::{comfy, compressed_tensors, deepseek, fine_grained, foreign, modelopt, quanto};
use crate::model::Model;
use crate::roles::{self, Role};
use crate::weight::{Quantized, Weight};

const NOT_TRANSFORMERS: &str = "vLLM reads this layout, but has not been run on it; not transformers";

/// What loaders make of a model's weights.
pub enum Support {
    /// No weight is quantised.
    Plain,
    Loaders {
        loaders: String,
        /// Whether the loaders learn the format from config.json.
        needs_config: bool,
        warning: Option<String>,
    },
    /// Only ckptforge opens the model, for this reason.
    Nobody(String),
}

impl Model {
    /// The names of the layouts that the weights have.
    pub fn layout_names(&self) -> BTreeSet<&'static str> {
        self.weights.values().filter_map(Weight::layout_name).collect()
    }

    pub fn support(&self) -> Support {
        let layouts = self.layout_names();
        let as_source = || Support::Loaders {
            loaders: foreign::SOURCE_LOADERS.into(),
            needs_config: false,
            warning: None,
        };
        if self.weights.values().any(|weight| matches!(weight, Weight::Opaque(_))) {
            return as_source();
        }
        let Some((_, first)) = self.quantized().next() else {
            return if self.unknown_declarations().is_empty() { Support::Plain } else { as_source() };
        };
        let has_nf3 = layouts.contains(modelopt::NF3.name);
        if has_nf3 && !self.has_block() {
            return Support::Nobody("NF3 is served only inside a hybrid; see `ckptforge hybrid`".into());
        }
        // A block may describe a mix, unless some of that mix needs a map besides.
        let conventions: BTreeSet<&str> =
            self.quantized().map(|(_, weight)| weight.layout.convention).collect();
        let is_described = self.has_block() && !conventions.contains(quanto::NAME);
        let could_be_described = || self.next_block(&self.declarations.described).is_some();
        if conventions.len() > 1 && !is_described && !could_be_described() {
            return Support::Nobody(format!(
                "no loader reads a mix of {}",
                Vec::from_iter(layouts).join(", ")
            ));
        }

        let needs_no_config = [quanto::NAME, comfy::NAME, foreign::FP8_TENSOR.convention];
        let needs_config = conventions.iter().any(|convention| !needs_no_config.contains(convention));
        let objection = self.quantized().find_map(|(name, weight)| transformers_objection(name, weight));
        let (loaders, warning) = match objection {
            _ if has_nf3 => (modelopt::NF3.loaders.into(), None),
            _ if conventions.contains(modelopt::NAME) => (modelopt::NVFP4.loaders.into(), None),
            Some(objection) => {
                (format!("{NOT_TRANSFORMERS}, which {objection}"), Some(format!("transformers {objection}")))
            }
            None => (first.layout.loaders.into(), None),
        };
        Support::Loaders { loaders, needs_config, warning }
    }

    /// Why no loader takes the choice of quantised modules, if none does.
    pub fn selection_objection(&self) -> Option<String> {
        let matrices = self.quantized().filter(|(_, weight)| weight.shape.len() == 2);
        let modules = matrices.map(|(name, _)| names::module_of(name));
        let suspects = names::fold(
            modules
                .filter(|module| [Role::Embedding, Role::Conv1d].contains(&Role::of(module, &self.config))),
        );
        if suspects.is_empty() {
            return None;
        }
        Some(format!(
            "loaders quantise only Linear layers, and by their names these are not: {}",
            some_of(&suspects)
        ))
    }

    /// The modules that a server fuses with one in another format, folded. It makes one matrix, with
    /// one format, of q, k and v, and of gate and up.
    pub fn split_siblings(&self) -> Vec<String> {
        let format =
            |weight: &Quantized| (weight.layout.name, weight.scheme.element, weight.codes().spec.dtype);
        let formats: BTreeMap<&str, _> = (self.weights.iter())
            .filter_map(|(name, weight)| {
                Some((names::module_of_weight(name)?, weight.quantized().map(format)))
            })
            .collect();
        let differs = |module: &&str| {
            let siblings = roles::siblings(module);
            siblings
                .iter()
                .any(|sibling| formats.get(sibling.as_str()).is_some_and(|other| *other != formats[module]))
        };
        names::fold(formats.keys().copied().filter(differs))
    }
}

/// What transformers 5.21 gets wrong about a layout that it otherwise reads.
fn transformers_objection(name: &str, weight: &Quantized) -> Option<&'static str> {
    let is_ragged = weight.scheme.granularity.block().is_some_and(|block| {
        weight
            .shape
            .iter()
            .rev()
            .zip(block.iter().rev())
            .any(|(size, block)| size > block && size % block != 0)
    });
    let is_stack = weight.shape.len() > 2;
    let is_expert = name.split('.').any(|segment| segment == "experts");
    match weight.layout.convention {
        fine_grained::NAME | deepseek::NAME if is_stack => {
            Some("drops the scales of stacked experts when it dequantises at load, as it does on a CPU")
        }
        fine_grained::NAME | deepseek::NAME if is_ragged => {
            Some("misreads or rejects blocks that are cut short at a matrix's edge")
        }
        compressed_tensors::NAME
            if is_stack || (is_expert && *weight.layout != compressed_tensors::FP8_CHANNEL) =>
        {
            Some("reads routed experts only one by one, as fp8-channel or as fp8-block in its default layout")
        }
        compressed_tensors::NAME if is_ragged => {
            Some("cannot run blocks that are cut short at a matrix's edge")
        }
        _ => None,
    }
}
