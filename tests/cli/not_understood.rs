//! What ckptforge does not understand is copied bit for bit, and is never decoded, encoded or rounded.

use safetensors::Dtype::{BF16, F8_E4M3, F32, I32, U8};
use serde_json::{Value, json};

use crate::support::*;

const Q: &str = "model.layers.0.self_attn.q_proj";
const PLAIN: &str = "model.layers.0.mlp.up_proj.weight";

/// A source with a plain weight, and `tensors` of the module `Q`.
fn source(tensors: Vec<(&str, Tensor)>, block: Value) -> Sandbox {
    let mut model = model_of([PLAIN], &[64, 64]);
    model.extend(tensors.into_iter().map(|(name, tensor)| (format!("{Q}.{name}"), tensor)));
    let sandbox = Sandbox::with(&model);
    if !block.is_null() {
        sandbox.edit_json("src/config.json", |config| config["quantization_config"] = block);
    }
    sandbox
}

fn scale(shape: &[usize]) -> Tensor {
    Tensor::new(F32, shape, &vec![0.3; shape.iter().product()])
}

fn marker(value: Value) -> Tensor {
    let data = value.to_string().into_bytes();
    Tensor { dtype: U8, shape: vec![data.len()], data }
}

fn nvfp4(extra: (&'static str, Tensor)) -> Vec<(&'static str, Tensor)> {
    let codes = Tensor::noise("codes", U8, &[64, 32]);
    vec![
        ("weight", codes),
        ("weight_scale", Tensor::new(F8_E4M3, &[64, 4], &[2.0; 256])),
        ("weight_scale_2", scale(&[])),
        extra,
    ]
}

fn fp8(scales: &'static str, shape: &[usize]) -> Vec<(&'static str, Tensor)> {
    vec![("weight", Tensor::random("codes", F8_E4M3, &[64, 64])), (scales, scale(shape))]
}

/// Sources that must not be decoded, each with the word that names the cause.
fn sources() -> Vec<(&'static str, Sandbox)> {
    let blocks = || fp8("weight_scale_inv", &[1, 1]);
    let rotated = [
        fp8("weight_scale", &[]),
        vec![("comfy_quant", marker(json!({"format": "float8_e4m3fn", "convrot": true})))],
    ];
    let words = |rows, columns| Tensor::noise("words", I32, &[rows, columns]);
    let packed = vec![("qweight", words(8, 64)), ("qzeros", words(1, 8)), ("scales", scale(&[1, 64]))];
    let transforms = json!({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}});
    vec![
        ("comfy_quant", source(nvfp4(("comfy_quant", marker(json!({"format": "nvfp4"})))), Value::Null)),
        ("convrot", source(rotated.concat(), Value::Null)),
        (
            "svdquant_lora_a",
            source(
                nvfp4(("svdquant_lora_a", Tensor::random("low rank", BF16, &[4, 64]))),
                json!({"quant_method": "modelopt", "quant_algo": "NVFP4"}),
            ),
        ),
        ("gptq-or-awq", source(packed, Value::Null)),
        (
            "q_proj.scale",
            source(
                vec![("W_q", Tensor::noise("codes", U8, &[32, 64])), ("scale", scale(&[64, 1]))],
                Value::Null,
            ),
        ),
        ("novel", source(blocks(), json!({"quant_method": "novel"}))),
        (
            "interleaved",
            source(
                blocks(),
                json!({"quant_method": "fp8", "weight_block_size": [128, 128], "interleaved": true}),
            ),
        ),
        ("transform_config", source(fp8("weight_scale", &[64, 1]), transforms)),
    ]
}

#[test]
fn every_command_that_decodes_or_encodes_refuses_and_names_the_cause() {
    for (cause, sandbox) in sources() {
        for command in [
            "dequantize src out",
            "dequantize src out --allow-unscaled --allow-unmatched",
            "dequantize src out --exclude q_proj",
            "quantize src out --format fp8-channel",
            "hybrid src out --keep-experts 1",
        ] {
            sandbox.refuses(command, &[cause]);
        }
    }
}

