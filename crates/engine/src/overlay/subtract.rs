//! From the plan of a whole output to that of its overlay.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use ckptforge_store::{Naming, document};
use rayon::prelude::*;

use super::apply::is_side_json;
use super::description::{BaseTensor, Description, Extent, Rearranged, checksums};
use super::folder::{EXTENSION, FILE, OverlayError};
use crate::checkpoint::Checkpoint;
use crate::checksum::Checksum;
use crate::error::{Error, Result};
use crate::execute::Executor;
use crate::plan::Plan;
use crate::side_file::SideFile;
use crate::tensor::{Data, Tensor};

/// The checkpoint that an overlay will be laid over.
pub struct Base {
    tensors: BTreeMap<String, Arc<Tensor>>,
    /// The side files of a base that is not the source. The source's own tensors are traced through the stages,
    /// and any other base's must be compared by value.
    other_side_files: Option<BTreeMap<String, SideFile>>,
}

impl Base {
    /// Wraps each tensor of `checkpoint` in a slice, whose address identifies the tensor after the stages.
    pub fn mark(checkpoint: &mut Checkpoint) -> Base {
        let mark = |(name, tensor): (&String, &mut Tensor)| {
            let whole = Arc::new(tensor.clone());
            tensor.data = Data::Slice { whole: whole.clone(), offset: 0 };
            (name.clone(), whole)
        };
        Base { tensors: checkpoint.tensors.iter_mut().map(mark).collect(), other_side_files: None }
    }

    /// A base that is not the source of the conversion.
    pub fn other(checkpoint: Checkpoint) -> Base {
        let tensors = checkpoint.tensors.into_iter().map(|(name, tensor)| (name, Arc::new(tensor))).collect();
        Base { tensors, other_side_files: Some(checkpoint.side_files) }
    }

    /// The tensors of `plan` that another base has, under the same name and with the same bytes.
    fn equal_tensors(&self, plan: &Plan, executor: Option<Executor>) -> Result<HashSet<String>> {
        let Some(executor) = executor.filter(|_| self.other_side_files.is_some()) else {
            return Ok(HashSet::new());
        };
        let planned = plan.shards.iter().flat_map(|shard| shard.tensors());
        let pairs: Vec<_> =
            planned.filter_map(|(name, new)| Some((name, new, self.tensors.get(&*name.whole())?))).collect();
        executor.progress.expect(pairs.iter().map(|(_, new, _)| new.spec.bytes()).sum());
        let equal = pairs
            .par_iter()
            .with_max_len(4)
            .map(|(name, new, old)| Ok(executor.are_same(new, old)?.then(|| name.to_string())));
        equal.filter_map(Result::transpose).collect()
    }

    /// Gives the checksums of the side files that `apply` copies from the base. Those that it lacks become texts.
    fn take_copies(&self, plan: &mut Plan) -> Result<BTreeMap<String, Checksum>> {
        let mut copies = BTreeMap::new();
        for (name, path) in std::mem::take(&mut plan.copies) {
            let checksum = Checksum::of_file(&path)?;
            let in_base =
                |files: &BTreeMap<String, SideFile>| Checksum::of_file(files.get(&name)?.path()?).ok();
            if self.other_side_files.as_ref().is_none_or(|files| in_base(files) == Some(checksum)) {
                copies.insert(name, checksum);
                continue;
            }
            let text = is_side_json(&name).then(|| document::read_text(&path)).transpose()?;
            // Decoding drops a byte order mark, and `apply` must give the same bytes.
            let text = text.filter(|text| Checksum(Checksum::share(text.as_bytes(), 0)) == checksum);
            plan.texts
                .insert(name.clone(), text.ok_or_else(|| Error::rejected(OverlayError::SideFile(name)))?);
        }
        Ok(copies)
    }

    /// Turns the plan of a whole output into that of its overlay. Without an executor, as in a dry
    /// run, the base is not read and the plan is not fit to be written.
    pub fn subtract_from(&self, plan: &mut Plan, executor: Option<Executor>) -> Result<()> {
        if plan.is_single_file {
            return Err(Error::rejected(OverlayError::SingleFile));
        }
        let names: HashMap<*const Tensor, &String> =
            self.tensors.iter().map(|(name, tensor)| (Arc::as_ptr(tensor), name)).collect();
        let mut removed: BTreeSet<String> = self.tensors.keys().cloned().collect();
        let mut rearranged = BTreeMap::new();
        let naming = Naming::of(&plan.shards[0].name).shard(0, 1);
        let equal = self.equal_tensors(plan, executor)?;
        removed.retain(|name| !equal.contains(name));
        for shard in &mut plan.shards {
            shard.retain(|name, tensor| {
                if equal.contains(name) {
                    return false;
                }
                let Some(extents) = trace(tensor, 0, tensor.spec.bytes(), &names) else { return true };
                if self.tensors.get(name).is_some_and(|old| old.spec == tensor.spec)
                    && extents == [Extent { tensor: name.clone(), offset: 0, len: tensor.spec.bytes() }]
                {
                    removed.remove(name);
                } else {
                    rearranged.insert(name.clone(), Rearranged { spec: tensor.spec.clone(), extents });
                }
                false
            });
        }
        plan.shards.retain(|shard| !shard.units.is_empty() || !shard.packers.is_empty());
        for (shard, number) in plan.shards.iter_mut().zip(1..) {
            shard.name = format!("tensors-{number:05}{EXTENSION}");
        }

        let tensors: Vec<(&String, &Tensor)> =
            self.tensors.iter().map(|(name, tensor)| (name, &**tensor)).collect();
        let sums = checksums(&tensors, executor)?;
        let base = tensors
            .iter()
            .zip(sums)
            .map(|((name, tensor), checksum)| {
                ((*name).clone(), BaseTensor { spec: tensor.spec.clone(), checksum })
            })
            .collect();
        let copies = self.take_copies(plan)?;
        let loaders = std::mem::replace(
            &mut plan.loaders,
            "nothing: it is an overlay, from which `ckptforge apply` makes the model".into(),
        );
        let metadata = std::mem::take(&mut plan.metadata);
        let texts = std::mem::take(&mut plan.texts);
        let has_other_source = self.other_side_files.is_some();
        let description = Description {
            base,
            removed,
            rearranged,
            metadata,
            naming,
            texts,
            copies,
            loaders,
            has_other_source,
        };
        plan.texts.insert(FILE.into(), serde_json::to_string(&description).expect("only string keys"));
        plan.index = None;
        Ok(())
    }
}

/// Where `len` bytes of `tensor` from `offset` lie in the base, if they are only moved and not computed.
fn trace(
    tensor: &Tensor,
    offset: u64,
    len: u64,
    names: &HashMap<*const Tensor, &String>,
) -> Option<Vec<Extent>> {
    match &tensor.data {
        Data::Slice { whole, offset: start } => match names.get(&Arc::as_ptr(whole)) {
            Some(name) => Some(vec![Extent { tensor: (*name).clone(), offset: start + offset, len }]),
            None => trace(whole, start + offset, len, names),
        },
        Data::Joined(pieces) if offset == 0 && len == tensor.spec.bytes() => {
            let mut extents = Vec::new();
            for (_, piece) in pieces.iter() {
                extents.extend(trace(piece, 0, piece.spec.bytes(), names)?);
            }
            Some(extents)
        }
        _ => None,
    }
}
