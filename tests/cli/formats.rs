//! Every format there and back. `tests/interop` compares their bits with the real libraries'.

use safetensors::Dtype::{self, *};
use serde_json::json;

use crate::support::*;

/// Options, the layout that they give, and the relative RMS error that is usual for it.
pub const FORMATS: [(&str, &str, f64); 25] = [
    ("--qtype qfloat8", "quanto", 0.026),
    ("--qtype e5m2", "quanto", 0.051),
    ("--qtype qfloat8_e4m3fnuz", "quanto", 0.026),
    ("--qtype qint8", "quanto", 0.006),
    ("--qtype qint4", "quanto-packed", 0.08),
    ("--qtype qint2", "quanto-packed", 0.41),
    ("--format fp8-channel", "fp8-channel", 0.026),
    ("--format fp8-block", "fp8-block", 0.026),
    ("--format fp8-block --layout compressed-tensors", "fp8-block/compressed-tensors", 0.026),
    ("--format fp8-block --layout deepseek-v4", "fp8-block/deepseek", 0.026),
    ("--format fp8-comfy", "fp8-comfy", 0.026),
    ("--format fp8-comfy --layout legacy", "fp8-comfy/legacy", 0.026),
    ("--format mxfp8 --layout modelopt", "mxfp8", 0.026),
    ("--format mxfp8 --scale-rule floor", "mxfp8", 0.028),
    ("--format mxfp4", "mxfp4", 0.11),
    ("--format mxfp4 --layout modelopt --scale-rule ceil", "mxfp4/modelopt", 0.11),
    ("--format mxfp4 --scale-rule floor", "mxfp4", 0.11),
    ("--format nvfp4", "nvfp4", 0.096),
    ("--format nvfp4 --layout modelopt", "nvfp4/modelopt", 0.096),
    ("--format nf3", "nf3", 0.16),
    ("--format nf3 --scale-rule absmax", "nf3", 0.17),
    ("--format int4 --group-size 32", "int-packed", 0.075),
    ("--format int4 --group-size 32 --asymmetric", "int-packed", 0.065),
    ("--format int8", "int8", 0.006),
    ("--format int8-convrot --group-size 16", "int8-convrot", 0.007),
];

/// With one weight that takes several blocks, and whose edges are ragged.
fn model() -> Model {
    let mut model = llama();
    model.extend(model_of(["model.layers.1.mlp.down_proj.weight"], &[333, 864]));
    model
}

#[test]
fn every_format_verifies_and_comes_back_close_with_nothing_left_over() {
    let model = model();
    let sandbox = Sandbox::with(&model);
    for (options, layout, usual) in FORMATS {
        let common = "--include *_proj --verify --force --max-shard-size 100kB";
        sandbox.ok(&format!("quantize src out {options} {common}"));
        assert_eq!(sandbox.ok("inspect out")["layouts"], json!({layout: 14}));
        sandbox.ok("dequantize out back --force");
        let back = sandbox.load("back");
        assert!(back.keys().eq(model.keys()), "{options}");
        for (name, tensor) in &model {
            let error = relative_rms(&back[name], tensor);
            assert!(
                if name.contains("_proj") {
                    (0.7 * usual..1.3 * usual).contains(&error)
                } else {
                    back[name] == *tensor
                },
                "{options} {name} {error}"
            );
        }
        assert_eq!(
            sandbox.list("back"),
            ["ckptforge.json", "config.json", "model.safetensors", "tokenizer.json"]
        );
        assert_eq!(sandbox.json("back/config.json"), sandbox.json("src/config.json"));
    }
}

#[test]
fn a_chain_through_any_format_equals_its_steps() {
    let sandbox = Sandbox::with(&model());
    for stage in [
        "qtype = 'qint2'",
        "format = 'fp8-block'",
        "format = 'fp8-comfy'",
        "format = 'nvfp4'",
        "format = 'nf3'",
    ] {
        let stages = [
            format!("kind = 'quantize'\n{stage}"),
            "kind = 'dequantize'\ndtype = 'f32'".into(),
            "kind = 'cast'\ndtype = 'f16'".into(),
            "kind = 'quantize'\nformat = 'nvfp4'".into(),
        ];
        let mut source = "src".to_owned();
        for (index, stage) in stages.iter().enumerate() {
            sandbox.write("step.toml", format!("[[stage]]\n{stage}"));
            sandbox.ok(&format!("run {source} step{index} --recipe step.toml --force"));
            source = format!("step{index}");
        }
        sandbox.write("chain.toml", stages.map(|stage| format!("[[stage]]\n{stage}\n")).concat());
        sandbox.ok("run src chain --recipe chain.toml --force --verify");
        assert_eq!(
            (sandbox.load("chain"), sandbox.json("chain/config.json")),
            (sandbox.load(&source), sandbox.json("step3/config.json"))
        );
    }
}

