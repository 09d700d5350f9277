//! The work of writing tensors whose size is known.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use rayon::prelude::*;

use super::Executor;
use super::listing::Listing;
use super::slot::Body;
use super::table::Table;
use crate::blocks::Units;
use crate::buffer::Buffer;
use crate::error::Result;
use crate::stored::Unit;
use crate::tensor::{Data, Prepared, Tensor};

/// How many tensors are made into jobs at a time, so that the jobs take no memory to speak of.
const TENSORS_AT_ONCE: usize = 1 << 14;

/// The least that a job counts for in a batch, since even a scalar takes a read.
const LEAST_JOB_BYTES: u64 = 1 << 10;

/// The largest output that is gathered in memory.
const MOST_GATHERED_BYTES: u64 = 1 << 20;

/// A tensor, or a piece of a joined one, and where it goes.
struct Delivery<'a> {
    job: usize,
    source: &'a Tensor,
    /// The number of the tensor that it is, or is a piece of.
    target: usize,
    offset: u64,
}

/// Lists the deliveries that fill each target with its tensor, sorted by job.
fn deliveries<'a>(tensors: &[(&'a Tensor, usize)]) -> Vec<Delivery<'a>> {
    let mut deliveries = Vec::with_capacity(tensors.len());
    let mut by_computation = HashMap::new();
    let mut pending = Vec::new();
    for &(tensor, target) in tensors {
        pending.push((0, tensor));
        while let Some((offset, source)) = pending.pop() {
            let job = match &source.data {
                Data::Joined(pieces) => {
                    pending.extend(pieces.iter().rev().map(|(start, piece)| (offset + start, piece)));
                    continue;
                }
                Data::Computed { computation, .. } => {
                    *by_computation.entry(Arc::as_ptr(computation).addr()).or_insert(deliveries.len())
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
struct Job<'a>(&'a [Delivery<'a>]);

fn jobs<'a>(deliveries: &'a [Delivery<'a>]) -> impl Iterator<Item = Job<'a>> {
    deliveries.chunk_by(|a, b| a.job == b.job).map(Job)
}

/// The bytes that writing `units` adds to the progress.
pub(super) fn cost(units: &[Unit]) -> u64 {
    let of_run = |run: Vec<_>| jobs(&deliveries(&run)).map(|job| job.cost()).sum::<u64>();
    Listing::in_order(units).runs(TENSORS_AT_ONCE).map(of_run).sum()
}

/// Writes every tensor of `table` that no packer makes, and checks those whose checksum is known.
pub(super) fn write(executor: Executor, table: &Table, body: &Body) -> Result<()> {
    for run in table.listing.runs(TENSORS_AT_ONCE) {
        let deliveries = deliveries(&run);
        batches(&deliveries, executor.block_bytes).par_iter().with_max_len(4).try_for_each(|batch| {
            if batch[0].job == batch[batch.len() - 1].job {
                Job(batch).write(executor, table, body)
            } else {
                write_together(batch, executor, table, body)
            }
        })?;
        for (tensor, number) in run {
            if let Some(expected) = tensor.checksum {
                table.slot(number).check_sums_to(expected)?;
            }
        }
    }
    Ok(())
}

/// Divides `deliveries` into single jobs, and runs of small jobs that fit one block together.
fn batches<'a>(deliveries: &'a [Delivery<'a>], block_bytes: u64) -> Vec<&'a [Delivery<'a>]> {
    let mut batches = Vec::new();
    let mut open = 0..0;
    let mut filled = 0;
    for job in jobs(deliveries) {
        let written: u64 = job.0.iter().map(|delivery| delivery.source.spec.bytes()).sum();
        let size = job.cost().max(written).max(LEAST_JOB_BYTES);
        if !open.is_empty() && filled + size > block_bytes {
            batches.push(&deliveries[open.clone()]);
            open.start = open.end;
            filled = 0;
        }
        open.end += job.0.len();
        filled += size;
    }
    if !open.is_empty() {
        batches.push(&deliveries[open]);
    }
    batches
}

/// Runs small jobs into one buffer, and writes neighbours in the file at once. Writes to one file take turns, so
/// a write for each small tensor would keep threads waiting.
fn write_together(batch: &[Delivery], executor: Executor, table: &Table, body: &Body) -> Result<()> {
    let start_in_file = |delivery: &Delivery| table.slot(delivery.target).offset() + delivery.offset;
    let mut order = Vec::from_iter(batch.iter().map(start_in_file).zip(0..));
    order.sort_unstable();
    // Where each delivery lies in the buffer, and each write's offset in the file with its part of the buffer.
    let mut places = vec![0..0; batch.len()];
    let mut writes: Vec<(u64, Range<usize>)> = Vec::new();
    let mut end = 0;
    for (offset, index) in order {
        let start = end;
        end += batch[index].source.spec.bytes() as usize;
        places[index] = start..end;
        match writes.last_mut() {
            Some((first, bytes)) if *first + bytes.len() as u64 == offset => bytes.end = end,
            _ => writes.push((offset, start..end)),
        }
    }

    let mut buffer = Buffer::new(end);
    let mut rest = &places[..];
    for job in jobs(batch) {
        let (own, later) = rest.split_at(job.0.len());
        job.fill(executor, table, &mut buffer, own)?;
        rest = later;
    }
    for (delivery, place) in batch.iter().zip(places) {
        table.slot(delivery.target).count(delivery.offset, &buffer[place])?;
    }
    writes.into_iter().try_for_each(|(offset, bytes)| body.write_at(offset, &buffer[bytes]))?;
    executor.progress.advance(jobs(batch).map(|job| job.cost()).sum())
}

impl Delivery<'_> {
    /// Which of its computation's outputs it is.
    fn output(&self) -> usize {
        let Data::Computed { output, .. } = self.source.data else { unreachable!("one computation") };
        output as usize
    }
}

impl Job<'_> {
    fn units(&self) -> Units {
        match &self.0[0].source.data {
            Data::Computed { computation, .. } => computation.units,
            _ => Units { count: self.0[0].source.spec.bytes(), cost: 1 },
        }
    }

    fn cost(&self) -> u64 {
        self.units().count * self.units().cost
    }

    fn prepare(&self, executor: Executor) -> Result<Prepared> {
        executor.prepare(self.0[0].source)
    }

    /// Writes the job in blocks, on every thread.
    fn write(&self, executor: Executor, table: &Table, body: &Body) -> Result<()> {
        let Delivery { source, target, offset, .. } = self.0[0];
        let units = self.units();
        let prepared = self.prepare(executor)?;
        let Data::Computed { computation, .. } = &source.data else {
            let slot = table.slot(target);
            let copy = |bytes: Range<u64>| slot.write(body, offset + bytes.start, &prepared.read(bytes)?);
            return executor.in_bytes_of(source, 1, copy);
        };
        let per_block = units.per_block(computation.block_factor * executor.block_bytes);
        let gathered = Vec::from_iter(self.0.iter().map(|delivery| self.room_to_gather(delivery)));
        executor.in_blocks_of(source, units.count, per_block, units.cost, |block| {
            let outputs = computation.run(&block)?;
            for (delivery, gathered) in self.0.iter().zip(&gathered) {
                let slot = table.slot(delivery.target);
                let start = computation.span(delivery.output(), &block).start;
                let bytes = &outputs[delivery.output()];
                let Some(gathered) = gathered else {
                    slot.write(body, delivery.offset + start, bytes)?;
                    continue;
                };
                slot.count(delivery.offset + start, bytes)?;
                let mut gathered = gathered.lock().unwrap_or_else(PoisonError::into_inner);
                let place = gathered.get_mut(start as usize..start as usize + bytes.len());
                place.ok_or_else(|| slot.wrong_size())?.copy_from_slice(bytes);
            }
            Ok(())
        })?;
        for (delivery, gathered) in self.0.iter().zip(gathered) {
            let Some(gathered) = gathered else { continue };
            let bytes = gathered.into_inner().unwrap_or_else(PoisonError::into_inner);
            body.write_at(table.slot(delivery.target).offset() + delivery.offset, &bytes)?;
        }
        Ok(())
    }

    /// Returns room for the whole of an output that is small beside the job, as scales are. Writes to one file take
    /// turns, so a write of a few scales for each block would wait for the other threads' codes.
    fn room_to_gather(&self, delivery: &Delivery) -> Option<Mutex<Vec<u8>>> {
        let bytes = delivery.source.spec.bytes();
        (bytes <= (self.cost() / 16).min(MOST_GATHERED_BYTES)).then(|| Mutex::new(vec![0; bytes as usize]))
    }

    /// Runs the whole of a small job, and puts each delivery at its place in `buffer`.
    fn fill(
        &self,
        executor: Executor,
        table: &Table,
        buffer: &mut [u8],
        places: &[Range<usize>],
    ) -> Result<()> {
        let prepared = self.prepare(executor)?;
        if self.units().count == 0 && places.iter().all(Range::is_empty) {
            return Ok(());
        }
        let Data::Computed { computation, .. } = &self.0[0].source.data else {
            return prepared.read_into(0, &mut buffer[places[0].clone()]);
        };
        let outputs = computation.run(&(0..computation.units.count))?;
        for (delivery, place) in self.0.iter().zip(places) {
            let output = &outputs[delivery.output()];
            if output.len() != place.len() {
                return Err(table.slot(delivery.target).wrong_size());
            }
            buffer[place.clone()].copy_from_slice(output);
        }
        Ok(())
    }
}
