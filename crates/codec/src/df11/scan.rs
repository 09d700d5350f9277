//! The first pass over a group: count the exponents and split off the raw bytes.

use super::exponent_of;
use crate::Isa;
use crate::isa::vectorised;

/// Pairs of an exponent and its count, for a piece of fewer than 2^32 values.
pub type Histogram = [(u8, u32)];

const LANES: usize = 64;

/// The number of values counted at a time. They fit the L1 cache, and no lane's byte counter overflows.
const STRIP: usize = 128 * LANES;

/// Nearly all weights lie within this many exponents of the largest.
const WINDOW: u8 = 16;

/// Writes one `sign_mantissa` byte for each of the BF16 `values`, and counts their exponents.
pub fn scan(isa: Isa, values: &[u8], sign_mantissa: &mut [u8]) -> Box<Histogram> {
    let counts = vectorised!(isa, scan_strips(values.as_chunks().0, sign_mantissa));
    (0..=u8::MAX).zip(counts).filter(|(_, count)| *count > 0).collect()
}

#[inline(always)]
fn scan_strips(values: &[[u8; 2]], sign_mantissa: &mut [u8]) -> [u32; 256] {
    let mut histogram = [0; 256];
    let mut exponents = [0; STRIP];
    for (values, sign_mantissa) in values.chunks(STRIP).zip(sign_mantissa.chunks_mut(STRIP)) {
        let mut max_exponent = 0;
        for ((value, raw), exponent) in values.iter().zip(sign_mantissa).zip(&mut exponents) {
            let bits = u16::from_le_bytes(*value);
            *raw = ((bits >> 8) & 0x80 | bits & 0x7f) as u8;
            *exponent = exponent_of(*value);
            max_exponent = max_exponent.max(*exponent);
        }
        count(&exponents[..values.len()], max_exponent, &mut histogram);
    }
    histogram
}

/// Counts the [`WINDOW`] exponents up to `max_exponent` with vector compares, and the rare smaller ones one
/// by one.
#[inline(always)]
fn count(exponents: &[u8], max_exponent: u8, histogram: &mut [u32; 256]) {
    let (rows, tail) = exponents.as_chunks::<LANES>();
    let lowest = max_exponent.saturating_sub(WINDOW - 1);
    for wanted in lowest..=max_exponent {
        let mut lanes = [0u8; LANES];
        for row in rows {
            for (lane, exponent) in lanes.iter_mut().zip(row) {
                *lane = lane.wrapping_add(u8::from(*exponent == wanted));
            }
        }
        histogram[usize::from(wanted)] += lanes.iter().map(|lane| u32::from(*lane)).sum::<u32>();
    }
    for row in rows {
        if row.iter().fold(false, |any, exponent| any | (*exponent < lowest)) {
            for exponent in row.iter().filter(|exponent| **exponent < lowest) {
                histogram[usize::from(*exponent)] += 1;
            }
        }
    }
    for exponent in tail {
        histogram[usize::from(*exponent)] += 1;
    }
}
