//! Reading a group as the official kernel does: every chunk from its own gap.

use std::collections::BTreeSet;

use super::decode::window_at;
use super::{BLOCK_CHUNKS, CHUNK_BITS, Damage, Decoder, FIRST_POINTER, MAX_CODE_BITS};

const CHUNK: usize = CHUNK_BITS as usize;

/// The bit at which the lane of `chunk` starts.
fn lane_start(gaps: &[u8], chunk: usize) -> usize {
    let byte = |at: usize| gaps.get(5 * chunk / 8 + at).copied().unwrap_or(0);
    chunk * CHUNK + usize::from(u16::from_be_bytes([byte(0), byte(1)]) >> (11 - 5 * chunk % 8) & 31)
}

impl Decoder {
    /// Checks every cell that any bits could lead to, since the last lanes run on past the stream.
    pub fn check_luts(&self) -> Result<(), Damage> {
        let (rows, lengths) = self.luts.split_at(self.luts.len() - 256);
        let mut reached = BTreeSet::from([0]);
        for _ in 0..MAX_CODE_BITS / 8 {
            for row in std::mem::take(&mut reached) {
                for cell in rows.chunks(256).nth(row).ok_or(Damage::Table)? {
                    if *cell >= FIRST_POINTER {
                        reached.insert(256 - usize::from(*cell));
                    } else if !(1..=MAX_CODE_BITS).contains(&lengths[usize::from(*cell)].into()) {
                        return Err(Damage::Table);
                    }
                }
            }
        }
        Ok(())
    }

    /// Checks a block of so many `values`: each lane must start where the one before stopped.
    /// Returns the bit after its last code.
    ///
    /// `stream` and `gaps` begin at the block. `stream` holds it, a chunk more, and the padding.
    pub fn check_block(&self, stream: &[u8], gaps: &[u8], values: usize) -> Result<u64, Damage> {
        let (mut bit, mut left) = (lane_start(gaps, 0), values);
        for chunk in 0..BLOCK_CHUNKS as usize {
            let (start, end) = (lane_start(gaps, chunk), (chunk + 1) * CHUNK);
            if left > 0 && start != bit {
                return Err(Damage::Stream);
            }
            while left > 0 && bit < end {
                let window = window_at(stream, bit)?;
                let (bits, count) = match self.short_codes(window) {
                    (bits, count @ 1..) if bit + bits <= end && count <= left => (bits, count),
                    _ => (self.lookup(window)?.1 as usize, 1),
                };
                (bit, left) = (bit + bits, left - count);
            }
            // What a lane reads after the last value is thrown away, but it must come to an end.
            let mut idle = if left == 0 { start } else { end };
            while idle < end {
                idle += self.lookup(window_at(stream, idle)?)?.1 as usize;
            }
        }
        if left == 0 { Ok(bit as u64) } else { Err(Damage::Stream) }
    }
}
