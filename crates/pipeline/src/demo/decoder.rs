//! A small Llama, and a small mixture of experts with GLM's names.

use ckptforge_engine::Checkpoint;
use serde_json::{Value, json};

use super::random::RandomModel;

const VOCABULARY: usize = 256;
const LAYERS: usize = 3;
const HEADS: usize = 4;
const EXPERTS: usize = 8;
/// The smallest hidden size that the NF3 kernel takes, so that `hybrid` gives no warning on this model.
const HIDDEN: usize = 256;
const EXPERT_WIDTH: usize = 128;
const DENSE_WIDTH: usize = 384;

pub fn llama() -> Checkpoint {
    let mut model = without_mlps(json!({"model_type": "llama", "architectures": ["LlamaForCausalLM"]}));
    for layer in 0..LAYERS {
        add_mlp(&mut model, &format!("model.layers.{layer}.mlp."), DENSE_WIDTH);
    }
    model.checkpoint
}

/// Layer 0 is dense, and the others have experts.
pub fn mixture() -> Checkpoint {
    let mut model = without_mlps(json!({
        "model_type": "glm4_moe",
        "architectures": ["Glm4MoeForCausalLM"],
        "first_k_dense_replace": 1,
        "n_routed_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": EXPERT_WIDTH,
    }));
    add_mlp(&mut model, "model.layers.0.mlp.", DENSE_WIDTH);
    for mlp in (1..LAYERS).map(|layer| format!("model.layers.{layer}.mlp.")) {
        model.add(&mlp, &[("gate.weight", &[EXPERTS, HIDDEN]), ("gate.e_score_correction_bias", &[EXPERTS])]);
        for expert in 0..EXPERTS {
            add_mlp(&mut model, &format!("{mlp}experts.{expert}."), EXPERT_WIDTH);
        }
        add_mlp(&mut model, &format!("{mlp}shared_experts."), EXPERT_WIDTH);
    }
    model.checkpoint
}

fn without_mlps(mut config: Value) -> RandomModel {
    for (key, size) in [
        ("vocab_size", VOCABULARY),
        ("hidden_size", HIDDEN),
        ("intermediate_size", DENSE_WIDTH),
        ("num_hidden_layers", LAYERS),
        ("num_attention_heads", HEADS),
        ("num_key_value_heads", HEADS / 2),
    ] {
        config[key] = size.into();
    }
    config["tie_word_embeddings"] = false.into();
    config["dtype"] = "bfloat16".into();
    let mut model = RandomModel::new(config);
    let table: &[usize] = &[VOCABULARY, HIDDEN];
    model.add(
        "",
        &[("model.embed_tokens.weight", table), ("model.norm.weight", &[HIDDEN]), ("lm_head.weight", table)],
    );
    for layer in 0..LAYERS {
        model.add(
            &format!("model.layers.{layer}."),
            &[
                ("input_layernorm.weight", &[HIDDEN]),
                ("post_attention_layernorm.weight", &[HIDDEN]),
                ("self_attn.q_proj.weight", &[HIDDEN, HIDDEN]),
                ("self_attn.k_proj.weight", &[HIDDEN / 2, HIDDEN]),
                ("self_attn.v_proj.weight", &[HIDDEN / 2, HIDDEN]),
                ("self_attn.o_proj.weight", &[HIDDEN, HIDDEN]),
            ],
        );
    }
    model
}

fn add_mlp(model: &mut RandomModel, prefix: &str, width: usize) {
    let up: &[usize] = &[width, HIDDEN];
    let down: &[usize] = &[HIDDEN, width];
    model.add(prefix, &[("gate_proj.weight", up), ("up_proj.weight", up), ("down_proj.weight", down)]);
}
