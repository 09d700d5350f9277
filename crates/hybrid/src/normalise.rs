//! Any source, in the form that a hybrid starts from.

use ckptforge_engine::{Checkpoint, PlanContext, Result, Stage, layout, roles};
use ckptforge_quant::Dequantize;
use ckptforge_rename::{Rename, identify};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// Makes the weights floats, the names Hugging Face's, and the experts tensors of their own. It is all lazy.
pub fn normalise(checkpoint: &mut Checkpoint, context: &mut PlanContext) -> Result<()> {
    let weights = layout::recognise(&checkpoint.tensors);
    if !weights.is_empty() || !layout::unscaled(&checkpoint.tensors, &weights).is_empty() {
        run::<Dequantize>(json!({"dtype": "bf16"}), checkpoint, context)?;
    }
    let is_native = checkpoint.tensors.keys().any(|name| {
        name.starts_with("layers.") || name.contains(".ffn.") || name.contains(".mlp.experts.0.w1.")
    });
    if let Some(family) =
        is_native.then(|| identify(checkpoint)).flatten().filter(|family| family.map != "experts")
    {
        run::<Rename>(json!({"map": family.map, "to": "hf"}), checkpoint, context)?;
    }
    let is_arranged_otherwise = |(name, tensor): (&String, &ckptforge_engine::Tensor)| {
        name.contains(".block_sparse_moe.")
            || roles::stack(name, &tensor.spec.shape, &checkpoint.config).is_some()
    };
    if checkpoint.tensors.iter().any(is_arranged_otherwise) {
        run::<Rename>(
            json!({"map": "experts", "to": "per-expert", "unmapped": "keep"}),
            checkpoint,
            context,
        )?;
    }
    // These are the names that a hybrid's loaders expect.
    checkpoint.is_renamed = false;
    Ok(())
}

/// Runs a stage, and keeps what it changed out of the summary.
fn run<S: Stage + DeserializeOwned>(
    options: Value,
    checkpoint: &mut Checkpoint,
    context: &mut PlanContext,
) -> Result<()> {
    serde_json::from_value::<S>(options).expect("valid options").apply(checkpoint, context)?;
    context.take_tallies();
    context.check()
}
