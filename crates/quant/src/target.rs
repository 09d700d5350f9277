//! The float tensor that decoding or casting makes.

use ckptforge_codec::Float;
use ckptforge_codec::decode::Findings;
use ckptforge_engine::{Error, Result, RunDiagnostics, Spec, Tensor, Transform, Units, dtype_of};

use crate::error::QuantError;

/// Where decoded values go, and who hears of trouble.
#[derive(Clone)]
pub(crate) struct Target {
    pub name: String,
    pub float: Float,
    pub diagnostics: RunDiagnostics,
}

impl Target {
    pub fn check(&self, findings: Findings) -> Result<()> {
        if findings.not_finite {
            self.diagnostics.add("NaN or infinity in the source is still there in", &self.name);
        }
        if findings.overflow {
            Err(Error::rejected(QuantError::Overflow {
                name: self.name.clone(),
                dtype: dtype_of(self.float),
            }))
        } else {
            Ok(())
        }
    }

    /// A tensor of this type that `transform` makes `unit` values at a time.
    pub fn tensor(&self, transform: impl Transform + 'static, shape: &[usize], unit: usize) -> Tensor {
        let (spec, unit_bytes) = (Spec::new(dtype_of(self.float), shape), (unit * self.float.size()) as u64);
        let [tensor] = Tensor::computed(
            transform,
            Units { count: spec.values() / unit as u64, cost: unit_bytes },
            [(spec, unit_bytes)],
        );
        tensor
    }
}
