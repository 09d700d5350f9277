//! Blocks to F32, with ggml's arithmetic.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, mask8x16, u8x16};

use super::block_type::BlockType::{self, *};
use super::levels::{E2M1_DOUBLED, IQ4_LEVELS, half_of_e4m3, half_of_e8m0};
use crate::float::{F16, FloatType};

type Values = [[u8; 4]];

#[inline(always)]
pub fn decode<S: Simd>(simd: S, kind: BlockType, blocks: &[u8], values: &mut Values) {
    macro_rules! each_block {
        ($($kind:ident)*) => {
            match kind {
                $($kind => {
                    let outputs = values.chunks_exact_mut($kind.block_values());
                    for (block, values) in blocks.chunks_exact($kind.block_bytes()).zip(outputs) {
                        decode_block(simd, $kind, block, values);
                    }
                })*
            }
        };
    }
    each_block!(Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4)
}

#[inline(always)]
fn decode_block<S: Simd>(simd: S, kind: BlockType, block: &[u8], values: &mut Values) {
    let half = |at: usize| F16::widen([block[at], block[at + 1]]);
    match kind {
        Q8_0 => scale(simd, &block[2..], 0, half(0), values),
        Q4_0 => scale(simd, &unpack::<S, 32, 4, 16>(simd, &block[2..]), 8, half(0), values),
        Q5_0 => scale(simd, &five_bits(simd, &block[2..]), 16, half(0), values),
        Q4_1 => scale_and_add(simd, &unpack::<S, 32, 4, 16>(simd, &block[4..]), half(0), half(2), values),
        Q5_1 => scale_and_add(simd, &five_bits(simd, &block[4..]), half(0), half(2), values),
        Q2_K => {
            let codes = unpack::<S, 256, 2, 32>(simd, &block[16..]);
            for (group, values) in values.chunks_exact_mut(16).enumerate() {
                let unit = half(80) * f32::from(block[group] & 15);
                let offset = half(82) * f32::from(block[group] >> 4);
                scale_and_add(simd, &codes[16 * group..][..16], unit, -offset, values);
            }
        }
        Q3_K => {
            let codes =
                join(unpack::<S, 256, 2, 32>(simd, &block[32..]), unpack::<S, 256, 1, 32>(simd, block), 2);
            let scales = join(
                unpack::<S, 16, 4, 8>(simd, &block[96..]),
                unpack::<S, 16, 2, 4>(simd, &block[104..]),
                4,
            );
            for (group, values) in values.chunks_exact_mut(16).enumerate() {
                scale(simd, &codes[16 * group..][..16], 4, half(108) * centred(scales[group], 32), values);
            }
        }
        Q4_K | Q5_K => {
            let mut codes = unpack::<S, 256, 4, 32>(simd, &block[block.len() - 128..]);
            if kind == Q5_K {
                codes = join(codes, unpack::<S, 256, 1, 32>(simd, &block[16..]), 4);
            }
            for (group, values) in values.chunks_exact_mut(32).enumerate() {
                let unit = half(0) * f32::from(six_bits(&block[4..16], group, 0));
                let offset = half(2) * f32::from(six_bits(&block[4..16], group, 4));
                scale_and_add(simd, &codes[32 * group..][..32], unit, -offset, values);
            }
        }
        Q6_K => {
            let codes =
                join(unpack::<S, 256, 4, 64>(simd, block), unpack::<S, 256, 2, 32>(simd, &block[128..]), 4);
            for (group, values) in values.chunks_exact_mut(16).enumerate() {
                scale(
                    simd,
                    &codes[16 * group..][..16],
                    32,
                    half(208) * centred(block[192 + group], 0),
                    values,
                );
            }
        }
        IQ4_NL => look_up(simd, &unpack::<S, 32, 4, 16>(simd, &block[2..]), IQ4_LEVELS, half(0), values),
        IQ4_XS => {
            let scales =
                join(unpack::<S, 8, 4, 1>(simd, &block[4..]), unpack::<S, 8, 2, 1>(simd, &block[2..]), 4);
            for (group, values) in values.chunks_exact_mut(32).enumerate() {
                let codes = unpack::<S, 32, 4, 16>(simd, &block[8 + 16 * group..]);
                look_up(simd, &codes, IQ4_LEVELS, half(0) * centred(scales[group], 32), values);
            }
        }
        MXFP4 => look_up(
            simd,
            &unpack::<S, 32, 4, 16>(simd, &block[1..]),
            E2M1_DOUBLED,
            half_of_e8m0(block[0]),
            values,
        ),
        NVFP4 => {
            for (group, values) in values.chunks_exact_mut(16).enumerate() {
                let codes = unpack::<S, 16, 4, 8>(simd, &block[4 + 8 * group..]);
                look_up(simd, &codes, E2M1_DOUBLED, half_of_e4m3(block[group]), values);
            }
        }
    }
}