#[test]
fn a_copy_keeps_every_bit_and_the_config() {
    for (cause, sandbox) in sources() {
        sandbox.ok("rename src shards --max-shard-size 1kB");
        assert_eq!(sandbox.load("shards"), sandbox.load("src"), "{cause}");
        assert_eq!(sandbox.read("shards/config.json"), sandbox.read("src/config.json"), "{cause}");

        sandbox.ok("rename src out --add-prefix text");
        let renamed: Model =
            sandbox.load("src").into_iter().map(|(name, tensor)| (format!("text.{name}"), tensor)).collect();
        assert_eq!(sandbox.load("out"), renamed, "{cause}");
    }
}

#[test]
fn cast_rounds_no_part_of_such_a_weight() {
    let mut casts = 0;
    for (cause, sandbox) in sources() {
        let output = sandbox.command("cast src out --dtype f16").output().unwrap();
        if output.status.code() == Some(2) {
            assert_says(&String::from_utf8_lossy(&output.stderr), &[cause]);
            continue;
        }
        let mut expected = sandbox.load("src");
        let mut found = sandbox.load("out");
        assert_ne!(found.remove(PLAIN), expected.remove(PLAIN));
        assert_eq!(found, expected, "{cause}");
        casts += 1;
    }
    assert!(casts > 0);
}

#[test]
fn inspect_and_verify_name_an_unknown_method() {
    let sandbox = source(fp8("weight_scale_inv", &[1, 1]), json!({"quant_method": "novel"}));
    assert_eq!(sandbox.ok("inspect src")["quant_method"], "novel");
    assert_says(&sandbox.text("inspect src"), &["novel"]);
    assert_says(&sandbox.ok("verify src")["not_checked"], &["novel"]);
    sandbox.ok("rename src out --verify");
}

#[test]
fn a_rename_warns_of_the_names_that_it_could_not_follow() {
    let block = json!({"quant_method": "novel", "modules_to_not_convert": ["model.layers.0.mlp.up_proj"], "overrides": {Q: 4}});
    let sandbox = source(fp8("weight_scale_inv", &[1, 1]), block);
    assert_says(&sandbox.ok("rename src out --strip-prefix model")["warnings"], &["novel", Q]);
    let block = &sandbox.json("out/config.json")["quantization_config"];
    assert_eq!(block["modules_to_not_convert"], json!(["layers.0.mlp.up_proj"]));
}

#[test]
fn a_key_map_does_not_permute_such_a_weight() {
    let sandbox = source(nvfp4(("comfy_quant", marker(json!({"format": "nvfp4"})))), Value::Null);
    sandbox
        .refuses("rename src out --map llama --to native --param head_dim=16", &["does not understand", Q]);
}

#[test]
fn lost_scales_are_not_taken_for_unscaled_fp8() {
    let codes = vec![("weight", Tensor::random("codes", F8_E4M3, &[64, 64]))];
    let sandbox = source(codes, json!({"quant_method": "fp8", "weight_block_size": [128, 128]}));
    sandbox.refuses("dequantize src out --allow-unscaled", &["no scale", Q]);
}

#[test]
fn a_declared_format_outranks_the_names() {
    let weights = json!({"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32});
    let block = json!({"quant_method": "compressed-tensors", "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}});
    source(fp8("weight_scale", &[64, 1]), block).refuses("dequantize src out", &["another format", Q]);
}

#[test]
fn experts_that_are_held_twice_are_refused() {
    let experts = "model.layers.0.mlp.experts";
    let mut model = model_of([format!("{experts}.down_proj")], &[2, 64, 64]);
    model.extend(model_of([0, 1].map(|expert| format!("{experts}.{expert}.down_proj.weight")), &[64, 64]));
    Sandbox::with(&model).refuses("quantize src out --format fp8-channel", &["twice", "experts.down_proj"]);
}
