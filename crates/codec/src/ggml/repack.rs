//! Moves FP4 codes and scales into ggml's blocks, as llama.cpp's converter does.

/// Scale bytes are copied as they are.
pub fn mxfp4(codes: &[u8], scales: &[u8], blocks: &mut [u8]) {
    for ((block, codes), scale) in blocks.chunks_exact_mut(17).zip(codes.chunks_exact(16)).zip(scales) {
        block[0] = *scale;
        pair_halves(codes, &mut block[1..]);
    }
}

/// ggml's scales have no sign, so that bit is cleared.
pub fn nvfp4(codes: &[u8], scales: &[u8], blocks: &mut [u8]) {
    let inputs = codes.chunks_exact(32).zip(scales.chunks_exact(4));
    for (block, (codes, scales)) in blocks.chunks_exact_mut(36).zip(inputs) {
        for group in 0..4 {
            block[group] = scales[group] & 0x7f;
            pair_halves(&codes[8 * group..][..8], &mut block[4 + 8 * group..][..8]);
        }
    }
}

/// In `neighbours` a byte holds two adjacent codes. In `paired` it holds one from each half of the group.
#[inline(always)]
fn pair_halves(neighbours: &[u8], paired: &mut [u8]) {
    let (first, second) = neighbours.split_at(neighbours.len() / 2);
    for ((first, second), paired) in first.iter().zip(second).zip(paired.chunks_exact_mut(2)) {
        paired[0] = first & 15 | second << 4;
        paired[1] = first >> 4 | second & 0xf0;
    }
}
