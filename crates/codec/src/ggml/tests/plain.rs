//! The encoders in plain scalar code, which the vectorised ones must equal.

mod search;

use half::f16;

use self::search::{Fit, Group, TINY, inverse, iq4_code, nearest, peak, sum};
use super::BlockType::{self, *};
use super::Unencodable;
use super::levels::{E2M1_DOUBLED, half_of_e4m3, half_of_e8m0, mxfp4_scale, nvfp4_scale};

const THOROUGH: (f32, f32, i32) = (-0.9, 0.05, 36);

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

fn mean_square(values: &[f32]) -> f32 {
    sum(values.iter().map(|x| x * x)) / values.len() as f32
}

fn map<T: Copy, U>(items: &[T], change: impl Fn(T) -> U) -> Vec<U> {
    items.iter().map(|item| change(*item)).collect()
}

fn groups<'a>(values: &'a [f32], weights: &'a [f32], size: usize) -> impl Iterator<Item = Group<'a>> {
    values.chunks(size).zip(weights.chunks(size)).map(|(values, weights)| Group(values, weights))
}

/// Truncates a value that was multiplied by `factor`. An infinite factor gives code 0.
fn truncated(value: f32, factor: f32) -> i32 {
    if factor.is_finite() { value as i32 } else { 0 }
}

fn stored(scale: f32) -> f32 {
    f16::from_f32(scale).to_f32()
}

struct Output {
    bytes: Vec<u8>,
    too_large: bool,
}

impl Output {
    fn half(&mut self, value: f32) {
        self.too_large |= !stored(value).is_finite();
        self.bytes.extend(f16::from_f32(value).to_le_bytes());
    }

    /// Packs `bits` bits of each code, from bit `shift`. Codes that are `stride` apart share a byte.
    fn pack(&mut self, codes: &[i32], bits: usize, shift: usize, stride: usize) {
        for run in codes.chunks(8 / bits * stride) {
            self.bytes.extend((0..stride).map(|byte| {
                let field = |k: usize| (run[byte + k * stride] >> shift & ((1 << bits) - 1)) << (k * bits);
                (0..8 / bits).map(field).sum::<i32>() as u8
            }));
        }
    }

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

    fn affine_k(&mut self, kind: BlockType, block: &[f32], weights: Option<&[f32]>) {
        let (size, top, scale_top) = match kind {
            Q2_K => (16, 3, 15),
            Q4_K => (32, 15, 63),
            _ => (32, 31, 63),
        };
        let square = |error| error * error;
        let search = |Group(values, given): Group| {
            let spread = map(values, |x| mean_square(values).sqrt() + x.abs());
            match kind {
                _ if weights.is_some() => Group(values, given).affine(top, THOROUGH, square),
                Q2_K => Group(values, &map(values, f32::abs)).affine(top, (-0.5, 0.1, 15), f32::abs),
                Q4_K => Group(values, &spread).affine(top, (-1.0, 0.1, 20), square),
                _ => Group(values, &spread).affine(top, (-0.5, 0.1, 15), square),
            }
        };
        let fits: Vec<Fit> = groups(block, weights.unwrap_or(block), size).map(search).collect();
        let quantize = |part: fn(&Fit) -> f32| {
            let parts: Vec<f32> = fits.iter().map(part).collect();
            let cap = if kind == Q2_K || kind == Q4_K && weights.is_some() { 255 } else { 63 };
            if let Some(weights) = weights {
                let totals: Vec<f32> = weights.chunks(size).map(|group| sum(group.iter().copied())).collect();
                let fit = Group(&parts, &totals).positive(scale_top);
                return (fit.scale, map(&fit.codes, |code| code.min(cap)));
            }
            let most = parts.iter().fold(0.0, |most, x| if *x > most { *x } else { most });
            let factor = if most > 0.0 { scale_top as f32 / most } else { 0.0 };
            (most / scale_top as f32, map(&parts, |x| (nearest(factor * x) & 255).min(cap)))
        };
        let (scale, scales) = quantize(|fit| fit.scale);
        let (offset, offsets) = quantize(|fit| fit.offset);
        let packed: Vec<i32> = if kind == Q2_K {
            (0..16).map(|at| (scales[at] | offsets[at] << 4) & 255).collect()
        } else {
            let first = |codes: &[i32]| map(&[0, 1, 2, 3], |at| (codes[at] | codes[at + 4] >> 4 << 6) & 255);
            let last = map(&[4, 5, 6, 7], |at| scales[at] & 15 | (offsets[at] & 15) << 4);
            [first(&scales), first(&offsets), last].concat()
        };
        let mut codes = Vec::new();
        for (at, (fit, values)) in fits.iter().zip(block.chunks(size)).enumerate() {
            let (own_scale, own_offset) = match at {
                _ if kind == Q2_K => (packed[at] & 15, packed[at] >> 4),
                0..4 => (packed[at] & 63, packed[at + 4] & 63),
                _ => (
                    packed[at + 4] & 15 | packed[at - 4] >> 6 << 4,
                    packed[at + 4] >> 4 | packed[at] >> 6 << 4,
                ),
            };
            let unit = stored(scale) * own_scale as f32;
            let shift = stored(offset) * own_offset as f32;
            let recoded = map(values, |x| nearest((x + shift) / unit).clamp(0, top));
            codes.extend(if unit == 0.0 { &fit.codes } else { &recoded });
        }
        if kind == Q2_K {
            self.pack(&packed, 8, 0, 1);
            self.pack(&codes, 2, 0, 32);
        }
        self.half(scale);
        self.half(offset);
        if kind != Q2_K {
            self.pack(&packed, 8, 0, 1);
            if kind == Q5_K {
                self.pack(&codes, 1, 4, 32);
            }
            self.pack(&codes, 4, 0, 32);
        }
    }

