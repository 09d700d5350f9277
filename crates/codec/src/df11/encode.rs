//! The second pass over a group: the stream, `gaps` and `output_positions`, piece by piece.
//!
//! The histograms give the first bit of every piece, so pieces are encoded independently. A piece writes
//! its *span*: the stream from the first 512-bit boundary in it to the first one in the next piece. 512
//! bits are eight chunks, which take whole bytes in both the stream and `gaps`.

use std::ops::Range;

use super::codebook::{Code, Codebook};
use super::{BLOCK_BITS, BLOCK_BYTES, BLOCK_CHUNKS, BLOCK_GAP_BYTES, CHUNK_BITS, exponent_of};
use crate::Isa;
use crate::isa::vectorised;

const SPAN_ALIGNMENT: u64 = 8 * CHUNK_BITS;

/// The number of values after a piece that always fill its span, since each takes at least one bit.
pub const LOOKAHEAD: u64 = SPAN_ALIGNMENT;

/// The totals of a whole group.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    pub values: u64,
    pub bits: u64,
    pub last_code_bits: u64,
}

impl Stream {
    /// Returns the length of `output_positions`: one entry for each block in which a code starts, and one
    /// for the total.
    pub fn positions(self) -> u64 {
        // The end mark counts as the start of a code, but is written only if the last byte needs padding.
        let last_start =
            if self.bits.is_multiple_of(8) { self.bits - self.last_code_bits } else { self.bits };
        last_start / BLOCK_BITS + 2
    }

    pub fn bytes(self) -> u64 {
        self.bits.div_ceil(8)
    }

    pub fn gap_bytes(self) -> u64 {
        self.bytes().div_ceil(BLOCK_BYTES) * BLOCK_GAP_BYTES
    }
}

/// The output of one piece. Reusing a span for the next piece saves its allocations.
#[derive(Default)]
pub struct Span {
    codes: Vec<u8>,
    /// A second stream, with a 1 where each code starts. Gaps and positions are read off it.
    starts: Vec<u8>,
    owned: Range<usize>,
    pub stream_offset: u64,
    pub gaps: Vec<u8>,
    pub gap_offset: u64,
    /// The entries of `output_positions` for the blocks that begin in this span.
    pub positions: Vec<u32>,
    pub first_position: u64,
}

impl Span {
    pub fn stream(&self) -> &[u8] {
        &self.codes[self.owned.clone()]
    }
}

/// The number of consecutive exponents that the pair table covers. An exponent's rank is its offset from
/// the lowest of them, and rank 31 stands for all others.
const RANKS: u8 = 31;

/// The most bits that one write can add, since up to seven bits of a 64-bit word may be pending.
const WRITE_BITS: u32 = 56;

/// The codes of several values. The low half of `both` holds their bits, and the high half has a 1 where
/// each code starts. One shift moves both halves, as long as `len` is at most [`RUN_BITS`].
#[derive(Clone, Copy, Default)]
struct Codes {
    both: u64,
    len: u32,
}

const RUN_BITS: u32 = 32;

/// The joined codes of every pair of values, indexed by their two ranks.
struct Pairs {
    both: [u64; 1024],
    /// The length of each pair's codes. A length above [`RUN_BITS`] marks a pair that the table lacks.
    lens: [u8; 1024],
}

impl Pairs {
    #[inline(always)]
    fn join(&self, indices: &[u16]) -> Codes {
        indices.iter().fold(Codes::default(), |codes, index| {
            let index = usize::from(*index) % self.lens.len();
            let len = u32::from(self.lens[index]);
            Codes { both: codes.both.wrapping_shl(len) | self.both[index], len: codes.len + len }
        })
    }
}

/// Encodes the pieces of one group.
pub struct Encoder {
    book: Codebook,
    /// The exponent of rank 0.
    lowest: u8,
    pairs: Box<Pairs>,
}

