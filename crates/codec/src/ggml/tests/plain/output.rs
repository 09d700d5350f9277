//! The bytes of the blocks so far.

use half::f16;

pub fn stored(scale: f32) -> f32 {
    f16::from_f32(scale).to_f32()
}

pub struct Output {
    pub bytes: Vec<u8>,
    pub too_large: bool,
}

impl Output {
    pub fn half(&mut self, value: f32) {
        self.too_large |= !stored(value).is_finite();
        self.bytes.extend(f16::from_f32(value).to_le_bytes());
    }

    /// Packs `bits` bits of each code, from bit `shift`. Codes that are `stride` apart share a byte.
    pub fn pack(&mut self, codes: &[i32], bits: usize, shift: usize, stride: usize) {
        for run in codes.chunks(8 / bits * stride) {
            self.bytes.extend((0..stride).map(|byte| {
                let field = |k: usize| (run[byte + k * stride] >> shift & ((1 << bits) - 1)) << (k * bits);
                (0..8 / bits).map(field).sum::<i32>() as u8
            }));
        }
    }
}
