//! What a format must provide to be quantised to.

use ckptforge_codec::{Float, NotFinite};
use ckptforge_engine::layout::Layout;
use ckptforge_engine::{Buffer, Error, Remarks, Result, Tensor};

use crate::error::QuantError;

pub trait Scheme {
    fn layout(&self) -> &'static Layout;

    /// For the summary.
    fn name(&self) -> &'static str;

    /// Why a weight of this shape, which has values, cannot be stored.
    fn objection(&self, shape: &[usize]) -> Option<&'static str>;

    /// The lazy tensors that store `weight`, in the order of the layout's parts.
    fn encode(&self, weight: Weight) -> Vec<Tensor>;
}

/// A weight to quantise.
#[derive(Clone)]
pub struct Weight {
    pub name: String,
    pub tensor: Tensor,
    pub float: Float,
    pub remarks: Remarks,
}

impl Weight {
    /// The bytes of the units in `range`, which have `unit` values each.
    pub fn read(&self, range: std::ops::Range<u64>, unit: u64) -> Result<Buffer> {
        let unit_bytes = unit * self.float.size() as u64;
        self.tensor.read(range.start * unit_bytes..range.end * unit_bytes)
    }

    pub fn refuse(&self, _: NotFinite) -> Error {
        Error::rejected(QuantError::NotFinite(self.name.clone()))
    }
}
