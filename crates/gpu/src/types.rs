//! Mirrors the enums and structs of `kernels/numbers.cuh` and `kernels/tiles.cuh`.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use ckptforge_codec::{Float, Number};
use ckptforge_engine::Spec;

use crate::lane::Buffer;

pub(crate) fn float_id(float: Float) -> u32 {
    match float {
        Float::Bf16 => 0,
        Float::F16 => 1,
        Float::F32 => 2,
    }
}

/// Returns the kernels' number for the type of `scales`. One-byte scales are E4M3, or else E8M0.
pub(crate) fn scale_id(scales: &Spec) -> u32 {
    scales.float().map_or(if scales.dtype == ckptforge_engine::Dtype::F8_E4M3 { 3 } else { 4 }, float_id)
}

pub(crate) fn number_id(number: Number) -> u32 {
    match number {
        Number::E4m3 => 0,
        Number::E5m2 => 1,
        Number::E4m3Fnuz => 2,
        Number::Int8 => 3,
        Number::E2m1 => 4,
        Number::Nf3 => 5,
        Number::Int4 => 6,
    }
}

/// Floats on the device.
#[derive(Clone, Copy)]
pub(crate) struct Floats {
    pub float: Float,
    pub buffer: Buffer,
}

impl Floats {
    pub fn count(self) -> u64 {
        (self.buffer.len / self.float.size()) as u64
    }
}

/// Maps each value to its scale. A tile is the rectangle of values that share a scale.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Tiles {
    rows: u64,
    width: u64,
    tile_rows: u64,
    tile_columns: u64,
    /// The number of tiles from the top of a matrix to its bottom.
    down: u64,
    /// The number of tiles along a row.
    across: u64,
}

impl Tiles {
    /// Gives one scale to every `span` consecutive values.
    pub fn spans(span: u64) -> Tiles {
        // A power of two spares the kernel a division.
        Tiles::blocks(1, span, [1, span.next_power_of_two()])
    }

    /// Gives one scale to each block of a stack of matrices. Blocks at the edges may be smaller.
    pub fn blocks(rows: u64, width: u64, block: [u64; 2]) -> Tiles {
        let [tile_rows, tile_columns] = block;
        let down = rows.div_ceil(tile_rows);
        let across = width.div_ceil(tile_columns);
        Tiles { rows, width, tile_rows, tile_columns, down, across }
    }

    pub(crate) fn tile_of(self, value: u64) -> u64 {
        let row = value / self.width;
        let band = row / self.rows * self.down + row % self.rows / self.tile_rows;
        band * self.across + value % self.width / self.tile_columns
    }

    /// Returns a range of tiles that includes the tile of each of `values`.
    pub(crate) fn around(self, values: &Range<u64>) -> Range<u64> {
        let first = self.tile_of(values.start);
        let last = self.tile_of(values.end - 1);
        if self.tile_rows == 1 || values.start / self.width == (values.end - 1) / self.width {
            first..last + 1
        } else {
            first - first % self.across..(last + 1).next_multiple_of(self.across)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The kernels read scales by these bounds, with no check of their own.
    #[test]
    fn the_tiles_around_any_values_hold_each_of_them() {
        for tiles in [Tiles::spans(5), Tiles::blocks(5, 7, [2, 3]), Tiles::blocks(5, 7, [1, 4])] {
            for values in (0..70).flat_map(|start| (start + 1..=70).map(move |end| start..end)) {
                let around = tiles.around(&values);
                assert!(values.clone().all(|value| around.contains(&tiles.tile_of(value))), "{values:?}");
                assert!(around.end <= tiles.tile_of(69) + 1, "{values:?}");
            }
        }
    }
}
