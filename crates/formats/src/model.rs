//! A checkpoint as weights. This is what stages work on.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use ckptforge_engine::{
    Config, Dtype, Metadata, Naming, Result, SideFile, Tensor, check_tensor_count, names,
};
use serde_json::Value;

use crate::block::Block;
use crate::component::Component;
use crate::embedded_config;
use crate::loaders::Loader;
use crate::scheme::Scheme;
use crate::weight::{Quantized, Weight};

#[derive(Clone, Default)]
pub struct Model {
    /// By the names that they have unquantised.
    pub weights: BTreeMap<String, Weight>,
    /// The config without its quantisation blocks.
    pub config: Config,
    pub side_files: BTreeMap<String, SideFile>,
    pub metadata: Metadata,
    pub naming: Naming,
    /// The loader in which the result must open, if the user named one.
    pub loader: Option<Loader>,
    /// The components of an all-in-one file that the user has named. Stages leave the others as they are.
    pub chosen: Vec<Component>,
    /// Whether its quantised weights were decoded as it was opened, as a GGUF's are.
    pub is_decoded: bool,
    pub(crate) declarations: Declarations,
}

/// What a model says about its own quantisation.
#[derive(Clone, Default)]
pub(crate) struct Declarations {
    /// The blocks as they were in the source.
    pub found: Vec<Block>,
    /// The blocks as they are to be written. Loaders prefer the first.
    pub blocks: Vec<Block>,
    /// What conventions record module by module, such as a quanto map, under a key of their choice.
    /// A table follows its modules through a rename.
    pub tables: BTreeMap<&'static str, ModuleTable>,
    /// The weights that `blocks` and `tables` describe.
    pub described: Census,
    /// The weights as they were in the source.
    pub lifted: Census,
    /// Whether ckptforge wrote the source. It may have kept a block that describes only some weights.
    pub is_own_output: bool,
}

pub(crate) type ModuleTable = BTreeMap<String, Value>;

/// Enough about a model's weights to tell whether, and how, a stage has changed their storage.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Census {
    digest: u64,
    pub formats: BTreeSet<Format>,
    /// How many weights are quantised or opaque.
    pub quantized: usize,
}

/// What a block must say of a quantised weight.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Format {
    pub layout: &'static str,
    pub convention: &'static str,
    pub scheme: Scheme,
    pub codes: Dtype,
    pub scales: Dtype,
    pub is_calibrated: bool,
}

impl Format {
    pub fn of(weight: &Quantized) -> Format {
        Format {
            layout: weight.layout.name,
            convention: weight.layout.convention,
            scheme: weight.scheme,
            codes: weight.codes().spec.dtype,
            scales: weight.scales().spec.dtype,
            is_calibrated: weight.is_calibrated(),
        }
    }
}

impl Model {
    pub fn plain(&self) -> impl Iterator<Item = (&String, &Tensor)> {
        self.weights.iter().filter_map(|(name, weight)| Some((name, weight.plain()?)))
    }

    pub fn quantized(&self) -> impl Iterator<Item = (&String, &Quantized)> {
        self.weights.iter().filter_map(|(name, weight)| Some((name, weight.quantized()?)))
    }

    pub(crate) fn quantized_mut(&mut self) -> impl Iterator<Item = (&String, &mut Quantized)> {
        self.weights.iter_mut().filter_map(|(name, weight)| match weight {
            Weight::Quantized(weight) => Some((name, weight)),
            _ => None,
        })
    }

