//! Decodes codes and scales to floats, and casts between float types.

use fearless_simd::prelude::*;

use crate::float::{FloatType, SIGN, with_float_type};
use crate::isa::{Floats, vectorised};
use crate::number::{Element, with_element};
use crate::strip::{STRIP, Strip};
use crate::{Float, Isa, Number};

/// Consecutive values that share a scale.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub values: u32,
    pub scale: f32,
}

/// Quantised values as they are stored. Each value is `code * scale`, computed in f32.
#[derive(Clone, Copy)]
pub struct Coded<'a> {
    pub number: Number,
    pub packed: &'a [u8],
    /// The runs must cover every code in `packed`.
    pub runs: &'a [Run],
}

/// The non-finite values that a decode or a cast came across.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Findings {
    /// The input already held NaN or infinity.
    pub not_finite: bool,
    /// A finite value became infinite.
    pub overflow: bool,
}

/// Decodes `coded` into `out`, rounding each value once to the type `to`.
pub fn decode(isa: Isa, coded: Coded, to: Float, out: &mut [u8]) -> Findings {
    let findings = decode_strips(isa, coded, to, out);
    if findings.not_finite { trace_not_finite(isa, coded, findings) } else { findings }
}

/// Finds out where the values that are not finite came from. A finite code times a finite scale can be
/// infinite even in f32, and that is an overflow, not something that the input held.
#[cold]
fn trace_not_finite(isa: Isa, coded: Coded, findings: Findings) -> Findings {
    let mut findings = Findings { not_finite: false, ..findings };
    let scales = coded.runs.iter().flat_map(|run| std::iter::repeat_n(run.scale, run.values as usize));
    for (code, scale) in face_values(isa, coded.number, coded.packed).into_iter().zip(scales) {
        if code.is_finite() && scale.is_finite() {
            findings.overflow |= (code * scale).is_infinite();
        } else {
            findings.not_finite = true;
        }
    }
    findings
}

fn decode_strips(isa: Isa, coded: Coded, to: Float, out: &mut [u8]) -> Findings {
    vectorised!(isa, simd => {
        let mut strips = StripDecoder::new(coded);
        let mut findings = Findings::default();
        for out in out.chunks_mut(STRIP * to.size()) {
            store(strips.next(simd).values, to, out, &mut findings);
        }
        findings
    })
}

/// Writes one F32 for each value of `runs`: the value's scale times `factor`.
pub fn spread(isa: Isa, runs: &[Run], factor: f32, out: &mut [u8]) {
    let mut rest = out.as_chunks_mut::<4>().0;
    vectorised!(isa, {
        for run in runs {
            let own;
            (own, rest) = std::mem::take(&mut rest).split_at_mut(run.values as usize);
            own.fill((run.scale * factor).to_le_bytes());
        }
    })
}

/// Converts `values` from one float type to another, rounding to nearest even.
pub fn cast(isa: Isa, from: Float, values: &[u8], to: Float, out: &mut [u8]) -> Findings {
    vectorised!(isa, {
        let mut loaded = Strip::new();
        let mut findings = Findings::default();
        for (values, out) in values.chunks(STRIP * from.size()).zip(out.chunks_mut(STRIP * to.size())) {
            store(loaded.load(from, values), to, out, &mut findings);
        }
        findings
    })
}

/// Multiplies rows of F32 `values` by `factors`, one for each column, and rounds the products to the type `to`.
pub fn scale_columns(isa: Isa, values: &[u8], factors: &[f32], to: Float, out: &mut [u8]) -> Findings {
    vectorised!(isa, {
        let mut row = vec![0.0; factors.len()];
        let mut findings = Findings::default();
        for (values, out) in values.chunks(4 * factors.len()).zip(out.chunks_mut(to.size() * factors.len())) {
            for ((product, raw), factor) in row.iter_mut().zip(values.as_chunks().0).zip(factors) {
                *product = f32::from_le_bytes(*raw) * factor;
            }
            store(&row, to, out, &mut findings);
        }
        findings
    })
}

/// Decodes codes that have no scale.
pub fn face_values(isa: Isa, number: Number, packed: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; packed.len() * 8 / number.bits()];
    let coded = Coded { number, packed, runs: &[Run { values: values.len() as u32, scale: 1.0 }] };
    decode_strips(isa, coded, Float::F32, bytemuck::cast_slice_mut(&mut values));
    values
}

/// The number of scales in one store. A shorter run spills past its end, and the next run overwrites the
/// excess.
const SPILL: usize = 16;

/// Decodes one strip at a time, so that the intermediate values stay in the L1 cache.
#[repr(C, align(64))]
pub(crate) struct StripDecoder<'a> {
    scales: [f32; STRIP + SPILL],
    codes: Strip<u8>,
    values: Strip<f32>,
    rest: Coded<'a>,
    /// The remainder of the run in which the last strip ended.
    run: Run,
}

