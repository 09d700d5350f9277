//! What a tensor is, apart from its bytes.

use ckptforge_codec::Float;
use ckptforge_store::Dtype;

/// A tensor's type and shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Spec {
    pub fn new(dtype: Dtype, shape: impl Into<Vec<usize>>) -> Spec {
        Spec { dtype, shape: shape.into() }
    }

    pub fn values(&self) -> u64 {
        self.shape.iter().fold(1, |values, size| values.saturating_mul(*size as u64))
    }

    pub fn bytes(&self) -> u64 {
        self.values().saturating_mul(self.dtype.bitsize() as u64) / 8
    }

    pub fn is_fp8(&self) -> bool {
        [Dtype::F8_E4M3, Dtype::F8_E5M2, Dtype::F8_E4M3FNUZ, Dtype::F8_E5M2FNUZ].contains(&self.dtype)
    }

    /// The dtype as a [`Float`], if it is BF16, F16 or F32.
    pub fn float(&self) -> Option<Float> {
        Float::ALL.into_iter().find(|float| dtype_of(*float) == self.dtype)
    }
}

impl std::fmt::Display for Spec {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} {:?}", self.dtype, self.shape)
    }
}

pub fn dtype_of(float: Float) -> Dtype {
    match float {
        Float::Bf16 => Dtype::BF16,
        Float::F16 => Dtype::F16,
        Float::F32 => Dtype::F32,
    }
}
