//! LoRA adapters and PEFT's settings, together with the model that they are merged into.

use crate::bundle::{self, file};
use crate::models::{DENSE, STACKED, converted, model};
use crate::runs::{self, Outcome};

const PAIR: &str = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight BF16 2,32
base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight BF16 8,2
";
const SETTINGS: &str = r#"{"peft_type": "LORA", "r": 4, "lora_alpha": 8, "rank_pattern": {"q_proj": 2},
"alpha_pattern": {"self_attn\\..*": 1.5}, "use_rslora": true, "init_lora_weights": "gaussian", "bias": "none"}"#;

const DORA: &str = "base_model.model.model.layers.0.self_attn.q_proj.lora_magnitude_vector BF16 8
base_model.model.lm_head.weight BF16 4,32
";
const DORA_SETTINGS: &str = r#"{"r": 2, "lora_alpha": 2, "use_dora": true, "modules_to_save": ["lm_head"]}"#;

const EMBEDDING: &str = "base_model.model.model.embed_tokens.lora_embedding_A BF16 2,4
base_model.model.model.embed_tokens.lora_embedding_B BF16 32,2
";
const EMBEDDING_SETTINGS: &str = r#"{"r": 2, "lora_alpha": 2, "ensure_weight_tying": true}"#;

const EXPERTS: &str = "base_model.model.model.layers.0.mlp.experts.lora_A.weight BF16 2,32
base_model.model.model.layers.0.mlp.experts.lora_B.weight BF16 4,2
";
const EXPERTS_SETTINGS: &str =
    r#"{"r": 1, "lora_alpha": 2, "target_parameters": ["mlp.experts.gate_up_proj"]}"#;

const DENOISER: &str = "model.diffusion_model.mid.0.conv.weight BF16 4,4,3,3
model.diffusion_model.mid.0.conv.bias BF16 4
model.diffusion_model.mid.0.to_q.weight BF16 4,8
";
const KOHYA: &str = "lora_unet_mid_0_conv.lora_down.weight BF16 2,4,1,1
lora_unet_mid_0_conv.lora_mid.weight BF16 2,2,3,3
lora_unet_mid_0_conv.lora_up.weight BF16 4,2,1,1
lora_unet_mid_0_conv.alpha BF16
lora_unet_mid_0_conv.diff_b BF16 4
diffusion_model.mid.0.to_q.diff BF16 4,8
";
const DIFFUSERS: &str = r#"#lora_adapter_metadata {"unet.r": 2, "unet.lora_alpha": 4}
unet.mid.0.to_q.lora_A.weight BF16 2,8
unet.mid.0.to_q.lora_B.weight BF16 4,2
"#;

pub fn seeds() -> Vec<Vec<u8>> {
    let peft = |listing: &str, settings: &str| {
        [file("lora/adapter_model.tensors", listing), file("lora/adapter_config.json", settings)].concat()
    };
    let quantized = converted("src", DENSE, "kind = 'quantize'\nformat = 'fp8-channel'", false);
    let pairs = [
        [model("src", DENSE), peft(PAIR, SETTINGS)],
        [quantized, peft(PAIR, SETTINGS)],
        [model("src", DENSE), peft(&[PAIR, DORA].concat(), DORA_SETTINGS)],
        [model("src", DENSE), peft(EMBEDDING, EMBEDDING_SETTINGS)],
        [model("src", STACKED), peft(EXPERTS, EXPERTS_SETTINGS)],
        [file("src/m.tensors", DENOISER), file("lora/m.tensors", KOHYA)],
        [file("src/m.tensors", DENOISER), file("lora/m.tensors", DIFFUSERS)],
    ];
    pairs.map(|files| files.concat()).into()
}

pub fn run(input: &[u8]) -> Outcome {
    bundle::unpack(input);
    runs::convert("src", &runs::recipe("kind = 'merge'\nlora = 'lora:0.5'")?)
}