    /// The weight `name`, if it is plain.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.weights.get(name)?.plain()
    }

    /// Every weight's shape, as [`Weight::shape`] gives it.
    pub fn shapes(&self) -> BTreeMap<String, Vec<usize>> {
        self.weights.iter().map(|(name, weight)| (name.clone(), weight.shape().to_vec())).collect()
    }

    /// Every module whose weight is a matrix.
    pub fn matrices(&self) -> Vec<&str> {
        let matrices = self.weights.iter().filter(|(_, weight)| weight.shape().len() == 2);
        matrices.filter_map(|(name, _)| names::module_of_weight(name)).collect()
    }

    /// The names of the layouts that the weights have.
    pub fn layout_names(&self) -> BTreeSet<&'static str> {
        self.weights.values().filter_map(Weight::layout_name).collect()
    }

    /// The FP8 tensors that have no scale.
    pub fn unscaled(&self) -> Vec<&String> {
        let is_unscaled =
            |(name, tensor): &(&String, &Tensor)| tensor.spec.is_fp8() && !name.ends_with("_scale");
        self.plain().filter(is_unscaled).map(|(name, _)| name).collect()
    }

    /// The weight matrices of 8-bit integers that have no scale.
    pub fn bare_codes(&self) -> Vec<&String> {
        let is_bare = |(name, tensor): &(&String, &Tensor)| {
            let spec = &tensor.spec;
            name.ends_with(".weight") && spec.dtype.bitsize() == 8 && spec.shape.len() > 1 && !spec.is_fp8()
        };
        self.plain().filter(is_bare).map(|(name, _)| name).collect()
    }

    /// Whether a config block, anywhere, says that the model is quantised.
    pub fn has_block(&self) -> bool {
        !self.declarations.blocks.is_empty()
    }

    /// Gives a folder's weights files the name that the model's loader looks for, if it looks for one.
    pub fn name_files_for_loader(&mut self) {
        let takes = self.loader.and_then(|loader| loader.profile().diffusion.as_ref());
        if let Some(file) = takes.and_then(|takes| takes.file.as_ref()) {
            self.naming = Naming::with_base(file, &self.naming);
        }
    }

    /// Whether the header of the model's file has its config, or will have.
    pub fn embeds_config(&self) -> bool {
        let takes = self.loader.and_then(|loader| loader.profile().diffusion.as_ref());
        self.metadata.contains_key(embedded_config::KEY) || takes.is_some_and(|takes| takes.embeds_config)
    }

    /// Whether another tool quantised the source, and so has chosen which weights stay plain. That no longer holds once
    /// a stage has decoded some.
    pub fn was_quantized_elsewhere(&self) -> bool {
        let lifted = self.declarations.lifted.quantized;
        let quantized = self.weights.values().filter_map(Weight::layout_name);
        lifted > 0 && !self.declarations.is_own_output && quantized.count() >= lifted
    }

    /// Stores weights in another form, and forgets what was recorded about the old one.
    pub fn replace(&mut self, weights: Vec<(String, Weight)>) {
        self.replace_each(weights);
    }

    /// As [`Model::replace`], for weights that are made one by one. They are never all held beside the old ones.
    pub fn replace_each(&mut self, weights: impl IntoIterator<Item = (impl AsRef<str>, Weight)>) {
        let mut added = Vec::new();
        for (name, weight) in weights {
            let name = name.as_ref();
            for table in self.declarations.tables.values_mut() {
                table.remove(names::module_of(name));
            }
            match self.weights.get_mut(name) {
                Some(old) => *old = weight,
                None => added.push((name.to_owned(), weight)),
            }
        }
        // A map that is built at once has full nodes. Filled one by one, it takes nearly twice the memory.
        self.weights.append(&mut added.into_iter().collect());
    }

    /// The bytes of all tensors.
    pub fn bytes(&self) -> u64 {
        self.weights.values().map(Weight::bytes).sum()
    }

    /// Fails if a stage has made what ckptforge would refuse to read.
    pub(crate) fn check_limits(&self) -> Result<()> {
        let mut count = 0;
        for (name, weight) in &self.weights {
            let tensors = weight.tensors();
            count += tensors.len();
            // The names of a weight's other tensors are checked when the model is lowered.
            tensors[0].check_limits(name)?;
        }
        check_tensor_count(count)
    }

    pub(crate) fn census(&self) -> Census {
        let mut hasher = DefaultHasher::new();
        let mut census = Census::default();
        let mut previous = None;
        for (name, weight) in &self.weights {
            let layout = weight.layout_name();
            (name, layout, weight.shape().len()).hash(&mut hasher);
            census.quantized += usize::from(layout.is_some());
            let format = weight.quantized().map(Format::of);
            if format != previous {
                census.formats.extend(format);
                previous = format;
            }
        }
        Census { digest: hasher.finish(), ..census }
    }
}
