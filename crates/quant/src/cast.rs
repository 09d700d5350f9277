//! The cast stage.

use std::ops::Range;

use ckptforge_codec::decode::{Findings, cast};
use ckptforge_codec::ruin::RuinCheck;
use ckptforge_codec::{Float, Isa};
use ckptforge_engine::{
    Dtype, Error, HasInputs, Input, Patterns, PlanContext, Prepared, Result, Tensor, Transform, dtype_of,
    one_or_many,
};
use ckptforge_formats::decode::{Output, unscaled};
use ckptforge_formats::{Model, Stage, Weight, config};
use serde::{Deserialize, Serialize};

use crate::error::QuantError;
use crate::options::FloatName;

#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
#[group(skip)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Cast {
    /// The type to write
    #[arg(long, value_enum, required = true)]
    dtype: Option<FloatName>,

    /// Take only the tensors that match
    #[arg(long, value_name = "PAT")]
    #[serde(deserialize_with = "one_or_many")]
    include: Vec<String>,

    /// Leave alone the tensors that match
    #[arg(long, value_name = "PAT")]
    #[serde(deserialize_with = "one_or_many")]
    exclude: Vec<String>,
}

impl Cast {
    pub fn float(&self) -> Option<Float> {
        self.dtype.map(|dtype| dtype.float())
    }
}

impl HasInputs for Cast {
    fn inputs(&mut self) -> Vec<(&'static str, &mut Input)> {
        Vec::new()
    }
}

impl Stage for Cast {
    fn apply(&self, model: &mut Model, context: &mut PlanContext) -> Result<()> {
        let include = Patterns::new(&self.include)?;
        let exclude = Patterns::new(&self.exclude)?;
        let wanted = self.dtype.ok_or_else(|| Error::rejected(QuantError::NoDtype))?;
        model.require_plain_is_plain("cast")?;
        let float = wanted.float();
        let dtype = dtype_of(float);
        for (name, _) in model.weights.iter().filter(|(_, weight)| weight.plain().is_none()) {
            include.admits(&exclude, name)?;
            context.left_alone("quantised", name);
        }

        let mut values_in_dtype = 0u128;
        let mut other_values = 0u128;
        for (name, weight) in &mut model.weights {
            let Weight::Plain(tensor) = weight else { continue };
            let is_chosen = include.admits(&exclude, name)?;
            if tensor.spec.float().is_none() && tensor.spec.dtype != Dtype::F64 {
                context.left_alone("not BF16, F16, F32 or F64", name);
                continue;
            }
            if !is_chosen {
                context.left_alone("not chosen", name);
            } else if tensor.spec.dtype == dtype {
                context.left_alone(&format!("{dtype} already"), name);
            } else {
                let output =
                    Output { name: name.as_str().into(), float, diagnostics: context.diagnostics.clone() };
                *tensor = casting(tensor, output);
                context.changed(&format!("cast to {dtype}"), name);
            }
            if tensor.spec.dtype == dtype {
                values_in_dtype += u128::from(tensor.spec.values());
            } else {
                other_values += u128::from(tensor.spec.values());
            }
        }
        context.dead_patterns(&include, &exclude, &model.weights.keys().collect::<Vec<_>>());

        // A loader gives the whole model the config's dtype, so that must be what most of it has.
        if values_in_dtype > other_values {
            config::set_dtype(&mut model.config, dtype);
        }
        Ok(())
    }
}

/// A plain tensor in a type that can be computed in, or `None` if it holds no floats.
pub fn as_floats(name: &str, tensor: &Tensor) -> Option<Tensor> {
    let output = Output { name: name.into(), float: Float::F32, diagnostics: Default::default() };
    match tensor.spec.dtype {
        Dtype::F64 => Some(casting(tensor, output)),
        _ if tensor.spec.is_fp8() => unscaled(tensor, output).ok(),
        _ => tensor.spec.float().map(|_| tensor.clone()),
    }
}

fn casting(input: &Tensor, output: Output) -> Tensor {
    output.tensor(Casting(output.clone()), vec![input.clone()], &input.spec.shape, 1)
}

struct Casting(Output);

impl Transform for Casting {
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
