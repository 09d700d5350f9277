//! From codes and scales back to values, and from one float type to another.

use crate::float::{Element, SIGN, with_element};
use crate::isa::vectorised;
use crate::number::{Code, unpack, with_code};
use crate::tile::{TILE, Tile};
use crate::{Float, Isa, Number};

/// So many values in a row that share a scale.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub values: u32,
    pub scale: f32,
}

/// What was met on the way to the output type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Findings {
    /// A value was NaN or infinite already.
    pub not_finite: bool,
    /// A finite value became infinite.
    pub overflow: bool,
}

/// Writes `code * scale`, computed in f32 and rounded once. `runs` must cover the values.
pub fn decode(isa: Isa, number: Number, packed: &[u8], runs: &[Run], to: Float, out: &mut [u8]) -> Findings {
    vectorised!(isa, decode_tiles(number, packed, runs, to, out))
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

#[inline(always)]
fn decode_tiles(number: Number, packed: &[u8], runs: &[Run], to: Float, out: &mut [u8]) -> Findings {
    // A short run is filled with one store of this many, which the next run then overwrites.
    const SPILL: usize = 32;
    let (mut unpacked, mut values, mut findings) = (Tile::new(), [0f32; TILE + SPILL], Findings::default());
    let (mut runs, mut run) = (runs.iter(), Run { values: 0, scale: 0.0 });
    for (packed, out) in packed.chunks(TILE * number.bits() / 8).zip(out.chunks_mut(TILE * to.size())) {
        let (codes, mut filled) = (unpack(packed, number.bits(), &mut unpacked.0), 0);
        while filled < codes.len() {
            if run.values == 0 {
                run = *runs.next().expect("a scale for every value");
            }
            let count = (run.values as usize).min(codes.len() - filled);
            if count <= SPILL {
                values[filled..filled + SPILL].fill(run.scale)
            } else {
                values[filled..filled + count].fill(run.scale)
            }
            (filled, run.values) = (filled + count, run.values - count as u32);
        }
        with_code!(number, C => {
            for (value, code) in values.iter_mut().zip(codes) {
                *value *= C::decode(*code);
            }
        });
        store(&values[..codes.len()], to, out, &mut findings);
    }
    findings
}

#[inline(always)]
fn store(values: &[f32], to: Float, out: &mut [u8], findings: &mut Findings) {
    let mut largest = 0;
    with_element!(to, E => {
        for (raw, value) in bytemuck::cast_slice_mut(out).iter_mut().zip(values) {
            *raw = E::narrow(*value);
            largest = largest.max(value.to_bits() & !SIGN);
        }
    });
    if largest > to.max().to_bits() {
        findings.not_finite |= values.iter().any(|value| !value.is_finite());
        findings.overflow |= values.iter().any(|value| value.is_finite() && to.round(value.abs()) > to.max());
    }
}