#[test]
fn fused_siblings_share_one_global_scale_across_shards() {
    let mut model = llama();
    let name = "model.layers.0.self_attn.v_proj.weight";
    model.insert(name.into(), model[name].with_value(3, -8.0));
    let sandbox = Sandbox::with(&model);
    sandbox.ok("quantize src out --format nvfp4 --layout modelopt --max-shard-size 1");
    let output = sandbox.load("out");
    let is_shared = ATTENTION
        .map(|module| output[&format!("model.layers.0.{module}.weight_scale_2")].values() == [8.0 / 2688.0]);
    assert_eq!(is_shared, [true, true, true, false]);
    assert_eq!(sandbox.json("out/config.json")["quantization_config"]["quant_algo"], "W4A16_NVFP4");

    let warnings = sandbox.ok("quantize src split --format nvfp4 --exclude layers.1.mlp.up_proj")["warnings"]
        .to_string();
    assert_says(&warnings, &["different formats", "model.layers.1.mlp.gate_proj"]);
    assert!(!warnings.contains("self_attn"));
}

#[test]
fn stacked_experts_are_quantised_in_a_layout_that_their_loader_reads() {
    let mut model = model_of(["m.mlp.experts.gate_up_proj"], &[3, 260, 64]);
    model.extend(model_of(["m.mlp.experts.down_proj"], &[3, 64, 160]));
    let sandbox = Sandbox::with(&model);
    sandbox.ok("rename src apart --to per-expert");
    for format in ["fp8-block", "nvfp4"] {
        sandbox.ok(&format!("quantize apart expected --format {format} --force"));
        sandbox.ok(&format!("quantize src direct --format {format} --force --verify"));
        assert_eq!(sandbox.load("direct"), sandbox.load("expected"));
    }
    sandbox.ok("rename src granite --to granite");
    assert_says(
        &sandbox.ok("quantize granite blocks --format fp8-block --verify")["loaders"],
        &["not transformers"],
    );
    assert_eq!(sandbox.load("blocks")["m.block_sparse_moe.input_linear.weight_scale_inv"].shape, [3, 3, 1]);
    sandbox.refuses("quantize src bad --include experts", &["quanto takes only"]);
}

#[test]
fn formats_of_one_family_share_a_config() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("quantize src half --format mxfp8 --include self_attn");
    sandbox.ok("quantize half both --format nvfp4 --include mlp --verify");
    let block = sandbox.json("both/config.json")["quantization_config"].clone();
    assert_eq!(
        (&block["format"], block["config_groups"]["group_1"]["targets"].as_array().unwrap().len()),
        (&json!("mixed-precision"), 6)
    );
    sandbox.ok("dequantize both again --include mlp --verify");
    assert_eq!(sandbox.json("again/config.json"), sandbox.json("half/config.json"));
}

#[test]
fn options_that_a_format_lacks_are_refused() {
    let sandbox = Sandbox::with(&llama());
    sandbox.refuses(
        "quantize src out --format nf3 --scale-rule ceil",
        &["--format nf3 takes no --scale-rule ceil"],
    );
    sandbox.refuses("quantize src out --format nvfp4 --layout legacy", &["takes no --layout legacy"]);
    sandbox.refuses("quantize src out --format mxfp8 --qtype qint8", &["takes no --qtype"]);
    sandbox.refuses("quantize src out --format int8 --asymmetric", &["takes no --asymmetric"]);
    sandbox.refuses("quantize src out --format nvfp4 --group-size 32", &["takes no --group-size 32"]);
    sandbox.refuses("quantize src out --format int4 --group-size 0", &["[32, 64, 128]"]);
    Sandbox::with(&[("m.weight".into(), Tensor::new(F32, &[1, 32], &[40.0; 32]))].into())
        .refuses("quantize src out --format nf3", &["m.weight", "32 or more"]);
}

