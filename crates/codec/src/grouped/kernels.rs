//! The scales of MXFP8, MXFP4 and NVFP4.

use std::marker::PhantomData;

use fearless_simd::prelude::*;

use super::PowerRule;
use super::rows::{Kernel, ROW, Scales};
use crate::columns::{Floats, Words};
use crate::number::{Code, E2m1, E4m3};

/// Works on the bits of the largest values: a mantissa past the rule's mark carries into the exponent.
#[derive(Clone, Copy)]
pub(super) struct Mx<C> {
    carry: u32,
    code: PhantomData<C>,
}

impl<C: Code> Mx<C> {
    pub fn new(rule: PowerRule) -> Mx<C> {
        let carry = match rule {
            PowerRule::Ceil => !C::MAX.to_bits() & 0x7f_ffff,
            PowerRule::CompressedTensors => 1 << 21,
            PowerRule::Floor => 0,
        };
        Mx { carry, code: PhantomData }
    }
}

impl<C: Code> Kernel for Mx<C> {
    type Code = C;

    #[inline(always)]
    fn scales<S: Simd>(self, simd: S, largest: Floats<S>, _: &[Floats<S>; ROW]) -> Scales<S> {
        let bytes = ((largest.to_bits() + self.carry) >> 23).saturating_sub((C::MAX.to_bits() >> 23) - 127);
        let factors = Floats::<S>::from_bits((Words::<S>::splat(simd, 254) - bytes) << 23);
        Scales { bytes, units: factors.recip(), factors }
    }

    #[inline(always)]
    fn scaled<S: Simd>(values: Floats<S>, factors: Floats<S>) -> Floats<S> {
        values * factors
    }
}

/// ModelOpt's formula, with the global scale.
#[derive(Clone, Copy)]
pub(super) struct Nvfp4(pub f32);

impl Kernel for Nvfp4 {
    type Code = E2m1;
    const GROUP: usize = 16;

    #[inline(always)]
    fn scales<S: Simd>(self, simd: S, largest: Floats<S>, _: &[Floats<S>; ROW]) -> Scales<S> {
        let wanted = largest / (E2m1::MAX * self.0);
        let wanted = wanted.simd_eq(0.0).select(Floats::<S>::splat(simd, 1.0), wanted.max(1.0 / 512.0));
        let bytes = E4m3::encode(simd, wanted);
        let units = E4m3::decode(simd, bytes) * self.0;
        Scales { bytes, units, factors: units }
    }
}
