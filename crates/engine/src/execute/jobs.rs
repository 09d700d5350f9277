//! The work of writing tensors whose size is known.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::Executor;
use super::slot::{Body, Slot};
use crate::error::Result;
use crate::tensor::{Data, Tensor};
use crate::transform::Units;

/// A tensor, or a part of a joined one, and where it goes.
pub(super) struct Delivery<'a, T> {
    job: usize,
    source: &'a Tensor,
    target: T,
    offset: u64,
}

/// What fills each target with its tensor, job by job.
pub(super) fn deliveries<'a, T: Copy>(
    tensors: impl Iterator<Item = (&'a Tensor, T)>,
) -> Vec<Delivery<'a, T>> {
    let (mut deliveries, mut by_computation, mut pending) = (Vec::new(), HashMap::new(), Vec::new());
    for (tensor, target) in tensors {
        pending.push((0, tensor));
        while let Some((offset, source)) = pending.pop() {
            let job = match &source.data {
                Data::Joined(parts) => {
                    pending.extend(parts.iter().rev().map(|(start, part)| (offset + start, part)));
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
        let (Delivery { source, target, offset, .. }, units) = (&self.0[0], self.units());
        executor.prepare(source)?;
        let Data::Computed { computation, .. } = &source.data else {
            let copy = |bytes: Range<u64>| target.write(body, offset + bytes.start, &source.read(bytes)?);
            return executor.in_blocks(units.count, executor.block_bytes, 1, copy);
        };
        let per_block = units.per_block(computation.transform.block_factor() * executor.block_bytes);
        executor.in_blocks(units.count, per_block, units.cost, |block| {
            let outputs = computation.run(&block)?;
            self.0.iter().try_for_each(|Delivery { source, target, offset, .. }| {
                let Data::Computed { output, .. } = source.data else { unreachable!("one computation") };
                target.write(body, offset + computation.span(output, &block).start, &outputs[output])
            })
        })
    }
}
