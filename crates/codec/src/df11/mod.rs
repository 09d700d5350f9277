//! DFloat11: BF16 values as one raw byte (sign and mantissa) and a Huffman code (exponent).
//!
//! The stream of codes is cut into chunks of 64 bits, one for each GPU thread, and into blocks of 512
//! chunks. `gaps` holds five bits for each chunk: the offset of the first code that starts in it.
//! `output_positions` holds the index of each block's first value. The output equals that of dfloat11
//! 0.5.0, except where the official kernel would misread dfloat11's own.

mod check;
mod codebook;
mod decode;
mod encode;
mod scan;
#[cfg(test)]
mod tests;

pub use check::Checker;
pub use codebook::{Codebook, Unfit};
pub use decode::{Block, Damage, Decoder, first_gap, merge};
pub use encode::{Encoder, LOOKAHEAD, Span, Stream};
pub use scan::{Histogram, scan};

const CHUNK_BITS: u64 = 64;
const BLOCK_CHUNKS: u64 = 512;

/// The number of stream bytes in one block.
pub const BLOCK_BYTES: u64 = BLOCK_BITS / 8;
pub const BLOCK_BITS: u64 = BLOCK_CHUNKS * CHUNK_BITS;

/// The number of `gaps` bytes for one block.
pub const BLOCK_GAP_BYTES: u64 = BLOCK_CHUNKS * 5 / 8;

/// The official kernel counts values in 32 bits, and stream bytes in 31.
pub const MAX_VALUES: u64 = (1 << 32) - (1 << 16);
pub const MAX_STREAM_BYTES: u64 = (1 << 31) - 2 * BLOCK_BYTES;

/// With more values in one block, the official loader asks for over 48 KiB of shared memory.
pub const MAX_BLOCK_VALUES: u32 = 23_550;

/// A cell of `luts` with this value or more points to another row, so these exponents cannot have a code.
const FIRST_POINTER: u8 = 240;

/// The most rows that `luts` can have: the root row, one for each of the 16 pointers, and the code lengths.
pub const MAX_LUT_ROWS: usize = 18;

const MAX_CODE_BITS: u32 = 32;

#[inline(always)]
fn exponent_of(value: [u8; 2]) -> u8 {
    (u16::from_le_bytes(value) >> 7) as u8
}
