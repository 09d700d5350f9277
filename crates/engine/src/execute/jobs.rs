//! The work of writing tensors whose size is known.

use std::collections::HashMap;
use std::sync::Arc;

use super::Executor;
use super::slot::{Body, Slot};
use crate::error::Result;
use crate::tensor::{Data, Tensor};
use crate::transform::Units;

/// One pass over some input. A computation is one job, however many tensors it fills.
pub(super) struct Job<'a, T> {
    source: &'a Tensor,
    /// For each tensor to fill: which output goes there, and at which offset.
    targets: Vec<(usize, T, u64)>,
}

/// The jobs that fill each target with its tensor.
pub(super) fn jobs<'a, T: Copy>(tensors: impl Iterator<Item = (&'a Tensor, T)>) -> Vec<Job<'a, T>> {
    let (mut jobs, mut by_computation) = (Vec::<Job<T>>::new(), HashMap::new());
    for (tensor, target) in tensors {
        let mut pending = vec![(0, tensor)];
        while let Some((offset, source)) = pending.pop() {
            let (job, output) = match &source.data {
                Data::Joined(parts) => {
                    pending.extend(parts.iter().rev().map(|(start, part)| (offset + start, part)));
                    continue;
                }
                Data::Computed { computation, output } => {
                    (*by_computation.entry(Arc::as_ptr(computation)).or_insert(jobs.len()), *output)
                }
                _ => (jobs.len(), 0),
            };
            if job == jobs.len() {
                jobs.push(Job { source, targets: Vec::new() });
            }
            jobs[job].targets.push((output, target, offset));
        }
    }
    jobs
}

impl<T> Job<'_, T> {
    pub fn units(&self) -> Units {
        match &self.source.data {
            Data::Computed { computation, .. } => computation.units,
            _ => Units { count: self.source.spec.bytes(), cost: 1 },
        }
    }
}

impl Job<'_, &Slot> {
    pub fn run(&self, executor: Executor, body: &Body) -> Result<()> {
        executor.prepare(self.source)?;
        let units = self.units();
        let factor = if let Data::Computed { computation, .. } = &self.source.data {
            computation.transform.block_factor()
        } else {
            1
        };
        executor.in_blocks(units.count, units.per_block(factor * executor.block_bytes), units.cost, |block| {
            let Data::Computed { computation, .. } = &self.source.data else {
                let (_, slot, offset) = self.targets[0];
                return slot.write(body, offset + block.start, &self.source.read(block)?);
            };
            let outputs = computation.run(&block)?;
            self.targets.iter().try_for_each(|(output, slot, offset)| {
                slot.write(body, offset + computation.span(*output, &block).start, &outputs[*output])
            })
        })
    }
}
