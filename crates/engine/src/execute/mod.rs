//! Streams a plan to disk, in blocks, on every thread.
//!
//! Files, the jobs in a file and the blocks of a job are all parallel loops. Idle threads take the
//! largest share first, so they work on different files while there are several; that matters,
//! because writes to one file take turns.

mod fingerprint;
mod jobs;
mod ledger;
mod output;
mod packing;
mod parts;
mod shard;
mod slot;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};

use rayon::prelude::*;

pub use self::fingerprint::digest;
pub use self::output::Written;
pub use self::parts::{Part, finish};
use crate::error::Result;
use crate::manifest::Checksum;
use crate::progress::Progress;
use crate::tensor::{Data, Tensor};
use crate::transform::block_bytes;

/// Runs on the current rayon pool. Output depends neither on its size nor on `block_bytes`.
#[derive(Clone, Copy)]
pub struct Executor<'a> {
    pub progress: &'a Progress,
    /// A multiple of eight, so that a block holds whole values.
    pub block_bytes: u64,
}

impl<'a> Executor<'a> {
    pub fn new(progress: &'a Progress) -> Executor<'a> {
        Executor { progress, block_bytes: block_bytes() }
    }

    /// Runs every scan that reading `tensor` depends on.
    pub fn prepare(self, tensor: &Tensor) -> Result<()> {
        match &tensor.data {
            Data::Stored { .. } | Data::Inline(_) => Ok(()),
            Data::Part { whole, .. } => self.prepare(whole),
            Data::Joined(parts) => parts.iter().try_for_each(|(_, part)| self.prepare(part)),
            Data::Computed { computation, .. } => {
                computation.transform.inputs().into_iter().try_for_each(|input| self.prepare(input))?;
                // Two jobs may both run a scan that they share. Waiting instead could deadlock,
                // since a waiting thread takes on other jobs.
                for scan in
                    computation.transform.scans().into_iter().filter(|scan| !scan.is_done.load(Acquire))
                {
                    self.prepare(&scan.input)?;
                    let visit = |bytes: Range<u64>| (scan.visit)(bytes.start, &scan.input.read(bytes)?);
                    self.in_blocks(scan.input.spec.bytes(), self.block_bytes, 0, visit)?;
                    scan.is_done.store(true, Release);
                }
                Ok(())
            }
        }
    }

    /// What `look` finds in each block of `count` values, in order. The tensors that it reads must be prepared.
    pub fn survey<T: Send>(
        self,
        count: u64,
        value_bytes: u64,
        look: impl Fn(Range<u64>) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let per_block = self.block_bytes / 2;
        let look = |block: usize| {
            let values = block as u64 * per_block..count.min((block as u64 + 1) * per_block);
            self.progress.advance((values.end - values.start) * value_bytes)?;
            look(values)
        };
        (0..count.div_ceil(per_block) as usize).into_par_iter().with_max_len(8).map(look).collect()
    }

    /// The checksum of `tensor`, read in parallel.
    pub fn checksum(self, tensor: &Tensor) -> Result<Checksum> {
        let (size, sum) = (tensor.spec.bytes(), std::sync::atomic::AtomicU32::new(0));
        self.prepare(tensor)?;
        self.in_blocks(size, self.block_bytes, 1, |bytes| {
            sum.fetch_xor(Checksum::share(&tensor.read(bytes.clone())?, size - bytes.end), Release);
            Ok(())
        })?;
        Ok(Checksum(sum.into_inner()))
    }

    /// Calls `work` in parallel on `count` units in runs of `per_block`; each unit adds `cost` to the progress.
    fn in_blocks(
        self,
        count: u64,
        per_block: u64,
        cost: u64,
        work: impl Fn(Range<u64>) -> Result<()> + Sync,
    ) -> Result<()> {
        (0..count.div_ceil(per_block) as usize).into_par_iter().with_max_len(8).try_for_each(|block| {
            let units = block as u64 * per_block..count.min((block as u64 + 1) * per_block);
            work(units.clone())?;
            self.progress.advance((units.end - units.start) * cost)
        })
    }
}
