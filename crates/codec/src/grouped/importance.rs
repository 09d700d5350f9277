//! Chooses the scales of NF3, NVFP4 and MXFP4 by how much each column's input matters.
//!
//! With `u` for a column's importance and `e` for `abs(decoded) - abs(w)`, a group's scale is the candidate with the
//! least `sum(u * e^2) + GAIN * sum(u * abs(w) * e)^2 / sum(u * w^2)`. The second term punishes a scale that shrinks
//! or stretches the whole group, since that error adds up along a row, where noise cancels.

use std::ops::RangeInclusive;

use fearless_simd::prelude::*;

use super::Unencodable;
use super::rows::{Kernel, ROW, Scales, Sums, load_and_scale, store};
use crate::float::{FloatType, with_float_type};
use crate::isa::{Floats, MAX_LANES, Words, vectorised};
use crate::number::Element;
use crate::{Float, Isa, Losses};

/// How much each column of a matrix matters, and where a run of its values starts.
#[derive(Clone, Copy)]
pub struct Importance<'a> {
    /// One number for each column: its mean square input. The search needs their mean to be about 1.
    pub columns: &'a [f32],
    /// The column of the first value.
    pub first: usize,
}

impl Importance<'_> {
    /// The importance of each value in turn, without end.
    fn values(self) -> impl Iterator<Item = f32> {
        self.columns[self.first..].iter().chain(self.columns.iter().cycle()).copied()
    }

    /// Returns the sum of each value's square times its column's importance.
    pub fn energy(self, isa: Isa, float: Float, values: &[u8]) -> f64 {
        // Each column has a sum of its own, which vectorises, and adds in one order on every instruction set.
        let mut squares = vec![0f64; self.columns.len()];
        let (head, rows) = values.split_at(values.len().min((squares.len() - self.first) * float.size()));
        let rows = rows.chunks(squares.len() * float.size()).map(|row| (0, row));
        vectorised!(
            isa,
            with_float_type!(float, F => {
                for (first, row) in [(self.first, head)].into_iter().chain(rows) {
                    for (sum, raw) in squares[first..].iter_mut().zip(F::view(row)) {
                        *sum += f64::from(F::widen(*raw)).powi(2);
                    }
                }
            })
        );
        squares.iter().zip(self.columns).map(|(square, importance)| square * f64::from(*importance)).sum()
    }

    /// Measures how far `found` is from `original`.
    pub fn losses(self, found: &[f32], original: &[f32]) -> Losses {
        let mut losses = Losses::default();
        for ((found, original), importance) in found.iter().zip(original).zip(self.values()) {
            let squared_error = f64::from(found - original).powi(2);
            let squared_original = f64::from(*original).powi(2);
            losses.plain.squared_error += squared_error;
            losses.plain.squared_original += squared_original;
            losses.weighted.squared_error += squared_error * f64::from(importance);
            losses.weighted.squared_original += squared_original * f64::from(importance);
        }
        losses
    }
}

/// A format whose scale can be searched for.
pub(super) trait Searched: Kernel {
    /// The candidates, as steps from the scale byte of the format's plain rule.
    const STEPS: RangeInclusive<i32>;
    /// The scale bytes that may be chosen.
    const BYTES: RangeInclusive<u32>;
    const GAIN: f32;

    fn scales_of<S: Simd>(self, simd: S, bytes: Words<S>) -> Scales<S>;

    /// Rounds each magnitude to the nearest that a code has.
    fn nearest<S: Simd>(simd: S, magnitudes: Floats<S>) -> Floats<S>;
}

/// The importance of each value, in the order in which the lanes hold the values.
struct Transposed {
    /// For each place in a lane's row, the importance there in one row after another.
    places: Vec<f32>,
    /// The rows after which the columns repeat.
    period: usize,
    stride: usize,
}

impl Transposed {
    /// There are so many `values` in all.
    fn new(importance: Importance, values: usize) -> Transposed {
        // A width is a multiple of 16, so two rows of the matrix always fill whole rows of lanes.
        let width = importance.columns.len();
        let period = if width.is_multiple_of(ROW) { width } else { 2 * width }.min(values).div_ceil(ROW);
        let stride = period + MAX_LANES;
        let mut places = vec![0.0; ROW * stride];
        for (at, value) in importance.values().take(ROW * stride).enumerate() {
            places[at % ROW * stride + at / ROW] = value;
        }
        Transposed { places, period, stride }
    }

    /// Loads the importance of the rows from `first` on, one row into each lane.
    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, first: usize, row: &mut [Floats<S>; ROW]) {
        let first = first % self.period;
        for (column, place) in row.iter_mut().zip(self.places.chunks_exact(self.stride)) {
            *column = Floats::<S>::from_slice(simd, &place[first..][..Floats::<S>::LEN]);
        }
    }
}

