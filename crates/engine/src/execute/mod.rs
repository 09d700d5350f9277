//! Streams a plan to disk, in blocks, on every thread.
//!
//! Files, the jobs in a file and the blocks of a job are all parallel loops. Idle threads take the
//! largest share first, so they work on different files while there are several; that matters,
//! because writes to one file take turns.

mod jobs;
mod packing;
mod shard;
mod slot;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Release};

use ckptforge_store::{Destination, Staging, render_index};
use rayon::prelude::*;

use self::shard::Record;
use crate::checkpoint::Origin;
use crate::error::{ErrorKind, Result};
use crate::manifest::{Checksum, Manifest};
use crate::plan::Plan;
use crate::progress::Progress;
use crate::tensor::{Data, Tensor};
use crate::transform::BLOCK_BYTES;

/// Runs on the current rayon pool. Output depends neither on its size nor on `block_bytes`.
#[derive(Clone, Copy)]
pub struct Executor<'a> {
    pub progress: &'a Progress,
    /// A multiple of eight, so that a block holds whole values.
    pub block_bytes: u64,
}

/// The totals of a finished output.
#[derive(Clone, Copy, Debug)]
pub struct Written {
    pub tensors: usize,
    pub bytes: u64,
}

impl<'a> Executor<'a> {
    pub fn new(progress: &'a Progress) -> Executor<'a> {
        Executor { progress, block_bytes: BLOCK_BYTES }
    }

    /// Writes, lets `check` look at the output, and commits. After an error, the destination is as it was.
    pub fn write(
        self,
        plan: &Plan,
        origin: &Origin,
        destination: &Destination,
        check: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Written> {
        let staging = Staging::begin(destination)?;
        let written =
            self.write_files(plan, &staging).and_then(|written| check(&staging.output()).map(|()| written));
        // A source that changed explains any other error, and spoils a success.
        let unchanged = origin.files.iter().try_for_each(|file| file.check_unchanged());
        match unchanged.map_err(Into::into).and(written) {
            Ok(written) => Ok(staging.commit().map(|()| written)?),
            Err(error) if error.kind() >= ErrorKind::Io => Err(error),
            Err(error) => staging.discard().map_err(Into::into).and(Err(error)),
        }
    }

    fn write_files(self, plan: &Plan, staging: &Staging) -> Result<Written> {
        plan.shards.iter().for_each(|shard| self.progress.expect(shard::cost(shard)));
        let shards = plan.shards.par_iter().with_max_len(1);
        let records: Vec<Vec<Record>> =
            shards.map(|shard| shard::write(self, plan, shard, staging)).collect::<Result<_>>()?;
        let all = || records.iter().flatten();
        let written = Written { tensors: all().count(), bytes: all().map(|record| record.bytes).sum() };

        if let Some(index) = &plan.index {
            let placed = plan.shards.iter().zip(&records);
            let files: BTreeMap<&str, &str> = placed
                .flat_map(|(shard, records)| records.iter().map(|record| (&*record.name, &*shard.name)))
                .collect();
            staging.write(index, &render_index(&files, written.bytes))?;
        }
        plan.texts.iter().try_for_each(|(name, text)| staging.write(name, text))?;
        plan.copies.iter().try_for_each(|(name, path)| staging.copy(name, path))?;
        if !plan.is_single_file {
            let files = plan.files().into_iter().filter(|name| name != Manifest::FILE).collect();
            let crc32 = records.into_iter().flatten().map(|record| (record.name, record.checksum)).collect();
            staging
                .write(Manifest::FILE, &Manifest { files, crc32, ..plan.manifest.clone() }.render(true))?;
        }
        self.progress.advance(0).map(|()| written)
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
