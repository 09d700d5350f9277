//! Q8_0, and Q4_0 to Q5_1 without importance. Their scales follow from a block's extremes, with no search.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i8x32, i16x32, i32x16};

use super::block_type::BlockType::{self, *};
use crate::Float;
use crate::float::{F16, F32, FloatType, SIGN};
use crate::isa::Floats;
use crate::strip::{STRIP, Strip};

type Block = [f32; 32];

const BLOCKS: usize = STRIP / 32;

/// Returns whether every block's F16 fields are finite. They are not if a value is NaN or infinite.
#[inline(always)]
pub fn encode<S: Simd>(simd: S, kind: BlockType, float: Float, rows: &[u8], blocks: &mut [u8]) -> bool {
    let mut strip = Strip::new();
    let mut finite = true;
    for (bytes, out) in rows.chunks(STRIP * float.size()).zip(blocks.chunks_mut(BLOCKS * kind.block_bytes()))
    {
        let values = strip.load(float, bytes).as_chunks().0;
        // Each call has a constant type, so that the compiler drops the branches on it.
        finite &= match kind {
            Q4_0 => encode_strip(simd, Q4_0, 15, values, out),
            Q4_1 => encode_strip(simd, Q4_1, 15, values, out),
            Q5_0 => encode_strip(simd, Q5_0, 31, values, out),
            Q5_1 => encode_strip(simd, Q5_1, 31, values, out),
            Q8_0 => encode_strip(simd, Q8_0, 127, values, out),
            _ => unreachable!("{kind:?} needs a search"),
        };
    }
    finite
}

/// `top` is the highest code.
#[inline(always)]
fn encode_strip<S: Simd>(simd: S, kind: BlockType, top: i8, values: &[Block], out: &mut [u8]) -> bool {
    let has_low = matches!(kind, Q4_1 | Q5_1);
    let zero_point = if matches!(kind, Q4_0 | Q5_0) { f32::from(top / 2 + 1) } else { 0.0 };
    let mut spans = [0.0; BLOCKS];
    let mut lows = [0.0; BLOCKS];
    for ((block, span), low) in values.iter().zip(&mut spans).zip(&mut lows) {
        match kind {
            Q8_0 => *span = amax(simd, block),
            Q4_0 | Q5_0 => *span = peak(simd, block),
            _ => (*low, *span) = low_and_span(block),
        }
    }

    let mut factors = [0.0; BLOCKS];
    let mut biases = [0.0; BLOCKS];
    let mut halves = [[0; 4]; BLOCKS];
    let mut finite = true;
    for at in 0..BLOCKS {
        let scale = spans[at] / if zero_point > 0.0 { -zero_point } else { f32::from(top) };
        let factor = if scale == 0.0 { 0.0 } else { 1.0 / scale };
        // The inverse of a subnormal scale may be infinite. llama.cpp on x86-64 then writes codes of 0.
        factors[at] = if factor.is_finite() { factor } else { 0.0 };
        biases[at] = if factor.is_finite() { zero_point + 0.5 } else { 0.0 };
        let bits = u32::from(u16::from_le_bytes(F16::narrow(scale)))
            | u32::from(u16::from_le_bytes(F16::narrow(lows[at]))) << 16;
        finite &= (bits & 0x7c00 != 0x7c00) & (bits & 0x7c00_0000 != 0x7c00_0000);
        halves[at] = bits.to_le_bytes();
    }

    let outputs = out.chunks_exact_mut(kind.block_bytes());
    for (at, (block, out)) in (0..BLOCKS).zip(values.iter().zip(outputs)) {
        let mut codes = [i32x16::splat(simd, 0); 2];
        for (codes, values) in codes.iter_mut().zip(block.chunks_exact(16)) {
            let values = f32x16::from_slice(simd, values);
            let scaled = if has_low { values - lows[at] } else { values } * factors[at];
            // Q8_0 rounds ties away from zero. Adding a whole half would round 0.49999997 up too.
            let away = f32x16::splat(simd, 0.5f32.next_down()).copysign(scaled);
            *codes = (if kind == Q8_0 { scaled + away } else { scaled + biases[at] }).to_int();
        }
        let codes: i16x32<S> = codes[0].saturating_narrow(codes[1]);
        let (first, second) = codes.split();
        let (head, out) = out.split_at_mut(if has_low { 4 } else { 2 });
        head.copy_from_slice(&halves[at][..head.len()]);
        store(first.saturating_narrow(second), top, out);
    }
    finite
}

#[inline(always)]
fn store<S: Simd>(codes: i8x32<S>, top: i8, out: &mut [u8]) {
    if top == 127 {
        return codes.to_bytes().store_slice(out);
    }
    let codes = codes.min(top);
    let (fifth_bits, low_bits) = out.split_at_mut(out.len() - 16);
    if top == 31 {
        fifth_bits.copy_from_slice(&(codes.simd_gt(15).to_bitmask() as u32).to_le_bytes());
    }
    let (first, second) = codes.to_bytes().split();
    (first & 15 | second << 4).store_slice(low_bits);
}

#[inline(always)]
fn amax<S: Simd>(simd: S, block: &Block) -> f32 {
    // Without the sign, floats order as their bits do, and NaN comes last.
    let mut amax = S::u32s::splat(simd, 0);
    for values in block.chunks_exact(Floats::<S>::LEN) {
        amax = amax.max(Floats::<S>::from_slice(simd, values).to_bits() & !SIGN);
    }
    f32::from_bits(amax.reduce_max())
}

/// Returns the first value of the largest magnitude, or +0 for a block of zeros.
#[inline(always)]
fn peak<S: Simd>(simd: S, block: &Block) -> f32 {
    // As signed integers the largest bits are the largest positive value's. As unsigned ones they are those
    // of the most negative value.
    let mut signed = S::i32s::splat(simd, 0);
    let mut unsigned = S::u32s::splat(simd, SIGN);
    for values in block.chunks_exact(Floats::<S>::LEN) {
        let bits = Floats::<S>::from_slice(simd, values).to_bits();
        signed = signed.max(bits.cast_signed());
        unsigned = unsigned.max(bits);
    }
    let positive = signed.reduce_max() as u32;
    let negative = unsigned.reduce_max();
    if positive == negative & !SIGN && positive != 0 {
        return first_of_magnitude(block, positive);
    }
    f32::from_bits(std::hint::select_unpredictable(positive >= negative & !SIGN, positive, negative))
}

/// Returns the least value, and the distance from it to the greatest.
#[inline(always)]
fn low_and_span(block: &Block) -> (f32, f32) {
    let (low, high) = F32::range(bytemuck::cast_slice(block));
    // Of +0 and -0, llama.cpp keeps the one that comes first.
    (if low == 0.0 { first_of_magnitude(block, 0) } else { low }, (high - low).abs())
}

#[cold]
fn first_of_magnitude(block: &Block, magnitude: u32) -> f32 {
    *block
        .iter()
        .find(|value| value.to_bits() & !SIGN == magnitude)
        .expect("the magnitude is the block's own")
}
