//! The dequantize stage.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::layout::{self, BLOCK_KEY, COMFY_KEY, COMFY_MARKER, Family};
use ckptforge_engine::quanto_map::NONE;
use ckptforge_engine::{
    Checkpoint, Input, Patterns, PlanContext, Result, Stage, dtype_of, names, one_or_many, shapes, tier,
};
use serde::{Deserialize, Serialize};

use crate::cast::stated_dtype;
use crate::decode::{self, Decoder};
use crate::error::QuantError;
use crate::options::FloatName;
use crate::target::Target;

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

impl Stage for Dequantize {
    fn inputs(&mut self) -> Vec<(&'static str, &mut Input)> {
        Input::given([("shapes", &mut self.shapes)])
    }

    fn apply(&self, checkpoint: &mut Checkpoint, context: &mut PlanContext) -> Result<()> {
        let (include, exclude) = (Patterns::new(&self.include)?, Patterns::new(&self.exclude)?);
        let (float, _) =
            self.dtype.or_else(|| stated_dtype(&checkpoint.config)).unwrap_or(FloatName::Bf16).resolve();
        let shapes =
            self.shapes.as_ref().map(|input| shapes::read(input, context)).transpose()?.unwrap_or_default();
        let weights = layout::recognise(&checkpoint.tensors);
        let decoder = Decoder::new(checkpoint, &weights, shapes, context.diagnostics.clone());

        // Each name with what it was, the tensors that go, and the one that comes.
        let (mut outcomes, mut seen) = (Vec::new(), Vec::new());
        let mut is_chosen = |name: &String, context: &mut PlanContext| {
            seen.push(name.clone());
            include.admits(&exclude, name).inspect(|is_chosen| {
                if !is_chosen {
                    context.left_alone("not chosen", name)
                }
            })
        };
        for weight in &weights {
            if is_chosen(&weight.name, context)? {
                let decoded = decoder.decode(weight, float).map(|decoded| decoded.values);
                outcomes.push((
                    weight.name.clone(),
                    weight.layout.name,
                    weight.tensor_names().collect(),
                    decoded,
                ));
            }
        }
        let (mut strays, mut unscaled) = (Vec::new(), Vec::new());
        for name in layout::strays(&checkpoint.tensors, &weights) {
            strays.extend(is_chosen(name, context)?.then_some(name));
        }
        for name in layout::unscaled(&checkpoint.tensors, &weights) {
            match is_chosen(name, context)? {
                true if self.allow_unscaled => {
                    let target =
                        Target { name: name.clone(), float, diagnostics: context.diagnostics.clone() };
                    outcomes.push((
                        name.clone(),
                        "unscaled FP8",
                        Vec::new(),
                        decode::unscaled(&checkpoint.tensors[name], target),
                    ));
                }
                true => unscaled.push(name),
                false => {}
            }
        }
        context.dead_patterns(&include, &exclude, &seen);
        if !strays.is_empty() {
            context.problem(QuantError::Strays(names::fold(strays)));
        } else if !unscaled.is_empty() {
            context.problem(QuantError::Unscaled(names::fold(unscaled)));
        } else if outcomes.is_empty() {
            context.mismatch(Some("there is no quantised weight to dequantise".into()));
        }

        let tier = tier::modules_of(checkpoint);
        let (mut done, mut unfit) = (BTreeSet::new(), BTreeMap::<String, Vec<String>>::new());
        for (name, was, parts, decoded) in outcomes {
            match decoded {
                Ok(tensor) => {
                    parts.iter().for_each(|part: &String| drop(checkpoint.tensors.remove(part)));
                    context.changed(&format!("from {was} to {}", dtype_of(float)), &name);
                    done.insert(names::module_of(&name).to_owned());
                    checkpoint.tensors.insert(name, tensor);
                }
                Err(why) => unfit.entry(why).or_default().push(name),
            }
        }
        for (why, modules) in unfit {
            context.problem(QuantError::Unfit { verb: "dequantise", modules: names::fold(modules), why });
        }
        if !done.is_empty() {
            forget(checkpoint, &done, tier);
        }
        Ok(())
    }
}

/// Removes what described the modules in `done`, and what describes a layout that is now gone.
fn forget(checkpoint: &mut Checkpoint, done: &BTreeSet<String>, tier: Option<BTreeSet<String>>) {
    checkpoint.is_requantised = true;
    let left = layout::recognise(&checkpoint.tensors);
    let has = |family: Family| left.iter().any(|weight| weight.layout.family == family);
    if left.is_empty() {
        checkpoint.config.values.retain(|key, _| ![BLOCK_KEY, "expert_dtype"].contains(&key.as_str()));
    }
    if let Some(tier) = tier {
        checkpoint.side_files.remove(tier::FILE);
        checkpoint.tier = Some(&tier - done).filter(|tier| !tier.is_empty() && !left.is_empty());
    }
    checkpoint.quanto_map.retain(|module, _| !done.contains(module));
    if !has(Family::Quanto) {
        let bare =
            std::mem::take(&mut checkpoint.quanto_map).into_iter().filter(|(_, entry)| entry.weights == NONE);
        for scalar in bare.flat_map(|(module, _)| {
            ["input_scale", "output_scale"].map(|scalar| format!("{module}.{scalar}"))
        }) {
            checkpoint.tensors.remove(&scalar);
        }
        checkpoint.metadata.retain(|key, value| key != "quantization_format" || value != "quanto");
    }
    if !has(Family::Comfy) {
        checkpoint.tensors.retain(|name, tensor| !(name.ends_with(COMFY_MARKER) && tensor.spec.is_fp8()));
    }
    if let Some(mut listed) = checkpoint
        .metadata
        .remove(COMFY_KEY)
        .and_then(|text| text.parse::<serde_json::Value>().ok())
        .filter(|_| !left.is_empty())
    {
        listed
            .get_mut("layers")
            .and_then(|layers| layers.as_object_mut())
            .into_iter()
            .for_each(|layers| layers.retain(|module, _| !done.contains(module)));
        checkpoint.metadata.insert(COMFY_KEY.into(), listed.to_string());
    }
}
