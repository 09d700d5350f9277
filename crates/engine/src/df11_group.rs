//! A DF11 group as the crate that reads it hands it to a decoder in another.

use crate::tensor::Tensor;

pub struct Df11Group {
    pub luts: Vec<u8>,
    pub positions: Vec<u32>,
    pub stream: Tensor,
    pub gaps: Tensor,
    pub sign_mantissa: Tensor,
    /// What it should decode to: its members end to end.
    pub values: Tensor,
}
