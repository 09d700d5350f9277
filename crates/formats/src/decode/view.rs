//! What lies between the values that codes hold and the weight itself.

use ckptforge_codec::{Float, Isa, decode, hadamard};
use ckptforge_engine::{Dtype, Spec, Tensor, rearrange};

use super::coded::read_scales;
use super::output::Output;
use crate::repack;

/// Each is its own inverse, and keeps the sum of squares.
#[derive(Clone, Copy, PartialEq)]
pub enum View {
    Plain,
    /// Each matrix is transposed.
    Transposed,
    /// Each run of so many values is multiplied by a Hadamard matrix.
    Rotated(usize),
}

impl View {
    /// Turns floats from one side of the view into those of the other. Rotated ones are F32.
    pub fn apply(self, values: &Tensor) -> Tensor {
        match self {
            View::Plain => values.clone(),
            View::Transposed => rearrange::each_matrix(values, rearrange::transpose),
            View::Rotated(size) => {
                let float = values.spec.float().expect("only floats are rotated");
                let units = [float.size(), 4].map(|bytes| (size * bytes) as u64);
                rearrange::by_units(
                    values,
                    Spec::new(Dtype::F32, values.spec.shape.clone()),
                    units,
                    move |from, to| hadamard::rotate(Isa::current(), size, float, from, to),
                )
            }
        }
    }
}

/// F32 `values` times one of `factors` for each column.
pub(super) fn times_columns(values: Tensor, factors: &Tensor, output: Output) -> Tensor {
    let width = factors.spec.values();
    let spec = Spec::new(Dtype::F32, values.spec.shape.clone());
    repack::computed(spec, width as usize, vec![values, factors.clone()], move |inputs, range, out| {
        let factors = read_scales(&inputs[1], 0..width)?;
        output.check(decode::scale_columns(
            Isa::current(),
            &inputs[0].read_values(range)?,
            &factors,
            Float::F32,
            out,
        ))
    })
}
