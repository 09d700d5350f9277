//! A small model with DeepSeek-V4's tensors and random weights.

use ckptforge_codec::Float;
use ckptforge_engine::{Checkpoint, Spec, Tensor, dtype_of};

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

/// A tensor's name and shape.
type Row = (&'static str, &'static [usize]);

const TOP: [Row; 6] = [
    ("model.embed_tokens.weight", &[VOCABULARY, HIDDEN]),
    ("model.norm.weight", &[HIDDEN]),
    ("lm_head.weight", &[VOCABULARY, HIDDEN]),
    ("model.hc_head.hc_fn", &[STREAMS, STREAMS * HIDDEN]),
    ("model.hc_head.hc_base", &[STREAMS]),
    ("model.hc_head.hc_scale", &[1]),
];

const LAYER: [Row; 21] = [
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

const EXPERT: [Row; 3] = [
    ("w1.weight", &[EXPERT_WIDTH, HIDDEN]),
    ("w3.weight", &[EXPERT_WIDTH, HIDDEN]),
    ("w2.weight", &[HIDDEN, EXPERT_WIDTH]),
];

/// The model under Hugging Face names, the same every time.
pub fn generate() -> Checkpoint {
    let (mut checkpoint, mut random) = (Checkpoint::default(), fastrand::Rng::with_seed(4));
    let mut add = |prefix: &str, rows: &[Row]| {
        for (name, shape) in rows {
            let float = if name.ends_with(".weight") { Float::Bf16 } else { Float::F32 };
            let bell = |_| (random.f32() + random.f32() + random.f32() - 1.5) * 0.04;
            let values: Vec<f32> = (0..shape.iter().product::<usize>()).map(bell).collect();
            checkpoint.tensors.insert(
                format!("{prefix}{name}"),
                Tensor::inline(Spec::new(dtype_of(float), *shape), float.store(&values)),
            );
        }
    };
    add("", &TOP);
    for layer in 0..LAYERS {
        add(&format!("model.layers.{layer}."), &LAYER);
        (0..EXPERTS).for_each(|expert| add(&format!("model.layers.{layer}.mlp.experts.{expert}."), &EXPERT));
    }
    checkpoint.config.values.insert("model_type".into(), "deepseek_v4".into());
    checkpoint.metadata.insert("format".into(), "pt".into());
    checkpoint
}
