//! Decodes the stream of exponents. Blocks are independent, so four are interleaved to hide the latency of
//! the table lookups.

use super::{FIRST_POINTER, MAX_CODE_BITS, MAX_LUT_ROWS};
use crate::Isa;
use crate::isa::vectorised;

/// What is wrong with a group's tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Damage {
    #[error("luts is not 2 to 18 rows of 256 cells")]
    TableShape,
    #[error("luts leads to no code")]
    Table,
    #[error("it was made from NaN, infinity or a value of 2^113 or more, whose code reads as a pointer")]
    HugeExponent,
    #[error("encoded_exponent disagrees with gaps and output_positions")]
    Stream,
}

/// Returns the gap of a block's first chunk, given the block's first byte in `gaps`.
pub fn first_gap(byte: u8) -> u64 {
    u64::from(byte >> 3)
}

/// A run of codes: where it starts in the stream, in bits, and how many there are.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub bit: u64,
    pub values: usize,
}

const TABLE_BITS: u32 = 11;

/// The number of table lookups that one 64-bit load has enough bits for.
const LOOKUPS: usize = 5;
/// The most exponents that one lookup yields.
const PER_LOOKUP: usize = 6;

/// The output bytes that one round of lookups may touch, since each lookup stores eight bytes.
const ROUND_ROOM: usize = 32 + 8;

const _: () = assert!(LOOKUPS * PER_LOOKUP < ROUND_ROOM - 8);

/// Decodes the stream of one group.
pub struct Decoder {
    pub(super) luts: Vec<u8>,
    /// Indexed by the next [`TABLE_BITS`] of the stream. An entry's bytes are the number of bits consumed,
    /// the number of exponents, and then the exponents. It is zero if the first code is longer than the
    /// index.
    table: Box<[u64; 1 << TABLE_BITS]>,
}

struct Lane<'a> {
    bit: usize,
    out: &'a mut [u8],
    done: usize,
}

impl Decoder {
    /// The number of zero bytes that must follow the stream, since a lookup loads more bits than it
    /// consumes.
    pub const PADDING: usize = 16;

    pub fn new(luts: Vec<u8>) -> Result<Decoder, Damage> {
        if !luts.len().is_multiple_of(256) || !(2..=MAX_LUT_ROWS).contains(&(luts.len() / 256)) {
            return Err(Damage::TableShape);
        }
        // The kernel reads such an exponent as a pointer, unless its code is long enough to end in the
        // fourth lookup.
        let huge = &luts[luts.len() - 256..][usize::from(FIRST_POINTER)..];
        if huge.iter().any(|len| (1..=MAX_CODE_BITS - 8).contains(&u32::from(*len))) {
            return Err(Damage::HugeExponent);
        }
        let mut decoder = Decoder { luts, table: Box::new([0; 1 << TABLE_BITS]) };
        for index in 0..1 << TABLE_BITS {
            decoder.table[index] = decoder.table_entry(index as u64);
        }
        Ok(decoder)
    }

    fn table_entry(&self, index: u64) -> u64 {
        let mut entry = [0; 8];
        for (count, (exponent, end)) in self.whole_codes(index, TABLE_BITS).take(PER_LOOKUP).enumerate() {
            entry[0] = end as u8;
            entry[1] = count as u8 + 1;
            entry[2 + count] = exponent;
        }
        u64::from_le_bytes(entry)
    }

    /// Yields the exponent and the end bit of each code that lies wholly within the `bits` of `index`.
    pub(super) fn whole_codes(&self, index: u64, bits: u32) -> impl Iterator<Item = (u8, u32)> {
        let mut used = 0;
        std::iter::from_fn(move || {
            // The bits past the index are filled with ones. Zeros could complete the end mark, whose cells
            // hold another exponent.
            let (exponent, len) = self.lookup(!(!index << (64 - bits) << used)).ok()?;
            used += len;
            (used <= bits).then_some((exponent, used))
        })
    }

    /// Returns the exponent and the length of the code at the top of `window`, by the kernel's own lookups.
    #[inline(always)]
    pub(super) fn lookup(&self, window: u64) -> Result<(u8, u32), Damage> {
        let (rows, lengths) = self.luts.split_at(self.luts.len() - 256);
        let bytes = window.to_be_bytes();
        let mut cell = rows[usize::from(bytes[0])];
        for byte in &bytes[1..4] {
            if cell < FIRST_POINTER {
                break;
            }
            cell = *rows.get((256 - usize::from(cell)) * 256 + usize::from(*byte)).ok_or(Damage::Table)?;
        }
        let len = u32::from(lengths[usize::from(cell)]);
        if (1..=MAX_CODE_BITS).contains(&len) { Ok((cell, len)) } else { Err(Damage::Table) }
    }

