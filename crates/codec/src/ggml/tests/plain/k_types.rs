//! Q2_K to Q6_K.

use super::output::{Output, stored};
use super::search::{Fit, Group, THOROUGH, TINY, groups, map, mean_square, nearest, peak, sum};
use crate::ggml::BlockType::{self, *};

impl Output {
    pub fn affine_k(&mut self, kind: BlockType, block: &[f32], weights: Option<&[f32]>) {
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

    pub fn symmetric_k(&mut self, kind: BlockType, block: &[f32], given: Option<&[f32]>) {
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
}
