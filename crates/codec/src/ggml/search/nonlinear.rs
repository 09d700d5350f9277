//! The search for a scale of IQ4's uneven levels.

use fearless_simd::prelude::*;
use fearless_simd::u8x16;

use crate::ggml::lanes::{TINY, outlined, peak, splat};
use crate::ggml::levels::IQ4_LEVELS;
use crate::isa::{Floats, Words};

/// Returns the scale of one group.
#[inline(never)]
pub fn search<S: Simd>(simd: S, values: &[Floats<S>], weights: &[Floats<S>]) -> Floats<S> {
    outlined!(simd, {
        let zeros = splat(simd, 0.0);
        let peak = peak(simd, values);
        let mut scale = zeros;
        let mut gain = zeros;
        // The first candidate scales the peak to 127, and the others to around -127.
        for step in -8..=7 {
            let first = step == -8;
            let factor = if first { (peak / 127.0).recip() } else { splat(simd, (step - 127) as f32) / peak };
            let mut cross = zeros;
            let mut square = zeros;
            for (value, weight) in values.iter().zip(weights) {
                let level = Neighbours::of(simd, factor * *value).level();
                cross += *weight * level * *value;
                square += *weight * level * level;
            }
            let gains = (cross * cross).simd_gt(gain * square) | S::mask32s::splat(simd, first);
            let better = square.simd_gt(0.0) & gains;
            scale = better.select(cross / square, scale);
            gain = better.select(scale * cross, gain);
            if first {
                gain = scale * cross;
            }
        }
        peak.abs().simd_lt(TINY).select(zeros, scale)
    })
}

/// Returns the code of the nearest level. A tie goes up, and NaN gets the highest.
#[inline(always)]
pub fn code<S: Simd>(simd: S, scaled: Floats<S>) -> Words<S> {
    let neighbours = Neighbours::of(simd, scaled);
    let code = neighbours.takes_lower.select(neighbours.lower_code, neighbours.lower_code + 1);
    scaled.is_nan().select(Words::<S>::splat(simd, 15), code)
}

/// Two adjacent levels, one of which is the nearest.
struct Neighbours<S: Simd> {
    lower_code: Words<S>,
    lower: S::i32s,
    upper: S::i32s,
    takes_lower: S::mask32s,
}

impl<S: Simd> Neighbours<S> {
    #[inline(always)]
    fn of(simd: S, scaled: Floats<S>) -> Self {
        // The levels are nearly even: this line passes each midpoint between the codes on its two sides.
        let guess: S::i32s = (scaled * (1.0 / 14.2) + 7.875).max(0.0).min(14.0).to_int();
        let lower_code = guess.cast_unsigned();
        let levels = u8x16::from_slice(simd, bytemuck::cast_slice(&IQ4_LEVELS));
        let lower = look_up::<S>(levels, lower_code);
        let upper = look_up::<S>(levels.slide::<1>(levels), lower_code);
        let takes_lower = (scaled + scaled).simd_lt((lower + upper).to_float::<Floats<S>>());
        Neighbours { lower_code, lower, upper, takes_lower }
    }

    #[inline(always)]
    fn level(self) -> Floats<S> {
        self.takes_lower.select(self.lower, self.upper).to_float()
    }
}

/// Looks up signed bytes. Each goes to the top of its word, so that a shift extends its sign.
#[inline(always)]
fn look_up<S: Simd>(table: u8x16<S>, codes: Words<S>) -> S::i32s {
    S::u8s::block_splat(table).swizzle_dyn_within_blocks((codes << 24).to_bytes()).bitcast::<S::i32s>() >> 24
}
