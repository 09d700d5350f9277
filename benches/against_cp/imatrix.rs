//! Made-up activation statistics for the models to time. A search takes as long with any.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use crate::error::Result;

/// llama.cpp's names for the modules of Llama and Granite.
const KEYS: [(&str, &[&str]); 9] = [
    ("q_proj", &["attn_q"]),
    ("k_proj", &["attn_k"]),
    ("v_proj", &["attn_v"]),
    ("o_proj", &["attn_output"]),
    ("gate_proj", &["ffn_gate"]),
    ("up_proj", &["ffn_up"]),
    ("down_proj", &["ffn_down"]),
    ("input_linear", &["ffn_gate_exps", "ffn_up_exps"]),
    ("output_linear", &["ffn_down_exps"]),
];

/// Writes an imatrix of `model` in llama.cpp's older format, which is the simpler one.
pub fn write(model: &Path, path: &Path) -> Result<()> {
    let mut entries = Vec::new();
    for tensor in ckptforge::inspect(model)?.tensors {
        let ["model", "layers", layer, _, module, "weight"] = Vec::from_iter(tensor.name.split('.'))[..]
        else {
            continue;
        };
        for key in KEYS.iter().filter(|(known, _)| *known == module).flat_map(|(_, keys)| *keys) {
            let rows = tensor.shape[tensor.shape.len() - 2];
            entries
                .push((format!("blk.{layer}.{key}.weight"), tensor.shape.iter().product::<usize>() / rows));
        }
    }
    let mut random = fastrand::Rng::with_seed(2);
    let mut file = BufWriter::new(File::create(path)?);
    file.write_all(&(entries.len() as u32).to_le_bytes())?;
    for (name, count) in entries {
        file.write_all(&(name.len() as u32).to_le_bytes())?;
        file.write_all(name.as_bytes())?;
        file.write_all(&1u32.to_le_bytes())?;
        file.write_all(&(count as u32).to_le_bytes())?;
        (0..count).try_for_each(|_| file.write_all(&(4.0 * random.f32()).exp().to_le_bytes()))?;
    }
    Ok(file.flush()?)
}
