//! llama.cpp's block types. Each stores a row as blocks that hold their own scales.

mod batch;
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

use crate::isa::vectorised;
use crate::{Float, Isa, NotFinite};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(non_camel_case_types, reason = "these are llama.cpp's names")]
pub enum BlockType {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    NVFP4,
}

impl BlockType {
    pub const ALL: [BlockType; 14] = {
        use BlockType::*;
        [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4, NVFP4]
    };

    /// The type that llama.cpp calls `name`, such as `Q4_K`.
    pub fn named(name: &str) -> Option<BlockType> {
        BlockType::ALL.into_iter().find(|kind| format!("{kind:?}") == name)
    }

    /// The number of values in a block.
    pub const fn block_values(self) -> usize {
        use BlockType::*;
        match self {
            Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q8_0 | IQ4_NL | MXFP4 => 32,
            NVFP4 => 64,
            Q2_K | Q3_K | Q4_K | Q5_K | Q6_K | IQ4_XS => 256,
        }
    }

    pub const fn block_bytes(self) -> usize {
        use BlockType::*;
        match self {
            MXFP4 => 17,
            Q4_0 | IQ4_NL => 18,
            Q4_1 => 20,
            Q5_0 => 22,
            Q5_1 => 24,
            Q8_0 => 34,
            NVFP4 => 36,
            Q2_K => 84,
            Q3_K => 110,
            IQ4_XS => 136,
            Q4_K => 144,
            Q5_K => 176,
            Q6_K => 210,
        }
    }

    /// A larger magnitude is refused before any search. No F16 scale reaches 2^30, and far above it llama.cpp's
    /// sums overflow and give blocks of zeros. NVFP4 would clip what lies half a step above 6 * 448.
    fn limit(self) -> f32 {
        match self {
            BlockType::MXFP4 => f32::MAX,
            BlockType::NVFP4 => 7.0 * 448.0,
            _ => (1 << 30) as f32,
        }
    }

    /// Whether importance changes the blocks.
    pub fn takes_importance(self) -> bool {
        !matches!(self, BlockType::Q8_0 | BlockType::MXFP4 | BlockType::NVFP4)
    }

    /// The most that the RMS of a tensor's error may be, over the RMS of its values.
    pub fn error_budget(self, _has_importance: bool) -> f64 {
        1.0
    }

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

    /// Makes MXFP4 or NVFP4 `blocks` of E2M1 `codes`, two a byte with the first in the low bits, and of a scale byte
    /// for each group. No value is rounded.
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
