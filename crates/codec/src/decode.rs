//! From codes and scales back to values, and from one float type to another.

use fearless_simd::prelude::*;

use crate::columns::Floats;
use crate::float::{Element, SIGN, with_element};
use crate::isa::vectorised;
use crate::number::{Code, with_code};
use crate::tile::{TILE, Tile};
use crate::{Float, Isa, Number};

/// So many values in a row that share a scale.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub values: u32,
    pub scale: f32,
}

/// Values as they are stored. Each is `code * scale`, computed in f32.
#[derive(Clone, Copy)]
pub struct Coded<'a> {
    pub number: Number,
    pub packed: &'a [u8],
    /// They must cover the values.
    pub runs: &'a [Run],
}

/// What was met on the way to the output type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Findings {
    /// A value was NaN or infinite already.
    pub not_finite: bool,
    /// A finite value became infinite.
    pub overflow: bool,
}

/// Writes the values, rounded once.
pub fn decode(isa: Isa, coded: Coded, to: Float, out: &mut [u8]) -> Findings {
    vectorised!(isa, simd => {
        let (mut tiles, mut findings) = (Tiles::new(coded), Findings::default());
        for out in out.chunks_mut(TILE * to.size()) {
            store(tiles.next(simd)[0], to, out, &mut findings);
        }
        findings
    })
}

/// Writes, in F32, each value's scale times `factor`.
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

pub fn cast(isa: Isa, from: Float, values: &[u8], to: Float, out: &mut [u8]) -> Findings {
    vectorised!(isa, {
        let (mut loaded, mut findings) = (Tile::new(), Findings::default());
        for (values, out) in values.chunks(TILE * from.size()).zip(out.chunks_mut(TILE * to.size())) {
            store(loaded.load(from, values), to, out, &mut findings);
        }
        findings
    })
}

/// The values of codes that are a byte each, with no scale.
pub fn face_values(isa: Isa, number: Number, codes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; codes.len()];
    let coded = Coded { number, packed: codes, runs: &[Run { values: codes.len() as u32, scale: 1.0 }] };
    decode(isa, coded, Float::F32, bytemuck::cast_slice_mut(&mut values));
    values
}

/// A short run is filled with one store of this many, which the next run then overwrites.
const SPILL: usize = 16;

/// Decodes a tile at a time.
#[repr(C, align(64))]
pub(crate) struct Tiles<'a> {
    scales: [f32; TILE + SPILL],
    codes: Tile<u8>,
    values: Tile<f32>,
    rest: Coded<'a>,
    /// What is left of the run that the last tile ended in.
    run: Run,
}

impl<'a> Tiles<'a> {
    #[inline(always)]
    pub fn new(rest: Coded<'a>) -> Tiles<'a> {
        let run = Run { values: 0, scale: 0.0 };
        Tiles { scales: [0.0; TILE + SPILL], codes: Tile::new(), values: Tile::new(), rest, run }
    }

    /// The next values, and the scale of each.
    #[inline(always)]
    pub fn next<S: Simd>(&mut self, simd: S) -> [&[f32]; 2] {
        let (bits, packed) = (self.rest.number.bits(), self.rest.packed);
        let own;
        (own, self.rest.packed) = packed.split_at(packed.len().min(TILE * bits / 8));
        let count = own.len() * 8 / bits;
        self.fill_scales(count);
        // In whole vectors. What comes of the codes past `count` is ignored.
        let whole = count.next_multiple_of(S::u8s::LEN);
        let codes =
            if bits == 8 && count == whole { own } else { &unpack(own, bits, &mut self.codes)[..whole] };
        with_code!(self.rest.number, C => multiply::<S, C>(simd, codes, &self.scales, &mut self.values.0));
        [&self.values.0[..count], &self.scales[..count]]
    }

    #[inline(always)]
    fn fill_scales(&mut self, count: usize) {
        let (mut runs, mut run, mut filled) = (self.rest.runs.iter(), self.run, 0);
        loop {
            let own = (run.values as usize).min(count - filled);
            self.scales[filled..filled + SPILL].fill(run.scale);
            if own > SPILL {
                // Opaque, or the compiler makes a general loop of it, which costs more than a short run.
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
        (self.rest.runs, self.run) = (runs.as_slice(), run);
    }
}

#[inline(always)]
fn multiply<S: Simd, C: Code>(simd: S, codes: &[u8], scales: &[f32], values: &mut [f32]) {
    let (count, lanes) = (S::u8s::LEN, Floats::<S>::LEN);
    let steps = codes.chunks_exact(count).zip(scales.chunks_exact(count));
    for (values, (codes, scales)) in values.chunks_exact_mut(count).zip(steps) {
        let (low, high) = S::u8s::from_slice(simd, codes).widen();
        let ((a, b), (c, d)) = (low.widen(), high.widen());
        for (at, codes) in [a, b, c, d].into_iter().enumerate() {
            let scales = Floats::<S>::from_slice(simd, &scales[at * lanes..][..lanes]);
            (C::decode(simd, codes) * scales).store_slice(&mut values[at * lanes..][..lanes]);
        }
    }
}

/// Spreads the codes in `packed`, at `bits` each, to a byte each.
#[inline(always)]
fn unpack<'a>(packed: &[u8], bits: usize, Tile(codes): &'a mut Tile<u8>) -> &'a [u8] {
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
fn store(values: &[f32], to: Float, out: &mut [u8], findings: &mut Findings) {
    let mut largest = 0;
    with_element!(to, E => {
        for (raw, value) in bytemuck::cast_slice_mut(out).iter_mut().zip(values) {
            *raw = E::narrow_number(*value);
            largest = largest.max(value.to_bits() & !SIGN);
        }
    });
    if largest > to.max().to_bits() {
        out.copy_from_slice(&to.store(values));
        findings.not_finite |= values.iter().any(|value| !value.is_finite());
        findings.overflow |= values.iter().any(|value| value.is_finite() && to.round(value.abs()) > to.max());
    }
}
