//! optimum-quanto's `qint4` and `qint2`: `value = code * scale - shift`, rounded at every step.

use crate::float::{Element, with_element};
use crate::isa::vectorised;
use crate::number::INTEGER_ROUNDER;
use crate::{Float, Isa, NotFinite};

/// One of the slabs whose codes share bytes: quanto packs far-apart rows, not neighbours.
#[derive(Clone, Copy, Debug)]
pub struct Slab {
    /// The weight's type, which scales and shifts have too.
    pub float: Float,
    pub bits: u32,
    /// The values that share a scale.
    pub group: usize,
    /// Its place in each byte, from the low bits.
    pub index: u32,
}

impl Slab {
    /// Adds the codes of whole groups to `packed`. Returns each group's scale and shift.
    pub fn encode(self, isa: Isa, values: &[u8], packed: &mut [u8]) -> Result<Vec<[f32; 2]>, NotFinite> {
        with_element!(self.float, E => vectorised!(isa, self.encode_groups::<E>(E::view(values), packed)))
    }

    /// Decodes whole groups, one for each of `scales` and `shifts`, to F32.
    pub fn decode(self, isa: Isa, packed: &[u8], scales: &[f32], shifts: &[f32], values: &mut [u8]) {
        let groups = values
            .as_chunks_mut::<4>()
            .0
            .chunks_mut(self.group)
            .zip(packed.chunks(self.group))
            .zip(scales.iter().zip(shifts));
        with_element!(self.float, E => vectorised!(isa, {
            for ((values, packed), (scale, shift)) in groups {
                for (value, packed) in values.iter_mut().zip(packed) {
                    let code = u32::from(*packed) >> (self.index * self.bits) & ((1 << self.bits) - 1);
                    *value = E::round(E::round(code as i32 as f32 * scale) - shift).to_le_bytes();
                }
            }
        }))
    }

    #[inline(always)]
    fn encode_groups<E: Element>(
        self,
        values: &[E::Raw],
        packed: &mut [u8],
    ) -> Result<Vec<[f32; 2]>, NotFinite> {
        E::largest_finite(values)?;
        let top = ((1 << self.bits) - 1) as f32;
        let mut stored = Vec::with_capacity(values.len() / self.group);
        for values in values.chunks(self.group) {
            let (least, most) = E::range(values);
            stored.push([E::round(E::round(most - least) / top), -least]);
        }
        // A range can overflow where its ends do not.
        if !stored.iter().all(|[scale, _]| scale * top <= self.float.max()) {
            return Err(NotFinite);
        }
        for ((values, packed), [scale, shift]) in
            values.chunks(self.group).zip(packed.chunks_mut(self.group)).zip(&stored)
        {
            for (packed, raw) in packed.iter_mut().zip(values) {
                let scaled = E::round(E::round(E::widen(*raw) + shift) / scale);
                // NaN, from a scale of zero, gives code 0.
                let raised = if scaled > 0.0 { scaled } else { 0.0 };
                let code = (if raised < top { raised } else { top } + INTEGER_ROUNDER).to_bits() as u8;
                *packed |= code << (self.index * self.bits);
            }
        }
        Ok(stored)
    }
}
