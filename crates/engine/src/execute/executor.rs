//! Prepares tensors, and runs work over them block by block.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use ckptforge_store::{Dtype, InputFile, StoredTensor};
use rayon::prelude::*;

use super::tiles::{Runs, Tiling};
use crate::blocks::block_bytes;
use crate::checksum::Checksum;
use crate::error::Result;
use crate::progress::Progress;
use crate::rearrange::TILE_BLOCKS;
use crate::tensor::{Data, Prepared, Tensor};

/// An executor runs on the current rayon pool. The output depends neither on its size nor on `block_bytes`.
#[derive(Clone, Copy)]
pub struct Executor<'a> {
    pub progress: &'a Progress,
    /// The size of a block. It must be a multiple of eight, so that a block holds whole values.
    pub block_bytes: u64,
}

impl<'a> Executor<'a> {
    pub fn new(progress: &'a Progress) -> Executor<'a> {
        Executor { progress, block_bytes: block_bytes() }
    }

    /// Runs every scan that reading `tensor` depends on.
    pub fn prepare(self, tensor: &Tensor) -> Result<Prepared> {
        self.run_scans(tensor)?;
        Ok(Prepared(tensor.clone()))
    }

    fn run_scans(self, tensor: &Tensor) -> Result<()> {
        match &tensor.data {
            Data::Stored { .. } | Data::Inline(_) => Ok(()),
            Data::Slice { whole, .. } => self.run_scans(whole),
            Data::Joined(pieces) => pieces.iter().try_for_each(|(_, piece)| self.run_scans(piece)),
            Data::Computed { computation, .. } => {
                computation.inputs.iter().try_for_each(|input| self.run_scans(input.tensor()))?;
                // Two jobs may both run a scan that they share. Waiting instead could deadlock,
                // since a waiting thread takes on other jobs.
                for scan in
                    computation.transform().scans().into_iter().filter(|scan| !scan.is_done.load(Acquire))
                {
                    let input = self.prepare(&scan.input)?;
                    let visit = |bytes: Range<u64>| scan.visitor.visit(bytes.start, &input.read(bytes)?);
                    self.in_bytes_of(&scan.input, 0, visit)?;
                    scan.is_done.store(true, Release);
                }
                Ok(())
            }
        }
    }

    /// Calls `look` in parallel on each block of `count` values, and returns the results in order.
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

    /// As [`Executor::survey`], for work on the values of two tensors, in ranges that are multiples of `unit`. Where one is
    /// transposed, the ranges go in tiles, and `merge` joins the results of each tile.
    pub fn survey_pair<T: Send + Default>(
        self,
        pair: [&Tensor; 2],
        unit: u64,
        value_bytes: u64,
        look: impl Fn(Range<u64>) -> Result<T> + Sync,
        merge: fn(T, T) -> T,
    ) -> Result<Vec<T>> {
        let count = pair[0].spec.values();
        let tiling =
            Tiling::of_pair(pair, count / unit, self.block_bytes).filter(|_| count.is_multiple_of(unit));
        let Some(tiling) = tiling else { return self.suited_to(pair).survey(count, value_bytes, look) };
        tiling.map(|runs| {
            let mut merged = T::default();
            for run in runs {
                self.progress.advance((run.end - run.start) * unit * value_bytes)?;
                merged = merge(merged, look(run.start * unit..run.end * unit)?);
            }
            Ok(merged)
        })
    }

    /// An executor with larger blocks if one of `tensors` is transposed, since each block then reads all its rows.
    fn suited_to<const N: usize>(self, tensors: [&Tensor; N]) -> Executor<'a> {
        if tensors.iter().all(|tensor| tensor.block_factor() < TILE_BLOCKS) {
            return self;
        }
        Executor { block_bytes: TILE_BLOCKS * self.block_bytes.min(block_bytes()), ..self }
    }

