//! A batch is one block in each lane: its values, the weights of their errors, and room for its codes.

use fearless_simd::prelude::*;

use super::lanes::{outlined, splat};
use super::packer::Packer;
use crate::isa::{Floats, MAX_LANES, Words};
use crate::{Float, columns};

/// Blocks of fewer than 256 values use the start of each array.
pub struct Batch<S: Simd> {
    pub simd: S,
    pub has_importance: bool,
    pub values: [Floats<S>; 256],
    /// With importance these are set before a block is encoded. Without it each type sets its own.
    pub weights: [Floats<S>; 256],
    /// The codes that a search chose.
    pub searched: [Floats<S>; 256],
    /// The codes to store.
    pub codes: [Words<S>; 256],
    pub packer: Packer<S>,
}

impl<S: Simd> Batch<S> {
    #[inline(always)]
    pub fn new(simd: S, has_importance: bool) -> Self {
        let zeros = [splat(simd, 0.0); 256];
        let codes = [Words::<S>::splat(simd, 0); 256];
        Batch {
            simd,
            has_importance,
            values: zeros,
            weights: zeros,
            searched: zeros,
            codes,
            packer: Packer::new(simd),
        }
    }

    /// Without importance, weighs each of the first `count` values by its square.
    #[inline(always)]
    pub fn weigh_by_squares(&mut self, count: usize) {
        if !self.has_importance {
            for (weight, value) in self.weights.iter_mut().zip(&self.values[..count]) {
                *weight = *value * *value;
            }
        }
    }
}

/// Loads `columns.len()` values into each lane, from the value of `source` that `starts` gives for the lane.
#[inline(never)]
pub fn load<S: Simd>(simd: S, float: Float, source: &[u8], starts: &[usize], columns: &mut [Floats<S>]) {
    outlined!(simd, {
        let size = float.size();
        let mut rows = [0; MAX_LANES * 32 * 4];
        for (part, columns) in columns.as_chunks_mut::<32>().0.iter_mut().enumerate() {
            for (lane, start) in starts[..Floats::<S>::LEN].iter().enumerate() {
                let from = &source[(start + 32 * part) * size..];
                // A copy of a constant length is inlined.
                match size {
                    2 => rows[64 * lane..][..64].copy_from_slice(&from[..64]),
                    _ => rows[128 * lane..][..128].copy_from_slice(&from[..128]),
                }
            }
            columns::load::<S, 32, 16>(simd, float, &rows, columns);
        }
    })
}