/// Reads `N` fields of `BITS` bits. Fields that are `STRIDE` apart share a byte, the first in the low bits.
#[inline(always)]
fn unpack<S: Simd, const N: usize, const BITS: usize, const STRIDE: usize>(simd: S, bytes: &[u8]) -> [u8; N] {
    let mut fields = [0; N];
    let step = if STRIDE < 16 { 1 } else { 16 };
    for (index, fields) in fields.chunks_exact_mut(step).enumerate() {
        let at = index * step;
        let bytes = &bytes[at / (8 / BITS * STRIDE) * STRIDE + at % STRIDE..][..step];
        let shift = (at / STRIDE * BITS % 8) as u32;
        match step {
            1 => fields[0] = (bytes[0] >> shift) & ((1 << BITS) - 1),
            _ => ((u8x16::from_slice(simd, bytes) >> shift) & ((1 << BITS) - 1)).store_slice(fields),
        }
    }
    fields
}

#[inline(always)]
fn join<const N: usize>(mut low: [u8; N], high: [u8; N], shift: u32) -> [u8; N] {
    for at in 0..N {
        low[at] |= high[at] << shift;
    }
    low
}

/// Reads the codes of Q5_0 or Q5_1: a word of fifth bits, then the low four bits.
#[inline(always)]
fn five_bits<S: Simd>(simd: S, bytes: &[u8]) -> [u8; 32] {
    let mut codes = unpack::<S, 32, 4, 16>(simd, &bytes[4..]);
    for (codes, fifths) in codes.chunks_exact_mut(16).zip(bytes.chunks_exact(2)) {
        let is_set = mask8x16::from_bitmask(simd, u16::from_le_bytes([fifths[0], fifths[1]]).into());
        let low_bits = u8x16::from_slice(simd, codes);
        is_set.select(low_bits | 16, low_bits).store_slice(codes);
    }
    codes
}

/// Reads the scale (`part` 0) or the offset (`part` 4) of one group of Q4_K or Q5_K.
#[inline(always)]
fn six_bits(packed: &[u8], group: usize, part: usize) -> u8 {
    if group < 4 {
        return packed[group + part] & 63;
    }
    (packed[group + 4] >> part) & 15 | (packed[group - 4 + part] >> 6) << 4
}

#[inline(always)]
fn centred(code: u8, zero_point: u8) -> f32 {
    f32::from(code.wrapping_sub(zero_point) as i8)
}

#[inline(always)]
fn scale<S: Simd>(simd: S, codes: &[u8], zero_point: u8, unit: f32, values: &mut Values) {
    for (codes, values) in codes.chunks_exact(16).zip(values.chunks_exact_mut(16)) {
        let codes = widen(u8x16::from_slice(simd, codes) - zero_point);
        (codes * unit).to_bytes().store_slice(values.as_flattened_mut());
    }
}

#[inline(always)]
fn scale_and_add<S: Simd>(simd: S, codes: &[u8], unit: f32, lowest: f32, values: &mut Values) {
    for (codes, values) in codes.chunks_exact(16).zip(values.chunks_exact_mut(16)) {
        let codes = widen(u8x16::from_slice(simd, codes));
        (codes * unit + lowest).to_bytes().store_slice(values.as_flattened_mut());
    }
}

/// Converts signed bytes.
#[inline(always)]
fn widen<S: Simd>(codes: u8x16<S>) -> f32x16<S> {
    let (first, second) = codes.cast_signed().widen();
    let (first, second) = first.combine(second).widen();
    first.combine(second).to_float()
}

#[inline(always)]
fn look_up<S: Simd>(simd: S, codes: &[u8], levels: [i8; 16], unit: f32, values: &mut Values) {
    let levels = u8x16::from_slice(simd, bytemuck::cast_slice(&levels));
    for (codes, values) in codes.chunks_exact(16).zip(values.chunks_exact_mut(16)) {
        scale(simd, levels.swizzle_dyn(u8x16::from_slice(simd, codes)).as_slice(), 0, unit, values);
    }
}
