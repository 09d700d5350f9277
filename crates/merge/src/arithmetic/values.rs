//! Reads tensors as F32, and rounds results to their type.

use std::ops::Range;
use std::sync::Arc;

use ckptforge_codec::decode::{Findings, cast};
use ckptforge_codec::{Float, Isa};
use ckptforge_engine::{Buffer, Error, Prepared, Result, Tensor};
use ckptforge_formats::decode::Output;

use crate::error::MergeError;

/// A tensor of an adapter, with its name for errors.
#[derive(Clone)]
pub(crate) struct Named {
    pub name: Arc<str>,
    pub tensor: Tensor,
}

impl Named {
    pub fn shape(&self) -> &[usize] {
        &self.tensor.spec.shape
    }
}

/// F32 values in a thread's scratch memory.
pub(super) struct Floats {
    buffer: Buffer,
    /// Whether NaN or infinity was among the values as they were read.
    pub had_not_finite: bool,
}

impl Floats {
    pub fn read(tensor: &Prepared, range: Range<u64>) -> Result<Floats> {
        let mut buffer = Buffer::new((range.end - range.start) as usize * size_of::<f32>());
        let findings =
            cast(Isa::current(), float_of(tensor), &tensor.read_values(range)?, Float::F32, &mut buffer);
        Ok(Floats { buffer, had_not_finite: findings.not_finite })
    }

    /// Reads from the adapter's tensor `name`, in which one NaN would spread over whole rows of the result.
    pub fn read_finite(tensor: &Prepared, name: &str, range: Range<u64>) -> Result<Floats> {
        let floats = Floats::read(tensor, range)?;
        if floats.had_not_finite {
            Err(Error::rejected(MergeError::NotFinite(name.into())))
        } else {
            Ok(floats)
        }
    }

    pub fn values(&self) -> &[f32] {
        bytemuck::cast_slice(&self.buffer)
    }

    pub fn values_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.buffer)
    }

    /// Rounds the values into `out`.
    pub fn store(&self, output: &Output, out: &mut [u8]) -> Result<()> {
        let stored = cast(Isa::current(), Float::F32, &self.buffer, output.float, out);
        output.check(findings(self.had_not_finite, stored))
    }
}

/// What a block shows, given whether its input held NaN or infinity. If it did not, an infinite sum is an overflow.
pub(super) fn findings(had_not_finite: bool, stored: Findings) -> Findings {
    Findings {
        not_finite: had_not_finite,
        overflow: stored.overflow || (stored.not_finite && !had_not_finite),
    }
}

pub(super) fn float_of(tensor: &Prepared) -> Float {
    tensor.spec().float().expect("only floats are fitted to each other")
}