#[inline(always)]
pub(super) fn encode_rows<S: Simd, K: Searched>(
    simd: S,
    kernel: K,
    (float, values): (Float, &[u8]),
    importance: Importance,
    codes: &mut [u8],
    scale_bytes: &mut [u8],
) -> Result<Losses, Unencodable> {
    let count = Floats::<S>::LEN * ROW;
    let transposed = Transposed::new(importance, values.len() / float.size());
    let zeros = Floats::<S>::splat(simd, 0.0);
    let mut row = [zeros; ROW];
    let mut importance = [zeros; ROW];
    let mut staged = [0; MAX_LANES * ROW];
    let mut plain = Sums::default();
    let mut weighted = Sums::default();
    let outputs =
        codes.chunks_mut(count * K::Element::BITS / 8).zip(scale_bytes.chunks_mut(count / K::GROUP));
    for (index, (bytes, (codes, scale_bytes))) in values.chunks(count * float.size()).zip(outputs).enumerate()
    {
        let mut scales = load_and_scale(simd, kernel, float, bytes, &mut row)?;
        transposed.load(simd, index * Floats::<S>::LEN, &mut importance);
        let [mut error, mut original, mut weighted_error, mut weighted_original] = [zeros; 4];
        let groups = row.chunks_exact(K::GROUP).zip(importance.chunks_exact(K::GROUP));
        for ((group, importance), scales) in groups.zip(&mut scales) {
            *scales = kernel.scales_of(simd, search(simd, kernel, *scales, group, importance));
            for (values, importance) in group.iter().zip(importance) {
                let errors = K::errors(simd, *values, *scales);
                let squared_errors = errors * errors;
                let squares = *values * *values;
                error += squared_errors;
                original += squares;
                weighted_error = squared_errors.mul_add_precise(*importance, weighted_error);
                weighted_original = squares.mul_add_precise(*importance, weighted_original);
            }
        }
        plain.add_squares::<S>(error, original);
        weighted.add_squares::<S>(weighted_error, weighted_original);
        store::<S, K>(simd, &row, &scales, &mut staged, codes, scale_bytes);
    }
    Ok(Losses { plain: plain.totals(), weighted: weighted.totals() })
}

/// Returns the best scale byte of the group in each lane. Ties go to the lowest.
#[inline(always)]
fn search<S: Simd, K: Searched>(
    simd: S,
    kernel: K,
    plain: Scales<S>,
    group: &[Floats<S>],
    importance: &[Floats<S>],
) -> Words<S> {
    let zeros = Floats::<S>::splat(simd, 0.0);
    // In units of the plain scale, no square overflows or underflows, however large or small the weight is.
    let mut magnitudes = [zeros; ROW];
    let mut amax = zeros;
    let mut energy = zeros;
    for ((magnitude, values), importance) in magnitudes.iter_mut().zip(group).zip(importance) {
        *magnitude = K::scaled::<S>(values.abs(), plain.factors);
        amax = amax.max(*magnitude);
        energy = (*importance * *magnitude).mul_add_precise(*magnitude, energy);
    }
    let gain = Floats::<S>::splat(simd, K::GAIN) / energy.max(1e-20);

    // Where the plain scale stores zeros, that is the cost to beat. Elsewhere even the best candidate may cost more
    // than zeros would, since NF3 has no level at zero.
    let stores_zeros = amax.simd_eq(0.0) | plain.units.simd_eq(0.0);
    let mut best = plain.bytes;
    let mut least = stores_zeros.select(energy * (1.0 + K::GAIN), Floats::<S>::splat(simd, f32::INFINITY));
    for step in K::STEPS {
        let bytes = (plain.bytes.cast_signed() + step).max(*K::BYTES.start() as i32).cast_unsigned();
        let bytes = bytes.min(*K::BYTES.end());
        let ratio = K::scaled::<S>(kernel.scales_of(simd, bytes).units, plain.factors);
        let factor = Floats::<S>::splat(simd, 1.0) / ratio;
        // Two sums of each kind, of the even and the odd values, keep the adder from waiting for itself.
        let mut noise = [zeros; 2];
        let mut shrinkage = [zeros; 2];
        let pairs = magnitudes[..K::GROUP].as_chunks::<2>().0.iter().zip(importance.as_chunks::<2>().0);
        for (magnitudes, importance) in pairs {
            for half in 0..2 {
                let scaled = magnitudes[half] * factor;
                let errors = K::nearest(simd, scaled) - scaled;
                let weighted = importance[half] * errors;
                noise[half] = weighted.mul_add_precise(errors, noise[half]);
                shrinkage[half] = weighted.mul_add_precise(magnitudes[half], shrinkage[half]);
            }
        }
        let shrinkage = shrinkage[0] + shrinkage[1];
        let costs = (noise[0] + noise[1] + gain * shrinkage * shrinkage) * (ratio * ratio);
        // `verify` takes a value that is clipped to less than half for damage. The margin is for rounding.
        let is_better = costs.simd_lt(least) & (amax * factor).simd_lt(1.99 * K::Element::MAX);
        best = is_better.select(bytes, best);
        least = is_better.select(costs, least);
    }
    best
}
