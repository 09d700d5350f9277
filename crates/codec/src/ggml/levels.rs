//! What the codes of IQ4 and FP4 stand for, and FP4's scale bytes.

pub const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// ggml doubles E2M1's values to make them integers, and halves the scales. Code 8, which is -0, reads as +0.
pub const E2M1_DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Returns half of an MXFP4 scale. ggml reads 255 as 2^128, though the standard makes it NaN.
#[inline(always)]
pub fn half_of_e8m0(byte: u8) -> f32 {
    f32::from_bits(if byte < 2 { 1 << (21 + byte) } else { u32::from(byte - 1) << 23 })
}

/// Returns half of an NVFP4 scale. ggml ignores the sign bit, and reads the NaN 0x7F as 0 but 0xFF as 480.
#[inline(always)]
pub fn half_of_e4m3(byte: u8) -> f32 {
    match byte & 0x7f {
        _ if byte == 0x7f => 0.0,
        subnormal @ 0..8 => f32::from(subnormal) / 1024.0,
        normal => f32::from_bits((u32::from(normal) << 20) + (119 << 23)),
    }
}

/// Returns the scale byte of an MXFP4 block.
#[inline(always)]
pub fn mxfp4_scale(amax: f32) -> u8 {
    if amax == 0.0 {
        return 0;
    }
    // llama.cpp takes the floor of an f32 logarithm, which rounds up just under a power of two.
    let near_power = amax.to_bits() & 0x7f_ff00 == 0x7f_ff00;
    let exponent = if amax.is_normal() && !near_power {
        (amax.to_bits() >> 23) as i32 - 127
    } else {
        (f64::from(amax).log2() as f32).floor() as i32
    };
    // Under 2^-125 the byte wraps, as llama.cpp's does, and every code is zero. 255 would not load.
    match (exponent + 125) as u8 {
        255 => 0,
        byte => byte,
    }
}

/// Returns the scale byte of an NVFP4 group. ggml rounds ties up, never rounds a subnormal up to a normal
/// number, and takes 448 for everything that rounds to 256 or more.
#[inline(always)]
pub fn nvfp4_scale(amax: f32) -> u8 {
    let wanted = amax / 6.0;
    if wanted < 1.0 / 64.0 {
        return ((wanted * 512.0 + 0.5) as u8).min(7);
    }
    match ((wanted.to_bits() + (1 << 19)) >> 20) - (120 << 3) {
        byte @ ..0x78 => byte as u8,
        _ => 0x7e,
    }
}