    /// Decodes `blocks` one after another into `exponents`, and checks that each ends where the
    /// next starts. Returns the bit after the last code.
    pub fn decode(
        &self,
        isa: Isa,
        stream: &[u8],
        blocks: &[Block],
        exponents: &mut [u8],
    ) -> Result<u64, Damage> {
        let mut rest = exponents;
        let mut lanes = Vec::with_capacity(blocks.len());
        for block in blocks {
            let out = rest.split_off_mut(..block.values).ok_or(Damage::Stream)?;
            lanes.push(Lane { bit: block.bit as usize, out, done: 0 });
        }
        vectorised!(isa, self.run(stream, &mut lanes))?;
        if lanes.iter().zip(blocks.iter().skip(1)).any(|(lane, next)| lane.bit as u64 != next.bit) {
            return Err(Damage::Stream);
        }
        Ok(lanes.last().map_or(0, |lane| lane.bit as u64))
    }

    #[inline(always)]
    fn run(&self, stream: &[u8], lanes: &mut [Lane]) -> Result<(), Damage> {
        let filled = lanes.iter().rposition(|lane| !lane.out.is_empty()).map_or(0, |last| last + 1);
        let (fours, rest) = lanes[..filled].as_chunks_mut::<4>();
        for four in fours {
            self.rounds(stream, four)?;
        }
        if let Some(three) = rest.first_chunk_mut::<3>() {
            self.rounds(stream, three)?;
        } else if let Some(two) = rest.first_chunk_mut::<2>() {
            self.rounds(stream, two)?;
        }
        for lane in lanes {
            self.rounds(stream, std::array::from_mut(lane))?;
            while lane.done < lane.out.len() {
                let (exponent, len) = self.lookup(window_at(stream, lane.bit)?)?;
                lane.out[lane.done] = exponent;
                lane.done += 1;
                lane.bit += len as usize;
            }
        }
        Ok(())
    }

    /// Advances all lanes until one is near its end.
    #[inline(always)]
    fn rounds<const N: usize>(&self, stream: &[u8], lanes: &mut [Lane; N]) -> Result<(), Damage> {
        let table = &*self.table;
        loop {
            // A round writes fewer than `ROUND_ROOM` values, so `room / ROUND_ROOM` rounds need no check
            // for the end of the output.
            let room = lanes.iter().map(|lane| lane.out.len() - lane.done).min().unwrap_or(0);
            if room < ROUND_ROOM {
                return Ok(());
            }
            for _ in 0..room / ROUND_ROOM {
                let mut windows = [0; N];
                let mut sums = [0u64; N];
                for (window, lane) in windows.iter_mut().zip(&*lanes) {
                    *window = window_at(stream, lane.bit)?;
                }
                let mut outs: [&mut [u8]; N] = std::array::from_fn(|_| Default::default());
                for (out, lane) in outs.iter_mut().zip(&mut *lanes) {
                    *out = &mut lane.out[lane.done..][..ROUND_ROOM];
                }
                // Summing the entries accumulates their two low bytes: the bits consumed and the exponents
                // written.
                for _ in 0..LOOKUPS {
                    for ((window, sum), out) in windows.iter_mut().zip(&mut sums).zip(&mut outs) {
                        let entry = table[(*window >> (64 - TABLE_BITS)) as usize];
                        let written = (*sum >> 8) as usize % (ROUND_ROOM - 8);
                        out[written..written + 8].copy_from_slice(&(entry >> 16).to_le_bytes());
                        *window = window.wrapping_shl(entry as u32);
                        *sum = sum.wrapping_add(entry);
                    }
                }
                for (lane, mut sum) in lanes.iter_mut().zip(sums) {
                    if sum == 0 {
                        let (exponent, len) = self.lookup(window_at(stream, lane.bit)?)?;
                        lane.out[lane.done] = exponent;
                        sum = 1 << 8 | u64::from(len);
                    }
                    lane.bit += usize::from(sum as u8);
                    lane.done += usize::from((sum >> 8) as u8);
                }
            }
        }
    }
}

/// Returns at least 57 bits of the stream from `bit` on, aligned to the top of a word.
#[inline(always)]
pub(super) fn window_at(stream: &[u8], bit: usize) -> Result<u64, Damage> {
    let bytes = stream.get(bit / 8..).and_then(|rest| rest.first_chunk()).ok_or(Damage::Stream)?;
    Ok(u64::from_be_bytes(*bytes) << (bit % 8))
}

/// Joins exponents and raw bytes into BF16 `values`.
pub fn merge(isa: Isa, exponents: &[u8], sign_mantissa: &[u8], values: &mut [u8]) {
    vectorised!(isa, {
        for ((value, exponent), raw) in values.as_chunks_mut().0.iter_mut().zip(exponents).zip(sign_mantissa)
        {
            let raw = u16::from(*raw);
            *value = ((raw & 0x80) << 8 | u16::from(*exponent) << 7 | raw & 0x7f).to_le_bytes();
        }
    })
}
