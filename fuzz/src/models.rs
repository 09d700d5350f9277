//! Tiny models, as listings that a mutation can change in any name, dtype or side.

use std::fs;

use ckptforge_engine::{Checkpoint, Dtype};

use crate::bundle::{self, file};
use crate::runs;

const CONFIG: &str = r#"{"model_type": "llama", "num_attention_heads": 2, "num_key_value_heads": 2,
"hidden_size": 32, "num_hidden_layers": 1, "num_experts": 2, "tie_word_embeddings": false}"#;

pub const DENSE: &str = "model.embed_tokens.weight BF16 4,32
lm_head.weight BF16 4,32
model.layers.0.input_layernorm.weight BF16 32
model.layers.0.self_attn.q_proj.weight BF16 8,32
model.layers.0.self_attn.k_proj.weight BF16 8,32
model.layers.0.mlp.down_proj.weight BF16 32,32
";

pub const STACKED: &str = "model.layers.0.self_attn.o_proj.weight BF16 2,32
model.layers.0.mlp.gate.weight F32 2,32
model.layers.0.mlp.experts.gate_up_proj BF16 2,4,32
model.layers.0.mlp.experts.down_proj BF16 2,2,32
";

pub const WIDE: &str = "a.weight F16 4,256\na.bias F16 4\nempty.weight BF16 0,32\nscalar F32\n";

pub fn model(folder: &str, listing: &str) -> Vec<u8> {
    [file(&format!("{folder}/model.tensors"), listing), file(&format!("{folder}/config.json"), CONFIG)]
        .concat()
}

/// What `recipe` makes of a model, as a listing and a config in `folder`. Only integers keep their data.
pub fn converted(folder: &str, listing: &str, recipe: &str, keeps_records: bool) -> Vec<u8> {
    bundle::unpack(&model("src", listing));
    runs::convert("src", &runs::recipe(recipe).unwrap()).unwrap();
    let (checkpoint, _) = Checkpoint::open("out".as_ref()).unwrap();
    let mut listing = String::new();
    let mut data = Vec::new();
    if keeps_records && !checkpoint.group_records.is_empty() {
        let mut records = serde_json::Value::from(checkpoint.group_records);
        // The signs and mantissas are made up again, so they have no checksums.
        let groups = records.as_object_mut().unwrap().values_mut();
        for member in groups.flat_map(|group| group["members"].as_array_mut().unwrap()) {
            member["crc32"].take();
        }
        listing += &format!("#ckptforge.groups {records}\n");
    }
    for (name, tensor) in &checkpoint.tensors {
        let sides: Vec<String> = tensor.spec.shape.iter().map(usize::to_string).collect();
        listing += &format!("{name} {} {}", tensor.spec.dtype, sides.join(","));
        let is_table =
            !name.ends_with("sign_mantissa") && [Dtype::U8, Dtype::I64].contains(&tensor.spec.dtype);
        if (is_table && recipe.contains("compress")) || name.ends_with(".comfy_quant") {
            listing += &format!(" {name}");
            data.extend(file(name, tensor.prepared().unwrap().to_vec().unwrap()));
        }
        listing += "\n";
    }
    let config = file(&format!("{folder}/config.json"), fs::read("out/config.json").unwrap());
    [file(&format!("{folder}/model.tensors"), listing), config, data].concat()
}

/// Writes the models that inputs are applied to. No input changes them.
pub fn write_fixed() {
    let foreign = converted("foreign", DENSE, "kind = 'compress'", false);
    let models = [model("dense", DENSE), model("stacked", STACKED), model("wide", WIDE), foreign];
    bundle::unpack_in("/fixed".as_ref(), &models.concat());
}
