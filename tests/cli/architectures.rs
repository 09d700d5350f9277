//! What the facts about an architecture change: the default selection, lists, shared scales and experts.

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::*;

const Q: &str = "model.layers.0.self_attn.q_proj.weight";

/// `model` with a config that names `class`, and states every size.
pub fn source(model: &Model, model_type: &str, class: &str) -> Sandbox {
    let sandbox = Sandbox::with(model);
    let config = json!({"model_type": model_type, "architectures": [class], "dtype": "bfloat16",
        "hidden_size": 128, "vocab_size": 100, "num_hidden_layers": 1});
    sandbox.write_json("src/config.json", config);
    sandbox
}

fn square(modules: &[&str]) -> Model {
    model_of(modules.iter().map(|module| format!("{module}.weight")), &[128, 128])
}

/// One layer with attention and four experts, whose gate, up and down projections are `names` beneath `scope`.
pub fn mixture(scope: &str, names: [&str; 3]) -> Model {
    let mut model = model_of(ATTENTION.map(|module| format!("model.layers.0.{module}.weight")), &[128, 128]);
    model.extend(model_of(["model.embed_tokens.weight", "lm_head.weight"], &[100, 128]));
    model.extend(model_of([format!("model.layers.0.{scope}.gate.weight")], &[4, 128]));
    for expert in 0..4 {
        let weights = names.map(|name| format!("model.layers.0.{scope}.experts.{expert}.{name}.weight"));
        model.extend(model_of(weights, &[128, 128]));
    }
    model
}

fn quantized(sandbox: &Sandbox, line: &str) -> Vec<String> {
    sandbox.ok(&format!("quantize src out --force --verify {line}"));
    modules_with(&sandbox.load("out"), ".weight_scale").into_iter().map(Into::into).collect()
}

fn ignored(sandbox: &Sandbox) -> Vec<String> {
    serde_json::from_value(sandbox.json("out/config.json")["quantization_config"]["ignore"].take()).unwrap()
}

#[test]
fn routers_and_towers_stay_plain_unless_a_pattern_takes_them() {
    let tower = "model.vision_tower.encoder.layers.0.mlp.fc1";
    let mut model = square(&["model.layers.0.self_attn.q_proj", tower]);
    model.extend(model_of(["model.layers.0.mlp.gate.wg.weight"], &[4, 128]));
    for model_type in ["gemma3", "hunyuan_v1_moe", "unheard_of"] {
        let sandbox = Sandbox::with(&model);
        sandbox.write_json("src/config.json", json!({"model_type": model_type}));
        assert_eq!(quantized(&sandbox, "--format fp8-channel"), ["model.layers.0.self_attn.q_proj"]);
        assert_eq!(quantized(&sandbox, "--format fp8-channel --exclude absent").len(), 1);
        assert_eq!(quantized(&sandbox, "--format fp8-channel --include layers.0").len(), 3, "{model_type}");
    }
    let alone = Sandbox::with(&square(&[tower]));
    assert_eq!(quantized(&alone, "--format fp8-channel"), [tower]);
}

#[test]
fn a_gate_with_more_rows_than_any_router_is_a_linear() {
    let sandbox = Sandbox::new();
    sandbox.save("src/model.safetensors", &model_of(["blocks.0.mlp.gate.weight"], &[256, 64]));
    assert_eq!(quantized(&sandbox, "--format fp8-channel"), ["blocks.0.mlp.gate"]);
}

#[test]
fn blocks_leave_thin_projections_and_what_is_fused_with_them() {
    let thin = ["model.layers.0.linear_attn.in_proj_ba", "model.layers.0.self_attn.k_proj"];
    let mut model = square(&[
        "model.layers.0.self_attn.q_proj",
        "model.layers.0.self_attn.o_proj",
        "model.layers.0.mlp.down_proj",
    ]);
    model.extend(model_of(thin.map(|module| format!("{module}.weight")), &[64, 128]));
    let sandbox = source(&model, "qwen3_next", "Qwen3NextForCausalLM");
    let report = sandbox.ok("quantize src out --format fp8-block");
    assert_eq!(
        modules_with(&sandbox.load("out"), ".weight_scale_inv"),
        ["model.layers.0.mlp.down_proj", "model.layers.0.self_attn.o_proj"]
    );
    assert_says(&report["stages"][0]["left_alone"], &["thinner than a block", "vLLM fuses"]);
    assert_eq!(quantized(&sandbox, "--format fp8-channel").len(), 5);
}

