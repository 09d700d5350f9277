//! The cast stage.

use std::collections::BTreeSet;

use ckptforge_codec::compare::Precision;
use ckptforge_codec::{Float, Number};
use ckptforge_engine::{
    Dtype, Error, HasInputs, Input, Patterns, PlanContext, Result, Spec, Tensor, one_or_many,
};
use ckptforge_formats::decode::{Output, unscaled};
use ckptforge_formats::{Model, Stage, Weight, config};
use serde::{Deserialize, Serialize};

use crate::defaults::OTHER_COMPONENT;
use crate::error::QuantError;
use crate::options::CastType;

#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
#[group(skip)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Cast {
    /// The type to write
    #[arg(long, value_enum, required = true)]
    dtype: Option<CastType>,

    /// Take only the tensors that match
    #[arg(long, value_name = "PAT")]
    #[serde(deserialize_with = "one_or_many")]
    pub include: Vec<String>,

    /// Leave alone the tensors that match
    #[arg(long, value_name = "PAT")]
    #[serde(deserialize_with = "one_or_many")]
    pub exclude: Vec<String>,
}

impl Cast {
    /// The type to write, unless that is FP8.
    pub fn float(&self) -> Option<Float> {
        Spec::new(self.dtype?.dtype(), []).float()
    }

    pub fn precision(&self) -> Option<Precision> {
        precision_of(self.dtype?.dtype())
    }
}

/// What a cast to `dtype` may cost.
pub fn precision_of(dtype: Dtype) -> Option<Precision> {
    match dtype {
        Dtype::F8_E4M3 | Dtype::F8_E4M3FNUZ => Some(Precision::of_fp8(Number::E4m3)),
        Dtype::F8_E5M2 => Some(Precision::of_fp8(Number::E5m2)),
        _ => Spec::new(dtype, []).float().map(Precision::of_float),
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
        let dtype = wanted.dtype();
        let is_to_fp8 = Spec::new(dtype, []).is_fp8();
        // Under a config block, FP8 without a scale has lost it.
        let unscaled: BTreeSet<String> =
            model.unscaled().into_iter().filter(|_| !model.has_block()).cloned().collect();
        for (name, _) in model.weights.iter().filter(|(_, weight)| weight.plain().is_none()) {
            include.admits(&exclude, name)?;
            context.left_alone("quantised", name);
        }

        let others: BTreeSet<String> =
            model.weights.keys().filter(|name| model.is_in_other_component(name)).cloned().collect();

        let mut values_in_dtype = 0u128;
        let mut other_values = 0u128;
        for (name, weight) in &mut model.weights {
            let Weight::Plain(tensor) = weight else { continue };
            if others.contains(name) {
                context.left_alone(OTHER_COMPONENT, name);
                continue;
            }
            let is_chosen = include.admits(&exclude, name)?;
            if tensor.spec.float().is_none() && tensor.spec.dtype != Dtype::F64 && !unscaled.contains(name) {
                context.left_alone("not BF16, F16, F32 or F64", name);
                continue;
            }
            if !is_chosen {
                context.left_alone("not chosen", name);
            } else if tensor.spec.dtype == dtype {
                context.left_alone(&format!("{dtype} already"), name);
            } else if is_to_fp8 && tensor.spec.shape.len() < 2 && include.is_empty() {
                context.left_alone("no weight matrix", name);
            } else {
                let output = |float| Output {
                    name: name.as_str().into(),
                    float,
                    diagnostics: context.diagnostics.clone(),
                };
                *tensor = match Spec::new(dtype, []).float() {
                    Some(float) => in_float(tensor, output(float)),
                    None => {
                        let output = output(tensor.spec.float().unwrap_or(Float::F32));
                        output.clone().cast_to_fp8(&in_float(tensor, output), dtype)
                    }
                };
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
        if values_in_dtype > other_values && !is_to_fp8 {
            config::set_dtype(&mut model.config, dtype);
        }
        Ok(())
    }
}

/// A plain tensor in a type that can be computed in, or `None` if it holds no floats.
pub fn as_floats(name: &str, tensor: &Tensor) -> Option<Tensor> {
    let output = Output { name: name.into(), float: Float::F32, diagnostics: Default::default() };
    match tensor.spec.dtype {
        Dtype::F64 => Some(output.cast(tensor)),
        _ if tensor.spec.is_fp8() => unscaled(tensor, output).ok(),
        _ => tensor.spec.float().map(|_| tensor.clone()),
    }
}

/// A tensor of floats or of unscaled FP8, in the type of `output`.
fn in_float(tensor: &Tensor, output: Output) -> Tensor {
    match unscaled(tensor, output.clone()) {
        Ok(values) => values,
        Err(_) if tensor.spec.float() == Some(output.float) => tensor.clone(),
        Err(_) => output.cast(tensor),
    }
}
