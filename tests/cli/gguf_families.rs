//! A language model that llama.cpp would not run as transformers does gets no GGUF, and the error names the cause.

use safetensors::Dtype::{BF16, F8_E4M3, F32, I32};
use serde_json::{Value, json};

use crate::support::*;

const EXPORT: &str = "cast src x.gguf --dtype f32 --pre-tokenizer none";

fn config() -> Value {
    json!({
        "model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 100, "hidden_size": 64,
        "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
    })
}

fn whole_llama() -> Model {
    let mut model = llama();
    model.extend(model_of(
        (0..2).map(|layer| format!("model.layers.{layer}.post_attention_layernorm.weight")),
        &[64],
    ));
    model
}

fn mixtral() -> Model {
    let mut model = whole_llama();
    model.retain(|name, _| !name.contains(".mlp."));
    for layer in 0..2 {
        let moe = format!("model.layers.{layer}.block_sparse_moe");
        model.extend(model_of([format!("{moe}.gate.weight")], &[3, 64]));
        for expert in 0..3 {
            model.extend(model_of(
                ["w1", "w3"].map(|part| format!("{moe}.experts.{expert}.{part}.weight")),
                &[160, 64],
            ));
            model.extend(model_of([format!("{moe}.experts.{expert}.w2.weight")], &[64, 160]));
        }
    }
    model
}

fn as_mixtral() -> Value {
    json!({"model_type": "mixtral", "architectures": null, "num_local_experts": 3})
}

fn changed(mut config: Value, changes: Value) -> Value {
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn source(model: &Model, changes: Value) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.save("src/model.safetensors", model);
    sandbox.write_json("src/config.json", changed(config(), changes));
    sandbox
}

/// Replaces some bytes of the sandbox's GGUF by as many others.
fn patch(sandbox: &Sandbox, old: &[u8], new: &[u8]) {
    let mut bytes = sandbox.read("x.gguf");
    let at = bytes.windows(old.len()).position(|window| window == old).unwrap();
    bytes[at..at + old.len()].copy_from_slice(new);
    sandbox.write("x.gguf", bytes);
}

#[test]
fn a_config_that_llama_cpp_would_misread_is_refused() {
    let yarn = |more| json!({"rope_scaling": changed(json!({"rope_type": "yarn", "factor": 2.0}), more)});
    let cases = [
        (json!({"model_type": "mamba"}), &["`mamba`", "qwen3_moe"][..]),
        (json!({"model_type": "../keys/llama"}), &["no GGUF names"]),
        (json!({"architectures": ["LlamaModel"]}), &["LlamaModel", "LlamaForCausalLM"]),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), &["SequenceClassification"]),
        (json!({"hidden_act": "gelu"}), &["hidden_act", "gelu", "SiLU"]),
        (json!({"is_causal": false}), &["is_causal"]),
        (json!({"partial_rotary_factor": 0.5}), &["partial_rotary_factor", "0.5"]),
        (json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), &["partial_rotary_factor"]),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2.0}}), &["rope_type", "dynamic"]),
        (json!({"rope_parameters": {"rope_type": "longrope"}}), &["longrope"]),
        (json!({"rope_scaling": {"rope_type": "linear"}}), &["rope.factor"]),
        (json!({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}), &["low_freq_factor"]),
        (yarn(json!({"attention_factor": 1.5})), &["attention_factor"]),
        (yarn(json!({"mscale": 1.0, "mscale_all_dim": 0.5})), &["mscale_all_dim"]),
        (yarn(json!({"truncate": false})), &["truncate"]),
        (json!({"model_type": "qwen3", "architectures": null, "attention_bias": true}), &["attention_bias"]),
        (json!({"model_type": "qwen3_moe", "architectures": null}), &["norm_topk_prob"]),
        (
            json!({"model_type": "gemma3_text", "architectures": null, "head_dim": 16}),
            &["query_pre_attn_scalar"],
        ),
        (
            json!({"model_type": "smollm3", "architectures": null, "no_rope_layers": [0, 1]}),
            &["no_rope_layers"],
        ),
        (
            json!({"model_type": "deepseek_v3", "architectures": null, "rope_interleave": false}),
            &["rope_interleave"],
        ),
    ];
    for (changes, words) in cases {
        source(&whole_llama(), changes).refuses(EXPORT, words);
    }
}

