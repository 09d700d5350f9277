//! Decodes one value at a time.

use half::f16;

use crate::ggml::BlockType::{self, *};
use crate::ggml::levels::{E2M1_DOUBLED, IQ4_LEVELS, half_of_e4m3, half_of_e8m0};

pub fn decode(kind: BlockType, blocks: &[u8]) -> Vec<f32> {
    let values = |block| (0..kind.block_values()).map(move |at| value(kind, block, at));
    blocks.chunks(kind.block_bytes()).flat_map(values).collect()
}

fn value(kind: BlockType, block: &[u8], at: usize) -> f32 {
    let half = |start: usize| f16::from_le_bytes([block[start], block[start + 1]]).to_f32();
    // Reads field `index` of those that begin at byte `start`. Fields that are `stride` apart share a byte.
    let field = |start: usize, bits: usize, stride: usize, index: usize| {
        let run = 8 / bits * stride;
        let byte = block[start + index / run * stride + index % stride];
        (i32::from(byte) >> (index % run / stride * bits)) & ((1 << bits) - 1)
    };
    let code = |start, bits, stride| field(start, bits, stride, at);
    let level = |levels: [i8; 16], start, stride| f32::from(levels[code(start, 4, stride) as usize]);
    let six_bits = |part: usize| match at / 32 {
        group @ 0..4 => f32::from(block[4 + 4 * part + group] & 63),
        group => (field(12, 4, 4, group - 4 + 4 * part) + 16 * field(4 * part + group, 2, 1, 3)) as f32,
    };
    match kind {
        Q8_0 => half(0) * f32::from(block[2 + at] as i8),
        Q4_0 => half(0) * (code(2, 4, 16) - 8) as f32,
        Q5_0 => half(0) * (code(6, 4, 16) + 16 * code(2, 1, 1) - 16) as f32,
        Q4_1 => half(0) * code(4, 4, 16) as f32 + half(2),
        Q5_1 => half(0) * (code(8, 4, 16) + 16 * code(4, 1, 1)) as f32 + half(2),
        Q2_K => {
            let scales = block[at / 16];
            half(80) * f32::from(scales & 15) * code(16, 2, 32) as f32 - half(82) * f32::from(scales >> 4)
        }
        Q3_K => {
            let scale = field(96, 4, 8, at / 16) + 16 * field(104, 2, 4, at / 16) - 32;
            half(108) * scale as f32 * (code(32, 2, 32) + 4 * code(0, 1, 32) - 4) as f32
        }
        Q4_K => half(0) * six_bits(0) * code(16, 4, 32) as f32 - half(2) * six_bits(1),
        Q5_K => {
            half(0) * six_bits(0) * (code(48, 4, 32) + 16 * code(16, 1, 32)) as f32 - half(2) * six_bits(1)
        }
        Q6_K => {
            let scale = f32::from(block[192 + at / 16] as i8);
            half(208) * scale * (code(0, 4, 64) + 16 * code(128, 2, 32) - 32) as f32
        }
        IQ4_NL => half(0) * level(IQ4_LEVELS, 2, 16),
        IQ4_XS => {
            let scale = field(4, 4, 1, at / 32) + 16 * field(2, 2, 1, at / 32) - 32;
            half(0) * scale as f32 * level(IQ4_LEVELS, 8, 16)
        }
        MXFP4 => half_of_e8m0(block[0]) * level(E2M1_DOUBLED, 1, 16),
        NVFP4 => half_of_e4m3(block[at / 16]) * level(E2M1_DOUBLED, 4, 8),
    }
}
