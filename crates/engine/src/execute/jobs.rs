//! The work of writing tensors whose size is known.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::Executor;
use super::slot::{Body, Slot};
use crate::blocks::Units;
use crate::error::Result;
use crate::tensor::{Data, Tensor};

/// A tensor, or a piece of a joined one, and where it goes.
pub(super) struct Delivery<'a, T> {
    job: usize,
    source: &'a Tensor,
    target: T,
    offset: u64,
}

/// Lists the deliveries that fill each target with its tensor, sorted by job.
pub(super) fn deliveries<'a, T: Copy>(
    tensors: impl Iterator<Item = (&'a Tensor, T)>,
) -> Vec<Delivery<'a, T>> {
    let mut deliveries = Vec::new();
    let mut by_computation = HashMap::new();
    let mut pending = Vec::new();
    for (tensor, target) in tensors {
        pending.push((0, tensor));
        while let Some((offset, source)) = pending.pop() {
            let job = match &source.data {
                Data::Joined(pieces) => {
                    pending.extend(pieces.iter().rev().map(|(start, piece)| (offset + start, piece)));
                    continue;
                }
                Data::Computed { computation, .. } => {
                    *by_computation.entry(Arc::as_ptr(computation)).or_insert(deliveries.len())
                }
                _ => deliveries.len(),
            };
            deliveries.push(Delivery { job, source, target, offset });
        }
    }
    deliveries.sort_unstable_by_key(|delivery| delivery.job);
    deliveries
}

/// One pass over some input. A computation is one job, however many tensors it fills.
pub(super) struct Job<'a, T>(&'a [Delivery<'a, T>]);

pub(super) fn jobs<'a, T>(deliveries: &'a [Delivery<'a, T>]) -> Vec<Job<'a, T>> {
    deliveries.chunk_by(|a, b| a.job == b.job).map(Job).collect()
}

impl<T> Job<'_, T> {
    pub fn units(&self) -> Units {
        match &self.0[0].source.data {
            Data::Computed { computation, .. } => computation.units,
            _ => Units { count: self.0[0].source.spec.bytes(), cost: 1 },
        }
    }
}

impl Job<'_, &Slot<'_>> {
    pub fn run(&self, executor: Executor, body: &Body) -> Result<()> {
        let Delivery { source, target, offset, .. } = &self.0[0];
        let units = self.units();
        let prepared = executor.prepare(source)?;
        let Data::Computed { computation, .. } = &source.data else {
            let copy = |bytes: Range<u64>| target.write(body, offset + bytes.start, &prepared.read(bytes)?);
            return executor.in_blocks(units.count, executor.block_bytes, 1, copy);
        };
        let per_block = units.per_block(computation.block_factor * executor.block_bytes);
        executor.in_blocks(units.count, per_block, units.cost, |block| {
            let outputs = computation.run(&block)?;
            for Delivery { source, target, offset, .. } in self.0 {
                let Data::Computed { output, .. } = source.data else { unreachable!("one computation") };
                target.write(body, offset + computation.span(output, &block).start, &outputs[output])?;
            }
            Ok(())
        })
    }
}
