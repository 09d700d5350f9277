//! Brings any source into the form that a hybrid starts from.

use ckptforge_engine::{PlanContext, Result};
use ckptforge_formats::{Model, Stage, stacks};
use ckptforge_quant::Dequantize;
use ckptforge_rename::{Rename, identify};
use serde::Deserialize;
use serde_json::{Value, json};

/// Makes the weights floats, the names Hugging Face's, and the experts tensors of their own. It is all lazy.
pub fn normalize(model: &mut Model, context: &mut PlanContext) -> Result<()> {
    model.require_understood("read the experts of")?;
    if model.quantized().next().is_some() || !model.unscaled().is_empty() {
        run(&Dequantize::to_bf16(), model, context)?;
    }
    arrange(model, context)
}

/// `model` with the names that [`normalize`] would give it, but still quantised. Where its formats do not allow
/// that, it keeps its own names.
pub fn arranged(model: &Model) -> Model {
    let mut arranged = model.clone();
    arrange(&mut arranged, &mut PlanContext::default()).map_or_else(|_| model.clone(), |()| arranged)
}

/// Gives the weights the names that a hybrid's loaders expect.
fn arrange(model: &mut Model, context: &mut PlanContext) -> Result<()> {
    let is_native = |name: &String| {
        name.starts_with("layers.") || name.contains(".ffn.") || name.contains(".mlp.experts.0.w1.")
    };
    if model.weights.keys().any(is_native)
        && let Some(family) = identify(model).filter(|family| family.map != "experts")
    {
        rename(json!({"map": family.map, "to": "hf"}), model, context)?;
    }
    let is_arranged_otherwise = model.plain().any(|(name, tensor)| {
        name.contains(".block_sparse_moe.")
            || stacks::stack(name, &tensor.spec.shape, &model.config).is_some()
    });
    if is_arranged_otherwise {
        rename(json!({"map": "experts", "to": "per-expert", "unmapped": "keep"}), model, context)?;
    }
    Ok(())
}

fn rename(options: Value, model: &mut Model, context: &mut PlanContext) -> Result<()> {
    run(&Rename::deserialize(options).expect("valid options"), model, context)
}

/// Runs a stage, and keeps what it changed out of the summary.
fn run(stage: &dyn Stage, model: &mut Model, context: &mut PlanContext) -> Result<()> {
    model.run(stage, context)?;
    context.take_tallies();
    Ok(())
}
