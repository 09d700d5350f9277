//! The cast stage.

use std::ops::Range;

use ckptforge_codec::decode::{Findings, cast};
use ckptforge_codec::{Float, Isa};
use ckptforge_engine::{
    Checkpoint, Config, Dtype, Error, Input, Patterns, PlanContext, Result, Stage, Tensor, Transform,
    dtype_of, layout, one_or_many,
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::decode::unscaled;
use crate::error::QuantError;
use crate::options::FloatName;
use crate::target::Target;

/// The key of transformers 5, and that of earlier versions.
const DTYPE_KEYS: [&str; 2] = ["dtype", "torch_dtype"];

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
        self.dtype.map(|dtype| dtype.resolve().0)
    }
}

impl Stage for Cast {
    fn inputs(&mut self) -> Vec<(&'static str, &mut Input)> {
        Vec::new()
    }

    fn apply(&self, checkpoint: &mut Checkpoint, context: &mut PlanContext) -> Result<()> {
        let (include, exclude) = (Patterns::new(&self.include)?, Patterns::new(&self.exclude)?);
        let (float, config_name) = self.dtype.ok_or_else(|| Error::rejected(QuantError::NoDtype))?.resolve();
        let (weights, dtype) = (layout::recognise(&checkpoint.tensors), dtype_of(float));
        for weight in &weights {
            include.admits(&exclude, &weight.name)?;
            context.left_alone("quantised", &weight.name);
        }
        let (mut changed, mut lead) = (Vec::new(), 0i128);
        for (name, tensor) in layout::plain(&checkpoint.tensors, &weights) {
            let is_float = tensor.spec.float().is_some() || tensor.spec.dtype == Dtype::F64;
            let is_chosen = include.admits(&exclude, name)?;
            if is_float {
                lead += i128::from(tensor.spec.values())
                    * if is_chosen || tensor.spec.dtype == dtype { 1 } else { -1 };
            }
            match (is_float, is_chosen) {
                (false, _) => context.left_alone("not BF16, F16, F32 or F64", name),
                (_, false) => context.left_alone("not chosen", name),
                _ if tensor.spec.dtype == dtype => context.left_alone(&format!("{dtype} already"), name),
                _ => {
                    let target =
                        Target { name: name.clone(), float, diagnostics: context.diagnostics.clone() };
                    changed.push((
                        name.clone(),
                        target.clone().tensor(
                            Casting { input: tensor.clone(), target },
                            &tensor.spec.shape,
                            1,
                        ),
                    ));
                    context.changed(&format!("cast to {dtype}"), name);
                }
            }
        }
        context.dead_patterns(&include, &exclude, &checkpoint.tensors.keys().collect::<Vec<_>>());
        checkpoint.tensors.extend(changed);
        // A loader gives the whole model the config's dtype, so that must be what most of it has.
        if lead > 0
            && !set_dtype(&mut checkpoint.config.values, config_name)
            && checkpoint.config.get("model_type").is_some()
        {
            checkpoint.config.values.insert(DTYPE_KEYS[0].into(), config_name.into());
        }
        Ok(())
    }
}

pub(crate) fn stated_dtype(config: &Config) -> Option<FloatName> {
    let nested = |key: &str| config.get("text_config")?.get(key);
    DTYPE_KEYS.iter().find_map(|key| FloatName::deserialize(config.get(key).or_else(|| nested(key))?).ok())
}

/// In a config and in those of its parts. Returns whether it had one of its own.
fn set_dtype(config: &mut Map<String, Value>, name: &str) -> bool {
    for (key, value) in config.iter_mut() {
        match value {
            Value::Object(part) if key.ends_with("_config") && key != layout::BLOCK_KEY => {
                set_dtype(part, name);
            }
            _ if DTYPE_KEYS.contains(&key.as_str()) => *value = name.into(),
            _ => {}
        }
    }
    DTYPE_KEYS.iter().any(|key| config.contains_key(*key))
}

/// A plain tensor in a type that can be computed in; `None` if it holds no floats.
pub fn as_floats(name: &str, tensor: &Tensor) -> Option<Tensor> {
    let target = Target { name: name.into(), float: Float::F32, diagnostics: Default::default() };
    match tensor.spec.dtype {
        Dtype::F64 => {
            Some(target.clone().tensor(Casting { input: tensor.clone(), target }, &tensor.spec.shape, 1))
        }
        _ if tensor.spec.is_fp8() => unscaled(tensor, target).ok(),
        _ => tensor.spec.float().map(|_| tensor.clone()),
    }
}

struct Casting {
    input: Tensor,
    target: Target,
}

impl Transform for Casting {
    fn inputs(&self) -> Vec<&Tensor> {
        vec![&self.input]
    }

    fn run(&self, values: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let size = self.input.spec.dtype.bitsize() as u64 / 8;
        let bytes = self.input.read(values.start * size..values.end * size)?;
        if let Some(from) = self.input.spec.float() {
            return self.target.check(cast(Isa::current(), from, &bytes, self.target.float, outputs[0]));
        }
        // F64 goes by way of F32, as it does in PyTorch.
        let wide = || bytes.as_chunks().0.iter().map(|raw| f64::from_le_bytes(*raw));
        self.target.check(Findings {
            not_finite: false,
            overflow: wide().any(|value| value.is_finite() && (value as f32).is_infinite()),
        })?;
        let narrowed: Vec<u8> = wide().flat_map(|value| (value as f32).to_le_bytes()).collect();
        self.target.check(cast(Isa::current(), Float::F32, &narrowed, self.target.float, outputs[0]))
    }
}
