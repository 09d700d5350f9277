//! The float tensor that decoding or casting makes.

use std::sync::Arc;

use ckptforge_codec::Float;
use ckptforge_codec::ruin::RuinCheck;

use ckptforge_codec::decode::Findings;
use ckptforge_engine::{Dtype, Error, Result, RunDiagnostics, Spec, Tensor, Transform, Units, dtype_of};

use crate::error::FormatError;

/// The name and dtype of a tensor of floats that is being made, and where its warnings go.
#[derive(Clone)]
pub struct Output {
    pub name: Arc<str>,
    pub float: Float,
    pub diagnostics: RunDiagnostics,
}

impl Output {
    /// Warns of values that were not finite, and fails if a finite one has become infinite.
    pub fn check(&self, findings: Findings) -> Result<()> {
        self.check_as(dtype_of(self.float), findings)
    }

    pub(super) fn check_as(&self, dtype: Dtype, findings: Findings) -> Result<()> {
        if findings.not_finite {
            self.diagnostics.add("NaN or infinity in the source is still there in", &self.name);
        }
        if findings.overflow {
            Err(Error::rejected(FormatError::Overflow { name: self.name.to_string(), dtype }))
        } else {
            Ok(())
        }
    }

    /// Records what one block shows of harm to the tensor, which has so many `values` in all.
    pub fn report(&self, values: u64, check: RuinCheck) {
        self.diagnostics.add_ruin_check(&self.name, "narrowing the dtype", values, check);
    }

    /// A tensor of this type that `transform` makes from `inputs`, `unit` values at a time.
    pub fn tensor(
        &self,
        transform: impl Transform + 'static,
        inputs: Vec<Tensor>,
        shape: &[usize],
        unit: usize,
    ) -> Tensor {
        let spec = Spec::new(dtype_of(self.float), shape);
        let unit_bytes = (unit * self.float.size()) as u64;
        let [tensor] = Tensor::computed(
            transform,
            inputs,
            Units { count: spec.values() / unit as u64, cost: unit_bytes },
            [(spec, unit_bytes)],
        );
        tensor
    }
}