    /// Whether the two have the same dtype, shape and bytes. It stops reading at the first difference.
    pub fn are_same(self, a: &Tensor, b: &Tensor) -> Result<bool> {
        if a.spec != b.spec {
            return self.progress.advance(a.spec.bytes()).map(|()| false);
        }
        let a = self.prepare(a)?;
        let b = self.prepare(b)?;
        let differs = AtomicBool::new(false);
        let compare = |bytes: Range<u64>| {
            if !differs.load(Acquire) && *a.read(bytes.clone())? != *b.read(bytes)? {
                differs.store(true, Release);
            }
            Ok(())
        };
        let pair = [a.tensor(), b.tensor()];
        let size = a.spec().bytes();
        match Tiling::of_pair(pair, size, self.block_bytes) {
            Some(tiling) => self.in_tiles(&tiling, 1, compare)?,
            None => self.in_blocks(size, self.suited_to(pair).block_bytes, 1, compare)?,
        }
        Ok(!differs.into_inner())
    }

    /// The checksum of `tensor`, read in parallel.
    pub fn checksum(self, tensor: &Tensor) -> Result<Checksum> {
        let size = tensor.spec.bytes();
        let sum = AtomicU32::new(0);
        let tensor = self.prepare(tensor)?;
        self.in_bytes_of(tensor.tensor(), 1, |bytes| {
            sum.fetch_xor(Checksum::share(&tensor.read(bytes.clone())?, size - bytes.end), Release);
            Ok(())
        })?;
        Ok(Checksum(sum.into_inner()))
    }

    /// Calls `work` in parallel on ranges of bytes that hold whole values, and cover `tensor`.
    pub(super) fn in_bytes_of(
        self,
        tensor: &Tensor,
        cost: u64,
        work: impl Fn(Range<u64>) -> Result<()> + Sync,
    ) -> Result<()> {
        let size = (tensor.spec.dtype.bitsize() as u64 / 8).max(1);
        let per_block = self.suited_to([tensor]).block_bytes / size;
        self.in_blocks_of(tensor, tensor.spec.bytes() / size, per_block, cost * size, |values| {
            work(values.start * size..values.end * size)
        })
    }

    /// As [`Executor::in_blocks`], for units that read equal shares of `tensor` in turn.
    pub(super) fn in_blocks_of(
        self,
        tensor: &Tensor,
        count: u64,
        per_block: u64,
        cost: u64,
        work: impl Fn(Range<u64>) -> Result<()> + Sync,
    ) -> Result<()> {
        match Tiling::of(tensor, count, self.block_bytes) {
            Some(tiling) => self.in_tiles(&tiling, cost, work),
            None => self.in_blocks(count, per_block, cost, work),
        }
    }

    fn in_tiles(
        self,
        tiling: &Tiling,
        cost: u64,
        work: impl Fn(Range<u64>) -> Result<()> + Sync,
    ) -> Result<()> {
        let on_tile = |runs: Runs| {
            for units in runs {
                work(units.clone())?;
                self.progress.advance((units.end - units.start) * cost)?;
            }
            Ok(())
        };
        tiling.map(on_tile).map(drop)
    }

    /// Calls `work` in parallel on `count` units in runs of `per_block`; each unit adds `cost` to the progress.
    pub(super) fn in_blocks(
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

impl Tensor {
    /// Prepares the tensor outside a run, where no progress is shown. For a stored tensor that costs nothing.
    pub fn prepared(&self) -> Result<Prepared> {
        Executor::new(&Progress::default()).prepare(self)
    }

    /// Whether the two have the same dtype, shape and bytes. It reads both up to their first difference.
    pub fn equals(&self, other: &Tensor) -> Result<bool> {
        /// Each switch between two packed groups rereads their tables, so steps are large.
        const STEP_BYTES: u64 = 4 << 20;
        if self.spec != other.spec {
            return Ok(false);
        }
        let size = self.spec.bytes();
        let own = self.prepared()?;
        let other = other.prepared()?;
        for start in (0..size).step_by(STEP_BYTES as usize) {
            let bytes = start..size.min(start + STEP_BYTES);
            if *own.read(bytes.clone())? != *other.read(bytes)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Checksum {
    /// The checksum of all the bytes of a file.
    pub fn of_file(path: &Path) -> Result<Checksum> {
        Checksum::of_opened(InputFile::open(path)?.into(), Executor::new(&Progress::default()))
    }

    pub fn of_opened(file: Arc<InputFile>, executor: Executor) -> Result<Checksum> {
        let shape = vec![file.size() as usize];
        let bytes = StoredTensor { dtype: Dtype::U8, shape, file, offset: 0 };
        executor.checksum(&bytes.into())
    }
}
