//! From the plan of a whole output to that of its overlay.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use ckptforge_store::Naming;

use super::description::{BaseTensor, Description, Extent, Rearranged, checksums};
use super::folder::{EXTENSION, FILE, OverlayError};
use crate::checkpoint::Checkpoint;
use crate::checksum::Checksum;
use crate::error::{Error, Result};
use crate::execute::Executor;
use crate::plan::Plan;
use crate::tensor::{Data, Tensor};

/// A checkpoint as it was before the stages, whose tensors can be traced through them.
pub struct Base {
    tensors: BTreeMap<String, Arc<Tensor>>,
}

impl Base {
    /// Wraps each tensor of `checkpoint` in a slice, whose address identifies the tensor after the stages.
    pub fn mark(checkpoint: &mut Checkpoint) -> Base {
        let mark = |(name, tensor): (&String, &mut Tensor)| {
            let whole = Arc::new(tensor.clone());
            tensor.data = Data::Slice { whole: whole.clone(), offset: 0 };
            (name.clone(), whole)
        };
        Base { tensors: checkpoint.tensors.iter_mut().map(mark).collect() }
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
        for shard in &mut plan.shards {
            shard.tensors.retain(|(name, tensor)| {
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
        plan.shards.retain(|shard| !shard.tensors.is_empty() || !shard.packers.is_empty());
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
        let copies = std::mem::take(&mut plan.copies)
            .into_iter()
            .map(|(name, path)| Ok((name, Checksum::of_file(&path)?)))
            .collect::<Result<_>>()?;
        let loaders = std::mem::replace(
            &mut plan.loaders,
            "nothing: it is an overlay, from which `ckptforge apply` makes the model".into(),
        );
        let metadata = std::mem::take(&mut plan.metadata);
        let texts = std::mem::take(&mut plan.texts);
        let description = Description { base, removed, rearranged, metadata, naming, texts, copies, loaders };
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
