//! llama.cpp's block types. Each stores a row as blocks that hold their own scales.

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
        _isa: Isa,
        _rows: (Float, &[u8]),
        _width: usize,
        _importance: Option<&[f32]>,
        _blocks: &mut [u8],
    ) -> Result<(), Unencodable> {
        todo!()
    }

    /// Decodes whole `blocks` into F32 `values`.
    pub fn decode(self, _isa: Isa, _blocks: &[u8], _values: &mut [u8]) {
        todo!()
    }

    /// Makes MXFP4 or NVFP4 `blocks` of E2M1 `codes`, two a byte with the first in the low bits, and of a scale byte
    /// for each group. No value is rounded.
    pub fn repack(self, _codes: &[u8], _scales: &[u8], _blocks: &mut [u8]) {
        todo!()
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
