//! Launches `kernels/df11_decode.cuh`, `kernels/df11_encode.cuh`, and dfloat11's own kernel.

use std::ops::Range;

use ckptforge_codec::df11::{BLOCK_BITS, BLOCK_BYTES, BLOCK_GAP_BYTES, Codebook, MAX_LUT_ROWS, Stream};
use ckptforge_engine::Result;
use ckptforge_formats::df11::Df11Group;

use crate::compare::Mismatches;
use crate::driver::OFFICIAL;
use crate::error::GpuError;
use crate::lane::{Buffer, Grid, Lane, RUN, pointer, value};

/// The number of threads in a block of the decoders, the histogram and the scan.
const WIDE_THREADS: u64 = 512;

/// The number of thread blocks for each multiprocessor, in kernels that are costly to start. Each block then
/// loops over its share of the work.
const RESIDENT_BLOCKS: u64 = 4;

/// The shared memory that the official kernel needs in addition to its decoded values.
const OFFICIAL_SHARED_BYTES: u32 = 2052;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Df11Kernel {
    Ours,
    /// The kernel of the dfloat11 package.
    Official,
}

/// The parts of a DF11 group that depend on its Huffman codes.
pub(crate) struct Packed {
    pub stream: Vec<u8>,
    pub gaps: Vec<u8>,
    pub positions: Vec<u32>,
}

/// The result of the encoder's first pass over BF16 values.
pub(crate) struct Scanned {
    pub sign_mantissa: Vec<u8>,
    /// The number of values with each exponent.
    pub counts: [u64; 256],
}

fn wide_grid(blocks: u64) -> Grid {
    Grid { blocks, threads: WIDE_THREADS, shared_bytes: 0 }
}

impl Lane {
    /// Decodes the blocks that begin in `values`, as a group of their own, and compares them.
    /// The CPU must have found its tables and stream sound.
    pub fn check_df11(
        &mut self,
        group: &Df11Group,
        kernel: Df11Kernel,
        values: Range<u64>,
    ) -> Result<Mismatches> {
        let starts = &group.positions[..group.positions.len().saturating_sub(1)];
        let [first, end] =
            [values.start, values.end].map(|edge| starts.partition_point(|start| u64::from(*start) < edge));
        if first == end {
            return Ok(Mismatches::default());
        }
        let edges = &group.positions[first..=end];
        let rows = group.luts.len() / 256;
        let fullest = edges.windows(2).map(|block| block[1].wrapping_sub(block[0])).max().unwrap_or(0);
        if !edges.is_sorted() || u64::from(fullest) > BLOCK_BITS || !(2..=MAX_LUT_ROWS).contains(&rows) {
            return Err(GpuError::Unsuitable("a damaged DF11 group").into());
        }
        let origin = u64::from(edges[0]);
        let count = edges[end - first] - edges[0];
        let (first, blocks) = (first as u64, (end - first) as u64);

        let luts = self.upload(&group.luts)?;
        let positions = self.upload(&edges.iter().map(|edge| edge - edges[0]).collect::<Vec<_>>())?;
        // The last thread of a block looks into the next chunk, and at the next byte of gaps.
        let stream = self.read(&group.stream, first * BLOCK_BYTES, (blocks * BLOCK_BYTES + 8) as usize)?;
        let gaps =
            self.read(&group.gaps, first * BLOCK_GAP_BYTES, (blocks * BLOCK_GAP_BYTES + 1) as usize)?;
        let raw = self.read(&group.sign_mantissa, origin, count as usize)?;
        // Cleared, so that an earlier kernel's answer cannot pass for this one's.
        let out = self.zeros(2 * count as usize)?;
        let (name, blocks, shared_bytes, arguments) = match kernel {
            Df11Kernel::Ours => {
                let mut arguments = vec![pointer(luts), value(rows as u32)];
                arguments.extend([stream, gaps, positions].map(pointer));
                arguments.extend([value(blocks as u32), pointer(raw), pointer(out)]);
                (c"df11_decode", blocks.min(self.resident_blocks()), fullest + 16, arguments)
            }
            Df11Kernel::Official => {
                let stored =
                    group.stream.spec().bytes().saturating_sub(first * BLOCK_BYTES).min(stream.len as u64);
                let mut arguments = Vec::from([luts, stream, raw, positions, gaps, out].map(pointer));
                arguments.extend([rows as u32, stored as u32, count].map(value));
                (OFFICIAL, blocks, OFFICIAL_SHARED_BYTES + 2 * fullest, arguments)
            }
        };
        // SAFETY: the positions rise from 0 to `count`, which the raw bytes and the output hold. Shared
        // memory holds the fullest block, and the stream and the gaps are padded as both kernels need.
        unsafe { self.launch(name, Grid { shared_bytes, ..wide_grid(blocks) }, arguments) }?;
        let expected = self.read(&group.values, 2 * origin, out.len)?;
        self.compare_bytes(out, expected, 2 * origin)
    }

    fn resident_blocks(&self) -> u64 {
        self.multiprocessors * RESIDENT_BLOCKS
    }

    /// Splits off the sign and mantissa of each of the BF16 `values`, and counts their exponents.
    pub fn df11_histogram(&mut self, values: Buffer) -> Result<Scanned> {
        let count = values.len as u64 / 2;
        let raw = self.scratch(values.len / 2)?;
        let counts = self.zeros(8 * 256)?;
        let grid = wide_grid(count.div_ceil(RUN * WIDE_THREADS).min(self.resident_blocks()));
        // SAFETY: the input and the raw bytes hold `count` values, and the counts every exponent.
        unsafe {
            self.launch(
                c"df11_histogram",
                grid,
                [pointer(values), value(count), pointer(raw), pointer(counts)],
            )
        }?;
        Ok(Scanned { sign_mantissa: self.download(raw)?, counts: self.download(counts)?[0] })
    }

    /// Encodes a whole group.
    ///
    /// # Safety
    /// `totals` must describe the stream that `book` makes of `values`, because it sizes the outputs.
    pub unsafe fn df11_pack(&mut self, values: Buffer, book: &Codebook, totals: Stream) -> Result<Packed> {
        let count = totals.values;
        let book = self.upload(&book.table())?;
        let grid = Grid::covering(count, RUN);
        let bits = self.scratch(4 * grid.blocks as usize)?;
        let starts = self.scratch(8 * grid.blocks as usize)?;
        let stream = self.zeros(totals.bytes() as usize)?;
        let gaps = self.zeros(totals.gap_bytes() as usize)?;
        let positions = self.zeros(4 * totals.positions() as usize)?;
        let inputs = || [pointer(values), value(count), pointer(book)].into_iter();
        let measuring: Vec<_> = inputs().chain([pointer(bits)]).collect();
        let scanning = [pointer(bits), value(grid.blocks), pointer(starts)];
        let packing: Vec<_> = inputs().chain([starts, stream, gaps, positions].map(pointer)).collect();
        // SAFETY: each block of threads has its entry of `bits` and `starts`, and `totals` sized the rest.
        unsafe {
            self.launch(c"df11_measure", grid, measuring)?;
            self.launch(c"df11_scan", wide_grid(1), scanning)?;
            self.launch(c"df11_pack", grid, packing)?;
        }
        Ok(Packed {
            stream: self.download(stream)?,
            gaps: self.download(gaps)?,
            positions: self.download(positions)?,
        })
    }
}
