//! A weight plus a multiple of a tensor of its size.

use std::ops::Range;
use std::sync::Arc;

use ckptforge_engine::{Prepared, Result, Tensor, Transform};
use ckptforge_formats::decode::Output;

use super::values::{Floats, Named};

pub(crate) fn add_dense(weight: &Tensor, difference: &Named, scale: f32, output: &Output) -> Tensor {
    let transform = AddDense { name: difference.name.clone(), scale, output: output.clone() };
    output.tensor(transform, vec![weight.clone(), difference.tensor.clone()], &weight.spec.shape, 1)
}

struct AddDense {
    name: Arc<str>,
    scale: f32,
    output: Output,
}

impl Transform for AddDense {
    fn run(&self, inputs: &[Prepared], range: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let mut sums = Floats::read(&inputs[0], range.clone())?;
        let differences = Floats::read_finite(&inputs[1], &self.name, range)?;
        for (sum, difference) in sums.values_mut().iter_mut().zip(differences.values()) {
            *sum += self.scale * difference;
        }
        sums.store(&self.output, outputs[0])
    }
}
