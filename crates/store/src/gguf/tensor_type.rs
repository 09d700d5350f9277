//! The types of a GGUF's tensors, with their sizes. A type is listed whether or not ckptforge decodes it.

use std::fmt;

use safetensors::Dtype;

/// A plain type, or one that stores a row as blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TensorType {
    /// As llama.cpp spells it, in capitals: `Q4_K`.
    pub name: &'static str,
    pub(super) id: u32,
    /// The values in a block, which is 1 for a plain type.
    pub block_values: usize,
    pub block_bytes: usize,
}

const fn row(name: &'static str, id: u32, block_values: usize, block_bytes: usize) -> TensorType {
    TensorType { name, id, block_values, block_bytes }
}

const PLAIN: [(Dtype, TensorType); 9] = [
    (Dtype::F32, TensorType::F32),
    (Dtype::F16, TensorType::F16),
    (Dtype::BF16, TensorType::BF16),
    (Dtype::F64, row("F64", 28, 1, 8)),
    (Dtype::I8, row("I8", 24, 1, 1)),
    (Dtype::I16, row("I16", 25, 1, 2)),
    (Dtype::I32, row("I32", 26, 1, 4)),
    (Dtype::I64, row("I64", 27, 1, 8)),
    (Dtype::F8_E4M3, TensorType::F8_E4M3),
];

const IN_BLOCKS: [TensorType; 27] = [
    row("Q4_0", 2, 32, 18),
    row("Q4_1", 3, 32, 20),
    row("Q5_0", 6, 32, 22),
    row("Q5_1", 7, 32, 24),
    row("Q8_0", 8, 32, 34),
    row("Q8_1", 9, 32, 36),
    row("Q2_K", 10, 256, 84),
    row("Q3_K", 11, 256, 110),
    row("Q4_K", 12, 256, 144),
    row("Q5_K", 13, 256, 176),
    row("Q6_K", 14, 256, 210),
    row("Q8_K", 15, 256, 292),
    row("IQ2_XXS", 16, 256, 66),
    row("IQ2_XS", 17, 256, 74),
    row("IQ3_XXS", 18, 256, 98),
    row("IQ1_S", 19, 256, 50),
    row("IQ4_NL", 20, 32, 18),
    row("IQ3_S", 21, 256, 110),
    row("IQ2_S", 22, 256, 82),
    row("IQ4_XS", 23, 256, 136),
    row("IQ1_M", 29, 256, 56),
    row("TQ1_0", 34, 256, 54),
    row("TQ2_0", 35, 256, 66),
    TensorType::MXFP4,
    TensorType::NVFP4,
    row("Q1_0", 41, 128, 18),
    row("Q2_0", 42, 64, 18),
];

impl TensorType {
    pub const F32: TensorType = row("F32", 0, 1, 4);
    pub const F16: TensorType = row("F16", 1, 1, 2);
    pub const BF16: TensorType = row("BF16", 30, 1, 2);
    pub const F8_E4M3: TensorType = row("F8_E4M3", 43, 1, 1);
    pub const MXFP4: TensorType = row("MXFP4", 39, 32, 17);
    pub const NVFP4: TensorType = row("NVFP4", 40, 64, 36);

    fn all() -> impl Iterator<Item = TensorType> {
        PLAIN.into_iter().map(|(_, kind)| kind).chain(IN_BLOCKS)
    }

    pub(super) fn of_id(id: u32) -> Option<TensorType> {
        TensorType::all().find(|kind| kind.id == id)
    }

    /// The type called `name`, in any letter case.
    pub fn named(name: &str) -> Option<TensorType> {
        TensorType::all().find(|kind| kind.name.eq_ignore_ascii_case(name))
    }

    /// The plain type that holds `dtype`, if GGUF has one.
    pub fn of_dtype(dtype: Dtype) -> Option<TensorType> {
        PLAIN.into_iter().find(|(own, _)| *own == dtype).map(|(_, kind)| kind)
    }

    /// The dtype of a plain type.
    pub fn dtype(self) -> Option<Dtype> {
        PLAIN.into_iter().find(|(_, kind)| *kind == self).map(|(dtype, _)| dtype)
    }

    /// The dtype and shape under which ckptforge holds a tensor of this type and `shape`. Blocks are held as U8, with
    /// a row's bytes as the last side. `None` if a row is no whole number of blocks.
    pub fn stored(self, shape: &[usize]) -> Option<(Dtype, Vec<usize>)> {
        if let Some(dtype) = self.dtype() {
            return Some((dtype, shape.into()));
        }
        let (width, rest) =
            shape.split_last().filter(|(width, _)| width.is_multiple_of(self.block_values))?;
        Some((Dtype::U8, [rest, &[width / self.block_values * self.block_bytes]].concat()))
    }

    /// The shape of the values that a tensor of the shape `stored` holds: the inverse of [`TensorType::stored`].
    pub fn shape_of(self, stored: &[usize]) -> Vec<usize> {
        let mut shape = stored.to_vec();
        if let Some(width) = shape.last_mut().filter(|_| self.dtype().is_none()) {
            *width = *width / self.block_bytes * self.block_values;
        }
        shape
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name)
    }
}
