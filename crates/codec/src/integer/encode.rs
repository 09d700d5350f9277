//! INT4 as compressed-tensors rounds it. Every step rounds to the weight's own float type.

use fearless_simd::prelude::*;

use super::rule::{GroupScales, Int4Rule};
use super::search;
use crate::columns;
use crate::float::{FloatType, with_float_type};
use crate::grouped::Importance;
use crate::isa::{Floats, MAX_LANES, Words, vectorised};
use crate::number::{Element, INTEGER_ROUNDER, Int4};
use crate::{Float, Isa, NotFinite};

/// The values whose ranges are found in one step.
const STEP: usize = 32;

impl Int4Rule {
    /// The group sizes that vLLM has kernels for.
    pub const GROUPS: [usize; 3] = [32, 64, 128];

    /// Encodes whole groups, two codes to a byte. `importance`, if given, chooses the scales.
    pub fn encode(
        self,
        isa: Isa,
        float: Float,
        values: &[u8],
        importance: Option<Importance>,
        codes: &mut [u8],
    ) -> Result<GroupScales, NotFinite> {
        // Each piece is read several times, and so must stay in the L1 cache.
        const PIECE: usize = 4096;
        let count = values.len() / float.size() / self.group;
        let mut found = GroupScales { scales: vec![0.0; count], zero_points: vec![0.0; count] };
        let groups = PIECE / self.group;
        let outputs = found.scales.chunks_mut(groups).zip(found.zero_points.chunks_mut(groups));
        let pieces = values.chunks(PIECE * float.size()).zip(codes.chunks_mut(PIECE / 2)).zip(outputs);
        for (index, ((values, codes), (scales, zero_points))) in pieces.enumerate() {
            with_float_type!(float, F => vectorised!(isa, simd => {
                self.choose::<_, F>(simd, values, scales, zero_points)
            }))?;
            if let Some(Importance { columns, first }) = importance {
                let importance = Importance { columns, first: (first + index * PIECE) % columns.len() };
                search::improve(isa, self, (float, values), importance, scales, zero_points);
            }
            with_float_type!(float, F => vectorised!(isa, simd => {
                self.pack::<_, F>(simd, values, scales, zero_points, codes)
            }));
        }
        Ok(found)
    }

    /// Finds the scale and the zero point of each group from its range.
    #[inline(always)]
    fn choose<S: Simd, F: FloatType>(
        self,
        simd: S,
        values: &[u8],
        scales: &mut [f32],
        zero_points: &mut [f32],
    ) -> Result<(), NotFinite> {
        F::finite_amax(F::view(values))?;
        // The outputs first hold each group's highest and lowest value, with zero among the values.
        let lanes = Floats::<S>::LEN;
        let shift = (self.group / STEP).ilog2();
        let mut row = [Floats::<S>::splat(simd, 0.0); STEP];
        for (index, bytes) in values.chunks(lanes * STEP * size_of::<F::Raw>()).enumerate() {
            columns::load_padded::<S, STEP, { STEP / 2 }>(simd, F::FLOAT, bytes, &mut row);
            let mut highest = Floats::<S>::splat(simd, 0.0);
            let mut lowest = highest;
            for values in row {
                highest = highest.max(values);
                lowest = lowest.min(values);
            }
            let ranges = highest.as_slice().iter().zip(lowest.as_slice());
            for (step, (high, low)) in (index * lanes..scales.len() << shift).zip(ranges) {
                let group = step >> shift;
                scales[group] = if *high > scales[group] { *high } else { scales[group] };
                zero_points[group] = if *low < zero_points[group] { *low } else { zero_points[group] };
            }
        }
        let epsilon = F::FLOAT.epsilon();
        let mut widest = 0f32;
        for (scale, zero_point) in scales.iter_mut().zip(zero_points) {
            let high = *scale;
            let low = *zero_point;
            let range = if self.is_symmetric { high.max(-low) } else { F::round(high - low) };
            widest = widest.max(range);
            *scale = F::round(range / if self.is_symmetric { 7.5 } else { 15.0 });
            let wanted = F::round(-8.0 - F::round(low / *scale)).clamp(-8.0, 7.0);
            let is_centred = self.is_symmetric || range == 0.0;
            *zero_point = if is_centred { 0.0 } else { wanted + INTEGER_ROUNDER - INTEGER_ROUNDER };
            if *scale == 0.0 {
                *scale = epsilon;
            }
        }
        // `high - low` can overflow although both are finite.
        if widest <= F::FLOAT.max() { Ok(()) } else { Err(NotFinite) }
    }

    /// Encodes eight values in each lane, so that the lane's codes fill one 32-bit word.
    #[inline(always)]
    fn pack<S: Simd, F: FloatType>(
        self,
        simd: S,
        values: &[u8],
        scales: &[f32],
        zero_points: &[f32],
        codes: &mut [u8],
    ) {
        let lanes = Floats::<S>::LEN;
        let mut scale_of_word = [1.0; 512 + MAX_LANES];
        let mut zero_of_word = [0.0; 512 + MAX_LANES];
        for (index, (scale, zero_point)) in scales.iter().zip(zero_points).enumerate() {
            // A fixed length is faster. The next group overwrites the excess.
            scale_of_word[index * self.group / 8..][..16].fill(*scale);
            zero_of_word[index * self.group / 8..][..16].fill(*zero_point);
        }
        let mut eight = [Floats::<S>::splat(simd, 0.0); 8];
        let steps = values.chunks(8 * lanes * size_of::<F::Raw>()).zip(codes.chunks_mut(4 * lanes));
        for (index, (bytes, codes)) in steps.enumerate() {
            columns::load_padded::<S, 8, 4>(simd, F::FLOAT, bytes, &mut eight);
            let scales = Floats::<S>::from_slice(simd, &scale_of_word[index * lanes..][..lanes]);
            let zero_points = Floats::<S>::from_slice(simd, &zero_of_word[index * lanes..][..lanes]);
            let mut words = Words::<S>::splat(simd, 0);
            for (place, values) in (0..).zip(eight) {
                let mut scaled = F::round_lanes::<S>(values / scales);
                if !self.is_symmetric {
                    scaled = F::round_lanes::<S>(scaled + zero_points);
                }
                words |= Int4::encode(simd, scaled) << (4 * place);
            }
            if codes.len() == 4 * lanes {
                words.to_bytes().store_slice(codes);
            } else {
                codes.copy_from_slice(&words.to_bytes().as_slice()[..codes.len()]);
            }
        }
    }
}