pub(crate) struct DecodedStrip<'a> {
    pub values: &'a [f32],
    /// The scale of each value.
    pub scales: &'a [f32],
}

impl<'a> StripDecoder<'a> {
    #[inline(always)]
    pub fn new(rest: Coded<'a>) -> StripDecoder<'a> {
        let run = Run { values: 0, scale: 0.0 };
        StripDecoder { scales: [0.0; STRIP + SPILL], codes: Strip::new(), values: Strip::new(), rest, run }
    }

    /// Decodes the next strip.
    #[inline(always)]
    pub fn next<S: Simd>(&mut self, simd: S) -> DecodedStrip<'_> {
        let bits = self.rest.number.bits();
        let packed = self.rest.packed;
        let own;
        (own, self.rest.packed) = packed.split_at(packed.len().min(STRIP * bits / 8));
        let count = own.len() * 8 / bits;
        self.fill_scales(count);
        // The count is rounded up to whole vectors. The values decoded past `count` are ignored.
        let whole = count.next_multiple_of(S::u8s::LEN);
        let codes =
            if bits == 8 && count == whole { own } else { &unpack(own, bits, &mut self.codes)[..whole] };
        with_element!(self.rest.number, E => multiply::<S, E>(simd, codes, &self.scales, &mut self.values.0));
        DecodedStrip { values: &self.values.0[..count], scales: &self.scales[..count] }
    }

    #[inline(always)]
    fn fill_scales(&mut self, count: usize) {
        let mut runs = self.rest.runs.iter();
        let mut run = self.run;
        let mut filled = 0;
        loop {
            let own = (run.values as usize).min(count - filled);
            self.scales[filled..filled + SPILL].fill(run.scale);
            if own > SPILL {
                // Without `black_box`, the compiler emits a general fill loop, whose setup costs more than
                // a short run does.
                for at in (SPILL..own).step_by(SPILL) {
                    self.scales[filled + std::hint::black_box(at)..][..SPILL].fill(run.scale);
                }
            }
            filled += own;
            if filled == count {
                run.values -= own as u32;
                break;
            }
            run = *runs.next().expect("a scale for every value");
        }
        self.rest.runs = runs.as_slice();
        self.run = run;
    }
}

#[inline(always)]
fn multiply<S: Simd, E: Element>(simd: S, codes: &[u8], scales: &[f32], values: &mut [f32]) {
    let count = S::u8s::LEN;
    let lanes = Floats::<S>::LEN;
    let steps = codes.chunks_exact(count).zip(scales.chunks_exact(count));
    for (values, (codes, scales)) in values.chunks_exact_mut(count).zip(steps) {
        let (low, high) = S::u8s::from_slice(simd, codes).widen();
        let (a, b) = low.widen();
        let (c, d) = high.widen();
        for (at, codes) in [a, b, c, d].into_iter().enumerate() {
            let scales = Floats::<S>::from_slice(simd, &scales[at * lanes..][..lanes]);
            (E::decode(simd, codes) * scales).store_slice(&mut values[at * lanes..][..lanes]);
        }
    }
}

/// Unpacks codes of `bits` each to one byte each.
#[inline(always)]
fn unpack<'a>(packed: &[u8], bits: usize, Strip(codes): &'a mut Strip<u8>) -> &'a [u8] {
    match bits {
        4 => {
            for (pair, packed) in codes.as_chunks_mut().0.iter_mut().zip(packed) {
                *pair = ((u16::from(*packed) << 4 | u16::from(*packed)) & 0x0f0f).to_le_bytes();
            }
        }
        3 => {
            for (eight, [a, b, c]) in codes.as_chunks_mut().0.iter_mut().zip(packed.as_chunks::<3>().0) {
                let all = u64::from(u32::from_le_bytes([*a, *b, *c, 0]));
                let fours = (all | all << 20) & 0x0000_0fff_0000_0fff;
                let pairs = (fours | fours << 10) & 0x003f_003f_003f_003f;
                *eight = ((pairs | pairs << 5) & 0x0707_0707_0707_0707).to_le_bytes();
            }
        }
        _ => codes[..packed.len()].copy_from_slice(packed),
    }
    codes
}

#[inline(always)]
pub(crate) fn store(values: &[f32], to: Float, out: &mut [u8], findings: &mut Findings) {
    let mut amax_bits = 0;
    with_float_type!(to, F => {
        for (raw, value) in bytemuck::cast_slice_mut(out).iter_mut().zip(values) {
            *raw = F::narrow_number(*value);
            amax_bits = amax_bits.max(value.to_bits() & !SIGN);
        }
    });
    if amax_bits > to.max().to_bits() {
        out.copy_from_slice(&to.store(values));
        findings.not_finite |= values.iter().any(|value| !value.is_finite());
        findings.overflow |= values.iter().any(|value| value.is_finite() && to.round(value.abs()) > to.max());
    }
}
