//! Q2_K to Q6_K. A block has 256 values in groups, and the groups' scales are themselves quantised.

use fearless_simd::prelude::*;

use super::batch::Batch;
use super::block_type::BlockType::{self, *};
use super::lanes::{TINY, low_byte, nearest, peak, splat, sum, sum_of_squares, to_floats};
use super::search::affine::{self, Steps};
use super::search::{positive, symmetric, three_bits};
use crate::float::{F16, FloatType};
use crate::isa::{Floats, Words};

/// The scales or the offsets of a block's groups. Each is its code times `unit`.
struct Scales<S: Simd> {
    unit: Floats<S>,
    codes: [Words<S>; 16],
}

impl<S: Simd> Batch<S> {
    /// Encodes Q2_K, Q4_K or Q5_K.
    #[inline(always)]
    pub fn affine_k(&mut self, kind: BlockType) {
        let simd = self.simd;
        let (size, top) = match kind {
            Q2_K => (16, 3.0),
            Q4_K => (32, 15.0),
            _ => (32, 31.0),
        };
        let steps = match kind {
            _ if self.has_importance => Steps::WITH_IMPORTANCE,
            Q4_K => Steps { first: -1.0, stride: 0.1, last_step: 20, absolute: false },
            _ => Steps { first: -0.5, stride: 0.1, last_step: 15, absolute: kind == Q2_K },
        };
        let groups = 256 / size;
        let [mut scales, mut offsets, mut totals] = [[splat(simd, 0.0); 16]; 3];
        let weighted = self.values.chunks_exact(size).zip(self.weights.chunks_exact_mut(size));
        for (total, (values, weights)) in totals.iter_mut().zip(weighted) {
            if self.has_importance {
                *total = sum(simd, weights);
            } else {
                let floor = if kind == Q2_K {
                    splat(simd, 0.0)
                } else {
                    (sum_of_squares(simd, values) / 32.0).sqrt()
                };
                for (weight, value) in weights.iter_mut().zip(values) {
                    *weight = floor + value.abs();
                }
            }
        }
        for pair in 0..groups / 2 {
            let place = 2 * pair * size..2 * (pair + 1) * size;
            let values = &self.values[place.clone()];
            let weights = &self.weights[place.clone()];
            let fits = affine::search::<S, 2>(simd, values, weights, top, steps, &mut self.searched[place]);
            for (group, fit) in (2 * pair..).zip(fits) {
                scales[group] = fit.scale;
                offsets[group] = -fit.low;
            }
        }
        let mut scales = self.quantize_positive(kind, &scales[..groups], &totals[..groups]);
        let mut offsets = self.quantize_positive(kind, &offsets[..groups], &totals[..groups]);
        let packed = if kind == Q2_K {
            pack_four_bits(&mut scales, &mut offsets)
        } else {
            pack_six_bits(&mut scales, &mut offsets)
        };

        for group in 0..groups {
            let scale = F16::round_lanes::<S>(scales.unit) * to_floats::<S>(scales.codes[group]);
            let offset = F16::round_lanes::<S>(offsets.unit) * to_floats::<S>(offsets.codes[group]);
            for at in group * size..(group + 1) * size {
                let code = nearest::<S>((self.values[at] + offset) / scale).max(0.0).min(top);
                self.codes[at] = low_byte::<S>(scale.simd_eq(0.0).select(self.searched[at], code));
            }
        }
        if kind == Q2_K {
            self.packer.bytes(&packed);
            self.packer.fields::<2>(&self.codes, 0, 32);
        }
        self.packer.half(scales.unit);
        self.packer.half(offsets.unit);
        if kind != Q2_K {
            self.packer.bytes(&packed[..12]);
            if kind == Q5_K {
                self.packer.fields::<1>(&self.codes, 4, 32);
            }
            self.packer.fields::<4>(&self.codes, 0, 32);
        }
    }

    /// `totals` holds the sum of each group's weights. The code of a negative value wraps around in a byte,
    /// and llama.cpp clamps that for some types only.
    #[inline(always)]
    fn quantize_positive(&self, kind: BlockType, values: &[Floats<S>], totals: &[Floats<S>]) -> Scales<S> {
        let simd = self.simd;
        let top = if kind == Q2_K { 15.0 } else { 63.0 };
        let zeros = splat(simd, 0.0);
        let mut rounded = [zeros; 16];
        let unit = if self.has_importance {
            positive::search(simd, values, totals, top, &mut rounded[..values.len()])
        } else {
            let mut most = zeros;
            for value in values {
                most = value.simd_gt(most).select(*value, most);
            }
            let factor = most.simd_gt(0.0).select(splat(simd, top) / most, zeros);
            for (rounded, value) in rounded.iter_mut().zip(values) {
                *rounded = nearest::<S>(factor * *value);
            }
            most / top
        };
        let clamped = kind == Q5_K || kind == Q4_K && !self.has_importance;
        let mut codes = [zeros.to_bits(); 16];
        for (code, rounded) in codes.iter_mut().zip(rounded) {
            *code = low_byte::<S>(rounded).min(if clamped { 63 } else { 255 });
        }
        Scales { unit, codes }
    }

