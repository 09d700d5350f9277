//! The scales of NF3, and what it loses.

use fearless_simd::prelude::*;

use super::Unencodable;
use super::rows::{Kernel, ROW, Scales, Sums, load_and_scale};
use crate::columns::{Floats, Words};
use crate::isa::vectorised;
use crate::number::{Code, E4m3, Nf3};
use crate::{Float, Isa};

/// The largest scale byte that NF3's kernels take, which is 30.
const MAX_SCALE: u32 = 0x5f;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nf3Rule {
    /// The largest value, rounded.
    Absmax,
    /// Of six scales around that, the one with the least sum of `abs(w) * error^2`.
    /// Plain least squares shrinks the weights, and gives a worse model.
    Weighted,
}

/// What [`Grouped::encode_measured`](super::Grouped::encode_measured) gives for [`Nf3Rule::Absmax`],
/// without the codes.
pub fn nf3_loss(isa: Isa, float: Float, values: &[u8]) -> Result<[f64; 2], Unencodable> {
    vectorised!(isa, simd => loss(simd, float, values))
}

#[inline(always)]
fn loss<S: Simd>(simd: S, float: Float, values: &[u8]) -> Result<[f64; 2], Unencodable> {
    let (mut row, mut sums) = ([Floats::<S>::splat(simd, 0.0); ROW], Sums::default());
    for bytes in values.chunks(Floats::<S>::LEN * ROW * float.size()) {
        let scales = load_and_scale(simd, Nf3Rule::Absmax, float, bytes, &mut row)?;
        sums.add::<S, Nf3Rule>(simd, &row, &scales);
    }
    Ok(sums.totals())
}

impl Kernel for Nf3Rule {
    type Code = Nf3;
    const LIMIT: f32 = 32.0;

    #[inline(always)]
    fn scales<S: Simd>(self, simd: S, largest: Floats<S>, row: &[Floats<S>; ROW]) -> Scales<S> {
        let absmax = E4m3::encode(simd, largest).min(MAX_SCALE);
        let bytes = if self == Nf3Rule::Weighted { search(simd, absmax, row) } else { absmax };
        let units = E4m3::decode(simd, bytes);
        Scales { bytes, units, factors: bytes.simd_eq(0).select(Floats::<S>::splat(simd, 1.0), units) }
    }

    #[inline(always)]
    fn errors<S: Simd>(_: S, values: Floats<S>, scales: Scales<S>) -> Floats<S> {
        distance::<S>(values.abs(), scales.units)
    }
}

/// From each size to the nearest of the four positive levels, with either sign.
#[inline(always)]
fn distance<S: Simd>(sizes: Floats<S>, units: Floats<S>) -> Floats<S> {
    let [a, b, c, d] = Nf3::LEVELS;
    // A zigzag that crosses zero at each level, which saves taking four absolute values.
    (sizes - units * a).min(units * b - sizes).max((sizes - units * c).min(units * d - sizes))
}

/// Tries the bytes from four below `absmax` to one above. Of equals the lowest wins, so a group of
/// zeros keeps scale 0, which is the only way to store zeros.
#[inline(always)]
fn search<S: Simd>(simd: S, absmax: Words<S>, row: &[Floats<S>; ROW]) -> Words<S> {
    let mut sizes = *row;
    for size in &mut sizes {
        *size = size.abs();
    }
    let (mut best, mut least) = (absmax, Floats::<S>::splat(simd, f32::INFINITY));
    for step in 0..6 {
        let bytes = (absmax + step).saturating_sub(4).min(MAX_SCALE);
        let units = E4m3::decode(simd, bytes);
        // Neighbours are added in pairs, again and again. The CUDA kernel has the same order.
        let mut octets = [least; ROW / 8];
        for (sum, sizes) in octets.iter_mut().zip(sizes.as_chunks::<8>().0) {
            let mut costs = *sizes;
            for size in &mut costs {
                let distance = distance::<S>(*size, units);
                *size *= distance * distance;
            }
            let [a, b, c, d, e, f, g, h] = costs;
            *sum = ((a + b) + (c + d)) + ((e + f) + (g + h));
        }
        let costs = (octets[0] + octets[1]) + (octets[2] + octets[3]);
        (best, least) = (costs.simd_lt(least).select(bytes, best), costs.min(least));
    }
    best
}
