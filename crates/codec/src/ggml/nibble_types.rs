//! The types whose groups keep four bits of each code in the two halves of their bytes: Q4_0 to Q5_1 with
//! importance, IQ4 and FP4.

use fearless_simd::prelude::*;

use super::batch::Batch;
use super::lanes::{inverse, low_byte, nearest, peak, splat};
use super::levels::{E2M1_DOUBLED, half_of_e4m3, half_of_e8m0, mxfp4_scale, nvfp4_scale};
use super::search::affine::{self, Steps};
use super::search::{nonlinear, symmetric};
use crate::isa::{Floats, Words};

impl<S: Simd> Batch<S> {
    /// Encodes Q4_0 or Q5_0.
    #[inline(always)]
    pub fn centred(&mut self, bits: u32) {
        let half = (1 << (bits - 1)) as f32;
        let scale = symmetric::search(
            self.simd,
            &self.values[..32],
            &self.weights[..32],
            half,
            &mut self.searched[..32],
        );
        self.packer.half(scale);
        self.pack_searched(bits, half);
    }

    /// Encodes Q4_1 or Q5_1.
    #[inline(always)]
    pub fn shifted(&mut self, bits: u32) {
        let top = ((1 << bits) - 1) as f32;
        let codes = &mut self.searched[..32];
        let [fit] = affine::search(
            self.simd,
            &self.values[..32],
            &self.weights[..32],
            top,
            Steps::WITH_IMPORTANCE,
            codes,
        );
        self.packer.half(fit.scale);
        self.packer.half(fit.low);
        self.pack_searched(bits, 0.0);
    }

    #[inline(always)]
    fn pack_searched(&mut self, bits: u32, zero_point: f32) {
        for (code, searched) in self.codes.iter_mut().zip(&self.searched[..32]) {
            *code = low_byte::<S>(*searched + zero_point);
        }
        if bits == 5 {
            self.packer.fields::<1>(&self.codes[..32], 4, 1);
        }
        self.packer.fields::<4>(&self.codes[..32], 0, 16);
    }

    /// Encodes IQ4_NL, which has one group of 32 values, or IQ4_XS, which has eight.
    #[inline(always)]
    pub fn iq4(&mut self, groups: usize) {
        let simd = self.simd;
        self.weigh_by_squares(32 * groups);
        let mut scales = [splat(simd, 0.0); 8];
        for (group, scale) in scales[..groups].iter_mut().enumerate() {
            *scale =
                nonlinear::search(simd, &self.values[32 * group..][..32], &self.weights[32 * group..][..32]);
        }
        if groups == 1 {
            self.packer.half(scales[0]);
        } else {
            let unit = -peak(simd, &scales) / 32.0;
            let mut stored = [Words::<S>::splat(simd, 0); 8];
            for (stored, scale) in stored.iter_mut().zip(&mut scales) {
                let code = nearest::<S>(inverse(simd, unit) * *scale).max(-32.0).min(31.0);
                *stored = low_byte::<S>(code + 32.0);
                *scale = unit * code;
            }
            self.packer.half(unit);
            self.packer.fields::<2>(&stored, 4, 1);
            self.packer.fields::<4>(&stored, 0, 1);
        }
        for (group, scale) in scales[..groups].iter().enumerate() {
            let factor = inverse(simd, *scale);
            for at in 32 * group..32 * (group + 1) {
                self.codes[at] = nonlinear::code(simd, factor * self.values[at]);
            }
        }
        self.packer.fields::<4>(&self.codes[..32 * groups], 0, 16);
    }

    /// Encodes MXFP4, which has one group of 32 values, or NVFP4, which has four of 16.
    #[inline(always)]
    pub fn fp4(&mut self, groups: usize) {
        let simd = self.simd;
        let size = if groups == 1 { 32 } else { 16 };
        for (values, codes) in
            self.values.chunks_exact(size).zip(self.codes.chunks_exact_mut(size)).take(groups)
        {
            let amax = peak(simd, values).abs();
            let mut bytes = Words::<S>::splat(simd, 0);
            let mut units = splat(simd, 0.0);
            for lane in 0..Floats::<S>::LEN {
                let byte = if groups == 1 { mxfp4_scale(amax[lane]) } else { nvfp4_scale(amax[lane]) };
                bytes[lane] = byte.into();
                units[lane] = if groups == 1 { half_of_e8m0(byte) } else { half_of_e4m3(byte) };
            }
            self.packer.bytes(&[bytes]);
            for (code, value) in codes.iter_mut().zip(values) {
                *code = e2m1_code(simd, *value, units);
            }
        }
        self.packer.fields::<4>(&self.codes[..groups * size], 0, size / 2);
    }
}

/// Returns the code of the nearest level. A tie goes to the smaller magnitude, and no value gets -0.
#[inline(always)]
fn e2m1_code<S: Simd>(simd: S, values: Floats<S>, units: Floats<S>) -> Words<S> {
    let mut codes = Words::<S>::splat(simd, 0);
    let mut least_error = values.abs();
    let signs = (values.to_bits() >> 28) & 8;
    for code in 1..8 {
        let error = (units * f32::from(E2M1_DOUBLED[code as usize]) - values.abs()).abs();
        codes = error.simd_lt(least_error).select(signs | code, codes);
        least_error = least_error.min(error);
    }
    codes
}
