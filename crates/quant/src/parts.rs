//! A scaled weight as it is stored, for a decoder other than this crate's.

use std::ops::Range;

use ckptforge_codec::{Number, power_of_two};
use ckptforge_engine::{Dtype, Result, Tensor};

/// Which scale each value has.
#[derive(Clone, Copy)]
pub enum Grid {
    /// One for so many values in turn.
    Span(u64),
    Blocks {
        rows: u64,
        width: u64,
        block: [u64; 2],
    },
}

/// In F32, a value is its code times its scale.
pub struct Parts {
    pub number: Number,
    pub codes: Tensor,
    pub scales: Tensor,
    pub grid: Grid,
    pub(crate) global: Option<Tensor>,
    /// Whether the global scale divides the others, or multiplies them.
    pub global_divides: bool,
}

impl Parts {
    pub fn global_scale(&self) -> Result<Option<f32>> {
        self.global.as_ref().map(|global| Ok(read_scales(global, 0..1)?[0])).transpose()
    }
}

/// The values of `scales` at `range`. A whole byte is an exponent.
pub(crate) fn read_scales(scales: &Tensor, range: Range<u64>) -> Result<Vec<f32>> {
    let size = scales.spec.dtype.bitsize() as u64 / 8;
    let bytes = scales.read(range.start * size..range.end * size)?;
    Ok(match (scales.spec.float(), scales.spec.dtype) {
        (Some(float), _) => float.load(&bytes),
        (None, Dtype::F8_E4M3) => Number::E4m3.decode_all(&bytes),
        _ => bytes.iter().map(|byte| power_of_two(*byte)).collect(),
    })
}
