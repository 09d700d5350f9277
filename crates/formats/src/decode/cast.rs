//! Floats in another type, as lazy tensors.

use std::ops::Range;

use ckptforge_codec::decode::{Findings, cast};
use ckptforge_codec::ruin::{Encoded, RuinCheck};
use ckptforge_codec::{Float, Isa, Number, unscaled};
use ckptforge_engine::{Access, Dtype, Prepared, Result, Spec, Tensor, Transform, Units};

use super::output::Output;

impl Output {
    /// `input` is BF16, F16, F32 or F64.
    pub fn cast(&self, input: &Tensor) -> Tensor {
        self.tensor(Casting(self.clone()), vec![input.clone()], &input.spec.shape, 1)
    }

    /// Casts `input`, which has this output's type, to FP8 with no scale.
    pub fn cast_to_fp8(self, input: &Tensor, dtype: Dtype) -> Tensor {
        let spec = Spec::new(dtype, input.spec.shape.clone());
        let units = Units { count: spec.values(), cost: self.float.size() as u64 };
        let [tensor] = Tensor::computed(ToFp8 { input: self, dtype }, [input.clone()], units, [(spec, 1)]);
        tensor
    }
}

struct ToFp8 {
    input: Output,
    dtype: Dtype,
}

impl Transform for ToFp8 {
    fn access(&self) -> Access {
        Access::InOrder
    }

    fn run(&self, inputs: &[Prepared], values: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let number = if self.dtype == Dtype::F8_E5M2 { Number::E5m2 } else { Number::E4m3 };
        let float = self.input.float;
        let values = inputs[0].read_values(values)?;
        self.input
            .check_as(self.dtype, unscaled::cast(Isa::current(), float, &values, number, outputs[0]))?;
        let block = Encoded { float, values: &values, codes: outputs[0] };
        self.input.report(inputs[0].spec().values(), RuinCheck::unscaled(Isa::current(), number, block));
        Ok(())
    }
}

struct Casting(Output);

impl Transform for Casting {
    fn access(&self) -> Access {
        Access::InOrder
    }

    fn run(&self, inputs: &[Prepared], values: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let Casting(output) = self;
        let isa = Isa::current();
        let total = inputs[0].spec().values();
        let bytes = inputs[0].read_values(values)?;
        if let Some(from) = inputs[0].spec().float() {
            output.check(cast(isa, from, &bytes, output.float, outputs[0]))?;
            output.report(total, RuinCheck::cast(isa, from, &bytes, output.float, outputs[0]));
            return Ok(());
        }
        // F64 goes by way of F32, as it does in PyTorch.
        let wide = || bytes.as_chunks().0.iter().map(|raw| f64::from_le_bytes(*raw));
        let overflow = wide().any(|value| value.is_finite() && (value as f32).is_infinite());
        output.check(Findings { not_finite: false, overflow })?;
        let narrowed: Vec<u8> = wide().flat_map(|value| (value as f32).to_le_bytes()).collect();
        output.check(cast(isa, Float::F32, &narrowed, output.float, outputs[0]))?;
        output.report(total, RuinCheck::cast_f64(isa, &bytes, output.float, outputs[0]));
        Ok(())
    }
}
