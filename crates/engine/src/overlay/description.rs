//! What an overlay records: its base, and how the model follows from that.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_store::Dtype;
use ckptforge_store::header::Metadata;
use rayon::prelude::*;
use serde::{Deserialize, Serialize, Serializer};

use super::folder::{BaseMismatch, FILE, OverlayError};
use crate::checkpoint::Checkpoint;
use crate::checksum::Checksum;
use crate::error::{Error, Result};
use crate::execute::Executor;
use crate::names;
use crate::spec::Spec;
use crate::tensor::Tensor;

/// A run of a base tensor's bytes. It is stored as `[tensor, offset, len]`.
#[derive(PartialEq, Deserialize)]
#[serde(from = "(String, u64, u64)")]
pub(super) struct Extent {
    pub tensor: String,
    pub offset: u64,
    pub len: u64,
}

impl From<(String, u64, u64)> for Extent {
    fn from((tensor, offset, len): (String, u64, u64)) -> Extent {
        Extent { tensor, offset, len }
    }
}

impl Serialize for Extent {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.tensor, self.offset, self.len).serialize(serializer)
    }
}

/// What identifies a tensor of the base. It is stored as `[dtype, shape, checksum]`.
#[derive(Deserialize)]
#[serde(from = "(Dtype, Vec<usize>, Checksum)")]
pub(super) struct BaseTensor {
    pub spec: Spec,
    pub checksum: Checksum,
}

impl From<(Dtype, Vec<usize>, Checksum)> for BaseTensor {
    fn from((dtype, shape, checksum): (Dtype, Vec<usize>, Checksum)) -> BaseTensor {
        BaseTensor { spec: Spec::new(dtype, shape), checksum }
    }
}

impl Serialize for BaseTensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.spec.dtype, &self.spec.shape, self.checksum).serialize(serializer)
    }
}

/// A tensor that is made of extents of the base, end to end. It is stored as `[dtype, shape, extents]`.
#[derive(Deserialize)]
#[serde(from = "(Dtype, Vec<usize>, Vec<Extent>)")]
pub(super) struct Rearranged {
    pub spec: Spec,
    pub extents: Vec<Extent>,
}

impl From<(Dtype, Vec<usize>, Vec<Extent>)> for Rearranged {
    fn from((dtype, shape, extents): (Dtype, Vec<usize>, Vec<Extent>)) -> Rearranged {
        Rearranged { spec: Spec::new(dtype, shape), extents }
    }
}

impl Serialize for Rearranged {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.spec.dtype, &self.spec.shape, &self.extents).serialize(serializer)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Description {
    /// Every tensor of the base.
    pub base: BTreeMap<String, BaseTensor>,
    /// The base's tensors that the model does not have under the same name with the same bytes.
    pub removed: BTreeSet<String>,
    /// The model's tensors that are the base's bytes under a new name or in a new order.
    pub rearranged: BTreeMap<String, Rearranged>,
    pub metadata: Metadata,
    /// The name that the model's weights file has if there is only one.
    pub naming: String,
    /// The config and the other files that are written anew, by name.
    pub texts: BTreeMap<String, String>,
    /// The base's side files that are copied, with their checksums.
    pub copies: BTreeMap<String, Checksum>,
    pub loaders: String,
    /// Whether the recipe ran on another checkpoint than the base.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_other_source: bool,
}

impl Description {
    /// The first release took an overlay within the base's folder for side files of the base.
    pub fn forget_nested_overlays(&mut self) {
        let top = |name: &str| name.split('/').next().unwrap_or_default().to_owned();
        let folders: BTreeSet<String> = self
            .copies
            .keys()
            .filter(|name| name.ends_with(&format!("/{FILE}")))
            .map(|name| top(name))
            .collect();
        self.copies.retain(|name, _| !folders.contains(&top(name)));
    }

    /// Fails unless `base` is the overlay's base. Without an executor, tensor values are not compared.
    pub fn check_base(&self, base: &Checkpoint, executor: Option<Executor>) -> Result<()> {
        let refuse = |what, names: Vec<&String>| {
            if names.is_empty() {
                Ok(())
            } else {
                Err(Error::rejected(OverlayError::OtherBase { what, names: names::fold(names) }))
            }
        };
        let differs = |name: &&String| {
            let found = base.tensors.get(*name).map(|tensor| &tensor.spec);
            found != self.base.get(*name).map(|recorded| &recorded.spec)
        };
        refuse(BaseMismatch::Specs, self.base.keys().chain(base.tensors.keys()).filter(differs).collect())?;
        let is_other = |(name, sum): &(&String, &Checksum)| {
            base.side_files.get(*name).and_then(|file| Checksum::of_file(file.path()?).ok()) != Some(**sum)
        };
        refuse(BaseMismatch::SideFiles, self.copies.iter().filter(is_other).map(|(name, _)| name).collect())?;

        let tensors: Vec<(&String, &Tensor)> = base.tensors.iter().collect();
        let sums = checksums(&tensors, executor)?;
        refuse(
            BaseMismatch::Values,
            tensors
                .iter()
                .zip(sums)
                .filter(|((name, _), sum)| self.base[*name].checksum != *sum)
                .map(|((name, _), _)| *name)
                .collect(),
        )
    }
}

/// The checksum of each tensor. Without an executor nothing is read, and the list is empty.
pub(super) fn checksums(tensors: &[(&String, &Tensor)], executor: Option<Executor>) -> Result<Vec<Checksum>> {
    let Some(executor) = executor else { return Ok(Vec::new()) };
    executor.progress.expect(tensors.iter().map(|(_, tensor)| tensor.spec.bytes()).sum());
    tensors.par_iter().with_max_len(4).map(|(_, tensor)| executor.checksum(tensor)).collect()
}
