//! The loop over blocks, and the types other than Q2_K to Q6_K.

use super::output::Output;
use super::search::{Fit, Group, THOROUGH, groups, inverse, iq4_code, map, mean_square, nearest, peak, sum};
use crate::ggml::BlockType::{self, *};
use crate::ggml::Unencodable;
use crate::ggml::levels::{E2M1_DOUBLED, half_of_e4m3, half_of_e8m0, mxfp4_scale, nvfp4_scale};

pub fn encode(
    kind: BlockType,
    values: &[f32],
    width: usize,
    importance: Option<&[f32]>,
) -> Result<Vec<u8>, Unencodable> {
    if values.iter().any(|value| !value.is_finite()) {
        return Err(crate::NotFinite.into());
    }
    let mut out = Output { bytes: Vec::new(), too_large: peak(values).abs() > kind.limit() };
    for row in values.chunks(width) {
        let row_variance = mean_square(row);
        for (at, block) in row.chunks(kind.block_values()).enumerate() {
            let importance = importance.map(|all| &all[at * block.len()..][..block.len()]);
            let variance = match kind {
                Q4_0 | Q4_1 | Q5_0 | Q5_1 => row_variance,
                Q2_K => mean_square(block),
                _ => 2.0 * sum(block.iter().map(|x| x * x)) / block.len() as f32,
            };
            let weights: Option<Vec<f32>> = importance.map(|importance| match kind {
                Q6_K => importance.to_vec(),
                _ => importance.iter().zip(block).map(|(u, x)| u * (variance + x * x).sqrt()).collect(),
            });
            let weights = weights.as_deref();
            match kind {
                Q8_0 => out.q8_0(block),
                Q4_0 | Q5_0 => out.centred(block, weights, if kind == Q4_0 { 8 } else { 16 }),
                Q4_1 | Q5_1 => out.shifted(block, weights, if kind == Q4_1 { 15 } else { 31 }),
                Q2_K | Q4_K | Q5_K => out.affine_k(kind, block, weights),
                Q3_K | Q6_K => out.symmetric_k(kind, block, weights),
                IQ4_NL | IQ4_XS => out.iq4(block, weights),
                MXFP4 => out.fp4(block, 32, mxfp4_scale, half_of_e8m0),
                NVFP4 => out.fp4(block, 16, nvfp4_scale, half_of_e4m3),
            }
        }
    }
    if out.too_large { Err(Unencodable::TooLarge) } else { Ok(out.bytes) }
}

/// Truncates a value that was multiplied by `factor`. An infinite factor gives code 0.
fn truncated(value: f32, factor: f32) -> i32 {
    if factor.is_finite() { value as i32 } else { 0 }
}

impl Output {
    fn q8_0(&mut self, block: &[f32]) {
        let scale = peak(block).abs() / 127.0;
        let factor = inverse(scale);
        self.half(scale);
        self.pack(&map(block, |x| truncated((x * factor).round(), factor)), 8, 0, 1);
    }

    fn four_or_five_bits(&mut self, codes: &[i32], five: bool) {
        if five {
            self.pack(codes, 1, 4, 1);
        }
        self.pack(codes, 4, 0, 16);
    }

    fn centred(&mut self, block: &[f32], weights: Option<&[f32]>, half: i32) {
        let (scale, codes) = if let Some(weights) = weights {
            let fit = Group(block, weights).symmetric(half);
            (fit.scale, map(&fit.codes, |code| code + half))
        } else {
            let scale = peak(block) / -half as f32;
            let factor = inverse(scale);
            (scale, map(block, |x| truncated(x * factor + (half as f32 + 0.5), factor).min(2 * half - 1)))
        };
        self.half(scale);
        self.four_or_five_bits(&codes, half == 16);
    }

    fn shifted(&mut self, block: &[f32], weights: Option<&[f32]>, top: i32) {
        let fit = if let Some(weights) = weights {
            Group(block, weights).affine(top, THOROUGH, |error| error * error)
        } else {
            let low = block.iter().fold(block[0], |low, x| if *x < low { *x } else { low });
            let high = block.iter().fold(block[0], |high, x| if *x > high { *x } else { high });
            let scale = (high - low) / top as f32;
            let factor = inverse(scale);
            Fit {
                scale,
                offset: -low,
                codes: map(block, |x| truncated((x - low) * factor + 0.5, factor).min(top)),
            }
        };
        self.half(fit.scale);
        self.half(-fit.offset);
        self.four_or_five_bits(&fit.codes, top == 31);
    }

    fn iq4(&mut self, block: &[f32], weights: Option<&[f32]>) {
        let squares = map(block, |x| x * x);
        let mut units: Vec<f32> =
            groups(block, weights.unwrap_or(&squares), 32).map(Group::nonlinear).collect();
        if let [scale] = units[..] {
            self.half(scale);
        } else {
            let scale = -peak(&units) / 32.0;
            let scales = map(&units, |unit| nearest(inverse(scale) * unit).clamp(-32, 31) + 32);
            units = map(&scales, |code| scale * (code - 32) as f32);
            self.half(scale);
            self.pack(&scales, 2, 4, 1);
            self.pack(&scales, 4, 0, 1);
        }
        for (values, unit) in block.chunks(32).zip(units) {
            self.pack(&map(values, |x| iq4_code(inverse(unit) * x)), 4, 0, 16);
        }
    }

    fn fp4(&mut self, block: &[f32], size: usize, scale: fn(f32) -> u8, unit: fn(u8) -> f32) {
        let scales: Vec<u8> = block.chunks(size).map(|group| scale(peak(group).abs())).collect();
        self.bytes.extend(&scales);
        for (values, scale) in block.chunks(size).zip(scales) {
            let error = |code: i32, x: f32| (f32::from(E2M1_DOUBLED[code as usize]) * unit(scale) - x).abs();
            let code =
                |x| (1..16).fold(0, |best, code| if error(code, x) < error(best, x) { code } else { best });
            self.pack(&map(values, code), 4, 0, size / 2);
        }
    }
}
