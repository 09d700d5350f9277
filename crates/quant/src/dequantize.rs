//! The dequantize stage.

use std::collections::BTreeMap;

use ckptforge_codec::Float;
use ckptforge_engine::{HasInputs, Input, Patterns, PlanContext, Result, Spec, dtype_of, names, one_or_many};
use ckptforge_formats::conventions::quanto;
use ckptforge_formats::decode::{self, Decoder, Output};
use ckptforge_formats::{Model, Quantized, Stage, Weight, config, shapes};
use serde::{Deserialize, Serialize};

use crate::defaults::OTHER_COMPONENT;
use crate::error::QuantError;
use crate::options::FloatName;

pub(crate) const SCALES_REMOVED: &str = "activation scales removed";

#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
#[group(skip)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Dequantize {
    /// The type to write [default: the config's, else bf16]
    #[arg(long, value_enum)]
    dtype: Option<FloatName>,

    /// Take only the weights that match
    #[arg(long, value_name = "PAT")]
    #[serde(deserialize_with = "one_or_many")]
    include: Vec<String>,

    /// Leave quantised the weights that match
    #[arg(long, value_name = "PAT")]
    #[serde(deserialize_with = "one_or_many")]
    exclude: Vec<String>,

    /// Take FP8 tensors that have no scale at their face value
    #[arg(long)]
    allow_unscaled: bool,

    /// For another tool's qint4 or qint2: a model of the same architecture, or a JSON file of shapes
    #[arg(long, value_name = "CHECKPOINT|FILE")]
    shapes: Option<Input>,
}

impl Dequantize {
    /// Decodes every quantised weight to BF16.
    pub fn to_bf16() -> Dequantize {
        Dequantize { dtype: Some(FloatName::Bf16), ..Dequantize::default() }
    }

    /// Decodes every quantised weight to F32, which loses nothing more.
    pub fn to_f32() -> Dequantize {
        Dequantize { dtype: Some(FloatName::F32), ..Dequantize::default() }
    }

    /// The type that the user has asked for.
    pub fn float(&self) -> Option<Float> {
        self.dtype.map(FloatName::float)
    }

    /// Whether it has patterns, and so may leave some weights quantised.
    pub fn has_patterns(&self) -> bool {
        !self.include.is_empty() || !self.exclude.is_empty()
    }

    /// Takes only the weights that match one of `include`.
    pub fn only(self, include: Vec<String>) -> Dequantize {
        Dequantize { include, ..self }
    }
}

impl HasInputs for Dequantize {
    fn inputs(&mut self) -> Vec<(&'static str, &mut Input)> {
        Input::given([("shapes", &mut self.shapes)])
    }
}

impl Stage for Dequantize {
    fn apply(&self, model: &mut Model, context: &mut PlanContext) -> Result<()> {
        let include = Patterns::new(&self.include)?;
        let exclude = Patterns::new(&self.exclude)?;
        model.require_understood("dequantise")?;
        let stated = || Spec::new(config::stated_dtype(&model.config)?, []).float();
        let float = self.float().or_else(stated).unwrap_or(Float::Bf16);
        let shapes = self.shapes.as_ref().map(|input| shapes::read(input, context)).transpose()?;
        let decoder = Decoder::new(model, shapes.unwrap_or_default(), context.diagnostics.clone());

        let mut candidates = Vec::new();
        let mut choose = |names: Vec<&String>, context: &mut PlanContext| -> Result<Vec<String>> {
            let mut chosen = Vec::new();
            for name in names {
                if model.is_in_other_component(name) {
                    context.left_alone(OTHER_COMPONENT, name);
                    continue;
                }
                candidates.push(name.clone());
                if include.admits(&exclude, name)? {
                    chosen.push(name.clone());
                } else {
                    context.left_alone("not chosen", name);
                }
            }
            Ok(chosen)
        };
        let quantized = choose(model.quantized().map(|(name, _)| name).collect(), context)?;
        let bare_codes = choose(model.bare_codes(), context)?;
        let unscaled = choose(model.unscaled(), context)?;
        context.dead_patterns(&include, &exclude, &candidates);
        if !bare_codes.is_empty() {
            context.problem(QuantError::Strays(names::fold(bare_codes)));
        } else if !unscaled.is_empty() && model.has_block() {
            context.problem(QuantError::LostScales(names::fold(&unscaled)));
        } else if !unscaled.is_empty() && !self.allow_unscaled {
            context.problem(QuantError::Unscaled(names::fold(&unscaled)));
        } else if quantized.is_empty() && unscaled.is_empty() && !model.is_decoded {
            context.mismatch(Some("there is no quantised weight to dequantise".into()));
        }

        let mut decoded = Vec::new();
        let mut unfit: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for name in quantized.into_iter().chain(unscaled) {
            let (format, values) = match &model.weights[&name] {
                Weight::Quantized(weight) => {
                    (weight.layout.name, decoder.decode(&name, weight, float).map(|decoded| decoded.values))
                }
                weight => {
                    let output = Output {
                        name: name.as_str().into(),
                        float,
                        diagnostics: context.diagnostics.clone(),
                    };
                    ("unscaled FP8", decode::unscaled(weight.tensors()[0], output))
                }
            };
            match values {
                Ok(tensor) => {
                    context.changed(&format!("from {format} to {}", dtype_of(float)), &name);
                    // Every quanto weight has such scales, and they are 1 unless it was calibrated.
                    let has_scales = |weight: &Quantized| {
                        weight.is_calibrated() && weight.layout.convention != quanto::NAME
                    };
                    if model.weights[&name].quantized().is_some_and(has_scales) {
                        context.changed(SCALES_REMOVED, names::module_of(&name));
                    }
                    decoded.push((name, Weight::Plain(tensor)));
                }
                Err(why) => unfit.entry(why.to_string()).or_default().push(name),
            }
        }
        for (why, modules) in unfit {
            context.problem(QuantError::Unfit { verb: "dequantise", modules: names::fold(modules), why });
        }
        model.replace(decoded);
        Ok(())
    }
}
