//! A matrix plus the product of two thin ones. This is the hot loop of a merge.

use std::ops::Range;

use ckptforge_codec::decode::{Findings, cast};
use ckptforge_codec::{Float, Isa};
use ckptforge_engine::{Buffer, Prepared, Result, Tensor, Transform};
use ckptforge_formats::decode::Output;
use ndarray::linalg::general_mat_mul;
use ndarray::{ArrayViewMut2, ShapeBuilder, s};

use super::factor::Factor;
use super::shared::Shared;
use super::values::{findings, float_of};

/// A block is widened, added to and rounded in tiles of at most this size, so that the F32 values stay in the cache.
/// A row of a tile is as long as the strips in which `cast` works, since each call of that has a fixed cost.
const TILE_ROWS: usize = 32;
const TILE_COLUMNS: usize = 2048;
/// The values from one row of a tile to the next. Rows that lay a power of two apart would compete for the cache.
const PITCH: usize = TILE_COLUMNS + 16;
const PITCH_BYTES: usize = PITCH * size_of::<f32>();

/// `scale * left * right`.
#[derive(Clone)]
pub(crate) struct Product {
    pub left: Factor,
    pub right: Factor,
    pub scale: f32,
}

impl Product {
    /// `weight` plus the product, which must have as many values. The result has the shape of `weight`.
    pub fn added_to(&self, weight: &Tensor, output: &Output) -> Tensor {
        let inputs = vec![weight.clone(), self.left.source.tensor.clone(), self.right.source.tensor.clone()];
        let transform =
            AddProduct { product: self.clone(), right: Shared::default(), output: output.clone() };
        output.tensor(transform, inputs, &weight.spec.shape, self.right.columns)
    }
}

/// Its units are rows.
struct AddProduct {
    product: Product,
    /// Every block needs the whole right factor, so the threads share one copy.
    right: Shared,
    output: Output,
}

impl Transform for AddProduct {
    /// The matrix crate repacks the right factor for each tile, which costs less for each value if a block has more rows.
    fn block_factor(&self) -> u64 {
        2
    }

    fn run(&self, inputs: &[Prepared], rows: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let isa = Isa::current();
        let width = self.product.right.columns;
        let from = float_of(&inputs[0]);
        let to = self.output.float;
        let right = self.right.get(|| self.product.right.read(&inputs[2], 0..self.product.right.rows))?;
        let mut left = self.product.left.read(&inputs[1], rows.start as usize..rows.end as usize)?;
        // With the scale applied here, whole tiles and ragged ones round alike, so the size of a block changes no bit.
        left *= self.product.scale;
        let weights = inputs[0].read_values(rows.start * width as u64..rows.end * width as u64)?;

        let mut buffer = Buffer::new(TILE_ROWS * PITCH_BYTES);
        let mut had_not_finite = false;
        let mut stored = Findings::default();
        for top in (0..left.nrows()).step_by(TILE_ROWS) {
            let height = TILE_ROWS.min(left.nrows() - top);
            for first in (0..width).step_by(TILE_COLUMNS) {
                let columns = TILE_COLUMNS.min(width - first);
                let row_bytes = columns * size_of::<f32>();
                let tile = &mut buffer[..height * PITCH_BYTES];
                let place = |row: usize, float: Float| {
                    let start = ((top + row) * width + first) * float.size();
                    start..start + columns * float.size()
                };
                for (row, wide) in tile.chunks_mut(PITCH_BYTES).enumerate() {
                    had_not_finite |=
                        cast(isa, from, &weights[place(row, from)], Float::F32, &mut wide[..row_bytes])
                            .not_finite;
                }
                let mut sums = ArrayViewMut2::from_shape(
                    (height, columns).strides((PITCH, 1)),
                    bytemuck::cast_slice_mut(tile),
                )
                .expect("a value for each place");
                let left = left.slice(s![top..top + height, ..]);
                general_mat_mul(1.0, &left, &right.slice(s![.., first..first + columns]), 1.0, &mut sums);
                for (row, wide) in tile.chunks(PITCH_BYTES).enumerate() {
                    let found =
                        cast(isa, Float::F32, &wide[..row_bytes], to, &mut outputs[0][place(row, to)]);
                    stored.not_finite |= found.not_finite;
                    stored.overflow |= found.overflow;
                }
            }
        }
        self.output.check(findings(had_not_finite, stored))
    }
}
