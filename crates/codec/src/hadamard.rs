//! The rotation of ComfyUI's ConvRot formats.
//!
//! Each run of `4^n` values is multiplied by the `n`th Kronecker power of a 4 by 4 matrix of ones with -1 on its
//! anti-diagonal, and divided by `2^n`. That is symmetric and orthogonal, so the rotation is its own inverse.

use fearless_simd::prelude::*;

use crate::columns;
use crate::isa::{Floats, MAX_LANES, Words, vectorised};
use crate::{Float, Isa};

/// The run lengths that can be rotated.
pub const SIZES: [usize; 5] = [16, 64, 256, 1024, 4096];

/// Rotates each run of `size` values, and writes the results as F32.
pub fn rotate(isa: Isa, size: usize, float: Float, values: &[u8], out: &mut [u8]) {
    // All passes over one piece are done while it is in the L1 cache.
    const PIECE: usize = 4096;
    let norm = 1.0 / (size as f32).sqrt();
    vectorised!(isa, simd => {
        for (values, out) in values.chunks(PIECE * float.size()).zip(out.chunks_mut(PIECE * 4)) {
            rotate_sixteens(simd, float, values, norm, out);
            let mut stride = 16;
            while stride < size {
                combine_runs(simd, stride, out);
                stride *= 4;
            }
        }
    })
}

#[inline(always)]
fn butterfly<S: Simd>([a, b, c, d]: [Floats<S>; 4]) -> [Floats<S>; 4] {
    [(a + b) + (c - d), (a + b) - (c - d), (c + d) + (a - b), (c + d) - (a - b)]
}

/// The first two passes, with one run of 16 values in each lane.
#[inline(always)]
fn rotate_sixteens<S: Simd>(simd: S, float: Float, values: &[u8], norm: f32, out: &mut [u8]) {
    let count = 16 * Floats::<S>::LEN;
    for (values, out) in values.chunks(count * float.size()).zip(out.chunks_mut(count * 4)) {
        if out.len() == count * 4 {
            rotate_lanes(simd, float, values, norm, out);
            continue;
        }
        let mut padded = [0; 64 * MAX_LANES];
        let mut staged = [0; 64 * MAX_LANES];
        padded[..values.len()].copy_from_slice(values);
        rotate_lanes(simd, float, &padded, norm, &mut staged);
        out.copy_from_slice(&staged[..out.len()]);
    }
}

#[inline(always)]
fn rotate_lanes<S: Simd>(simd: S, float: Float, values: &[u8], norm: f32, out: &mut [u8]) {
    let mut row = [Floats::<S>::splat(simd, 0.0); 16];
    columns::load::<S, 16, 8>(simd, float, values, &mut row);
    for four in row.as_chunks_mut::<4>().0 {
        *four = butterfly::<S>(*four);
    }
    let mut words = [Words::<S>::splat(simd, 0); 16];
    for first in 0..4 {
        let four = butterfly::<S>([row[first], row[first + 4], row[first + 8], row[first + 12]]);
        for (step, values) in four.into_iter().enumerate() {
            words[first + 4 * step] = (values * norm).to_bits();
        }
    }
    columns::store::<S, 16>(words, out);
}

/// A later pass, which combines four neighbouring runs of `stride` values in place.
#[inline(always)]
fn combine_runs<S: Simd>(simd: S, stride: usize, floats: &mut [u8]) {
    let step = S::u8s::LEN;
    let run = 4 * stride;
    for runs in floats.chunks_exact_mut(4 * run) {
        for first in (0..run).step_by(step) {
            let mut four = [Floats::<S>::splat(simd, 0.0); 4];
            for (index, values) in four.iter_mut().enumerate() {
                *values = S::u8s::from_slice(simd, &runs[first + index * run..][..step]).bitcast();
            }
            for (index, values) in butterfly::<S>(four).into_iter().enumerate() {
                values.to_bytes().store_slice(&mut runs[first + index * run..][..step]);
            }
        }
    }
}
