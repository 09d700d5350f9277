//! A matrix plus the product of two thin ones. This is the hot loop of a merge.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use ckptforge_codec::decode::{Findings, cast};
use ckptforge_codec::{Float, Isa};
use ckptforge_engine::{Buffer, Prepared, Result, Tensor, Transform};
use ckptforge_formats::decode::Output;
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayViewMut2, s};

use super::factor::Factor;
use super::values::{findings, float_of};

/// A block is widened, added to and rounded in tiles of at most this size, so that the F32 values stay in the cache.
const TILE_ROWS: usize = 64;
const TILE_COLUMNS: usize = 512;

/// How many right factors a thread keeps. Several adapters on one weight take one each.
const KEPT_FACTORS: usize = 4;
/// The most values in those, unless one alone has more.
const KEPT_VALUES: usize = 2 << 20;

thread_local! {
    /// The right factors that this thread used last. A factor is freed when no thread has it here, so memory does not
    /// grow with the adapter.
    static KEPT: RefCell<VecDeque<Arc<Array2<f32>>>> = const { RefCell::new(VecDeque::new()) };
}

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
        let transform = AddProduct { product: self.clone(), right: Mutex::default(), output: output.clone() };
        output.tensor(transform, inputs, &weight.spec.shape, self.right.columns)
    }
}

/// Its units are rows.
struct AddProduct {
    product: Product,
    /// Every block needs the whole right factor, so the threads share one copy.
    right: Mutex<Weak<Array2<f32>>>,
    output: Output,
}

impl AddProduct {
    fn right(&self, tensor: &Prepared) -> Result<Arc<Array2<f32>>> {
        let mut shared = self.right.lock().unwrap_or_else(PoisonError::into_inner);
        let right = match shared.upgrade() {
            Some(right) => right,
            None => Arc::new(self.product.right.read(tensor, 0..self.product.right.rows)?),
        };
        *shared = Arc::downgrade(&right);
        drop(shared);
        KEPT.with_borrow_mut(|kept| {
            kept.retain(|other| !Arc::ptr_eq(other, &right));
            kept.truncate(KEPT_FACTORS - 1);
            while !kept.is_empty()
                && kept.iter().chain([&right]).map(|factor| factor.len()).sum::<usize>() > KEPT_VALUES
            {
                kept.pop_back();
            }
            kept.push_front(right.clone());
        });
        Ok(right)
    }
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
        let right = self.right(&inputs[2])?;
        let mut left = self.product.left.read(&inputs[1], rows.start as usize..rows.end as usize)?;
        // With the scale applied here, whole tiles and ragged ones round alike, so the size of a block changes no bit.
        left *= self.product.scale;
        let weights = inputs[0].read_values(rows.start * width as u64..rows.end * width as u64)?;

        let mut buffer = Buffer::new(TILE_ROWS * TILE_COLUMNS * size_of::<f32>());
        let mut had_not_finite = false;
        let mut stored = Findings::default();
        for top in (0..left.nrows()).step_by(TILE_ROWS) {
            let height = TILE_ROWS.min(left.nrows() - top);
            for first in (0..width).step_by(TILE_COLUMNS) {
                let columns = TILE_COLUMNS.min(width - first);
                let row_bytes = columns * size_of::<f32>();
                let tile = &mut buffer[..height * row_bytes];
                let place = |row: usize, float: Float| {
                    let start = ((top + row) * width + first) * float.size();
                    start..start + columns * float.size()
                };
                for (row, wide) in tile.chunks_mut(row_bytes).enumerate() {
                    had_not_finite |=
                        cast(isa, from, &weights[place(row, from)], Float::F32, wide).not_finite;
                }
                let mut sums = ArrayViewMut2::from_shape((height, columns), bytemuck::cast_slice_mut(tile))
                    .expect("a value for each place");
                let left = left.slice(s![top..top + height, ..]);
                general_mat_mul(1.0, &left, &right.slice(s![.., first..first + columns]), 1.0, &mut sums);
                for (row, wide) in tile.chunks(row_bytes).enumerate() {
                    let found = cast(isa, Float::F32, wide, to, &mut outputs[0][place(row, to)]);
                    stored.not_finite |= found.not_finite;
                    stored.overflow |= found.overflow;
                }
            }
        }
        self.output.check(findings(had_not_finite, stored))
    }
}
