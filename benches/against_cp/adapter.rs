//! A made-up LoRA adapter, as PEFT saves one.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::error::Result;
use crate::model::{self, LINEARS, Shapes};

const RANK: usize = 16;

/// Writes an adapter in `folder` for every linear layer in the blocks of `model`, which is PEFT's `all-linear`.
pub fn write(model: &Path, folder: &Path) -> Result<()> {
    let mut shapes = Shapes::new();
    for tensor in ckptforge::inspect(model)?.tensors {
        if let Some(module) = tensor.name.strip_suffix(".weight")
            && LINEARS.iter().any(|(linear, _)| module.ends_with(linear))
            && let [rows, columns] = tensor.shape[..]
        {
            shapes.push((format!("base_model.model.{module}.lora_A.weight"), vec![RANK, columns]));
            shapes.push((format!("base_model.model.{module}.lora_B.weight"), vec![rows, RANK]));
        }
    }
    fs::create_dir_all(folder)?;
    model::write_weights(shapes, &folder.join("adapter_model.safetensors"))?;
    let config = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": RANK,
        "lora_alpha": 2 * RANK,
        "target_modules": LINEARS.map(|(linear, _)| linear.rsplit('.').next()),
    });
    Ok(fs::write(folder.join("adapter_config.json"), config.to_string())?)
}
