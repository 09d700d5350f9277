//! optimum-quanto's `qint4` and `qint2`: `value = code * scale - shift`, rounded at every step.

use crate::float::{FloatType, with_float_type};
use crate::isa::vectorised;
use crate::number::INTEGER_ROUNDER;
use crate::{Float, Isa, NotFinite};

/// A half (qint4) or a quarter (qint2) of a weight's groups. quanto packs one code from each slab into a
/// byte, so the codes in a byte come from distant rows and not from neighbouring values.
#[derive(Clone, Copy, Debug)]
pub struct Slab {
    /// The weight's type, which scales and shifts have too.
    pub float: Float,
    pub bits: u32,
    /// The number of values that share a scale.
    pub group: usize,
    /// The position of this slab's code in each byte, counted in codes from the low bits.
    pub index: u32,
}

/// How the codes of one group map to values: `value = code * scale - shift`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GroupScale {
    pub scale: f32,
    pub shift: f32,
}

impl Slab {
    /// Encodes whole groups and ORs their codes into `packed`. Returns each group's scale and shift.
    pub fn encode(self, isa: Isa, values: &[u8], packed: &mut [u8]) -> Result<Vec<GroupScale>, NotFinite> {
        with_float_type!(self.float, F => vectorised!(isa, self.encode_groups::<F>(F::view(values), packed)))
    }

    /// Decodes whole groups, one for each of `scales` and `shifts`, to F32.
    pub fn decode(self, isa: Isa, packed: &[u8], scales: &[f32], shifts: &[f32], values: &mut [u8]) {
        let groups = values
            .as_chunks_mut::<4>()
            .0
            .chunks_mut(self.group)
            .zip(packed.chunks(self.group))
            .zip(scales.iter().zip(shifts));
        with_float_type!(self.float, F => vectorised!(isa, {
            for ((values, packed), (scale, shift)) in groups {
                for (value, packed) in values.iter_mut().zip(packed) {
                    let code = u32::from(*packed) >> (self.index * self.bits) & ((1 << self.bits) - 1);
                    *value = F::round(F::round(code as i32 as f32 * scale) - shift).to_le_bytes();
                }
            }
        }))
    }

    #[inline(always)]
    fn encode_groups<F: FloatType>(
        self,
        values: &[F::Raw],
        packed: &mut [u8],
    ) -> Result<Vec<GroupScale>, NotFinite> {
        F::finite_amax(values)?;
        let top = ((1 << self.bits) - 1) as f32;
        let mut stored = Vec::with_capacity(values.len() / self.group);
        for values in values.chunks(self.group) {
            let (least, most) = F::range(values);
            stored.push(GroupScale { scale: F::round(F::round(most - least) / top), shift: -least });
        }
        // `most - least` can overflow although both values are finite.
        if !stored.iter().all(|group| group.scale * top <= self.float.max()) {
            return Err(NotFinite);
        }
        for ((values, packed), GroupScale { scale, shift }) in
            values.chunks(self.group).zip(packed.chunks_mut(self.group)).zip(&stored)
        {
            for (packed, raw) in packed.iter_mut().zip(values) {
                let scaled = F::round(F::round(F::widen(*raw) + shift) / scale);
                // A scale of zero gives NaN, which this comparison turns into code 0.
                let raised = if scaled > 0.0 { scaled } else { 0.0 };
                let code = (if raised < top { raised } else { top } + INTEGER_ROUNDER).to_bits() as u8;
                *packed |= code << (self.index * self.bits);
            }
        }
        Ok(stored)
    }
}