#[test]
fn an_absurd_config_is_refused() {
    let cases = [
        (json!({"num_hidden_layers": 4_000_000_000u64}), "num_hidden_layers"),
        (json!({"num_hidden_layers": 0}), "num_hidden_layers"),
        (json!({"num_attention_heads": 0}), "num_attention_heads"),
        (json!({"hidden_size": "64"}), "hidden_size"),
        (json!({"vocab_size": -1}), "vocab_size"),
        (json!({"max_position_embeddings": 1u64 << 40}), "max_position_embeddings"),
        (json!({"head_dim": "x"}), "head_dim"),
        (json!({"head_dim": [1, 2]}), "head_size"),
        (json!({"head_dim": 15}), "head_size"),
        (json!({"head_dim": 2_000_000_000}), "num_attention_heads * head_size"),
        (json!({"rms_norm_eps": 1e300}), "rms_norm_eps"),
        (json!({"rope_scaling": 3}), "rope"),
        (json!({"rope_theta": 0}), "rope_theta"),
        (changed(as_mixtral(), json!({"num_local_experts": 4_000_000_000u64})), "experts"),
    ];
    for (changes, word) in cases {
        source(&whole_llama(), changes).refuses(EXPORT, &[word]);
    }
}

#[test]
fn tensors_must_be_those_that_the_config_calls_for() {
    let with = |name: &str, tensor: Tensor| {
        let mut model = whole_llama();
        model.insert(name.into(), tensor);
        source(&model, json!({}))
    };
    let bias = "model.layers.1.self_attn.q_proj.bias";
    with(bias, Tensor::random("bias", BF16, &[64])).refuses(EXPORT, &["no place", bias]);
    with("value_head.weight", Tensor::random("head", BF16, &[1, 64]))
        .refuses(EXPORT, &["no place", "value_head"]);
    with("model.norm.weight", Tensor::noise("norm", I32, &[64]))
        .refuses(EXPORT, &["model.norm.weight", "floats"]);
    source(&whole_llama(), json!({"num_hidden_layers": 1})).refuses(EXPORT, &["no place", "model.layers.1."]);
    source(&whole_llama(), json!({"num_hidden_layers": 3}))
        .refuses(EXPORT, &["lacks", "block 2 of `model.layers`"]);
    source(&whole_llama(), json!({"num_key_value_heads": 4}))
        .refuses(EXPORT, &["k_proj", "[32, 64], not [64, 64]"]);

    let mut headless = whole_llama();
    headless.remove("lm_head.weight");
    source(&headless, json!({})).refuses(EXPORT, &["lacks", "lm_head.weight"]);
    source(&headless, json!({"tie_word_embeddings": true})).ok(EXPORT);

    let mut model = mixtral();
    source(&model, changed(as_mixtral(), json!({"num_local_experts": 2})))
        .refuses(EXPORT, &["no place", "experts.2."]);
    model.remove("model.layers.1.block_sparse_moe.experts.1.w3.weight");
    source(&model, as_mixtral()).refuses(EXPORT, &["lacks", "experts.1.w3"]);
}

#[test]
fn quantised_weights_must_be_understood() {
    let unknown = json!({"quantization_config": {"quant_method": "novel"}});
    source(&whole_llama(), unknown).refuses(EXPORT, &["novel"]);

    let mut model = whole_llama();
    model.insert("lm_head.weight".into(), Tensor::random("head", F8_E4M3, &[100, 64]));
    assert_says(&source(&model, json!({})).ok(EXPORT)["warnings"], &["face value", "lm_head"]);
    let fp8 = json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}});
    source(&model, fp8).refuses(EXPORT, &["no scales", "lm_head"]);
}

#[test]
fn what_is_left_out_or_ignored_is_reported() {
    let mut model = whole_llama();
    model.insert("model.layers.0.self_attn.rotary_emb.inv_freq".into(), Tensor::random("rope", F32, &[8]));
    let mistral = json!({"model_type": "mistral", "architectures": null, "sliding_window": 16});
    let report = source(&model, mistral).ok(EXPORT);
    assert_says(&report["warnings"], &["sliding_window", "16"]);
    assert_says(&report, &["left out", "inv_freq"]);
}

#[test]
fn fp4_that_has_no_blocks_is_decoded_with_a_warning() {
    let sandbox = source(&mixtral(), as_mixtral());
    sandbox.ok("quantize src fp4 --format nvfp4 --exclude layers.0.block_sparse_moe.experts.1.w1");
    let report = sandbox.ok("cast fp4 x.gguf --dtype f32 --pre-tokenizer none");
    assert_says(
        &report["warnings"],
        &["differ in format", "blk.0.ffn_gate_exps", "whole number of blocks", "ffn_down_exps"],
    );
    sandbox.ok("dequantize x.gguf back --dtype f32");
    sandbox.ok("dequantize fp4 plain --dtype f32");
    let back = sandbox.load("back");
    for (name, tensor) in sandbox.load("plain") {
        assert!(relative_rms(&back[&name], &tensor) < 1e-6, "{name}");
    }
}