#[test]
fn an_unknown_model_falls_back_on_the_general_rules_and_says_so() {
    let sandbox = source(&llama(), "unheard_of", "UnheardOfForCausalLM");
    let report = sandbox.ok("quantize src out --format fp8-channel");
    assert_says(&report["warnings"], &["no facts about the model_type `unheard_of`", "general rules"]);
    assert_eq!(report["compatibility"]["transformers"]["status"], "untested");
    assert_says(
        &sandbox.ok("quantize src/model.safetensors lone.safetensors --format fp8-comfy")["warnings"],
        &["general rules"],
    );
}

#[test]
fn the_ignore_list_has_the_loaders_names_and_the_tied_head() {
    let tower = "visual.blocks.0.attn.proj";
    let sandbox = source(
        &square(&["model.layers.0.self_attn.o_proj", tower]),
        "qwen2_5_vl",
        "Qwen2_5_VLForConditionalGeneration",
    );
    quantized(&sandbox, "--format fp8-channel");
    assert_eq!(
        ignored(&sandbox).iter().filter(|name| name.ends_with(tower)).collect::<Vec<_>>(),
        [&format!("model.{tower}"), tower]
    );

    let mut model = square(&["model.decoder.layers.0.fc1"]);
    model.extend(model_of(["model.decoder.embed_tokens.weight"], &[100, 128]));
    let sandbox = source(&model, "whisper", "WhisperForConditionalGeneration");
    quantized(&sandbox, "--format fp8-channel");
    assert!(ignored(&sandbox).contains(&"proj_out".into()));
    assert_eq!(sandbox.json("out/config.json")["quantization_config"]["dequantize"], true);

    assert_eq!(
        quantized(&sandbox, "--format fp8-channel --include proj_out"),
        ["model.decoder.layers.0.fc1", "proj_out"]
    );
    let config = sandbox.json("out/config.json");
    assert_eq!(config["tie_word_embeddings"], false);
    assert_eq!(
        config["quantization_config"]["config_groups"]["group_0"]["targets"],
        json!(["Linear", "proj_out"])
    );
}

#[test]
fn modules_that_this_architecture_fuses_share_a_global_scale() {
    let [qkv, z, out] = ["in_proj_qkv", "in_proj_z", "out_proj"]
        .map(|name| format!("model.language_model.layers.0.linear_attn.{name}"));
    let mut model = square(&[&qkv, &z, &out]);
    let largest = format!("{z}.weight");
    model.insert(largest.clone(), model[&largest].with_value(0, 8.0));
    let sandbox = source(&model, "qwen3_5", "Qwen3_5ForConditionalGeneration");
    quantized(&sandbox, "--format nvfp4 --layout modelopt");
    let output = sandbox.load("out");
    let has_it =
        [qkv, z, out].map(|module| output[&format!("{module}.weight_scale_2")].values() == [8.0 / 2688.0]);
    assert_eq!(has_it, [true, true, false]);
}

#[test]
fn the_configs_dtype_becomes_one_that_the_loader_runs() {
    let sandbox = source(&llama(), "llama", "LlamaForCausalLM");
    sandbox.ok("cast src wide --dtype f32");
    assert_says(&sandbox.ok("quantize wide out --format mxfp8")["warnings"], &["dtype is now BF16"]);
    assert_eq!(sandbox.json("out/config.json")["dtype"], "bfloat16");
    sandbox.ok("quantize wide rows --format fp8-channel");
    assert_eq!(sandbox.json("rows/config.json")["dtype"], "float32");
    sandbox.refuses("cast out bad --dtype f16 --loader transformers", &["config's dtype is bfloat16"]);

    sandbox.edit_json("wide/config.json", |config| config["dtype"] = json!(null));
    sandbox.ok("quantize wide e8m0 --format fp8-block --layout deepseek-v4 --include *_proj");
    assert_eq!(sandbox.json("e8m0/config.json")["dtype"], "float32");
}

/// Two experts that are 96 wide, stored [expert, in, out].
fn transposed_stacks(scope: &str) -> Model {
    let mut model = model_of([format!("model.layers.0.{scope}.experts.gate_up_proj")], &[2, 128, 192]);
    model.extend(model_of([format!("model.layers.0.{scope}.experts.down_proj")], &[2, 96, 128]));
    model.extend(model_of([Q], &[128, 128]));
    model
}

#[test]
fn transposed_stacks_are_divided_upright_and_stacked_again_by_dequantize() {
    let model = transposed_stacks("feed_forward");
    let sandbox = source(&model, "llama4_text", "Llama4ForCausalLM");
    quantized(&sandbox, "--format fp8-channel --include q_proj");
    let stack = model["model.layers.0.feed_forward.experts.gate_up_proj"].values();
    let up = &sandbox.load("out")["model.layers.0.feed_forward.experts.1.up_proj.weight"];
    let expected = (0..96 * 128).map(|at| stack[128 * 192 + at % 128 * 192 + 96 + at / 128]);
    assert_eq!((&up.shape[..], up.values()), (&[96, 128][..], expected.collect()));

    quantized(&sandbox, "--format fp8-channel");
    sandbox.ok("dequantize out back --verify");
    let back = sandbox.load("back");
    assert!(back.keys().eq(model.keys()));
    assert!(model.iter().all(|(name, original)| relative_rms(&back[name], original) < 0.04));
}

