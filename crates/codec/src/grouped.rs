//! Formats with a one-byte scale for every 16 or 32 values: MXFP8, MXFP4, NVFP4 and NF3.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use crate::isa::vectorised;
use crate::number::{Code, E2m1, E4m3, Nf3, pack, with_code};
use crate::tile::{LANES, TILE, Tile};
use crate::{Float, Isa, NotFinite, Number};

/// A format, with how its scales are chosen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Grouped {
    Mxfp8(PowerRule),
    Mxfp4(PowerRule),
    /// With the scale of the whole tensor, from [`nvfp4_global_scale`].
    Nvfp4(f32),
    Nf3(Nf3Rule),
}

/// When a power-of-two scale steps up, for a largest value of `m * 2^e`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PowerRule {
    /// As soon as a value would be clipped: vLLM, ModelOpt, torchao's `RCEIL`.
    Ceil,
    /// From `m` = 1.75.
    CompressedTensors,
    /// Never, as in the OCP standard; large values are clipped.
    Floor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nf3Rule {
    /// The largest value, rounded.
    Absmax,
    /// Of six scales around that, the one with the least sum of `abs(w) * error^2`.
    /// Plain least squares shrinks the weights, and gives a worse model.
    Weighted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unencodable {
    #[error(transparent)]
    NotFinite(#[from] NotFinite),
    #[error("holds a value of 32 or more, which is beyond NF3's largest scale")]
    TooLarge,
}

/// The largest scale byte that NF3's kernels take, which is 30.
const NF3_MAX_SCALE: u8 = 0x5f;
const NF3_LIMIT: f32 = 32.0;

/// NVFP4's second scale, which multiplies: it makes the largest block's scale 448.
pub fn nvfp4_global_scale(largest: f32) -> f32 {
    // Near zero, the least block scale times this would underflow, and be divided by.
    Some(largest / (E2m1::MAX * E4m3::MAX)).filter(|scale| scale.is_normal()).unwrap_or(1.0)
}

impl Grouped {
    /// The values that share a scale.
    pub fn group(self) -> usize {
        if let Grouped::Nvfp4(_) = self { 16 } else { 32 }
    }

    pub fn number(self) -> Number {
        match self {
            Grouped::Mxfp8(_) => Number::E4m3,
            Grouped::Mxfp4(_) | Grouped::Nvfp4(_) => Number::E2m1,
            Grouped::Nf3(_) => Number::Nf3,
        }
    }

    /// Encodes whole groups, one for each byte of `scales`.
    pub fn encode(
        self,
        isa: Isa,
        float: Float,
        values: &[u8],
        codes: &mut [u8],
        scales: &mut [u8],
    ) -> Result<(), Unencodable> {
        vectorised!(isa, simd => self.tiles(simd, float, values, codes, scales, None))
    }

    /// As [`Grouped::encode`]. Returns the sum of the squared errors, and that of the squared values.
    pub fn encode_measured(
        self,
        isa: Isa,
        float: Float,
        values: &[u8],
        codes: &mut [u8],
        scales: &mut [u8],
    ) -> Result<[f64; 2], Unencodable> {
        let mut sums = [0.0; 2];
        vectorised!(isa, simd => self.tiles(simd, float, values, codes, scales, Some(&mut sums)))
            .map(|()| sums)
    }

    /// One tile's sums. `factors` are those that the values were scaled by, and are used up.
    #[inline(always)]
    fn measure<S: Simd>(
        self,
        simd: S,
        values: &[f32],
        codes: &[u8],
        scales: &[u8],
        factors: &mut [f32],
        scratch: &mut Tile<f32>,
    ) -> [f64; 2] {
        for (factor, scale) in factors.iter_mut().zip(scales) {
            *factor = match self {
                Grouped::Mxfp8(_) | Grouped::Mxfp4(_) => 1.0 / *factor,
                Grouped::Nf3(_) if *scale == 0 => 0.0,
                _ => *factor,
            };
        }
        if self.group() == 16 {
            scratch.spread::<16>(factors)
        } else {
            scratch.spread::<32>(factors)
        };
        with_code!(self.number(), C => {
            for ((error, value), code) in scratch.0.iter_mut().zip(values).zip(codes) {
                *error = value - C::decode(*code) * *error;
            }
        });
        let (mut errors, mut sizes) = (f32x16::splat(simd, 0.0), f32x16::splat(simd, 0.0));
        for (error, value) in scratch.0.chunks_exact(LANES).zip(values.chunks_exact(LANES)) {
            let (error, value) = (f32x16::from_slice(simd, error), f32x16::from_slice(simd, value));
            (errors, sizes) = (errors + error * error, sizes + value * value);
        }
        // Lane by lane, so that scores do not depend on the instruction set.
        [errors, sizes].map(|lanes| lanes.as_slice().iter().map(|lane| f64::from(*lane)).sum())
    }

    #[inline(always)]
    fn tiles<S: Simd>(
        self,
        simd: S,
        float: Float,
        values: &[u8],
        packed: &mut [u8],
        scales: &mut [u8],
        mut sums: Option<&mut [f64; 2]>,
    ) -> Result<(), Unencodable> {
        let (mut loaded, mut scratch, mut codes, mut factors) =
            (Tile::new(), Tile::new(), Tile::new(), [0.0; TILE / 16]);
        let mut errors = Tile::new();
        let (group, bits) = (self.group(), self.number().bits());
        let outputs = packed.chunks_mut(TILE * bits / 8).zip(scales.chunks_mut(TILE / group));
        for (bytes, (packed, scales)) in values.chunks(TILE * float.size()).zip(outputs) {
            let (count, factors) = (loaded.load(float, bytes).len(), &mut factors[..scales.len()]);
            let values = &loaded.0[..count];
            let maxima = scratch.maxima(simd, &loaded, count, group)?;
            match self {
                Grouped::Mxfp8(rule) => {
                    power_scales::<E4m3>(rule, maxima, scales, factors);
                    multiply::<E4m3>(values, scratch.spread::<32>(factors), &mut codes.0);
                }
                Grouped::Mxfp4(rule) => {
                    power_scales::<E2m1>(rule, maxima, scales, factors);
                    multiply::<E2m1>(values, scratch.spread::<32>(factors), &mut codes.0);
                }
                Grouped::Nvfp4(global) => {
                    nvfp4_scales(global, maxima, scales, factors);
                    divide::<E2m1>(values, scratch.spread::<16>(factors), &mut codes.0);
                }
                Grouped::Nf3(rule) => {
                    nf3_absmax(maxima, scales)?;
                    if rule == Nf3Rule::Weighted {
                        nf3_search(simd, values, scales, &mut errors, &mut scratch);
                    }
                    for (factor, scale) in factors.iter_mut().zip(&*scales) {
                        *factor = if *scale == 0 { 1.0 } else { E4m3::decode(*scale) };
                    }
                    divide::<Nf3>(values, scratch.spread::<32>(factors), &mut codes.0);
                }
            }
            pack(&codes.0, bits, packed);
            if let Some(sums) = &mut sums {
                let [error, size] = self.measure(simd, values, &codes.0, scales, factors, &mut scratch);
                **sums = [sums[0] + error, sums[1] + size];
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn multiply<C: Code>(values: &[f32], factors: &[f32], codes: &mut [u8]) {
    for ((code, value), factor) in codes.iter_mut().zip(values).zip(factors) {
        *code = C::encode(value * factor);
    }
}

#[inline(always)]
fn divide<C: Code>(values: &[f32], divisors: &[f32], codes: &mut [u8]) {
    for ((code, value), divisor) in codes.iter_mut().zip(values).zip(divisors) {
        *code = C::encode(value / divisor);
    }
}

/// Works on the bits of the largest values: a mantissa past the rule's mark carries into the exponent.
#[inline(always)]
fn power_scales<C: Code>(rule: PowerRule, maxima: &[f32], scales: &mut [u8], inverses: &mut [f32]) {
    let carry = match rule {
        PowerRule::Ceil => !C::MAX.to_bits() & 0x7f_ffff,
        PowerRule::CompressedTensors => 1 << 21,
        PowerRule::Floor => 0,
    };
    for ((largest, scale), inverse) in maxima.iter().zip(scales).zip(inverses) {
        let byte = ((largest.to_bits() + carry) >> 23).saturating_sub((C::MAX.to_bits() >> 23) - 127);
        (*scale, *inverse) = (byte as u8, f32::from_bits((254 - byte) << 23));
    }
}

/// ModelOpt's formula.
#[inline(always)]
fn nvfp4_scales(global: f32, maxima: &[f32], scales: &mut [u8], divisors: &mut [f32]) {
    for ((largest, scale), divisor) in maxima.iter().zip(scales).zip(divisors) {
        let wanted = largest / (E2m1::MAX * global);
        *scale = E4m3::encode(if wanted == 0.0 { 1.0 } else { wanted.max(1.0 / 512.0) });
        *divisor = E4m3::decode(*scale) * global;
    }
}

#[inline(always)]
fn nf3_absmax(maxima: &[f32], scales: &mut [u8]) -> Result<(), Unencodable> {
    let mut is_too_large = false;
    for (largest, scale) in maxima.iter().zip(scales) {
        is_too_large |= *largest >= NF3_LIMIT;
        *scale = E4m3::encode(*largest).min(NF3_MAX_SCALE);
    }
    if is_too_large { Err(Unencodable::TooLarge) } else { Ok(()) }
}

/// Tries the bytes from four below each of `scales` to one above. Of equals the lowest wins, so a
/// group of zeros keeps scale 0, which is the only way to store zeros.
#[inline(always)]
fn nf3_search<S: Simd>(
    simd: S,
    values: &[f32],
    scales: &mut [u8],
    errors: &mut Tile<f32>,
    scratch: &mut Tile<f32>,
) {
    const GROUPS: usize = TILE / 32;
    let (mut absmax, mut tried, mut least) = ([0; GROUPS], [0.0; GROUPS], [f32::INFINITY; GROUPS]);
    absmax[..scales.len()].copy_from_slice(scales);
    let mut best = absmax;
    for step in 0..6 {
        let candidate = |absmax: u8| (absmax + step).saturating_sub(4).min(NF3_MAX_SCALE);
        for (scale, absmax) in tried.iter_mut().zip(absmax) {
            *scale = E4m3::decode(candidate(absmax));
        }
        for ((errors, values), scale) in
            errors.0.as_chunks_mut::<32>().0.iter_mut().zip(values.as_chunks::<32>().0).zip(tried)
        {
            let ([a, b, c, d], scale) = (Nf3::LEVELS, f32x16::splat(simd, scale));
            for half in [0..LANES, LANES..32] {
                let size = f32x16::from_slice(simd, &values[half.clone()]).abs();
                let (low, high) = (
                    (size - scale * a).abs().min((size - scale * b).abs()),
                    (size - scale * c).abs().min((size - scale * d).abs()),
                );
                (size * (low.min(high) * low.min(high))).store_slice(&mut errors[half]);
            }
        }
        let mut sums = [f32::INFINITY; GROUPS];
        sums[..scales.len()].copy_from_slice(scratch.sums(simd, errors, values.len(), 32));
        for group in 0..GROUPS {
            let is_better = sums[group] < least[group];
            least[group] = if is_better { sums[group] } else { least[group] };
            best[group] = if is_better { candidate(absmax[group]) } else { best[group] };
        }
    }
    scales.copy_from_slice(&best[..scales.len()]);
}