    #[inline(always)]
    pub fn q3_k(&mut self) {
        let simd = self.simd;
        let zeros = splat(simd, 0.0);
        let mut scales = [zeros; 16];
        let unit = if self.has_importance {
            let wanted = self.search_symmetric(4.0);
            let mut totals = [zeros; 16];
            for (total, weights) in totals.iter_mut().zip(self.weights.chunks_exact(16)) {
                *total = sum(simd, weights);
            }
            symmetric::search(simd, &wanted, &totals, 32.0, &mut scales)
        } else {
            let wanted = three_bits::search(simd, &self.values, &mut self.searched);
            let peak = peak(simd, &wanted);
            let factor = splat(simd, -32.0) / peak;
            for (scale, wanted) in scales.iter_mut().zip(wanted) {
                let code = signed_byte::<S>(nearest::<S>(factor * wanted)).max(-32.0).min(31.0);
                *scale = peak.simd_eq(0.0).select(splat(simd, -32.0), code);
            }
            peak.simd_eq(0.0).select(zeros, factor.recip())
        };
        self.recode_symmetric(unit, &scales, 4.0);
        let mut stored = [zeros.to_bits(); 16];
        for (stored, scale) in stored.iter_mut().zip(scales) {
            *stored = low_byte::<S>(scale + 32.0);
        }
        self.packer.fields::<1>(&self.codes, 2, 32);
        self.packer.fields::<2>(&self.codes, 0, 32);
        self.packer.fields::<4>(&stored, 0, 8);
        self.packer.fields::<2>(&stored, 4, 4);
        self.packer.half(unit);
    }

    #[inline(always)]
    pub fn q6_k(&mut self) {
        let simd = self.simd;
        let zeros = splat(simd, 0.0);
        self.weigh_by_squares(256);
        let mut scales = self.search_symmetric(32.0);
        let peak = peak(simd, &scales);
        let factor = splat(simd, -128.0) / peak;
        // A block whose scales are all tiny is stored as zero bytes.
        let tiny = peak.abs().simd_lt(TINY);
        let unit = tiny.select(zeros, factor.recip());
        let mut stored = [zeros.to_bits(); 16];
        for (stored, scale) in stored.iter_mut().zip(&mut scales) {
            *scale = tiny.select(zeros, signed_byte::<S>(nearest::<S>(factor * *scale).min(127.0)));
            *stored = low_byte::<S>(*scale);
        }
        if tiny.any_true() {
            for code in &mut self.searched {
                *code = tiny.select(splat(simd, -32.0), *code);
            }
        }
        self.recode_symmetric(unit, &scales, 32.0);
        self.packer.fields::<4>(&self.codes, 0, 64);
        self.packer.fields::<2>(&self.codes, 4, 32);
        self.packer.bytes(&stored);
        self.packer.half(unit);
    }

    /// Returns the scales of the 16 groups.
    #[inline(always)]
    fn search_symmetric(&mut self, half: f32) -> [Floats<S>; 16] {
        let mut scales = [splat(self.simd, 0.0); 16];
        let groups = self.values.chunks_exact(16).zip(self.weights.chunks_exact(16));
        for ((scale, codes), (values, weights)) in
            scales.iter_mut().zip(self.searched.chunks_exact_mut(16)).zip(groups)
        {
            *scale = symmetric::search(self.simd, values, weights, half, codes);
        }
        scales
    }

    /// Codes the values again, with the scales as they are stored. Where one is 0, the search's codes stay.
    #[inline(always)]
    fn recode_symmetric(&mut self, unit: Floats<S>, scales: &[Floats<S>; 16], half: f32) {
        for (group, scale) in scales.iter().enumerate() {
            let scale = F16::round_lanes::<S>(unit) * *scale;
            for at in 16 * group..16 * (group + 1) {
                let code = nearest::<S>(self.values[at] / scale).max(-half).min(half - 1.0);
                self.codes[at] = low_byte::<S>(scale.simd_eq(0.0).select(self.searched[at], code) + half);
            }
        }
    }
}

#[inline(always)]
fn signed_byte<S: Simd>(integers: Floats<S>) -> Floats<S> {
    ((low_byte::<S>(integers) << 24).cast_signed() >> 24).to_float()
}

/// Returns Q2_K's 16 bytes of scales and offsets. A code that wrapped spills into its neighbour, so the codes
/// are read back as a loader will see them.
#[inline(always)]
fn pack_four_bits<S: Simd>(scales: &mut Scales<S>, offsets: &mut Scales<S>) -> [Words<S>; 16] {
    let mut packed = scales.codes;
    for (group, byte) in packed.iter_mut().enumerate() {
        *byte = (*byte | offsets.codes[group] << 4) & 255;
        scales.codes[group] = *byte & 15;
        offsets.codes[group] = *byte >> 4;
    }
    packed
}

/// As [`pack_four_bits`], for the 12 bytes of Q4_K and Q5_K. The first four groups have six bits of a byte
/// each. The last four have half a byte, and the two spare bits of one of the first.
#[inline(always)]
fn pack_six_bits<S: Simd>(scales: &mut Scales<S>, offsets: &mut Scales<S>) -> [Words<S>; 16] {
    let mut packed = scales.codes;
    for group in 0..4 {
        packed[8 + group] = scales.codes[group + 4] & 15 | (offsets.codes[group + 4] & 15) << 4;
        for (at, codes) in [(group, &mut scales.codes), (4 + group, &mut offsets.codes)] {
            packed[at] = (codes[group] | (codes[group + 4] >> 4) << 6) & 255;
            codes[group] = packed[at] & 63;
            codes[group + 4] = codes[group + 4] & 15 | (packed[at] >> 6) << 4;
        }
    }
    packed
}
