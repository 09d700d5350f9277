//! Transposes matrices in square tiles, whose rows are one cache line each.

use fearless_simd::prelude::*;
use fearless_simd::{u8x16, u16x8, u32x4};

use crate::Isa;
use crate::isa::vectorised;

/// The bytes of one row of a tile.
pub const LINE: usize = 64;

/// Transposes the first `rows` by `columns` elements of `from` into `to`. Elements have `size` bytes, which is 2 or 4,
/// and both counts are whole tiles. Each pitch is the bytes from the start of one row to that of the next.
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
                    for (column, line) in lines.into_iter().enumerate() {
                        line.to_bytes().store_slice(&mut to[(left + column) * to_pitch + top * size..][..16]);
                    }
                }
            }
        };
    }
    vectorised!(isa, simd => {
        if size == 2 {
            each_square!(simd, u16x8, 8);
        } else {
            each_square!(simd, u32x4, 4);
        }
    })
}
