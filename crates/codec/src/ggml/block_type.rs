//! The block types, and what is known of each without encoding.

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
    pub(super) fn limit(self) -> f32 {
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
    ///
    /// Each figure is at least 1.4 times the worst tensor of six real models, and above the error of blocks
    /// with one outlier of any height. Weights too small for the type's scales exceed it.
    pub fn error_budget(self, has_importance: bool) -> f64 {
        use BlockType::*;
        let plain = match self {
            Q8_0 => 0.015,
            Q6_K => 0.042,
            Q5_K => 0.075,
            Q5_1 => 0.10,
            Q5_0 => 0.115,
            Q4_K => 0.15,
            IQ4_NL | IQ4_XS => 0.17,
            Q4_1 => 0.21,
            Q4_0 => 0.22,
            MXFP4 | NVFP4 => 0.27,
            Q3_K => 0.30,
            Q2_K => 0.55,
        };
        // Importance lets a search clip the columns that count little, however many bits the type has.
        if has_importance && self.takes_importance() { plain + 0.1 } else { plain }
    }
}
