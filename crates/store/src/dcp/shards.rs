//! Opens the `.distcp` files, and finds each shard's values in them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;

use super::joined::Values;
use super::metadata::{Shard, ShardedTensor};
use crate::boundary::Boundary;
use crate::error::{DcpFault, Error, Fault, Result, ShardFault, clipped};
use crate::file::InputFile;
use crate::limits;
use crate::location::file_size;
use crate::naming::DCP_METADATA;
use crate::paths::stays_inside;
use crate::remote::in_parallel;
use crate::torch::read_embedded;

/// The least size of a shard for which a server is asked for more than each read needs.
const LONG_RUN_BYTES: u64 = 4 << 20;

/// The open files, by their names in `.metadata`.
pub(super) type Files<'a> = BTreeMap<&'a str, Arc<InputFile>>;

/// A shard that the model needs, with its tensor and that tensor's key.
pub(super) struct Wanted<'a> {
    pub key: &'a str,
    pub tensor: &'a ShardedTensor<'a>,
    pub shard: &'a Shard<'a>,
}

/// The bytes of a tensor of PyTorch's `shape`, which must be within the limits. A pair of FP4 values counts as one.
pub(super) fn byte_size(dtype: Dtype, shape: &[usize]) -> u64 {
    shape.iter().fold(dtype.bitsize().div_ceil(8) as u64, |bytes, side| bytes * *side as u64)
}

/// Opens the files that hold the `wanted` shards, and checks that each has at least its size in `sizes`.
pub(super) fn open_files<'a>(
    folder: &Path,
    boundary: &Boundary,
    wanted: &[Wanted<'a>],
    sizes: &BTreeMap<&str, u64>,
) -> Result<Files<'a>> {
    let refuse = |fault: Fault| fault.at(&folder.join(DCP_METADATA));
    let names = Vec::from_iter(BTreeSet::from_iter(wanted.iter().map(|wanted| wanted.shard.file)));
    limits::SHARDS.check(names.len()).map_err(|limit| refuse(limit.into()))?;
    if let Some(name) = names.iter().find(|name| !stays_inside(name)) {
        return Err(refuse(DcpFault::FileOutside(clipped(name)).into()));
    }
    let found = in_parallel(&names, |name| file_size(&folder.join(name)))?;
    let missing = names.iter().zip(found).filter(|(_, size)| size.is_none());
    let missing: Vec<String> = missing.map(|(name, _)| name.to_string()).collect();
    if !missing.is_empty() {
        return Err(refuse(DcpFault::MissingFiles(missing).into()));
    }
    let files = in_parallel(&names, |name| {
        let path = folder.join(name);
        boundary.check(&path)?;
        let file = InputFile::open(&path)?;
        if file.size() < sizes[name] {
            return Err(Fault::Truncated { expected: sizes[name], found: file.size() }.at(&path));
        }
        Ok(Arc::new(file))
    })?;
    Ok(names.into_iter().zip(files).collect())
}

/// Where the values of each of the `wanted` shards lie, in the same order.
pub(super) fn locate(wanted: &[Wanted], files: &Files) -> Result<Vec<Values>> {
    // Few files stay open at a time, so the shards are visited file by file.
    let mut order: Vec<usize> = (0..wanted.len()).collect();
    order.sort_by_key(|at| (wanted[*at].shard.file, wanted[*at].shard.bytes.start));
    // Shards that share bytes could make the same large archive be parsed any number of times.
    for pair in order.windows(2) {
        let before = wanted[pair[0]].shard;
        let next = &wanted[pair[1]];
        if before.file == next.shard.file && before.bytes.end > next.shard.bytes.start {
            return Err(next.refuse(files, next.if_not_safetensors(ShardFault::SharedBytes)));
        }
    }
    let locate = |at: &usize| Ok((*at, wanted[*at].locate(files)?));
    let mut found = if files.values().any(|file| file.is_remote()) {
        in_parallel(&order, locate)?
    } else {
        order.iter().map(locate).collect::<Result<_>>()?
    };
    found.sort_unstable_by_key(|(at, _)| *at);
    Ok(found.into_iter().map(|(_, values)| values).collect())
}

impl Wanted<'_> {
    fn locate(&self, files: &Files) -> Result<Values> {
        let Wanted { key, tensor, shard } = self;
        let shape = &shard.region.shape;
        let found =
            read_embedded(&files[shard.file], shard.bytes.clone(), key).map_err(|error| match error {
                Error::Refused { fault: Fault::Dcp(DcpFault::Tensor { problem, .. }), .. } => {
                    self.refuse(files, self.if_not_safetensors(problem))
                }
                other => other,
            })?;
        if found.dtype != tensor.dtype || found.shape != *shape {
            let problem = ShardFault::Mismatch {
                found: format!("{} {:?}", found.dtype, found.shape).into(),
                expected: format!("{} {shape:?}", tensor.dtype).into(),
            };
            return Err(self.refuse(files, problem));
        }
        let has_whole_rows = shape.get(1..) == tensor.shape.get(1..);
        let is_long_run = has_whole_rows && byte_size(tensor.dtype, shape) >= LONG_RUN_BYTES;
        Ok(Values { file: found.file, offset: found.offset, is_long_run })
    }

    /// `.metadata` does not state the serialisation format. With safetensors it gives each shard the length of its
    /// bare values and no real offset, which would look like damage.
    fn if_not_safetensors(&self, problem: ShardFault) -> ShardFault {
        let Shard { region, bytes, .. } = self.shard;
        let is_bare = bytes.end - bytes.start == byte_size(self.tensor.dtype, &region.shape);
        if is_bare { ShardFault::Safetensors } else { problem }
    }

    fn refuse(&self, files: &Files, problem: ShardFault) -> Error {
        Fault::from(DcpFault::tensor(self.key, problem)).at(files[self.shard.file].path())
    }
}
