//! Moves codes and scales between the orders that files have them in. No number changes.

use crate::Isa;
use crate::isa::vectorised;

/// The rows of one tile of scales.
pub const TILE_ROWS: usize = 128;
/// The columns of one tile of scales.
pub const TILE_COLUMNS: usize = 4;

/// Exchanges the two codes in each byte.
pub fn swap_nibbles(isa: Isa, bytes: &mut [u8]) {
    vectorised!(isa, {
        for byte in bytes {
            *byte = byte.rotate_left(4);
        }
    })
}

/// Where the four scales of `row` lie in the tile with this number, in cuBLAS's order.
fn place_in_tile(row: usize, tile: usize) -> usize {
    tile * TILE_ROWS * TILE_COLUMNS + row % 32 * 16 + row / 32 * TILE_COLUMNS
}

/// Writes rows of `width` scale bytes as whole tiles, padded with zeros.
pub fn tile(plain: &[u8], width: usize, tiled: &mut [u8]) {
    let band = TILE_ROWS * width.next_multiple_of(TILE_COLUMNS);
    tiled.fill(0);
    for (plain, tiled) in plain.chunks(TILE_ROWS * width).zip(tiled.chunks_mut(band)) {
        for (row, scales) in plain.chunks(width).enumerate() {
            let (fours, rest) = scales.as_chunks::<TILE_COLUMNS>();
            for (tile, four) in fours.iter().enumerate() {
                tiled[place_in_tile(row, tile)..][..TILE_COLUMNS].copy_from_slice(four);
            }
            if !rest.is_empty() {
                tiled[place_in_tile(row, fours.len())..][..rest.len()].copy_from_slice(rest);
            }
        }
    }
}

/// The inverse of [`tile`]. It fills as many rows as `plain` has.
pub fn untile(tiled: &[u8], width: usize, plain: &mut [u8]) {
    let band = TILE_ROWS * width.next_multiple_of(TILE_COLUMNS);
    for (plain, tiled) in plain.chunks_mut(TILE_ROWS * width).zip(tiled.chunks(band)) {
        for (row, scales) in plain.chunks_mut(width).enumerate() {
            let (fours, rest) = scales.as_chunks_mut::<TILE_COLUMNS>();
            for (tile, four) in fours.iter_mut().enumerate() {
                four.copy_from_slice(&tiled[place_in_tile(row, tile)..][..TILE_COLUMNS]);
            }
            if !rest.is_empty() {
                rest.copy_from_slice(&tiled[place_in_tile(row, fours.len())..][..rest.len()]);
            }
        }
    }
}

/// Integer codes that are packed down the columns of a matrix: each column is one stream of bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ColumnPacking {
    pub bits: u32,
    /// What is added to a stored code, modulo the number of codes, to give the integer plus half that number.
    pub offset: u8,
    /// Whether each eight codes are stored in AWQ's order: 0, 2, 4, 6, 1, 3, 5, 7.
    pub is_interleaved: bool,
}

impl ColumnPacking {
    /// As compressed-tensors packs its zero points.
    pub const fn plain(bits: u32) -> ColumnPacking {
        ColumnPacking { bits, offset: 0, is_interleaved: false }
    }

    /// The first bit of the code of `row` in its column's stream.
    fn first_bit(self, row: usize) -> usize {
        let place = if self.is_interleaved { row / 8 * 8 + row % 2 * 4 + row % 8 / 2 } else { row };
        place * self.bits as usize
    }

    /// A word of eight codes of four bits, as [`ColumnPacking::plain`] would have them. The offset must be 0 or 8.
    #[inline(always)]
    pub fn in_order(self, word: u32) -> u32 {
        let spread = |half: u32| {
            let bytes = (half | half << 8) & 0x00ff_00ff;
            (bytes | bytes << 4) & 0x0f0f_0f0f
        };
        let ordered =
            if self.is_interleaved { spread(word & 0xffff) | spread(word >> 16) << 4 } else { word };
        ordered ^ (u32::from(self.offset) * 0x1111_1111)
    }

    /// Unpacks rows of `width` 32-bit words to as many rows of signed bytes as `out` has.
    pub fn unpack_words(self, isa: Isa, packed: &[u8], width: usize, out: &mut [u8]) {
        let words = packed.as_chunks::<4>().0;
        vectorised!(isa, {
            for (row, out) in out.chunks_mut(width).enumerate() {
                let first = self.first_bit(row);
                let shift = first as u32 % 32;
                let lows = &words[first / 32 * width..][..width];
                if shift + self.bits <= 32 {
                    for (code, low) in out.iter_mut().zip(lows) {
                        *code = self.integer((u32::from_le_bytes(*low) >> shift) as u8);
                    }
                    continue;
                }
                for ((code, low), high) in out.iter_mut().zip(lows).zip(&words[(first / 32 + 1) * width..]) {
                    let bits = u32::from_le_bytes(*low) >> shift | u32::from_le_bytes(*high) << (32 - shift);
                    *code = self.integer(bits as u8);
                }
            }
        })
    }

    /// The same for rows of `width` bytes. No code may cross a byte's edge.
    pub fn unpack_bytes(self, isa: Isa, packed: &[u8], width: usize, out: &mut [u8]) {
        vectorised!(isa, {
            for (row, out) in out.chunks_mut(width).enumerate() {
                let first = self.first_bit(row);
                for (code, byte) in out.iter_mut().zip(&packed[first / 8 * width..]) {
                    *code = self.integer(byte >> (first % 8));
                }
            }
        })
    }

    /// The signed byte for the code in the low bits of `stored`.
    #[inline(always)]
    fn integer(self, stored: u8) -> u8 {
        (stored.wrapping_add(self.offset) & (u8::MAX >> (8 - self.bits))).wrapping_sub(1 << (self.bits - 1))
    }
}

/// Packs rows of `width` signed bytes down the columns of 32-bit words, as [`ColumnPacking::plain`] reads them.
/// `bits` must be 4 or 8.
pub fn pack_columns(integers: &[u8], width: usize, bits: u32, packed: &mut [u8]) {
    packed.fill(0);
    for (row, integers) in integers.chunks(width).enumerate() {
        let first = row * bits as usize;
        for (word, integer) in packed[first / 32 * width * 4..].chunks_mut(4).zip(integers) {
            word[first % 32 / 8] |= integer.wrapping_add(1 << (bits - 1)) << (first % 8);
        }
    }
}

/// Packs signed bytes along their rows, each plus half the number of codes. `bits` must be 4 or 8.
pub fn pack_rows(isa: Isa, integers: &[u8], bits: u32, packed: &mut [u8]) {
    vectorised!(isa, {
        if bits == 8 {
            for (byte, integer) in packed.iter_mut().zip(integers) {
                *byte = integer ^ 0x80;
            }
        } else {
            for (byte, pair) in packed.iter_mut().zip(integers.as_chunks().0) {
                let pair = u16::from_le_bytes(*pair);
                *byte = (pair & 0x0f | pair >> 4 & 0xf0) as u8 ^ 0x88;
            }
        }
    })
}
