//! Builds the bytes of one block in each lane.

use fearless_simd::prelude::*;

use super::lanes::outlined;
use crate::columns;
use crate::float::{F16, FloatType, SIGN};
use crate::isa::{Floats, MAX_LANES, Words};

/// The size of the largest block, rounded up to the 16 bytes that are transposed at a time.
const CAPACITY: usize = 224;

pub struct Packer<S: Simd> {
    simd: S,
    /// One byte of every block in each vector.
    bytes: [Words<S>; CAPACITY],
    length: usize,
    rows: [[u8; CAPACITY]; MAX_LANES],
    /// Whether every F16 so far was finite.
    pub finite: bool,
}

impl<S: Simd> Packer<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        let bytes = [Words::<S>::splat(simd, 0); CAPACITY];
        Packer { simd, bytes, length: 0, rows: [[0; CAPACITY]; MAX_LANES], finite: true }
    }

    #[inline(always)]
    pub fn bytes(&mut self, bytes: &[Words<S>]) {
        self.bytes[self.length..][..bytes.len()].copy_from_slice(bytes);
        self.length += bytes.len();
    }

    /// Appends an F16.
    #[inline(always)]
    pub fn half(&mut self, values: Floats<S>) {
        let magnitudes = F16::round_lanes::<S>(values).abs();
        self.finite &= magnitudes.simd_le(F16::FLOAT.max()).all_true();
        // The last place of the f32 0.5 equals F16's smallest subnormal.
        let subnormal = (magnitudes + 0.5).to_bits() & 0x3ff;
        let normal = (magnitudes.to_bits() >> 13) - (112 << 10);
        let bits =
            magnitudes.simd_lt(1.0 / 16384.0).select(subnormal, normal) | (values.to_bits() & SIGN) >> 16;
        self.bytes(&[bits & 255, (bits >> 8) & 255]);
    }

    /// Appends `BITS` bits of each code, from bit `shift` up. Codes that are `stride` apart share a byte, the
    /// first in the low bits.
    #[inline(never)]
    pub fn fields<const BITS: usize>(&mut self, codes: &[Words<S>], shift: u32, stride: usize) {
        outlined!(self.simd, {
            for run in codes.chunks_exact(8 / BITS * stride) {
                for (at, byte) in self.bytes[self.length..][..stride].iter_mut().enumerate() {
                    let mut fields = Words::<S>::splat(self.simd, 0);
                    for place in 0..8 / BITS {
                        fields |= (run[at + place * stride] & (((1 << BITS) - 1) << shift))
                            << (place * BITS) as u32;
                    }
                    *byte = fields >> shift;
                }
                self.length += stride;
            }
        })
    }

    /// Writes as many of the blocks as `out` has room for, and starts new ones.
    #[inline(never)]
    pub fn finish(&mut self, out: &mut [u8]) {
        outlined!(self.simd, {
            let length = std::mem::take(&mut self.length);
            for (at, bytes) in self.bytes[..length.next_multiple_of(16)].chunks_exact(16).enumerate() {
                let mut words = [Words::<S>::splat(self.simd, 0); 4];
                for (word, bytes) in words.iter_mut().zip(bytes.chunks_exact(4)) {
                    *word = bytes[0] | bytes[1] << 8 | bytes[2] << 16 | bytes[3] << 24;
                }
                let mut pieces = [[0; 16]; MAX_LANES];
                columns::store::<S, 4>(words, pieces.as_flattened_mut());
                for (row, piece) in self.rows.iter_mut().zip(&pieces[..Words::<S>::LEN]) {
                    row[16 * at..][..16].copy_from_slice(piece);
                }
            }
            for (block, row) in out.chunks_exact_mut(length).zip(&self.rows) {
                block.copy_from_slice(&row[..length]);
            }
        })
    }
}