#[test]
fn a_params_file_stands_in_for_the_config_unless_a_key_would_be_lost() {
    let sandbox = source(&whole_llama(), json!({"rms_norm_eps": 1e-5}));
    sandbox.ok(EXPORT);
    sandbox.ok("rename src meta --to native");
    std::fs::remove_file(sandbox.path("meta/config.json")).unwrap();
    let params = json!({"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "norm_eps": 1e-5});
    sandbox.write_json("meta/params.json", params.clone());
    sandbox.ok("cast meta meta.gguf --dtype f32 --pre-tokenizer none");
    for name in ["x", "meta"] {
        sandbox.ok(&format!("dequantize {name}.gguf {name}-back --dtype f32"));
    }
    assert_eq!(sandbox.load("meta-back"), sandbox.load("x-back"));
    assert_eq!(sandbox.json("meta-back/config.json"), sandbox.json("x-back/config.json"));

    sandbox.write_json("meta/params.json", changed(params, json!({"use_scaled_rope": true})));
    sandbox
        .refuses("cast meta scaled.gguf --dtype f32 --pre-tokenizer none", &["use_scaled_rope", "--config"]);
}

#[test]
fn patterns_may_name_the_weights_of_another_dialect() {
    let sandbox = source(&whole_llama(), json!({}));
    sandbox.ok("rename src meta --to native");
    sandbox.ok("quantize meta x.gguf --format q8_0 --include attention.wq --pre-tokenizer none");
    assert_eq!(sandbox.ok("inspect x.gguf")["layouts"], json!({"Q8_0": 2}));
}

#[test]
fn a_given_config_must_agree_with_the_file() {
    let sandbox = source(&whole_llama(), json!({}));
    sandbox.ok(EXPORT);
    let llama3 =
        json!({"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0});
    let cases = [
        (json!({"rope_theta": 500000.0}), &["llama.rope.freq_base", "500000"][..]),
        (json!({"num_attention_heads": 8}), &["llama.attention.head_count"]),
        (json!({"rope_scaling": {"type": "linear", "factor": 2.0}}), &["llama.rope.scaling.type"]),
        (json!({"rope_scaling": llama3}), &["rope_freqs"]),
        (json!({"mlp_bias": true}), &["lacks", "ffn_down.bias"]),
        (json!({"hidden_act": "relu"}), &["hidden_act"]),
        (json!({"model_type": "qwen2", "architectures": null}), &["qwen2", "`llama`"]),
    ];
    for (changes, words) in cases {
        sandbox.write_json("given.json", changed(config(), changes));
        sandbox.refuses("dequantize x.gguf back --config given.json", words);
    }
    sandbox
        .write_json("given.json", changed(config(), json!({"model_type": "mistral", "architectures": null})));
    sandbox.ok("dequantize x.gguf back --config given.json");
    assert_eq!(sandbox.json("back/config.json")["model_type"], "mistral");
}

#[test]
fn a_rope_that_cannot_be_fitted_asks_for_the_config() {
    let rope = json!({"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 2.0, "high_freq_factor": 4.0});
    let sandbox = source(&whole_llama(), json!({"rope_scaling": rope}));
    sandbox.ok(EXPORT);
    sandbox.refuses("dequantize x.gguf back", &["rope_freqs", "--config"]);
    sandbox.ok("dequantize x.gguf back --config src/config.json");
}

#[test]
fn a_gguf_with_what_no_family_has_is_refused() {
    let cases: [(&[u8], &[u8], &[&str]); 4] = [
        (b"llama", b"alpac", &["`alpac`", "deepseek2"]),
        (
            b"blk.1.attn_v.weight\x02",
            b"blk.1.attn_w.weight\x02",
            &["blk.1.attn_w.weight", "lacks", "blk.1.attn_v.weight"],
        ),
        (b"llama.rope.freq_base", b"llama.rope.freq_bass", &["llama.rope.freq_bass", "--config"]),
        (b"llama.context_length", b"other.context_length", &["lacks", "llama.context_length"]),
    ];
    for (old, new, words) in cases {
        let sandbox = source(&whole_llama(), json!({}));
        sandbox.ok(EXPORT);
        patch(&sandbox, old, new);
        sandbox.refuses("dequantize x.gguf back", words);
    }
}
