//! Compares whole tensors on the device, a piece at a time.
//!
//! Each thread has a lane, so some read into pinned memory while the copies and kernels of others run.
//! Memory grows with the threads, never with a tensor.

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use ckptforge_codec::Float;
use ckptforge_codec::compare::{Difference, Limit};
use ckptforge_engine::{Executor, Prepared, Result};
use ckptforge_formats::df11::Df11Group;

use crate::compare::Mismatches;
use crate::decode::Coded;
use crate::df11::Df11Kernel;
use crate::driver::Context;
use crate::error::GpuError;
use crate::lane::{Buffer, Lane};
use crate::official::OfficialPtx;
use crate::types::Floats;

/// The number of the executor's blocks in one piece. A piece then has about a million values.
const PIECE_BLOCKS: u64 = 8;

/// The first CUDA device, with the kernels loaded.
pub struct Gpu {
    context: Arc<Context>,
    idle_lanes: Mutex<Vec<Lane>>,
}

/// One side of a comparison.
pub enum Operand<'a> {
    /// Codes and scales, which the device decodes.
    Coded(Coded),
    /// FP8 with a scale of 1, which the device decodes too. It has no ceilings.
    Unscaled(Coded),
    /// Floats, which the CPU reads or decodes.
    Floats { values: &'a Prepared, ceilings: Option<&'a Prepared> },
}

impl Gpu {
    /// Opens the first device. If `official_ptx` is given, dfloat11's kernel is loaded too.
    pub fn open(official_ptx: Option<&Path>) -> Result<Gpu> {
        let official = official_ptx.map(OfficialPtx::read).transpose()?;
        let context = Arc::new(Context::open(official.as_ref())?);
        Ok(Gpu { context, idle_lanes: Mutex::default() })
    }

    pub fn name(&self) -> &str {
        &self.context.name
    }

    /// Lists the DF11 decoders that are loaded.
    pub fn df11_kernels(&self) -> Vec<Df11Kernel> {
        let mut kernels = vec![Df11Kernel::Ours];
        if self.context.has_official() {
            kernels.push(Df11Kernel::Official);
        }
        kernels
    }

    /// Runs `work` on an idle lane, or on a new one if all are busy.
    pub(crate) fn on_lane<T>(&self, work: impl FnOnce(&mut Lane) -> Result<T>) -> Result<T> {
        let idle_lanes = || self.idle_lanes.lock().unwrap_or_else(PoisonError::into_inner);
        let idle = idle_lanes().pop();
        let mut lane = idle.map_or_else(|| Lane::new(self.context.clone()), Ok)?;
        lane.reset()?;
        let result = work(&mut lane);
        idle_lanes().push(lane);
        result
    }

    /// Cuts `count` values into pieces, runs `look` on each, and returns the results in order.
    fn survey<T: Send>(
        &self,
        executor: Executor,
        count: u64,
        value_bytes: u64,
        look: impl Fn(&mut Lane, Range<u64>) -> Result<T> + Sync,
    ) -> Result<impl Iterator<Item = T>> {
        let mut in_pieces = executor;
        in_pieces.block_bytes *= PIECE_BLOCKS;
        Ok(in_pieces
            .survey(count, value_bytes, |values| self.on_lane(|lane| look(lane, values)))?
            .into_iter())
    }

    /// Compares two tensors of one size.
    pub fn mismatches(
        &self,
        found: &Prepared,
        original: &Prepared,
        executor: Executor,
    ) -> Result<Mismatches> {
        let pieces = self.survey(executor, found.spec().bytes(), 1, |lane, bytes| {
            let len = (bytes.end - bytes.start) as usize;
            let found = lane.read(found, bytes.start, len)?;
            let original = lane.read(original, bytes.start, len)?;
            lane.compare_bytes(found, original, bytes.start)
        })?;
        Ok(pieces.fold(Mismatches::default(), Mismatches::merge))
    }

    /// Compares `count` values, and returns one difference for each of the executor's blocks. The results
    /// equal the CPU's bit for bit.  The ceilings come from `found`, and each
    /// value adds `value_bytes` to the progress.
    pub fn differences(
        &self,
        [found, original]: [&Operand; 2],
        count: u64,
        value_bytes: u64,
        limit: Limit,
        executor: Executor,
    ) -> Result<Vec<Difference>> {
        let pieces = self.survey(executor, count, value_bytes, |lane, values| {
            let (found, ceilings) = found.put(lane, &values, true)?;
            let (original, _) = original.put(lane, &values, false)?;
            lane.compare_values(found, original, ceilings, limit, executor.block_bytes / 2)
        })?;
        Ok(pieces.flatten().collect())
    }

    /// Decodes a group with `kernel`, and finds the bytes that differ from the CPU's.
    pub fn df11_mismatches(
        &self,
        group: &Df11Group,
        kernel: Df11Kernel,
        executor: Executor,
    ) -> Result<Mismatches> {
        let count = group.sign_mantissa.spec().bytes();
        let pieces =
            self.survey(executor, count, 2, |lane, values| lane.check_df11(group, kernel, values))?;
        Ok(pieces.fold(Mismatches::default(), Mismatches::merge))
    }
}

impl Operand<'_> {
    fn put(
        &self,
        lane: &mut Lane,
        range: &Range<u64>,
        with_ceilings: bool,
    ) -> Result<(Floats, Option<Buffer>)> {
        match self {
            Operand::Coded(coded) => lane.decode(coded, range, Float::F32, with_ceilings),
            Operand::Unscaled(coded) => lane.decode(coded, range, Float::F32, false),
            Operand::Floats { values, ceilings } => {
                let float =
                    values.spec().float().ok_or(GpuError::Unsuitable("values that are not floats"))?;
                let count = (range.end - range.start) as usize;
                let mut read =
                    |tensor, size: usize| lane.read(tensor, range.start * size as u64, count * size);
                let buffer = read(values, float.size())?;
                let ceilings = ceilings.filter(|_| with_ceilings).map(|ceilings| read(ceilings, 4));
                Ok((Floats { float, buffer }, ceilings.transpose()?))
            }
        }
    }
}