impl Encoder {
    pub fn new(book: Codebook) -> Encoder {
        let share = |code: &Code| if code.len == 0 { 0 } else { 1u64 << (32 - code.len) };
        let windows =
            book.codes.windows(usize::from(RANKS)).map(|codes| codes.iter().map(share).sum::<u64>());
        let lowest = windows.zip(0..=u8::MAX).max().map_or(0, |(_, lowest)| lowest);
        let code = |rank: usize| book.codes[usize::from(lowest)..][..usize::from(RANKS)].get(rank);
        let mut pairs = Box::new(Pairs { both: [0; 1024], lens: [RUN_BITS as u8 + 1; 1024] });
        for index in 0..pairs.lens.len() {
            if let (Some(a), Some(b)) = (code(index >> 5), code(index & 31))
                && a.len > 0
                && b.len > 0
                && a.len + b.len <= RUN_BITS
            {
                let starts = 1 << (a.len + b.len - 1) | 1 << (b.len - 1);
                pairs.both[index] = starts << RUN_BITS | a.bits << b.len | b.bits;
                pairs.lens[index] = (a.len + b.len) as u8;
            }
        }
        Encoder { book, lowest, pairs }
    }

    /// Encodes the piece that begins at value `first` and takes `bits` of the stream.
    ///
    /// `values` holds the piece and up to [`LOOKAHEAD`] values more, as far as the group has them.
    /// Returns `false` if they cannot be the values that were counted.
    #[must_use]
    pub fn encode(
        &self,
        isa: Isa,
        stream: Stream,
        first: u64,
        bits: Range<u64>,
        values: &[u8],
        span: &mut Span,
    ) -> bool {
        let values = values.as_chunks::<2>().0;
        let origin = bits.start / SPAN_ALIGNMENT * SPAN_ALIGNMENT;
        let room = values.len() * 4 + 256;
        if span.codes.len() < room {
            // A new zeroed allocation is cheaper than a resize: only the pages that the stream reaches are
            // touched.
            span.codes = vec![0; room];
            span.starts = vec![0; room];
        }
        let mut writer = Writer::new(&mut span.codes, &mut span.starts, bits.start - origin);
        vectorised!(isa, self.write_values(values, &mut writer));

        let from = bits.start.next_multiple_of(SPAN_ALIGNMENT);
        let to = bits.end.next_multiple_of(SPAN_ALIGNMENT);
        let reached = origin + writer.position as u64;
        if first + values.len() as u64 == stream.values {
            if reached != stream.bits {
                return false;
            }
            writer.write_end(self.book.end);
        } else if reached < to {
            return false;
        }
        writer.pad();

        let byte = |bit: u64| ((bit / 8).min(stream.bytes()) - origin / 8) as usize;
        span.owned = byte(from)..byte(to);
        span.stream_offset = origin / 8 + span.owned.start as u64;
        span.gap_offset = from / SPAN_ALIGNMENT * 5;
        let chunks = (from - origin) / CHUNK_BITS..(to - origin) / CHUNK_BITS;
        vectorised!(isa, index_chunks(span, origin, chunks, first));
        span.first_position = from.div_ceil(BLOCK_BITS).min(stream.positions() - 1);
        if bits.end == stream.bits {
            span.gaps.resize((stream.gap_bytes() - span.gap_offset) as usize, 0);
            span.positions.push(stream.values as u32);
        }
        true
    }

    #[inline(always)]
    fn write_values(&self, values: &[[u8; 2]], out: &mut Writer) {
        // The compiler keeps a local copy of the writer in registers.
        let mut writer = Writer { starts: &mut out.starts[..out.codes.len()], codes: out.codes, ..*out };
        let pairs = &*self.pairs;
        let lowest = self.lowest;
        let rank = |exponent: u32| (exponent.wrapping_sub(lowest.into()) & 0xff).min(RANKS.into());
        let mut indices = [0u16; 1024];
        for strip in values.chunks(2 * indices.len()) {
            for (index, pair) in indices.iter_mut().zip(strip.as_flattened().as_chunks().0) {
                let pair = u32::from_le_bytes(*pair);
                *index = (rank(pair >> 7) << 5 | rank(pair >> 23)) as u16;
            }
            let (runs, tail) = strip.as_chunks::<16>();
            for (values, indices) in runs.iter().zip(indices.as_chunks::<8>().0) {
                let first = pairs.join(&indices[..4]);
                let second = pairs.join(&indices[4..]);
                let len = first.len + second.len;
                if (first.len <= RUN_BITS) & (second.len <= RUN_BITS) & (len <= WRITE_BITS) {
                    let bits = u64::from(first.both as u32) << second.len | u64::from(second.both as u32);
                    writer.write(bits, first.both >> RUN_BITS << second.len | second.both >> RUN_BITS, len);
                    continue;
                }
                for (four, indices) in values.chunks(4).zip(indices.chunks(2)) {
                    match pairs.join(indices) {
                        Codes { both, len: len @ ..=RUN_BITS } => {
                            writer.write((both as u32).into(), both >> RUN_BITS, len)
                        }
                        _ => self.write_singly(four, &mut writer),
                    }
                }
            }
            self.write_singly(tail, &mut writer);
        }
        out.position = writer.position;
        out.recent_codes = writer.recent_codes;
        out.recent_starts = writer.recent_starts;
    }