fn bytes(dtype: Dtype, shape: &[usize], data: &[u8]) -> Tensor {
    Tensor { dtype, shape: shape.into(), data: data.into() }
}

#[test]
fn deepseeks_fp4_and_fp8_decode_with_their_scales_in_other_shards() {
    let sandbox = Sandbox::new();
    let codes = [
        ("a.weight".into(), bytes(I8, &[1, 16], &[0xa1; 16])),
        ("b.weight".into(), bytes(F8_E4M3, &[129, 1], &[0x3c; 129])),
    ];
    let scales = [
        ("a.scale".into(), bytes(F8_E8M0, &[1, 1], &[0x80])),
        ("b.scale".into(), bytes(F8_E8M0, &[2, 1], &[0x7e, 0x81])),
    ];
    sandbox.save("src/model-00001-of-00002.safetensors", &codes.into());
    sandbox.save("src/model-00002-of-00002.safetensors", &scales.into());
    sandbox.write_json("src/config.json", json!({"torch_dtype": "float16", "expert_dtype": "fp4", "quantization_config": {"quant_method": "fp8"}}));
    sandbox.ok("dequantize src out");
    let expected = [
        ("a.weight", Tensor::new(F16, &[1, 32], &[1.0, -2.0].repeat(16))),
        ("b.weight", Tensor::new(F16, &[129, 1], &[&[0.75; 128][..], &[6.0]].concat())),
    ];
    assert_eq!(sandbox.load("out"), expected.map(|(name, tensor)| (name.to_owned(), tensor)).into());
    assert_eq!(sandbox.json("out/config.json"), json!({"torch_dtype": "float16"}));
}

#[test]
fn what_cannot_be_decoded_rightly_is_refused() {
    let with = |more: &[(&str, Tensor)]| {
        let parts =
            [("m.weight", bytes(F8_E4M3, &[2, 200], &[0x7e; 400]))].into_iter().chain(more.iter().cloned());
        Sandbox::with(&parts.map(|(name, tensor)| (name.to_owned(), tensor)).collect())
    };
    let bare = with(&[]);
    bare.refuses("dequantize src out", &["m.weight", "--allow-unscaled"]);
    bare.ok("dequantize src out --allow-unscaled");
    assert_eq!(bare.load("out")["m.weight"], Tensor::new(BF16, &[2, 200], &[448.0; 400]));
    with(&[("m.weight_scale_inv", Tensor::random("s", F32, &[1, 3]))])
        .refuses("dequantize src out", &["do not fit blocks"]);
    with(&[("m.weight_scale", Tensor::random("s", F32, &[7]))])
        .refuses("dequantize src out --allow-unscaled", &["m.weight_scale", "do not fit"]);
    with(&[("m.weight_scale", Tensor::new(F32, &[], &[1000.0]))])
        .refuses("dequantize src out --dtype f16", &["m.weight", "too large for F16"]);
    Sandbox::with(&llama()).refuses("dequantize src out", &["no quantised weight"]);
}

#[test]
fn another_tools_packed_quanto_weight_needs_its_shape() {
    let sandbox = Sandbox::with(&model_of(["odd.weight"], &[6, 192]));
    sandbox.ok("quantize src ours --qtype qint4");
    sandbox.ok("rename ours renamed --add-prefix p");
    sandbox.ok("dequantize renamed expected");
    sandbox.save("theirs.safetensors", &sandbox.load("ours"));
    sandbox.refuses("dequantize theirs.safetensors back", &["odd.weight", "--shapes"]);
    sandbox.ok("dequantize theirs.safetensors back --shapes src");
    assert_eq!(sandbox.load("back")["odd.weight"], sandbox.load("expected")["p.odd.weight"]);
}

#[test]
fn a_quantised_head_is_not_ignored_under_its_old_name() {
    let sandbox = Sandbox::with(&llama());
    let quantize = json!({"kind": "quantize", "format": "fp8-block", "include": "lm_head"});
    sandbox.write_json(
        "recipe.json",
        json!({"stage": [quantize, {"kind": "rename", "sub": ["lm_head", "head"]}]}),
    );
    sandbox.ok("run src out --recipe recipe.json");
    let ignored = &sandbox.json("out/config.json")["quantization_config"]["modules_to_not_convert"];
    assert_eq!(ignored, &json!(["model.embed_tokens"]));
}
