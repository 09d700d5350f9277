//! DFloat11: BF16 values as one raw byte (sign and mantissa) and a Huffman code (exponent).
//!
//! The stream of codes is cut into chunks of 64 bits, one for each GPU thread, and blocks of 512
//! chunks. `gaps` holds, in five bits a chunk, where its first code starts; `output_positions`
//! holds, for each block, the index of its first value. Output equals dfloat11 0.5.0's wherever the
//! official kernel can read that.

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

/// Bytes of the stream in one block.
pub const BLOCK_BYTES: u64 = BLOCK_BITS / 8;
pub const BLOCK_BITS: u64 = BLOCK_CHUNKS * CHUNK_BITS;

/// Bytes of `gaps` for one block.
pub const BLOCK_GAP_BYTES: u64 = BLOCK_CHUNKS * 5 / 8;

/// The official kernel counts values in 32 bits, and stream bytes in 31.
pub const MAX_VALUES: u64 = (1 << 32) - (1 << 16);
pub const MAX_STREAM_BYTES: u64 = (1 << 31) - 2 * BLOCK_BYTES;

/// With more values in one block, the official loader asks for over 48 KiB of shared memory.
pub const MAX_BLOCK_VALUES: u32 = 23_550;

/// Cells of `luts` from this value up point to another row, so these exponents have no code.
const FIRST_POINTER: u8 = 240;

/// Rows of `luts`: the first, one for each pointer, and the code lengths.
pub const MAX_LUT_ROWS: usize = 18;

const MAX_CODE_BITS: u32 = 32;

#[inline(always)]
fn exponent_of(value: [u8; 2]) -> u8 {
    (u16::from_le_bytes(value) >> 7) as u8
}