    fn symmetric_k(&mut self, kind: BlockType, block: &[f32], given: Option<&[f32]>) {
        let (half, scale_half) = if kind == Q3_K { (4, 32) } else { (32, 128) };
        let squares = map(block, |x| x * x);
        let weights = given.unwrap_or(&squares);
        let search = |group: Group| {
            if kind == Q3_K && given.is_none() { group.three_bit() } else { group.symmetric(half) }
        };
        let fits: Vec<Fit> = groups(block, weights, 16).map(search).collect();
        let wanted: Vec<f32> = fits.iter().map(|fit| fit.scale).collect();
        let (scale, scales) = if kind == Q3_K && given.is_some() {
            let totals: Vec<f32> = weights.chunks(16).map(|group| sum(group.iter().copied())).collect();
            let fit = Group(&wanted, &totals).symmetric(32);
            (fit.scale, fit.codes)
        } else if kind == Q6_K && peak(&wanted).abs() < TINY {
            return self.bytes.extend([0; 210]);
        } else if peak(&wanted) == 0.0 {
            (0.0, vec![-32; 16])
        } else {
            let factor = -scale_half as f32 / peak(&wanted);
            let code = |x: f32| match kind {
                Q3_K => (nearest(factor * x) as i8).clamp(-32, 31),
                _ => nearest(factor * x).min(127) as i8,
            };
            (1.0 / factor, map(&wanted, |x| code(x).into()))
        };
        let mut codes = Vec::new();
        for ((fit, values), own) in fits.iter().zip(block.chunks(16)).zip(&scales) {
            let unit = stored(scale) * *own as f32;
            let recoded = map(values, |x| nearest(x / unit).clamp(-half, half - 1));
            codes.extend(map(if unit == 0.0 { &fit.codes } else { &recoded }, |code| code + half));
        }
        if kind == Q3_K {
            let scales = map(&scales, |code| code + 32);
            self.pack(&codes, 1, 2, 32);
            self.pack(&codes, 2, 0, 32);
            self.pack(&scales, 4, 0, 8);
            self.pack(&scales, 2, 4, 4);
        } else {
            self.pack(&codes, 4, 0, 64);
            self.pack(&codes, 2, 4, 32);
            self.pack(&scales, 8, 0, 1);
        }
        self.half(scale);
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
