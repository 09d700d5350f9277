//! What an overlay records: its base, and how the model follows from that.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use ckptforge_store::header::Metadata;
use ckptforge_store::{Dtype, InputFile, StoredTensor};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::OverlayError;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::execute::Executor;
use crate::manifest::Checksum;
use crate::names;
use crate::progress::Progress;
use crate::tensor::{Spec, Tensor};

/// A run of a base tensor's bytes: its name, the offset and the length.
pub(super) type Extent = (String, u64, u64);

#[derive(Serialize, Deserialize)]
pub(super) struct Description {
    /// The dtype, shape and checksum of every tensor of the base.
    pub base: BTreeMap<String, (Dtype, Vec<usize>, Checksum)>,
    /// The base's tensors that keep their names and bytes are in neither of these two.
    pub removed: BTreeSet<String>,
    pub rearranged: BTreeMap<String, (Dtype, Vec<usize>, Vec<Extent>)>,
    pub metadata: Metadata,
    /// What a lone weights file would be called.
    pub naming: String,
    /// The config and the other files that are written anew, by name.
    pub texts: BTreeMap<String, String>,
    /// The base's side files that are copied, with their checksums.
    pub copies: BTreeMap<String, Checksum>,
    pub loaders: String,
}

impl Description {
    /// Without an executor, the values of the tensors are not compared.
    pub fn check_base(&self, base: &Checkpoint, executor: Option<Executor>) -> Result<()> {
        let refuse = |what, names: Vec<&String>| {
            if names.is_empty() {
                Ok(())
            } else {
                Err(Error::rejected(OverlayError::OtherBase { what, names: names::fold(names) }))
            }
        };
        let spec_of =
            |name: &String| self.base.get(name).map(|(dtype, shape, _)| Spec::new(*dtype, shape.clone()));
        let differs =
            |name: &&String| base.tensors.get(*name).map(|tensor| tensor.spec.clone()) != spec_of(name);
        refuse(
            "tensors are missing, extra or of another shape",
            self.base.keys().chain(base.tensors.keys()).filter(differs).collect(),
        )?;
        let is_other = |(name, sum): &(&String, &Checksum)| {
            base.side_files.get(*name).and_then(|path| checksum_of_file(path).ok()) != Some(**sum)
        };
        refuse(
            "side files are missing or differ",
            self.copies.iter().filter(is_other).map(|(name, _)| name).collect(),
        )?;

        let tensors: Vec<(&String, &Tensor)> = base.tensors.iter().collect();
        let sums = checksums(&tensors, executor)?;
        refuse(
            "tensors have other values",
            tensors
                .iter()
                .zip(sums)
                .filter(|((name, _), sum)| self.base[*name].2 != *sum)
                .map(|((name, _), _)| *name)
                .collect(),
        )
    }
}

/// None at all without an executor.
pub(super) fn checksums(tensors: &[(&String, &Tensor)], executor: Option<Executor>) -> Result<Vec<Checksum>> {
    let Some(executor) = executor else { return Ok(Vec::new()) };
    executor.progress.expect(tensors.iter().map(|(_, tensor)| tensor.spec.bytes()).sum());
    tensors.par_iter().with_max_len(4).map(|(_, tensor)| executor.checksum(tensor)).collect()
}

pub(super) fn checksum_of_file(path: &Path) -> Result<Checksum> {
    let file = InputFile::open(path)?;
    let bytes =
        StoredTensor { dtype: Dtype::U8, shape: vec![file.size() as usize], file: file.into(), offset: 0 };
    Executor::new(&Progress::default()).checksum(&bytes.into())
}
