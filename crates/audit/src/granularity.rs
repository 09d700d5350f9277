//! Whether the scales of a weight have the shape that a loader allocates for them.

use crate::weight::Weight;

/// Which values share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Granularity {
    Tensor,
    Channel,
    /// This many neighbours in a row.
    Group(usize),
    Block {
        rows: usize,
        columns: usize,
    },
}

impl Granularity {
    pub fn fits(self, weight: &Weight) -> bool {
        self.fits_columns(weight, weight.columns()) || self.fits_transposed(weight)
    }

    /// ModelOpt keeps a stack that is [expert, in, out] so, and its scales then run down the columns.
    fn fits_transposed(self, weight: &Weight) -> bool {
        let (&[experts, pairs, rows], true) =
            (weight.codes.shape, weight.scales_name.ends_with("_weight_scale"))
        else {
            return false;
        };
        match self {
            // Its quantiser takes the first axis for the channels, which in a stack are the experts.
            Granularity::Channel => {
                weight.scales.shape == [experts, rows] || weight.scales.shape == [experts]
            }
            Granularity::Group(size) => {
                size >= 2 && weight.scales.shape == [experts, pairs / (size / 2), rows]
            }
            _ => false,
        }
    }

    /// As [`Granularity::fits`], for a weight whose row length only the config tells.
    pub fn fits_columns(self, weight: &Weight, columns: usize) -> bool {
        let [stack @ .., rows, _] = weight.codes.shape else { return false };
        let scales = weight.scales;
        // ModelOpt stores block scales as [rows, 1, columns, 1], and channel scales as [rows].
        let has_grid = |grid: [usize; 2]| {
            let expected = stack.iter().chain(&grid).filter(|side| **side != 1);
            scales.shape.iter().filter(|side| **side != 1).eq(expected)
        };
        match self {
            Granularity::Tensor => scales.values() == 1 || has_grid([1, 1]),
            Granularity::Channel => {
                has_grid([*rows, 1]) && scales.shape.first() == weight.codes.shape.first()
            }
            Granularity::Group(size) => blocks(columns, size).is_some_and(|groups| has_grid([*rows, groups])),
            Granularity::Block { rows: height, columns: width } => {
                let (Some(down), Some(across)) = (blocks(*rows, height), blocks(columns, width)) else {
                    return false;
                };
                let is_plain_grid = scales.shape.len() == weight.codes.shape.len();
                has_grid([down, across]) && (!is_plain_grid || scales.shape.ends_with(&[down, across]))
            }
        }
    }
}

/// How many blocks of `size` cover `length` values.
///
/// A size of 129 gives 256 values as many blocks as 128 does, so the count alone would accept it. Kernels
/// cut a last block short only if the size is a power of two, so any other size must divide the length.
fn blocks(length: usize, size: usize) -> Option<usize> {
    let is_usable = size.is_power_of_two() || length <= size || length.is_multiple_of(size);
    (size > 0 && is_usable).then(|| length.div_ceil(size))
}
