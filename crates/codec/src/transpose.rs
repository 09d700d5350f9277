//! Transposes matrices in memory.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{u8x16, u16x8, u32x4};

use crate::Isa;
use crate::isa::vectorised;

/// The bytes of one row of a tile.
const VECTOR: usize = 16;
const CACHE_LINE: usize = 64;

/// The rows of the source that are transposed together, few enough to stay in the first cache.
const BAND_ROWS: usize = 256;

/// As [`tiles`], for any counts, and also for elements of 8 bytes.
pub fn rectangle(
    isa: Isa,
    size: usize,
    [rows, columns]: [usize; 2],
    (from, from_pitch): (&[u8], usize),
    (to, to_pitch): (&mut [u8], usize),
) {
    let side = VECTOR / size;
    let strip = CACHE_LINE / size;
    let tiled_rows = if size == 8 { 0 } else { rows / side * side };
    let tiled_columns = columns / side * side;
    let mut staged = [0; CACHE_LINE * BAND_ROWS];
    for left in (0..tiled_columns).step_by(strip) {
        let width = strip.min(tiled_columns - left);
        for top in (0..tiled_rows).step_by(BAND_ROWS) {
            let height = BAND_ROWS.min(tiled_rows - top);
            let from = (&from[top * from_pitch + left * size..], from_pitch);
            let to = &mut to[left * to_pitch + top * size..];
            if to_pitch <= BAND_ROWS {
                tiles(isa, size, [height, width], from, (to, to_pitch));
                continue;
            }
            // The result's rows lie far apart, so each is put together in the cache and then written in one run.
            let run = height * size;
            tiles(isa, size, [height, width], from, (&mut staged, run));
            for (to, bytes) in to.chunks_mut(to_pitch).zip(staged[..width * run].chunks(run)) {
                to[..run].copy_from_slice(bytes);
            }
        }
    }
    let copy = match size {
        1 => one_by_one::<1>,
        2 => one_by_one::<2>,
        4 => one_by_one::<4>,
        _ => one_by_one::<8>,
    };
    copy(0..tiled_rows, tiled_columns..columns, (from, from_pitch), (to, to_pitch));
    copy(tiled_rows..rows, 0..columns, (from, from_pitch), (to, to_pitch));
}

/// Copies what is too narrow or too short for a tile. The inner loop runs along the longer side.
fn one_by_one<const SIZE: usize>(
    rows: Range<usize>,
    columns: Range<usize>,
    (from, from_pitch): (&[u8], usize),
    (to, to_pitch): (&mut [u8], usize),
) {
    let from = from.as_chunks::<SIZE>().0;
    let to = to.as_chunks_mut::<SIZE>().0;
    let from_pitch = from_pitch / SIZE;
    let to_pitch = to_pitch / SIZE;
    if rows.len() < VECTOR && rows.len() < columns.len() {
        for row in rows {
            let elements = &from[row * from_pitch..][columns.clone()];
            for (to, element) in to[columns.start * to_pitch + row..].chunks_mut(to_pitch).zip(elements) {
                to[0] = *element;
            }
        }
    } else if !rows.is_empty() {
        for column in columns {
            let elements = from[rows.start * from_pitch + column..].chunks(from_pitch);
            for (to, element) in to[column * to_pitch..][rows.clone()].iter_mut().zip(elements) {
                *to = element[0];
            }
        }
    }
}

/// Transposes the first `rows` by `columns` elements of `from` into `to`. Elements have `size` bytes, which is 1, 2 or 4,
/// and both counts are whole tiles of 16 bytes a side. Each pitch is the bytes from the start of one row to that of the next.
pub fn tiles(
    isa: Isa,
    size: usize,
    [rows, columns]: [usize; 2],
    (from, from_pitch): (&[u8], usize),
    (to, to_pitch): (&mut [u8], usize),
) {
    // A tile is done in squares of one 128-bit vector a row, which stay in registers.
    macro_rules! each_square {
        ($simd:ident, $vector:ident, $side:literal) => {
            for left in (0..columns).step_by($side) {
                for top in (0..rows).step_by($side) {
                    let mut lines = [$vector::splat($simd, 0); $side];
                    for (row, line) in lines.iter_mut().enumerate() {
                        *line =
                            u8x16::from_slice($simd, &from[(top + row) * from_pitch + left * size..][..16])
                                .bitcast();
                    }
                    // Each round rotates the bits of an element's index by one place.
                    for _ in 0..usize::ilog2($side) {
                        let before = lines;
                        for at in 0..$side / 2 {
                            (lines[2 * at], lines[2 * at + 1]) =
                                before[at].interleave(before[at + $side / 2]);
                        }
                    }
                    for (column, line) in lines.iter().enumerate() {
                        line.to_bytes().store_slice(&mut to[(left + column) * to_pitch + top * size..][..16]);
                    }
                }
            }
        };
    }
    vectorised!(isa, simd => {
        match size {
            1 => each_square!(simd, u8x16, 16),
            2 => each_square!(simd, u16x8, 8),
            _ => each_square!(simd, u32x4, 4),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rectangles_of_any_shape_transpose_as_the_plain_twin() {
        let mut random = fastrand::Rng::with_seed(9);
        let shapes = [[1, 1], [2, 300], [300, 3], [16, 16], [64, 96], [17, 83], [531, 70]];
        for isa in Isa::available() {
            for (size, [rows, columns]) in
                [1, 2, 4, 8].into_iter().flat_map(|size| shapes.map(|shape| (size, shape)))
            {
                let pitch = (columns + 5) * size;
                let from: Vec<u8> = (0..rows * pitch - 5 * size).map(|_| random.u8(..)).collect();
                let element = |at: usize| &from[at % rows * pitch + at / rows * size..][..size];
                let mut to = vec![0; rows * columns * size];
                rectangle(isa, size, [rows, columns], (&from, pitch), (&mut to, rows * size));
                assert!((0..rows * columns).flat_map(element).eq(&to), "{rows} x {columns} x {size} {isa:?}");
            }
        }
    }
}
