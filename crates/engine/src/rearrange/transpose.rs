//! Transposed matrices.

use std::ops::Range;

use ckptforge_codec::{Isa, transpose};

use super::{each_matrix, element_bytes, stride};
use crate::blocks::Units;
use crate::buffer::Buffer;
use crate::error::Result;
use crate::spec::Spec;
use crate::tensor::{Prepared, Tensor, Transform};

/// The source's rows are gathered this many at a time, which fills whole cache lines of the result.
const BAND_ROWS: usize = 256;

/// Up to this size, reading through the gap between two rows costs less than another read.
const SKIP_BYTES: u64 = 4096;

/// The most bytes that are gathered from the source at a time.
const BAND_BYTES: u64 = 1 << 20;

/// `tensor` must be a matrix.
pub fn transpose(tensor: &Tensor) -> Tensor {
    let spec = Spec::new(tensor.spec.dtype, [tensor.spec.shape[1], tensor.spec.shape[0]]);
    let size = element_bytes(&spec);
    let units = Units { count: spec.values(), cost: size };
    let [transposed] = Tensor::computed(Transpose, [tensor.clone()], units, [(spec, size)]);
    transposed
}

/// Transposes each matrix of a stack.
pub fn transpose_each(stack: &Tensor) -> Tensor {
    each_matrix(stack, transpose)
}

struct Transpose;

impl Transform for Transpose {
    /// A block takes a little of every row of the source, so larger blocks mean far fewer reads.
    fn block_factor(&self) -> u64 {
        32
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
            copy_rectangle(source, rows, column..column + columns, out)?;
            at += count;
        }
        Ok(())
    }
}

/// Transposes the rectangle of `source` at `rows` and `columns` into `out`.
fn copy_rectangle(source: &Prepared, rows: Range<u64>, columns: Range<u64>, out: &mut [u8]) -> Result<()> {
    let size = element_bytes(source.spec());
    let stride = stride(source.spec(), 0);
    let width = (columns.end - columns.start) * size;
    let reads_gaps = stride - width <= SKIP_BYTES;
    let pitch = if reads_gaps { stride } else { width };
    let band_rows = (BAND_BYTES / pitch).clamp(1, BAND_ROWS as u64);
    // Whole tiles are the fastest.
    let band_rows = if band_rows > 32 { band_rows / 32 * 32 } else { band_rows };
    let mut band = Buffer::new((band_rows * pitch) as usize);
    for first in rows.clone().step_by(band_rows as usize) {
        let count = band_rows.min(rows.end - first);
        let start = first * stride + columns.start * size;
        if reads_gaps {
            source.read_into(start, &mut band[..((count - 1) * stride + width) as usize])?;
        } else {
            for (row, bytes) in (0..count).zip(band.chunks_mut(width as usize)) {
                source.read_into(start + row * stride, bytes)?;
            }
        }
        let band = Band {
            bytes: &band[..(count * pitch) as usize],
            pitch: (pitch / size) as usize,
            first: (first - rows.start) as usize,
            height: (rows.end - rows.start) as usize,
        };
        match size {
            1 => band.scatter::<1>(out),
            2 => band.scatter::<2>(out),
            4 => band.scatter::<4>(out),
            _ => band.scatter::<8>(out),
        }
    }
    Ok(())
}

/// Some rows of a rectangle.
struct Band<'a> {
    bytes: &'a [u8],
    /// The elements from the start of one row to that of the next.
    pitch: usize,
    /// The first row's place in the rectangle, and the rectangle's number of rows.
    first: usize,
    height: usize,
}

impl Band<'_> {
    /// Writes the band's part of each row of `out`, whose elements have `SIZE` bytes.
    fn scatter<const SIZE: usize>(&self, out: &mut [u8]) {
        let rows = self.bytes.len() / SIZE / self.pitch;
        let columns = out.len() / SIZE / self.height;
        let side = transpose::LINE / SIZE;
        let mut tiled = [0, 0];
        if [2, 4].contains(&SIZE) {
            tiled = [rows, columns].map(|count| count / side * side);
            // The result's rows lie far apart, so each is put together in the cache and then written in one run.
            let run = tiled[0] * SIZE;
            let mut staged = Buffer::new(side * run);
            for left in (0..tiled[1]).step_by(side).filter(|_| run > 0) {
                let from = (&self.bytes[left * SIZE..], self.pitch * SIZE);
                transpose::tiles(Isa::current(), SIZE, [tiled[0], side], from, (&mut staged, run));
                for (column, bytes) in (left..).zip(staged.chunks(run)) {
                    out[(column * self.height + self.first) * SIZE..][..run].copy_from_slice(bytes);
                }
            }
        }
        self.scatter_rest::<SIZE>(0..tiled[0], tiled[1]..columns, out);
        self.scatter_rest::<SIZE>(tiled[0]..rows, 0..columns, out);
    }

    fn scatter_rest<const SIZE: usize>(&self, rows: Range<usize>, columns: Range<usize>, out: &mut [u8]) {
        /// Rows that lie a power of two apart compete for the cache, so only so many are read together.
        const TOGETHER: usize = 8;
        let elements = self.bytes.as_chunks::<SIZE>().0;
        let targets = out.as_chunks_mut::<SIZE>().0;
        let whole = rows.end - rows.len() % TOGETHER;
        for left in columns.clone().step_by(TOGETHER) {
            let count = TOGETHER.min(columns.end - left);
            let row_at = |row: usize| &elements[row * self.pitch + left..][..count];
            for top in (rows.start..whole).step_by(TOGETHER) {
                let rows: [_; TOGETHER] = std::array::from_fn(|row| row_at(top + row));
                for column in 0..count {
                    let target = &mut targets[(left + column) * self.height + self.first + top..][..TOGETHER];
                    target.copy_from_slice(&rows.map(|row| row[column]));
                }
            }
            for row in whole..rows.end {
                for (column, element) in row_at(row).iter().enumerate() {
                    targets[(left + column) * self.height + self.first + row] = *element;
                }
            }
        }
    }
}
