//! From the plan of a whole output to that of its overlay.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use ckptforge_store::Naming;

use super::description::{Description, Extent, checksum_of_file, checksums};
use super::{EXTENSION, FILE, OverlayError};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::execute::Executor;
use crate::plan::Plan;
use crate::tensor::{Data, Tensor};

/// A checkpoint as it was before the stages, whose tensors can be traced through them.
pub struct Base {
    tensors: BTreeMap<String, Arc<Tensor>>,
}

impl Base {
    /// Makes every tensor of `checkpoint` traceable.
    pub fn mark(checkpoint: &mut Checkpoint) -> Base {
        let mark = |(name, tensor): (&String, &mut Tensor)| {
            let whole = Arc::new(tensor.clone());
            tensor.data = Data::Part { whole: whole.clone(), offset: 0 };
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
        let (mut removed, mut rearranged): (BTreeSet<String>, _) =
            (self.tensors.keys().cloned().collect(), BTreeMap::new());
        let naming = Naming::of(&plan.shards[0].name).shard(0, 1);
        for shard in &mut plan.shards {
            shard.tensors.retain(|(name, tensor)| {
                let Some(extents) = trace(tensor, 0, tensor.spec.bytes(), &names) else { return true };
                if self.tensors.get(name).is_some_and(|old| old.spec == tensor.spec)
                    && extents == [(name.clone(), 0, tensor.spec.bytes())]
                {
                    removed.remove(name);
                } else {
                    rearranged.insert(name.clone(), (tensor.spec.dtype, tensor.spec.shape.clone(), extents));
                }
                false
            });
        }
        plan.shards.retain(|shard| !shard.tensors.is_empty() || !shard.packers.is_empty());
        plan.shards
            .iter_mut()
            .zip(1..)
            .for_each(|(shard, number)| shard.name = format!("tensors-{number:05}{EXTENSION}"));

        let tensors: Vec<(&String, &Tensor)> =
            self.tensors.iter().map(|(name, tensor)| (name, &**tensor)).collect();
        let sums = checksums(&tensors, executor)?;
        let base = tensors
            .iter()
            .zip(sums)
            .map(|((name, tensor), sum)| {
                ((*name).clone(), (tensor.spec.dtype, tensor.spec.shape.clone(), sum))
            })
            .collect();
        let copies = std::mem::take(&mut plan.copies)
            .into_iter()
            .map(|(name, path)| Ok((name, checksum_of_file(&path)?)))
            .collect::<Result<_>>()?;
        let loaders = std::mem::replace(
            &mut plan.loaders,
            "nothing: it is an overlay, from which `ckptforge apply` makes the model".into(),
        );
        let (metadata, texts) = (std::mem::take(&mut plan.metadata), std::mem::take(&mut plan.texts));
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
        Data::Part { whole, offset: start } => match names.get(&Arc::as_ptr(whole)) {
            Some(name) => Some(vec![((*name).clone(), start + offset, len)]),
            None => trace(whole, start + offset, len, names),
        },
        Data::Joined(parts) if (offset, len) == (0, tensor.spec.bytes()) => parts
            .iter()
            .map(|(_, part)| trace(part, 0, part.spec.bytes(), names))
            .collect::<Option<Vec<_>>>()
            .map(|extents| extents.concat()),
        _ => None,
    }
}
