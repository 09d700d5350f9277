//! The scales of MXFP8, MXFP4 and NVFP4.

use std::marker::PhantomData;
use std::ops::RangeInclusive;

use fearless_simd::prelude::*;

use super::importance::Searched;
use super::rows::{Kernel, ROW, Scales};
use crate::float::{Bf16, FloatType};
use crate::isa::{Floats, Words};
use crate::number::{E2m1, E4m3, Element};

/// When a power-of-two scale doubles, for an amax of `m * 2^e` with `m` in [1, 2).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PowerRule {
    /// The scale doubles as soon as a value would be clipped, as in vLLM, ModelOpt and torchao's `RCEIL`.
    Ceil,
    /// The scale doubles from `m` = 1.75.
    CompressedTensors,
    /// The scale depends on `e` alone, as in the OCP standard, so large values are clipped.
    Floor,
}

/// MXFP8 or MXFP4. The scale comes from the bits of amax: adding `carry` increments the exponent exactly
/// when the mantissa has reached the rule's threshold.
#[derive(Clone, Copy)]
pub(super) struct Mx<E> {
    carry: u32,
    element: PhantomData<E>,
}

impl<E: Element> Mx<E> {
    /// The exponent of the largest code.
    const LARGEST_POWER: u32 = (E::MAX.to_bits() >> 23) - 127;

    pub fn new(rule: PowerRule) -> Mx<E> {
        let carry = match rule {
            PowerRule::Ceil => !E::MAX.to_bits() & 0x7f_ffff,
            PowerRule::CompressedTensors => 1 << 21,
            PowerRule::Floor => 0,
        };
        Mx { carry, element: PhantomData }
    }
}

impl<E: Element> Kernel for Mx<E> {
    type Element = E;

    #[inline(always)]
    fn scales<S: Simd>(self, simd: S, amax: Floats<S>, _: &[Floats<S>; ROW]) -> Scales<S> {
        let bytes = ((amax.to_bits() + self.carry) >> 23).saturating_sub(Self::LARGEST_POWER);
        powers_of_two(simd, bytes)
    }

    #[inline(always)]
    fn scaled<S: Simd>(values: Floats<S>, factors: Floats<S>) -> Floats<S> {
        values * factors
    }

    #[inline(always)]
    fn encode_bf16<S: Simd>(self, simd: S, values: &[u8], codes: &mut [u8], scales: &mut [u8]) -> Option<()> {
        if E::BITS != 8 {
            return None;
        }
        let values = Bf16::view(values).get(..Floats::<S>::LEN * ROW)?;
        let scales = &mut scales[..Floats::<S>::LEN];
        for (byte, group) in scales.iter_mut().zip(values.as_chunks::<ROW>().0) {
            let amax = Bf16::finite_amax(group).ok()?;
            *byte = ((amax.to_bits() + self.carry) >> 23).saturating_sub(Self::LARGEST_POWER) as u8;
            // Under so small a scale, a subnormal BF16 value could get a normal code.
            if *byte < 8 {
                return None;
            }
        }
        let lanes = S::i16s::LEN;
        for (step, codes) in codes[..values.len()].chunks_exact_mut(2 * lanes).enumerate() {
            let mut halves = [S::i16s::splat(simd, 0); 2];
            let mut powers = [0; 2];
            for half in 0..2 {
                let first = (2 * step + half) * lanes;
                halves[half] = S::u8s::from_slice(simd, values[first..][..lanes].as_flattened()).bitcast();
                powers[half] = 127 - i16::from(scales[first / ROW]);
            }
            E::encode_bf16(simd, halves, powers)?.store_slice(codes);
        }
        Some(())
    }
}

#[inline(always)]
fn powers_of_two<S: Simd>(simd: S, bytes: Words<S>) -> Scales<S> {
    let factors = Floats::<S>::from_bits((Words::<S>::splat(simd, 254) - bytes) << 23);
    Scales { bytes, units: factors.recip(), factors }
}

impl Searched for Mx<E2m1> {
    const STEPS: RangeInclusive<i32> = -1..=1;
    const BYTES: RangeInclusive<u32> = 0..=252;
    const GAIN: f32 = 0.0;

    #[inline(always)]
    fn scales_of<S: Simd>(self, simd: S, bytes: Words<S>) -> Scales<S> {
        powers_of_two(simd, bytes)
    }

    #[inline(always)]
    fn nearest<S: Simd>(_: S, magnitudes: Floats<S>) -> Floats<S> {
        E2m1::nearest::<S>(magnitudes)
    }
}

/// NVFP4 by ModelOpt's formula. The field is the tensor's global scale.
#[derive(Clone, Copy)]
pub(super) struct Nvfp4(pub f32);

impl Kernel for Nvfp4 {
    type Element = E2m1;
    const GROUP: usize = 16;

    #[inline(always)]
    fn scales<S: Simd>(self, simd: S, amax: Floats<S>, _: &[Floats<S>; ROW]) -> Scales<S> {
        let wanted = amax / (E2m1::MAX * self.0);
        let wanted = wanted.simd_eq(0.0).select(Floats::<S>::splat(simd, 1.0), wanted.max(1.0 / 512.0));
        self.scales_of(simd, E4m3::encode(simd, wanted))
    }
}

impl Searched for Nvfp4 {
    const STEPS: RangeInclusive<i32> = -3..=6;
    const BYTES: RangeInclusive<u32> = 1..=0x7e;
    const GAIN: f32 = 2.0;

    #[inline(always)]
    fn scales_of<S: Simd>(self, simd: S, bytes: Words<S>) -> Scales<S> {
        let units = E4m3::decode(simd, bytes) * self.0;
        Scales { bytes, units, factors: units }
    }

    #[inline(always)]
    fn nearest<S: Simd>(_: S, magnitudes: Floats<S>) -> Floats<S> {
        E2m1::nearest::<S>(magnitudes)
    }
}

/// NVFP4 by ComfyUI's formula. The field is the tensor's global scale.
#[derive(Clone, Copy)]
pub(super) struct ComfyNvfp4(pub f32);

impl Kernel for ComfyNvfp4 {
    type Element = E2m1;
    const GROUP: usize = 16;

    #[inline(always)]
    fn scales<S: Simd>(self, simd: S, amax: Floats<S>, _: &[Floats<S>; ROW]) -> Scales<S> {
        Nvfp4(self.0).scales_of(simd, E4m3::encode(simd, amax / E2m1::MAX / self.0))
    }

    /// A group whose scale is zero gets codes of zero.
    #[inline(always)]
    fn scaled<S: Simd>(values: Floats<S>, factors: Floats<S>) -> Floats<S> {
        factors.simd_eq(0.0).select(factors, values / factors)
    }
}
