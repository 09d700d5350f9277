//! A tensor that every rank has a copy of. The copies are compared as they are read.

use std::ops::Range;

use ckptforge_engine::{Error, Prepared, Result, Tensor, Transform, Units};

use super::error::RankError;

struct Copies {
    name: String,
}

/// The tensor `name`, from its copy in each rank.
pub(super) fn agreed(name: &str, mut copies: Vec<Tensor>) -> Result<Tensor> {
    let spec = copies[0].spec.clone();
    if let Some(rank) = copies.iter().position(|copy| copy.spec != spec) {
        return Err(Error::rejected(RankError::CopiesDiffer { name: name.into(), rank }));
    }
    if copies.len() == 1 {
        return Ok(copies.remove(0));
    }
    let units = Units { count: spec.bytes(), cost: 1 };
    let [tensor] = Tensor::computed(Copies { name: name.into() }, copies, units, [(spec, 1)]);
    Ok(tensor)
}

impl Transform for Copies {
    fn run(&self, inputs: &[Prepared], bytes: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        inputs[0].read_into(bytes.start, outputs[0])?;
        for (rank, copy) in inputs.iter().enumerate().skip(1) {
            if *copy.read(bytes.clone())? != *outputs[0] {
                return Err(Error::rejected(RankError::CopiesDiffer { name: self.name.clone(), rank }));
            }
        }
        Ok(())
    }
}
