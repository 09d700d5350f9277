//! A tensor that is not stored in row order, such as a transposed one.

use crate::error::Result;

/// How many values are sorted at a time. This bounds the memory that a read takes.
const BATCH: usize = 1 << 17;
/// Reading this much between two values is cheaper than another system call.
const GAP_BYTES: u64 = 4096;
const READ_BYTES: u64 = 256 << 10;

/// Fills a buffer from an offset of the file that holds the tensor.
pub(crate) type ReadAt<'a> = &'a dyn Fn(u64, &mut [u8]) -> Result<()>;

/// One axis of a tensor. Both fields count values.
pub(crate) struct Axis {
    pub size: u64,
    pub stride: u64,
}

pub(crate) struct Strided {
    /// The offset in the file of the tensor's first value.
    pub start: u64,
    /// The bytes of one value.
    pub width: u64,
    pub axes: Vec<Axis>,
}

impl Strided {
    /// Fills `out` from `offset` of the tensor in row order.
    pub fn read_at(&self, offset: u64, out: &mut [u8], read: ReadAt) -> Result<()> {
        let width = self.width as usize;
        let skip = (offset % self.width) as usize;
        let mut values = vec![0; (skip + out.len()).next_multiple_of(width)];
        let firsts = (offset / self.width..).step_by(BATCH);
        firsts
            .zip(values.chunks_mut(BATCH * width))
            .try_for_each(|(first, out)| self.gather(first, out, read))?;
        out.copy_from_slice(&values[skip..][..out.len()]);
        Ok(())
    }

    /// Whether this is a matrix of `shape` whose columns lie end to end.
    pub fn is_in_column_order(&self, shape: [usize; 2]) -> bool {
        let [rows, columns] = shape.map(|size| size as u64);
        self.axes.iter().map(|axis| (axis.size, axis.stride)).eq([(rows, 1), (columns, rows)])
    }

    /// Where value number `index` is in the file.
    fn position(&self, index: u64) -> u64 {
        let mut rest = index;
        let mut values_before = 0;
        for axis in self.axes.iter().rev() {
            values_before += rest % axis.size * axis.stride;
            rest /= axis.size;
        }
        self.start + values_before * self.width
    }

    /// Reads the values in the file's order, so that neighbours there share a read.
    fn gather(&self, first: u64, out: &mut [u8], read: ReadAt) -> Result<()> {
        let width = self.width as usize;
        let mut places: Vec<(u64, usize)> =
            (0..out.len() / width).map(|at| (self.position(first + at as u64), at * width)).collect();
        places.sort_unstable();
        let mut bytes = Vec::new();
        for run in places.chunk_by(|a, b| b.0 - a.0 <= GAP_BYTES && a.0 / READ_BYTES == b.0 / READ_BYTES) {
            let from = run[0].0;
            bytes.resize((run[run.len() - 1].0 - from) as usize + width, 0);
            read(from, &mut bytes)?;
            for (position, to) in run {
                out[*to..][..width].copy_from_slice(&bytes[(position - from) as usize..][..width]);
            }
        }
        Ok(())
    }
}
