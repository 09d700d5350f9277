//! Checks a group by reading it as the official kernel does: one lane for each chunk, starting at that
//! chunk's gap.

use std::collections::BTreeSet;

use super::decode::window_at;
use super::{BLOCK_CHUNKS, CHUNK_BITS, Damage, Decoder, FIRST_POINTER, MAX_CODE_BITS};
use crate::Isa;
use crate::isa::vectorised;

const CHUNK: usize = CHUNK_BITS as usize;

const TABLE_BITS: u32 = 12;

/// The number of lanes that are interleaved, to hide the latency of the table lookups.
const TOGETHER: usize = 2;

/// Returns the stream bit at which the lane of `chunk` starts.
#[inline(always)]
fn lane_start(gaps: &[u8], chunk: usize) -> usize {
    let byte = |at: usize| gaps.get(5 * chunk / 8 + at).copied().unwrap_or(0);
    chunk * CHUNK + usize::from(u16::from_be_bytes([byte(0), byte(1)]) >> (11 - 5 * chunk % 8) & 31)
}

/// Checks the blocks of one group.
pub struct Checker<'a> {
    decoder: &'a Decoder,
    /// Indexed by the next [`TABLE_BITS`] of the stream. An entry describes the codes that lie wholly
    /// within them: a byte for the bits consumed, a byte for the number of codes, and then a 1 where each
    /// code starts.
    table: Box<[u32; 1 << TABLE_BITS]>,
}

impl Decoder {
    /// Checks every cell that any bits could lead to, since the last lanes run on past the stream.
    fn check_luts(&self) -> Result<(), Damage> {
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
}

impl<'a> Checker<'a> {
    /// Fails if some bit pattern leads to no code.
    pub fn new(decoder: &'a Decoder) -> Result<Checker<'a>, Damage> {
        decoder.check_luts()?;
        let entry = |index: usize| {
            let mut used = 0;
            let mut count = 0;
            let mut starts = 0;
            for (_, end) in decoder.whole_codes(index as u64, TABLE_BITS) {
                (used, count, starts) = (end, count + 1, (starts << 1 | 1) << (end - used - 1));
            }
            starts << 16 | count << 8 | used
        };
        Ok(Checker { decoder, table: Box::new(std::array::from_fn(entry)) })
    }

    /// Checks a block that holds `values` values: each lane must start where the previous one stopped.
    /// Returns the bit after the last code.
    ///
    /// `stream` and `gaps` start at the block. `stream` must hold the block, one more chunk, and
    /// [`Decoder::PADDING`].
    pub fn check_block(&self, isa: Isa, stream: &[u8], gaps: &[u8], values: usize) -> Result<u64, Damage> {
        vectorised!(isa, self.check_chunks(stream, gaps, values))
    }

    #[inline(always)]
    fn check_chunks(&self, stream: &[u8], gaps: &[u8], values: usize) -> Result<u64, Damage> {
        let mut bit = lane_start(gaps, 0);
        let mut left = values;
        let mut first = 0;
        // While enough values remain, every lane decodes its whole chunk.
        while left > TOGETHER * CHUNK && first < BLOCK_CHUNKS as usize {
            let mut starts = [0; TOGETHER];
            for (lane, start) in starts.iter_mut().enumerate() {
                *start = lane_start(gaps, first + lane);
            }
            for (start, (sum, marks)) in starts.into_iter().zip(self.look_ahead(stream, starts)?) {
                if start != bit {
                    return Err(Damage::Stream);
                }
                first += 1;
                let mut count = usize::from((sum >> 8) as u8);
                bit += usize::from(sum as u8);
                if let Some(excess) = bit.checked_sub(first * CHUNK) {
                    let beyond = marks & ((1 << excess) - 1);
                    bit -= (u64::BITS - beyond.leading_zeros()) as usize;
                    count -= beyond.count_ones() as usize;
                } else {
                    while bit < first * CHUNK {
                        bit += self.code_bits(stream, bit)?;
                        count += 1;
                    }
                }
                left -= count;
            }
        }
        for chunk in first..BLOCK_CHUNKS as usize {
            let start = lane_start(gaps, chunk);
            let end = (chunk + 1) * CHUNK;
            if left > 0 && start != bit {
                return Err(Damage::Stream);
            }
            while left > 0 && bit < end {
                bit += self.code_bits(stream, bit)?;
                left -= 1;
            }
            // The kernel discards what a lane decodes after the last value, but the lane must still
            // terminate.
            let mut idle = if left == 0 { start } else { end };
            while idle < end {
                idle += self.code_bits(stream, idle)?;
            }
        }
        if left == 0 { Ok(bit as u64) } else { Err(Damage::Stream) }
    }

    /// Returns, for each lane, the sum of the table entries that it looked up and a mask of where its last
    /// codes start.
    ///
    /// The number of lookups is fixed, and nearly always passes the chunk's end. So there is no branch
    /// to mispredict, and the lanes hide each other's latency.
    #[inline(always)]
    fn look_ahead(&self, stream: &[u8], starts: [usize; TOGETHER]) -> Result<[(u32, u64); TOGETHER], Damage> {
        let mut lanes = [(0u32, 0u64); TOGETHER];
        let mut windows = [0; TOGETHER];
        for lookups in [4, 3] {
            for ((window, start), (sum, _)) in windows.iter_mut().zip(starts).zip(lanes) {
                *window = window_at(stream, start + usize::from(sum as u8))?;
            }
            for _ in 0..lookups {
                for (window, (sum, marks)) in windows.iter_mut().zip(&mut lanes) {
                    let entry = self.table[(*window >> (64 - TABLE_BITS)) as usize];
                    *window = window.wrapping_shl(entry);
                    *sum = sum.wrapping_add(entry);
                    *marks = marks.wrapping_shl(entry) | u64::from(entry >> 16);
                }
            }
        }
        Ok(lanes)
    }

    #[inline(always)]
    fn code_bits(&self, stream: &[u8], bit: usize) -> Result<usize, Damage> {
        Ok(self.decoder.lookup(window_at(stream, bit)?)?.1 as usize)
    }
}
