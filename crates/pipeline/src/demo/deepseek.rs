//! A small model with DeepSeek-V4's tensors and random weights.

use ckptforge_engine::Checkpoint;
use serde_json::json;

use super::random::{NamedShape, RandomModel};

const VOCABULARY: usize = 2048;
const HIDDEN: usize = 256;
const LAYERS: usize = 3;
const EXPERTS: usize = 8;
const HEADS: usize = 2;
/// These widths are multiples of the FP8 block size, because transformers cannot read partial blocks.
const EXPERT_WIDTH: usize = 128;
const HEAD_WIDTH: usize = 128;
const RANK: usize = 128;
/// The number of residual streams in the model's hyper-connections.
const STREAMS: usize = 4;
/// The number of weights that mix those streams.
const MIXES: usize = (2 + STREAMS) * STREAMS;

const TOP: [NamedShape<'static>; 6] = [
    ("model.embed_tokens.weight", &[VOCABULARY, HIDDEN]),
    ("model.norm.weight", &[HIDDEN]),
    ("lm_head.weight", &[VOCABULARY, HIDDEN]),
    ("model.hc_head.hc_fn", &[STREAMS, STREAMS * HIDDEN]),
    ("model.hc_head.hc_base", &[STREAMS]),
    ("model.hc_head.hc_scale", &[1]),
];

const LAYER: [NamedShape<'static>; 21] = [
    ("input_layernorm.weight", &[HIDDEN]),
    ("post_attention_layernorm.weight", &[HIDDEN]),
    ("attn_hc.fn", &[MIXES, STREAMS * HIDDEN]),
    ("attn_hc.base", &[MIXES]),
    ("attn_hc.scale", &[3]),
    ("ffn_hc.fn", &[MIXES, STREAMS * HIDDEN]),
    ("ffn_hc.base", &[MIXES]),
    ("ffn_hc.scale", &[3]),
    ("self_attn.sinks", &[HEADS]),
    ("self_attn.q_a_proj.weight", &[RANK, HIDDEN]),
    ("self_attn.q_a_norm.weight", &[RANK]),
    ("self_attn.q_b_proj.weight", &[HEADS * HEAD_WIDTH, RANK]),
    ("self_attn.kv_proj.weight", &[HEAD_WIDTH, HIDDEN]),
    ("self_attn.kv_norm.weight", &[HEAD_WIDTH]),
    ("self_attn.o_a_proj.weight", &[RANK, HEADS * HEAD_WIDTH / 2]),
    ("self_attn.o_b_proj.weight", &[HIDDEN, RANK]),
    ("mlp.gate.weight", &[EXPERTS, HIDDEN]),
    ("mlp.gate.e_score_correction_bias", &[EXPERTS]),
    ("mlp.shared_experts.gate_proj.weight", &[EXPERT_WIDTH, HIDDEN]),
    ("mlp.shared_experts.up_proj.weight", &[EXPERT_WIDTH, HIDDEN]),
    ("mlp.shared_experts.down_proj.weight", &[HIDDEN, EXPERT_WIDTH]),
];

const EXPERT: [NamedShape<'static>; 3] = [
    ("w1.weight", &[EXPERT_WIDTH, HIDDEN]),
    ("w3.weight", &[EXPERT_WIDTH, HIDDEN]),
    ("w2.weight", &[HIDDEN, EXPERT_WIDTH]),
];

/// The model under Hugging Face names.
pub fn generate() -> Checkpoint {
    let mut model = RandomModel::new(json!({"model_type": "deepseek_v4"}));
    model.add("", &TOP);
    for layer in 0..LAYERS {
        model.add(&format!("model.layers.{layer}."), &LAYER);
        for expert in 0..EXPERTS {
            model.add(&format!("model.layers.{layer}.mlp.experts.{expert}."), &EXPERT);
        }
    }
    model.checkpoint
}
