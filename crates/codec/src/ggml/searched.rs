//! The loop of the types that search for their scales: it loads a batch, weighs it, and has it encoded.

use fearless_simd::prelude::*;

use super::batch::{Batch, load};
use super::block_type::BlockType::{self, *};
use super::lanes::sum_of_squares;
use crate::Float;
use crate::float::{FloatType, SIGN, with_float_type};
use crate::isa::{Floats, MAX_LANES};

/// Returns whether every value is within the type's limit and every F16 is finite.
#[inline(always)]
pub fn encode<S: Simd>(
    simd: S,
    kind: BlockType,
    (float, rows): (Float, &[u8]),
    importance: Option<&[f32]>,
    blocks: &mut [u8],
) -> bool {
    let size = kind.block_values();
    let row_variances = match (kind, importance) {
        (Q4_0 | Q4_1 | Q5_0 | Q5_1, Some(importance)) => row_variances(float, rows, importance.len()),
        _ => Vec::new(),
    };
    let mut batch = Batch::new(simd, importance.is_some());
    for (index, out) in blocks.chunks_mut(Floats::<S>::LEN * kind.block_bytes()).enumerate() {
        // Lanes that have no block of their own repeat the last one.
        let last = rows.len() / float.size() - size;
        let starts: [usize; MAX_LANES] =
            std::array::from_fn(|lane| last.min((index * Floats::<S>::LEN + lane) * size));
        let values = &mut batch.values[..size];
        load(simd, float, rows, &starts, values);
        if !within(simd, values, kind.limit()) {
            return false;
        }
        if let Some(importance) = importance {
            let width = importance.len();
            let weights = &mut batch.weights[..size];
            load(
                simd,
                Float::F32,
                bytemuck::cast_slice(importance),
                &starts.map(|start| start % width),
                weights,
            );
            match kind {
                Q6_K => {}
                Q2_K => favour_large::<S>(weights, values, sum_of_squares(simd, values) / 256.0),
                Q4_0 | Q4_1 | Q5_0 | Q5_1 => {
                    let variances = Floats::<S>::from_fn(simd, |lane| row_variances[starts[lane] / width]);
                    favour_large::<S>(weights, values, variances);
                }
                _ => favour_large::<S>(weights, values, sum_of_squares(simd, values) * 2.0 / size as f32),
            }
        }
        match kind {
            Q4_0 | Q5_0 => batch.centred(if kind == Q4_0 { 4 } else { 5 }),
            Q4_1 | Q5_1 => batch.shifted(if kind == Q4_1 { 4 } else { 5 }),
            Q2_K | Q4_K | Q5_K => batch.affine_k(kind),
            Q3_K => batch.q3_k(),
            Q6_K => batch.q6_k(),
            IQ4_NL | IQ4_XS => batch.iq4(size / 32),
            MXFP4 | NVFP4 => batch.fp4(if kind == MXFP4 { 1 } else { 4 }),
            Q8_0 => unreachable!("Q8_0 has no search"),
        }
        batch.packer.finish(out);
    }
    batch.packer.finite
}

#[inline(always)]
fn within<S: Simd>(simd: S, values: &[Floats<S>], limit: f32) -> bool {
    // Without the sign, floats order as their bits do, and NaN comes last.
    let mut amax = S::i32s::splat(simd, 0);
    for value in values {
        amax = amax.max((value.to_bits() & !SIGN).cast_signed());
    }
    amax.bitcast::<Floats<S>>().simd_le(limit).all_true()
}

/// Turns importance into weights. A value counts for more the further it stands out from `variance`.
#[inline(always)]
fn favour_large<S: Simd>(weights: &mut [Floats<S>], values: &[Floats<S>], variance: Floats<S>) {
    for (weight, value) in weights.iter_mut().zip(values) {
        *weight *= (variance + *value * *value).sqrt();
    }
}

/// Returns the mean square of each row.
fn row_variances(float: Float, rows: &[u8], width: usize) -> Vec<f32> {
    with_float_type!(float, F => {
        let add_square = |sum: f32, raw: &_| sum + F::widen(*raw) * F::widen(*raw);
        F::view(rows).chunks_exact(width).map(|row| row.iter().fold(0.0, add_square) / width as f32).collect()
    })
}
