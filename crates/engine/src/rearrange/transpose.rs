//! Transposed matrices.
//!
//! A range of the result takes a little of every row of the source. So the executor, where it can, goes through the
//! result in tiles, and holds one [`Tile`] while it asks for that tile's part of each row.

use std::cell::RefCell;
use std::ops::Range;

use ckptforge_codec::{Isa, transpose};

use super::{each_matrix, element_bytes, stride};
use crate::blocks::Units;
use crate::buffer::Buffer;
use crate::error::Result;
use crate::spec::Spec;
use crate::tensor::{Access, Data, Prepared, Tensor, Transform};

/// The size of a tile, in blocks. A larger tile has longer rows on both sides, and so takes fewer reads and writes.
pub(crate) const TILE_BLOCKS: u64 = 32;

/// Up to this size, reading through the gap between two rows costs less than another read.
const SKIP_BYTES: u64 = 2048;

/// The most bytes that are gathered from the source at a time, and the most that come from one of its rows.
const BAND_BYTES: u64 = 512 << 10;
const BAND_WIDTH_BYTES: u64 = 16 << 10;

/// Rows that lie a power of two apart compete for the cache, so gathered rows are this much further apart.
const PADDING_BYTES: u64 = 64;

/// `tensor` must be a matrix.
pub fn transpose(tensor: &Tensor) -> Tensor {
    let spec = Spec::new(tensor.spec.dtype, [tensor.spec.shape[1], tensor.spec.shape[0]]);
    if let Data::Computed { computation, .. } = &tensor.data
        && computation.transform().access() == Access::Transposed
        && *computation.inputs[0].spec() == spec
    {
        return computation.inputs[0].tensor().clone();
    }
    if spec.shape.contains(&1) {
        return tensor.clone().viewed_as(spec);
    }
    let size = element_bytes(&spec);
    let units = Units { count: spec.values(), cost: size };
    let [transposed] = Tensor::computed(Transpose, [tensor.clone()], units, [(spec, size)]);
    transposed
}

/// Transposes each matrix of a stack.
pub fn transpose_each(stack: &Tensor) -> Tensor {
    each_matrix(stack, transpose)
}

/// A rectangle of a matrix that is to be transposed.
pub(crate) struct Tile<'a> {
    pub source: &'a Prepared,
    pub rows: Range<u64>,
    pub columns: Range<u64>,
}

/// A tile in memory, transposed.
struct Held {
    /// The address of the tile's source, which is borrowed for as long as the tile is held.
    source: *const Prepared,
    rows: Range<u64>,
    columns: Range<u64>,
    bytes: Buffer,
}

thread_local! {
    static HELD: RefCell<Option<Held>> = const { RefCell::new(None) };
}

/// Gives the thread back the tile that it held before, also in a panic.
struct Restore(Option<Held>);

impl Drop for Restore {
    fn drop(&mut self) {
        HELD.set(self.0.take());
    }
}

impl Tile<'_> {
    /// Reads the tile, and runs `work`. What that asks of the transposed matrix within the tile comes from memory.
    pub fn hold<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let Tile { source, rows, columns } = self;
        let values = (rows.end - rows.start) * (columns.end - columns.start);
        let mut bytes = Buffer::new((values * element_bytes(source.spec())) as usize);
        self.read_into(&mut bytes)?;
        let held = Held { source: *source, rows: rows.clone(), columns: columns.clone(), bytes };
        let _earlier = Restore(HELD.replace(Some(held)));
        work()
    }

    /// Fills `out` from the held tile, if this one is a part of one of its columns.
    fn copy_from_held(&self, out: &mut [u8]) -> bool {
        let Tile { source, rows, columns } = self;
        let has_it = |held: &&Held| {
            std::ptr::eq(held.source, *source)
                && columns.end == columns.start + 1
                && held.columns.contains(&columns.start)
                && held.rows.start <= rows.start
                && rows.end <= held.rows.end
        };
        HELD.with_borrow(|held| {
            let Some(held) = held.as_ref().filter(has_it) else { return false };
            let height = held.rows.end - held.rows.start;
            let first = (columns.start - held.columns.start) * height + rows.start - held.rows.start;
            out.copy_from_slice(&held.bytes[(first * element_bytes(source.spec())) as usize..][..out.len()]);
            true
        })
    }

    /// Fills `out` with the tile, transposed.
    fn read_into(&self, out: &mut [u8]) -> Result<()> {
        let size = element_bytes(self.source.spec());
        let column_bytes = (self.rows.end - self.rows.start) * size;
        let step = BAND_WIDTH_BYTES / size;
        let lefts = self.columns.clone().step_by(step as usize);
        for (left, out) in lefts.zip(out.chunks_mut((step * column_bytes) as usize)) {
            self.read_columns(left..self.columns.end.min(left + step), out)?;
        }
        Ok(())
    }

    fn read_columns(&self, columns: Range<u64>, out: &mut [u8]) -> Result<()> {
        let Tile { source, rows, .. } = self;
        let size = element_bytes(source.spec());
        let stride = stride(source.spec(), 0);
        let width = (columns.end - columns.start) * size;
        let reads_gaps = stride - width <= SKIP_BYTES;
        let pitch = if reads_gaps { stride } else { width + PADDING_BYTES };
        let band_rows = (BAND_BYTES / pitch).next_multiple_of(32).min(rows.end - rows.start);
        let mut band = Buffer::new((band_rows * pitch) as usize);
        for first in rows.clone().step_by(band_rows as usize) {
            let count = band_rows.min(rows.end - first);
            let start = first * stride + columns.start * size;
            if reads_gaps {
                source.read_into(start, &mut band[..((count - 1) * stride + width) as usize])?;
            } else {
                for (row, bytes) in (0..count).zip(band.chunks_mut(pitch as usize)) {
                    source.read_into(start + row * stride, &mut bytes[..width as usize])?;
                }
            }
            transpose::rectangle(
                Isa::current(),
                size as usize,
                [count as usize, (width / size) as usize],
                (&band, pitch as usize),
                (
                    &mut out[((first - rows.start) * size) as usize..],
                    ((rows.end - rows.start) * size) as usize,
                ),
            );
        }
        Ok(())
    }
}

struct Transpose;

impl Transform for Transpose {
    fn block_factor(&self) -> u64 {
        TILE_BLOCKS
    }

    fn access(&self) -> Access {
        Access::Transposed
    }

    fn run(&self, inputs: &[Prepared], values: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let source = &inputs[0];
        let height = source.spec().shape[0] as u64;
        let size = element_bytes(source.spec());
        let mut at = values.start;
        while at < values.end {
            // Copy whole rows of the result where possible. A block may start or end inside a row.
            let column = at / height;
            let row = at % height;
            let left = values.end - at;
            let (rows, columns) = if row == 0 && left >= height {
                (0..height, left / height)
            } else {
                (row..height.min(row + left), 1)
            };
            let count = (rows.end - rows.start) * columns;
            let out = &mut outputs[0][((at - values.start) * size) as usize..][..(count * size) as usize];
            let tile = Tile { source, rows, columns: column..column + columns };
            if !tile.copy_from_held(out) {
                tile.read_into(out)?;
            }
            at += count;
        }
        Ok(())
    }
}
