//! No config block or side file outlives its truth.

use safetensors::Dtype::{F8_E4M3, F32};
use serde_json::json;

use crate::support::*;

#[test]
fn a_block_is_found_and_removed_wherever_loaders_look() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("quantize src q --format fp8-block");
    let block = sandbox.json("q/config.json")["quantization_config"].take();
    let weights = sandbox.load("q");
    let homes = [
        ("config.json", json!({"kept": 1, "text_config": {"quantization_config": block}})),
        ("config.json", json!({"kept": 1, "compression_config": block})),
        ("params.json", json!({"kept": 1, "quantization_config": block})),
    ];
    for (index, (file, contents)) in homes.into_iter().enumerate() {
        sandbox.save(&format!("in-{index}/model.safetensors"), &weights);
        sandbox.write_json(&format!("in-{index}/{file}"), contents);
        sandbox.ok(&format!("dequantize in-{index} out-{index}"));
        let after = sandbox.json(&format!("out-{index}/{file}"));
        assert_eq!(after["kept"], 1);
        assert!(!after.to_string().contains("fp8"), "{after}");

        sandbox.ok(&format!("rename in-{index} moved-{index} --sub embed_tokens tokens"));
        let after = sandbox.json(&format!("moved-{index}/{file}")).to_string();
        assert!(after.contains("model.tokens") && !after.contains("embed_tokens"), "{after}");
    }
}

#[test]
fn modelopts_own_file_and_the_kv_cache_scales_go_with_the_quantisation() {
    let module = "model.layers.0.self_attn.k_proj";
    let mut model = Model::from([(format!("{module}.weight"), Tensor::random("codes", F8_E4M3, &[64, 64]))]);
    for name in ["weight_scale", "input_scale", "k_scale"] {
        model.insert(format!("{module}.{name}"), Tensor::new(F32, &[], &[0.5]));
    }
    let sandbox = Sandbox::with(&model);
    sandbox.write_json(
        "src/hf_quant_config.json",
        json!({"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}),
    );
    sandbox.ok("verify src");
    assert_says(&sandbox.ok("dequantize src out --verify")["stages"], &["KV-cache scales removed"]);
    assert_eq!(Vec::from_iter(sandbox.load("out").into_keys()), [format!("{module}.weight")]);
    assert!(!sandbox.path("out/hf_quant_config.json").exists());
}

#[test]
fn a_block_is_true_when_half_of_a_stack_is_excluded() {
    let experts = "model.layers.0.mlp.experts";
    let mut model = model_of([format!("{experts}.gate_up_proj")], &[2, 256, 128]);
    model.extend(model_of([format!("{experts}.down_proj")], &[2, 128, 128]));
    let sandbox = Sandbox::with(&model);
    let report = sandbox.ok("quantize src out --format fp8-block --exclude down_proj --verify");
    assert_says(&report["warnings"], &["experts.down_proj"]);
    let listed = &sandbox.json("out/config.json")["quantization_config"]["modules_to_not_convert"];
    assert_eq!(*listed, json!(["lm_head", format!("{experts}.down_proj")]));
}

#[test]
fn the_config_stops_promising_powers_of_two() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("quantize src q --format fp8-block --layout deepseek-v4 --include self_attn");
    assert_eq!(sandbox.json("q/config.json")["quantization_config"]["scale_fmt"], "ue8m0");
    sandbox.ok("quantize q out --format fp8-block");
    assert!(sandbox.json("out/config.json")["quantization_config"]["scale_fmt"].is_null());
}

#[test]
fn a_quanto_map_that_no_longer_fits_its_file_is_pointed_out() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("quantize src x.safetensors");
    assert_says(&sandbox.ok("cast src x.safetensors --dtype f16 --force")["warnings"], &["x_map.json"]);
}

#[test]
fn a_bit_map_follows_its_layers() {
    let weights = (0..2).flat_map(|expert| {
        MLP.map(|module| module.replace("mlp", &format!("model.layers.1.mlp.experts.{expert}")) + ".weight")
    });
    let sandbox = Sandbox::with(&model_of(weights, &[64, 64]));
    sandbox.write_json("bits.json", json!({"1": [3, 4]}));
    sandbox.ok("hybrid src mixed --bit-map bits.json");
    sandbox.ok(r"rename mixed out --sub layers\.1 layers.5 --verify");
    assert_eq!(
        sandbox.json("out/config.json")["quantization_config"]["hybrid_bit_map"],
        json!({"5": [3, 4]})
    );
}