    #[inline(always)]
    fn write_singly(&self, values: &[[u8; 2]], writer: &mut Writer) {
        for value in values {
            let code = self.book.codes[usize::from(exponent_of(*value))];
            writer.write(code.bits, (1 << code.len) >> 1, code.len);
        }
    }
}

/// Reads the gaps and positions of `chunks` off the stream of starts, which begins at bit `origin`.
#[inline(always)]
fn index_chunks(span: &mut Span, origin: u64, chunks: Range<u64>, first_value: u64) {
    let words = &span.starts.as_chunks::<8>().0[..chunks.end as usize];
    span.gaps.clear();
    for eight in words[chunks.start as usize..].as_chunks::<8>().0 {
        // A chunk in which nothing starts has 64 leading zeros, and is stored as 0.
        let gap = |word: &[u8; 8]| u64::from(u64::from_be_bytes(*word).leading_zeros() & 31);
        let packed = eight.iter().fold(0, |packed, word| packed << 5 | gap(word));
        span.gaps.extend_from_slice(&packed.to_be_bytes()[3..]);
    }

    span.positions.clear();
    let first_block = (origin + chunks.start * CHUNK_BITS).next_multiple_of(BLOCK_BITS);
    let mut value = first_value as u32;
    let mut counted = 0;
    for chunk in (((first_block - origin) / CHUNK_BITS) as usize..words.len()).step_by(BLOCK_CHUNKS as usize)
    {
        value += words[counted..chunk].iter().map(|word| u64::from_ne_bytes(*word).count_ones()).sum::<u32>();
        counted = chunk;
        if words[chunk] != [0; 8] {
            span.positions.push(value);
        }
    }
}

/// Appends to the stream of codes and the stream of starts, most significant bit first.
struct Writer<'a> {
    codes: &'a mut [u8],
    starts: &'a mut [u8],
    position: usize,
    recent_codes: u64,
    recent_starts: u64,
}

impl<'a> Writer<'a> {
    fn new(codes: &'a mut [u8], starts: &'a mut [u8], position: u64) -> Self {
        starts[..(SPAN_ALIGNMENT / 8) as usize].fill(0);
        Writer { codes, starts, position: position as usize, recent_codes: 0, recent_starts: 0 }
    }

    #[inline(always)]
    fn write(&mut self, bits: u64, starts: u64, len: u32) {
        self.recent_codes = self.recent_codes << len | bits;
        self.recent_starts = self.recent_starts << len | starts;
        let byte = self.position / 8;
        let unused = (self.position as u32 % 8 + len).wrapping_neg();
        self.codes[byte..byte + 8].copy_from_slice(&self.recent_codes.wrapping_shl(unused).to_be_bytes());
        self.starts[byte..byte + 8].copy_from_slice(&self.recent_starts.wrapping_shl(unused).to_be_bytes());
        self.position += len as usize;
    }

    /// Fills a last, partial byte with the end mark, which then counts as a start.
    fn write_end(&mut self, end: Code) {
        let room = (self.position.next_multiple_of(8) - self.position) as u32;
        if room > 0 {
            self.write((end.bits << room) >> end.len, 1 << (room - 1), room);
        }
    }

    /// Clears the bytes after the last start, which an earlier piece may have set.
    fn pad(&mut self) {
        self.starts[self.position.div_ceil(8)..][..(SPAN_ALIGNMENT / 8) as usize].fill(0);
    }
}