#[test]
fn interleaved_stacks_get_the_layout_of_their_release() {
    let model = transposed_stacks("mlp");
    let sandbox = source(&model, "gpt_oss", "GptOssForCausalLM");
    sandbox.ok("quantize src out --format mxfp4 --verify");
    assert_eq!(sandbox.json("out/config.json")["quantization_config"]["quant_method"], "mxfp4");
    let output = sandbox.load("out");
    assert_eq!(output[Q], model[Q]);
    let name = "model.layers.0.mlp.experts.down_proj";
    let [blocks, scales] = ["blocks", "scales"].map(|part| &output[&format!("{name}_{part}")]);
    assert_eq!((&blocks.shape[..], &scales.shape[..]), (&[2, 128, 3, 16][..], &[2, 128, 3][..]));

    // Each code is a sign and an index into E2M1's values, with the low nibble first.
    let value = |expert: usize, row: usize, column: usize| {
        let at = (expert * 128 + column) * 96 + row;
        let code = blocks.data[at / 2] >> (at % 2 * 4) & 15;
        let size = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)]
            * 2f32.powi(i32::from(scales.data[at / 32]) - 127);
        if code < 8 { size } else { -size }
    };
    let decoded: Vec<f32> =
        (0..2 * 96 * 128).map(|at| value(at / (96 * 128), at / 128 % 96, at % 128)).collect();
    sandbox.ok("dequantize out back");
    let back = &sandbox.load("back")[name];
    assert_eq!(*back, Tensor::new(Dtype::BF16, &[2, 96, 128], &decoded));
    assert!(relative_rms(back, &model[name]) < 0.15);

    sandbox.refuses("quantize src bad --format fp8-channel --include experts", &["only from --format mxfp4"]);
    sandbox.refuses("quantize out bad --format fp8-channel", &["gpt-oss's mxfp4", "dequantize"]);
    let other = Sandbox::with(&llama());
    other.refuses("quantize src bad --format mxfp4 --layout gpt-oss", &["no weight to quantise"]);
}

#[test]
fn a_hybrid_and_its_dequantized_copy_have_names_that_their_loaders_read() {
    let model = mixture("block_sparse_moe", ["w1", "w3", "w2"]);
    let sandbox = source(&model, "mixtral", "MixtralForCausalLM");
    sandbox.ok("hybrid src hybrid --keep-experts 1 --verify");
    assert!(sandbox.load("hybrid").keys().all(|name| !name.contains(".mlp.")));
    let report = sandbox.ok("dequantize hybrid back --verify");
    assert!(sandbox.load("back").keys().eq(model.keys()));
    assert_ne!(report["compatibility"]["transformers"]["status"], "no");

    // An earlier release left a hybrid's experts under these names.
    sandbox.ok("rename hybrid earlier --map experts --to per-expert");
    sandbox.ok("dequantize earlier mended --verify");
    assert_eq!(sandbox.load("mended"), sandbox.load("back"));
}

#[test]
fn fp8_experts_of_deepseek_v4_get_the_key_and_the_scales_that_vllm_needs() {
    let sandbox = Sandbox::new();
    sandbox.ok("demo try");
    sandbox.ok("quantize try/source out --format fp8-block --layout deepseek-v4 --verify");
    assert_eq!(sandbox.json("out/config.json")["expert_dtype"], "fp8");
    let output = sandbox.load("out");
    let scales = &output["model.layers.0.mlp.experts.0.w1.scale"];
    assert!(scales.dtype == Dtype::F32 && scales.values().iter().all(|scale| scale.log2().fract() == 0.0));
    sandbox.ok("dequantize out back");
    assert_eq!(sandbox.json("back/config.json")["expert_dtype"], Value::Null);
    assert_eq!(sandbox.load("try/deepseek-v4")["layers.0.attn.wq_a.scale"].dtype, Dtype::F8_E8M0);
}

#[test]
fn a_stack_that_no_loader_reads_by_expert_keeps_its_name() {
    let stack = "model.layers.0.self_attention.experts.input_linear.weight";
    let sandbox = source(&model_of([stack], &[2, 128, 128]), "jetmoe", "JetMoeForCausalLM");
    sandbox.ok("quantize src out --format fp8-channel --include input_linear");
    sandbox.ok("dequantize out back");
    assert_eq!(Vec::from_iter(sandbox.load("back").into_keys()), [stack]);
}
