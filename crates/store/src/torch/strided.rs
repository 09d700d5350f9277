//! A tensor that is not stored in row order, such as a transposed one.

use std::sync::Arc;

use crate::error::Result;
use crate::file::InputFile;

/// Values to sort at a time, which bounds the memory.
const BATCH: usize = 1 << 17;
/// Reading this much between two values is cheaper than another system call.
const GAP_BYTES: u64 = 4096;
const READ_BYTES: u64 = 256 << 10;

pub(crate) struct Strided {
    pub file: Arc<InputFile>,
    pub start: u64,
    /// The bytes of one value.
    pub width: u64,
    /// The size and the stride of each axis, in values.
    pub axes: Vec<(u64, u64)>,
}

impl Strided {
    /// Fills `out` from `offset` of the tensor in row order.
    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let (width, skip) = (self.width as usize, (offset % self.width) as usize);
        let mut values = vec![0; (skip + out.len()).next_multiple_of(width)];
        let firsts = (offset / self.width..).step_by(BATCH);
        firsts.zip(values.chunks_mut(BATCH * width)).try_for_each(|(first, out)| self.gather(first, out))?;
        out.copy_from_slice(&values[skip..][..out.len()]);
        Ok(())
    }

    /// Where value number `index` is in the file.
    fn position(&self, index: u64) -> u64 {
        let step = |(rest, at), (size, stride): &(u64, u64)| (rest / size, at + rest % size * stride);
        self.start + self.axes.iter().rev().fold((index, 0), step).1 * self.width
    }

    /// Reads the values in the file's order, so that neighbours there share a read.
    fn gather(&self, first: u64, out: &mut [u8]) -> Result<()> {
        let width = self.width as usize;
        let mut places: Vec<(u64, usize)> =
            (0..out.len() / width).map(|at| (self.position(first + at as u64), at * width)).collect();
        places.sort_unstable();
        let mut bytes = Vec::new();
        for run in places.chunk_by(|a, b| b.0 - a.0 <= GAP_BYTES && a.0 / READ_BYTES == b.0 / READ_BYTES) {
            let from = run[0].0;
            bytes.resize((run[run.len() - 1].0 - from) as usize + width, 0);
            self.file.read_at(from, &mut bytes)?;
            for (position, to) in run {
                out[*to..][..width].copy_from_slice(&bytes[(position - from) as usize..][..width]);
            }
        }
        Ok(())
    }
}
