//! llama.cpp's block types. Each stores a row as blocks that hold their own scales.
//!
//! The encoders give the bytes of llama.cpp on x86-64, on every CPU. So they keep the order of its operations,
//! and never fuse a multiplication with an addition.

mod batch;
mod block_type;
mod decode;
mod direct;
mod k_types;
mod lanes;
mod levels;
mod nibble_types;
mod packer;
mod repack;
mod search;
mod searched;
#[cfg(test)]
mod tests;

pub use self::block_type::BlockType;
use crate::isa::vectorised;
use crate::{Float, Isa, NotFinite};

impl BlockType {
    /// Encodes whole rows of `width` values into `blocks`. `importance` has one value for each column.
    pub fn encode(
        self,
        isa: Isa,
        rows: (Float, &[u8]),
        width: usize,
        importance: Option<&[f32]>,
        blocks: &mut [u8],
    ) -> Result<(), Unencodable> {
        use BlockType::*;
        let (float, bytes) = rows;
        assert_eq!(bytes.len() * self.block_bytes(), blocks.len() * self.block_values() * float.size());
        assert!(
            width.is_multiple_of(self.block_values()) && bytes.len().is_multiple_of(width * float.size())
        );
        assert!(importance.is_none_or(|importance| importance.len() == width));
        let importance = importance.filter(|_| self.takes_importance() && width > 0);
        let encoded = if importance.is_none() && matches!(self, Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q8_0) {
            vectorised!(isa, simd => direct::encode(simd, self, float, bytes, blocks))
        } else {
            vectorised!(isa, simd => searched::encode(simd, self, rows, importance, blocks))
        };
        if !encoded {
            // If the rows hold both faults, NaN or infinity is the one reported, wherever the encoder stopped.
            float.amax(isa, bytes)?;
            return Err(Unencodable::TooLarge);
        }
        Ok(())
    }

    /// Decodes whole `blocks` into F32 `values`.
    pub fn decode(self, isa: Isa, blocks: &[u8], values: &mut [u8]) {
        assert_eq!(blocks.len() * self.block_values() * 4, values.len() * self.block_bytes());
        vectorised!(isa, simd => decode::decode(simd, self, blocks, bytemuck::cast_slice_mut(values)))
    }

    /// Makes MXFP4 or NVFP4 `blocks` of E2M1 `codes`, two a byte with the first in the low bits, and of a
    /// scale byte for each group. No value is rounded. As in llama.cpp's converter, NVFP4's scales lose their
    /// sign.
    pub fn repack(self, codes: &[u8], scales: &[u8], blocks: &mut [u8]) {
        assert_eq!(blocks.len(), codes.len() + scales.len());
        match self {
            BlockType::MXFP4 => repack::mxfp4(codes, scales, blocks),
            BlockType::NVFP4 => repack::nvfp4(codes, scales, blocks),
            _ => unreachable!("{self:?} does not hold FP4 codes"),
        }
    }
}

/// Why values have no blocks. llama-quantize refuses both too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unencodable {
    #[error(transparent)]
    NotFinite(#[from] NotFinite),
    #[error("holds values so large that a block's scale would be infinite")]
    TooLarge,
}
