//! Chooses NF3's scales and measures its loss.

use std::ops::RangeInclusive;

use fearless_simd::prelude::*;

use super::Unencodable;
use super::importance::Searched;
use super::rows::{Kernel, ROW, Scales, Sums, load_and_scale};
use crate::isa::{Floats, Words, vectorised};
use crate::number::{E4m3, Element, Nf3};
use crate::{Float, Isa, Loss};

/// The E4M3 code of 30, which is the largest scale that NF3's inference kernels accept.
const MAX_SCALE: u32 = 0x5f;

/// How the scale of an NF3 group is chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nf3Rule {
    /// The scale is the group's amax, rounded to E4M3.
    Absmax,
    /// The scale is the one of six around amax that minimises the sum of `abs(w) * error^2`. Unweighted
    /// least squares shrinks the weights, and gives a worse model.
    Weighted,
}

/// Measures the loss of [`Nf3Rule::Absmax`] as
/// [`Grouped::encode_measured`](super::Grouped::encode_measured) does, but saves the time of packing the
/// codes.
pub fn nf3_loss(isa: Isa, float: Float, values: &[u8]) -> Result<Loss, Unencodable> {
    vectorised!(isa, simd => loss(simd, float, values))
}

#[inline(always)]
fn loss<S: Simd>(simd: S, float: Float, values: &[u8]) -> Result<Loss, Unencodable> {
    let mut row = [Floats::<S>::splat(simd, 0.0); ROW];
    let mut sums = Sums::default();
    for bytes in values.chunks(Floats::<S>::LEN * ROW * float.size()) {
        let scales = load_and_scale(simd, Nf3Rule::Absmax, float, bytes, &mut row)?;
        sums.add::<S, Nf3Rule>(simd, &row, &scales);
    }
    Ok(sums.totals())
}

impl Kernel for Nf3Rule {
    type Element = Nf3;
    const LIMIT: f32 = 32.0;

    #[inline(always)]
    fn scales<S: Simd>(self, simd: S, amax: Floats<S>, row: &[Floats<S>; ROW]) -> Scales<S> {
        let absmax = E4m3::encode(simd, amax).min(MAX_SCALE);
        let bytes = if self == Nf3Rule::Weighted { search(simd, absmax, row) } else { absmax };
        self.scales_of(simd, bytes)
    }

    #[inline(always)]
    fn errors<S: Simd>(_: S, values: Floats<S>, scales: Scales<S>) -> Floats<S> {
        distance::<S>(values.abs(), scales.units)
    }
}

impl Searched for Nf3Rule {
    const STEPS: RangeInclusive<i32> = -7..=3;
    const BYTES: RangeInclusive<u32> = 1..=MAX_SCALE;
    const GAIN: f32 = 3.0;

    #[inline(always)]
    fn scales_of<S: Simd>(self, simd: S, bytes: Words<S>) -> Scales<S> {
        let units = E4m3::decode(simd, bytes);
        Scales { bytes, units, factors: bytes.simd_eq(0).select(Floats::<S>::splat(simd, 1.0), units) }
    }

    #[inline(always)]
    fn nearest<S: Simd>(simd: S, magnitudes: Floats<S>) -> Floats<S> {
        Nf3::nearest(simd, magnitudes)
    }
}

/// Returns the distance from each magnitude to the nearest of the four positive levels. Its sign is
/// arbitrary, since callers square it.
#[inline(always)]
fn distance<S: Simd>(magnitudes: Floats<S>, units: Floats<S>) -> Floats<S> {
    let [a, b, c, d] = Nf3::LEVELS;
    // This zigzag crosses zero at each level, which saves taking four absolute values.
    (magnitudes - units * a)
        .min(units * b - magnitudes)
        .max((magnitudes - units * c).min(units * d - magnitudes))
}

/// Tries the scale bytes from four below `absmax` to one above. Ties go to the lowest, so a group of zeros
/// keeps scale 0, which is NF3's only way to store zeros.
#[inline(always)]
fn search<S: Simd>(simd: S, absmax: Words<S>, row: &[Floats<S>; ROW]) -> Words<S> {
    let mut magnitudes = *row;
    for magnitude in &mut magnitudes {
        *magnitude = magnitude.abs();
    }
    let mut best = absmax;
    let mut least = Floats::<S>::splat(simd, f32::INFINITY);
    for step in 0..6 {
        let bytes = (absmax + step).saturating_sub(4).min(MAX_SCALE);
        let units = E4m3::decode(simd, bytes);
        // The costs are summed pairwise. The CUDA kernel uses the same order, so both choose the same
        // scale.
        let mut octets = [least; ROW / 8];
        for (sum, magnitudes) in octets.iter_mut().zip(magnitudes.as_chunks::<8>().0) {
            let mut costs = *magnitudes;
            for magnitude in &mut costs {
                let distance = distance::<S>(*magnitude, units);
                *magnitude *= distance * distance;
            }
            let [a, b, c, d, e, f, g, h] = costs;
            *sum = ((a + b) + (c + d)) + ((e + f) + (g + h));
        }
        let costs = (octets[0] + octets[1]) + (octets[2] + octets[3]);
        best = costs.simd_lt(least).select(bytes, best);
        least = costs.min(least);
    }
    best
}
