//! A small model with DeepSeek-V4's tensors and random weights.

use std::collections::BTreeMap;

use ckptforge_codec::Float;
use ckptforge_engine::{Checkpoint, Dtype, Spec, Tensor};

const VOCABULARY: usize = 2048;
const HIDDEN: usize = 256;
const LAYERS: usize = 3;
const EXPERTS: usize = 8;
const EXPERT_WIDTH: usize = 192;
const HEADS: usize = 4;
const HEAD_WIDTH: usize = 64;
const RANK: usize = 128;
/// The residual streams of its hyper-connections, and the weights that mix them.
const STREAMS: usize = 4;
const MIXES: usize = (2 + STREAMS) * STREAMS;

/// A tensor's Hugging Face name, its native name, and its shape.
type Row = (&'static str, &'static str, &'static [usize]);

const TOP: [Row; 6] = [
    ("model.embed_tokens.weight", "embed.weight", &[VOCABULARY, HIDDEN]),
    ("model.norm.weight", "norm.weight", &[HIDDEN]),
    ("lm_head.weight", "head.weight", &[VOCABULARY, HIDDEN]),
    ("model.hc_head.hc_fn", "hc_head_fn", &[STREAMS, STREAMS * HIDDEN]),
    ("model.hc_head.hc_base", "hc_head_base", &[STREAMS]),
    ("model.hc_head.hc_scale", "hc_head_scale", &[1]),
];

const LAYER: [Row; 21] = [
    ("input_layernorm.weight", "attn_norm.weight", &[HIDDEN]),
    ("post_attention_layernorm.weight", "ffn_norm.weight", &[HIDDEN]),
    ("attn_hc.fn", "hc_attn_fn", &[MIXES, STREAMS * HIDDEN]),
    ("attn_hc.base", "hc_attn_base", &[MIXES]),
    ("attn_hc.scale", "hc_attn_scale", &[3]),
    ("ffn_hc.fn", "hc_ffn_fn", &[MIXES, STREAMS * HIDDEN]),
    ("ffn_hc.base", "hc_ffn_base", &[MIXES]),
    ("ffn_hc.scale", "hc_ffn_scale", &[3]),
    ("self_attn.sinks", "attn.attn_sink", &[HEADS]),
    ("self_attn.q_a_proj.weight", "attn.wq_a.weight", &[RANK, HIDDEN]),
    ("self_attn.q_a_norm.weight", "attn.q_norm.weight", &[RANK]),
    ("self_attn.q_b_proj.weight", "attn.wq_b.weight", &[HEADS * HEAD_WIDTH, RANK]),
    ("self_attn.kv_proj.weight", "attn.wkv.weight", &[HEAD_WIDTH, HIDDEN]),
    ("self_attn.kv_norm.weight", "attn.kv_norm.weight", &[HEAD_WIDTH]),
    ("self_attn.o_a_proj.weight", "attn.wo_a.weight", &[RANK, HEADS * HEAD_WIDTH / 2]),
    ("self_attn.o_b_proj.weight", "attn.wo_b.weight", &[HIDDEN, RANK]),
    ("mlp.gate.weight", "ffn.gate.weight", &[EXPERTS, HIDDEN]),
    ("mlp.gate.e_score_correction_bias", "ffn.gate.bias", &[EXPERTS]),
    ("mlp.shared_experts.gate_proj.weight", "ffn.shared_experts.w1.weight", &[EXPERT_WIDTH, HIDDEN]),
    ("mlp.shared_experts.up_proj.weight", "ffn.shared_experts.w3.weight", &[EXPERT_WIDTH, HIDDEN]),
    ("mlp.shared_experts.down_proj.weight", "ffn.shared_experts.w2.weight", &[HIDDEN, EXPERT_WIDTH]),
];

const EXPERT: [Row; 3] = [
    ("w1.weight", "w1.weight", &[EXPERT_WIDTH, HIDDEN]),
    ("w3.weight", "w3.weight", &[EXPERT_WIDTH, HIDDEN]),
    ("w2.weight", "w2.weight", &[HIDDEN, EXPERT_WIDTH]),
];

/// The model under Hugging Face names, the same every time, and the map to its native names.
pub fn generate() -> (Checkpoint, BTreeMap<String, String>) {
    let (mut checkpoint, mut key_map, mut random) =
        (Checkpoint::default(), BTreeMap::new(), fastrand::Rng::with_seed(4));
    let mut add = |hf: &str, native: &str, rows: &[Row]| {
        for (hf_name, native_name, shape) in rows {
            let (dtype, float) = if hf_name.ends_with(".weight") {
                (Dtype::BF16, Float::Bf16)
            } else {
                (Dtype::F32, Float::F32)
            };
            let bell = |_| (random.f32() + random.f32() + random.f32() - 1.5) * 0.04;
            let values: Vec<f32> = (0..shape.iter().product::<usize>()).map(bell).collect();
            checkpoint.tensors.insert(
                format!("{hf}{hf_name}"),
                Tensor::inline(Spec::new(dtype, *shape), float.store(&values)),
            );
            key_map.insert(format!("{hf}{hf_name}"), format!("{native}{native_name}"));
        }
    };
    add("", "", &TOP);
    for layer in 0..LAYERS {
        add(&format!("model.layers.{layer}."), &format!("layers.{layer}."), &LAYER);
        for expert in 0..EXPERTS {
            add(
                &format!("model.layers.{layer}.mlp.experts.{expert}."),
                &format!("layers.{layer}.ffn.experts.{expert}."),
                &EXPERT,
            );
        }
    }
    checkpoint.config.values.insert("model_type".into(), "deepseek_v4".into());
    checkpoint.metadata.insert("format".into(), "pt".into());
    (checkpoint, key_map)
}
