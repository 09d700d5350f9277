//! Chooses INT4's scales by importance, with the cost that the grouped formats use.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::Int4Rule;
use crate::grouped::Importance;
use crate::isa::vectorised;
use crate::number::INTEGER_ROUNDER;
use crate::strip::Strip;
use crate::{Float, Isa};

/// The candidates, as multiples of the plain scale. The plain one comes first, and so wins ties.
const RATIOS: [f32; 15] =
    [1.0, 0.76, 0.79, 0.82, 0.85, 0.88, 0.91, 0.94, 0.97, 1.03, 1.06, 1.09, 1.12, 1.15, 1.18];

/// The weight of the cost's term for shrinking or stretching a whole group.
const GAIN: f32 = 2.0;

/// With a zero point, `verify` allows an error of three steps. The margin is for rounding.
const MOST_CLIPPED_STEPS: f32 = 2.75;

const LARGEST_GROUP: usize = 128;

/// Replaces the plain scales and zero points of whole groups by better ones.
pub(super) fn improve(
    isa: Isa,
    rule: Int4Rule,
    (float, values): (Float, &[u8]),
    importance: Importance,
    scales: &mut [f32],
    zero_points: &mut [f32],
) {
    let shifts: &[f32] = if rule.is_symmetric { &[0.0] } else { &[0.0, -1.0, 1.0] };
    let max_scale = float.max() / 32.0;
    let mut first = importance.first;
    let groups = values.chunks(rule.group * float.size()).zip(scales.iter_mut().zip(zero_points));
    vectorised!(isa, simd => {
        let mut strip = Strip::new();
        for (bytes, (scale, zero_point)) in groups {
            let columns = &importance.columns[first..][..rule.group];
            first = (first + rule.group) % importance.columns.len();
            let group = Group::new(simd, strip.load(float, bytes), columns, *scale);
            let plain = *scale;
            let plain_zero_point = *zero_point;
            let mut least = f32::INFINITY;
            for ratio in RATIOS {
                let candidate = float.round(plain * ratio);
                for shift in shifts {
                    let shifted = (plain_zero_point + shift).clamp(-8.0, 7.0);
                    let ratio = candidate / plain;
                    let clipped = (group.highest / ratio + shifted - 7.0).max(-8.0 - group.lowest / ratio - shifted);
                    if (!rule.is_symmetric && clipped > MOST_CLIPPED_STEPS) || candidate > max_scale {
                        continue;
                    }
                    let cost = group.cost(simd, ratio, shifted);
                    if cost < least {
                        least = cost;
                        *scale = candidate;
                        *zero_point = shifted;
                    }
                }
            }
        }
    })
}

/// One group in units of its plain scale, in which no square overflows or underflows.
struct Group<'a> {
    values: [f32; LARGEST_GROUP],
    importance: &'a [f32],
    highest: f32,
    lowest: f32,
    gain: f32,
}

impl<'a> Group<'a> {
    #[inline(always)]
    fn new<S: Simd>(simd: S, originals: &[f32], importance: &'a [f32], scale: f32) -> Group<'a> {
        let mut values = [0.0; LARGEST_GROUP];
        let [mut energy, mut highest, mut lowest] = [f32x16::splat(simd, 0.0); 3];
        let inputs = originals.chunks_exact(16).zip(importance.chunks_exact(16));
        for (out, (originals, importance)) in values.chunks_exact_mut(16).zip(inputs) {
            let scaled = f32x16::from_slice(simd, originals) / scale;
            energy += f32x16::from_slice(simd, importance) * scaled * scaled;
            highest = highest.max(scaled);
            lowest = lowest.min(scaled);
            scaled.store_slice(out);
        }
        let gain = GAIN / sum(energy).max(1e-20);
        Group { values, importance, highest: highest.reduce_max(), lowest: lowest.reduce_min(), gain }
    }

    /// The cost of a scale of `ratio` times the plain one.
    #[inline(always)]
    fn cost<S: Simd>(&self, simd: S, ratio: f32, zero_point: f32) -> f32 {
        let factor = 1.0 / ratio;
        let [mut noise, mut shrinkage] = [f32x16::splat(simd, 0.0); 2];
        for (values, importance) in self.values.chunks_exact(16).zip(self.importance.chunks_exact(16)) {
            let values = f32x16::from_slice(simd, values);
            let clamped = (values * factor).max(-8.0 - zero_point).min(7.0 - zero_point);
            let errors = (clamped + INTEGER_ROUNDER - INTEGER_ROUNDER) * ratio - values;
            let weighted = f32x16::from_slice(simd, importance) * errors;
            noise += weighted * errors;
            shrinkage += weighted * values;
        }
        sum(noise) + self.gain * sum(shrinkage).powi(2)
    }
}

/// Adds the lanes in one order on every instruction set.
#[inline(always)]
fn sum<S: Simd>(lanes: f32x16<S>) -> f32 {
    let (low, high) = lanes.split();
    let (low, high) = (low + high).split();
    let [a, b, c, d] = (low + high).to_array();
    (a + c) + (b + d)
}
