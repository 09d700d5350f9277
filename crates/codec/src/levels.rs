//! Four-bit codes that index a table of levels, as bitsandbytes stores NF4 and FP4.

use crate::decode::{Findings, store};
use crate::isa::vectorised;
use crate::strip::{STRIP, Strip};
use crate::{Float, Isa};

/// The values `levels[code] * scale`. A byte holds two codes, the first in the high bits.
#[derive(Clone, Copy)]
pub struct Levels<'a> {
    pub levels: &'a [f32; 16],
    pub packed: &'a [u8],
    /// How many values share a scale: a multiple of 16. The last group may be shorter.
    pub group: usize,
    pub scales: &'a [f32],
}

impl Levels<'_> {
    /// Decodes as many values as `out` has room for.
    pub fn decode(self, isa: Isa, to: Float, out: &mut [u8]) -> Findings {
        let pairs: [[f32; 2]; 256] =
            std::array::from_fn(|byte| [self.levels[byte >> 4], self.levels[byte & 15]]);
        vectorised!(isa, {
            let mut strip = Strip::<f32>::new();
            let mut findings = Findings::default();
            let mut scales =
                self.scales.iter().flat_map(|scale| std::iter::repeat_n(*scale, self.group / 16));
            for (packed, out) in self.packed.chunks(STRIP / 2).zip(out.chunks_mut(STRIP * to.size())) {
                for (pair, byte) in strip.0.as_chunks_mut().0.iter_mut().zip(packed) {
                    *pair = pairs[usize::from(*byte)];
                }
                for (sixteen, scale) in strip.0.as_chunks_mut::<16>().0.iter_mut().zip(&mut scales) {
                    for value in sixteen {
                        *value *= scale;
                    }
                }
                store(&strip.0[..out.len() / to.size()], to, out, &mut findings);
            }
            findings
        })
    }
}
