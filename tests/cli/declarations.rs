//! `verify` judges configs and side files by the tensors alone. Every manifest here is deleted first.

use safetensors::Dtype::{self, *};
use serde_json::{Value, json};

use crate::formats::FORMATS;
use crate::hybrid::mixture;
use crate::mutations::document::{remove_manifests, set_metadata};
use crate::stored_formats::stored;
use crate::support::*;

const CONFIG: &str = "out/config.json";
const UP: &str = "model.layers.0.mlp.up_proj";

fn converted(sandbox: Sandbox, command: &str) -> Sandbox {
    sandbox.ok(command);
    remove_manifests(&sandbox, "out");
    sandbox.ok("verify out");
    sandbox
}

fn quantized(options: &str) -> Sandbox {
    converted(Sandbox::with(&llama()), &format!("quantize src out {options}"))
}

/// Checks that `verify` exits with 1 and says `words` after `edit`, and then undoes the edit.
#[track_caller]
fn assert_caught(sandbox: &Sandbox, file: &str, words: &[&str], edit: impl FnOnce(&mut Value)) {
    let sound = sandbox.read(file);
    sandbox.edit_json(file, edit);
    sandbox.fails(1, "verify out", words);
    sandbox.write(file, sound);
}

#[test]
fn an_emptied_config_fails_whatever_the_format() {
    let commands = FORMATS.map(|(options, ..)| format!("quantize src out {options}"));
    for command in commands.iter().map(String::as_str).chain(["rename src out", "compress src out"]) {
        let sandbox = converted(Sandbox::with(&llama()), command);
        for emptied in ["{}", ""] {
            sandbox.write(CONFIG, emptied);
            sandbox.fails(1, "verify out", &["config.json", "empty"]);
        }
    }
}

#[test]
fn a_config_that_was_empty_in_the_source_does_not_fail_the_conversion() {
    let sandbox = Sandbox::with(&llama());
    sandbox.write("src/config.json", "{}");
    sandbox.ok("rename src out --verify");
}

#[test]
fn a_removed_block_fails_where_one_could_describe_the_tensors() {
    let remove = |key: &'static str| {
        move |config: &mut Value| drop(config.as_object_mut().unwrap().shift_remove(key).unwrap())
    };
    for options in ["fp8-channel", "fp8-block", "mxfp8", "mxfp4", "nvfp4", "nvfp4 --layout modelopt"] {
        let sandbox = quantized(&format!("--format {options}"));
        assert_caught(&sandbox, CONFIG, &["leaves out modules", "up_proj"], remove("quantization_config"));
    }
    let hybrid = converted(mixture(), "hybrid src out --keep-experts 1");
    assert_caught(&hybrid, CONFIG, &["leaves out modules", "nf3"], remove("quantization_config"));
    let compressed = converted(Sandbox::with(&llama()), "compress src out");
    assert_caught(&compressed, CONFIG, &["lacks `dfloat11_config`"], remove("dfloat11_config"));

    let quanto = quantized("--format quanto");
    std::fs::remove_file(quanto.path("out/quanto_qmap.json")).unwrap();
    quanto.fails(1, "verify out", &["quanto_qmap.json"]);

    // NF3 outside a hybrid has no loader, and so no block.
    assert_says(&quantized("--format nf3").ok("verify out")["not_checked"], &["no config block", "up_proj"]);
}

#[test]
fn a_wrong_method_format_width_group_size_or_symmetry_is_named() {
    let sandbox = quantized("--format mxfp4");
    for (path, wrong) in [
        ("quant_method", json!("gptq")),
        ("quant_method", json!("compressed-tensor")),
        ("format", json!("nvfp4-pack-quantized")),
        ("config_groups/group_0/weights/num_bits", json!(8)),
        ("config_groups/group_0/weights/group_size", json!(16)),
        ("config_groups/group_0/weights/symmetric", json!(false)),
    ] {
        let key = format!("`{}`", path.rsplit('/').next().unwrap());
        assert_caught(&sandbox, CONFIG, &[&key], |config| {
            *config["quantization_config"].pointer_mut(&format!("/{path}")).unwrap() = wrong;
        });
    }
}

#[test]
fn a_wrong_bit_map_or_tier_is_named() {
    let sandbox = converted(mixture(), "hybrid src out --keep-experts 1");
    assert_caught(&sandbox, CONFIG, &["hybrid_bit_map", "layers.1.mlp.experts.2"], |config| {
        config["quantization_config"]["hybrid_bit_map"]["1"] = json!([4, 3, 3, 3]);
    });
    assert_caught(&sandbox, "out/mxfp8_tier.json", &["mxfp8_tier.json leaves out"], |tier| {
        tier["module_prefixes"].as_array_mut().unwrap().pop();
    });
}

#[test]
fn other_threads_or_another_member_order_in_df11_are_named() {
    let sandbox = converted(Sandbox::with(&llama()), "compress src out");
    assert_caught(&sandbox, CONFIG, &["threads_per_block"], |config| {
        config["dfloat11_config"]["threads_per_block"] = json!([256]);
    });
    // k_proj and v_proj have one size, so the tensors alone cannot tell their order.
    assert_caught(&sandbox, CONFIG, &["another order"], |config| {
        let patterns = config["dfloat11_config"]["pattern_dict"].as_object_mut().unwrap();
        let mut lists = patterns.values_mut().filter_map(Value::as_array_mut);
        lists.find(|members| members.len() == 7).unwrap().swap(1, 2);
    });
    set_metadata(&sandbox, "out/model.safetensors", "ckptforge.groups", None);
    assert_says(&sandbox.ok("verify out")["not_checked"], &["the order of the members", "model.layers"]);
}

#[test]
fn the_map_beside_a_single_file_is_read() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("quantize src one.safetensors");
    sandbox.edit_json("one_map.json", |map| map[UP]["weights"] = json!("qint8"));
    sandbox.fails(1, "verify one.safetensors", &["one_map.json gives another format", UP]);
}

#[test]
fn an_unknown_method_is_listed_as_not_checked_in_every_report() {
    let sandbox = Sandbox::with(&llama());
    sandbox.edit_json("src/config.json", |config| {
        config["quantization_config"] = json!({"quant_method": "novel", "bits": 3});
    });
    let named = "quant_method `novel` in config.json";
    let verification = sandbox.ok("verify src --report page.html");
    assert_says(&verification["not_checked"], &[named, "checksums", "model_type"]);
    assert!(!verification["checks"].to_string().contains("config"));
    assert_says(&String::from_utf8(sandbox.read("page.html")).unwrap(), &["Not checked", named]);
    assert_says(&sandbox.text("verify src"), &[&format!("not checked: {named}")]);

    assert_says(&sandbox.ok("rename src copy --verify")["not_checked"], &[named]);
    assert_says(&sandbox.text("rename src again --verify"), &[&format!("not checked: {named}")]);
}

#[test]
fn the_stored_outputs_pass_without_their_manifests() {
    let sandbox = stored();
    let quantised = sandbox.list("quantised").into_iter().map(|name| format!("quantised/{name}"));
    let outputs: Vec<String> = quantised.filter(|output| sandbox.path(output).is_dir()).collect();
    assert_eq!(outputs.len(), 20);
    for output in outputs.iter().map(String::as_str).chain(["chain", "df11-loader", "sharded"]) {
        remove_manifests(&sandbox, output);
        sandbox.ok(&format!("verify {output}"));
    }
}

/// The tensors of one quantised module: their last name, dtype and shape.
type Parts<'a> = &'a [(&'a str, Dtype, &'a [usize])];

/// A model in which [`UP`], of 256 by 256 values, is stored as `parts`, and the head is plain.
fn foreign(parts: Parts, config: Value) -> Sandbox {
    let mut model = model_of(["model.embed_tokens.weight", "lm_head.weight"], &[8, 256]);
    for (leaf, dtype, shape) in parts {
        model.insert(format!("{UP}.{leaf}"), Tensor::new(*dtype, shape, &vec![1.0; shape.iter().product()]));
    }
    let sandbox = Sandbox::new();
    sandbox.save("out/model.safetensors", &model);
    sandbox.write_json(CONFIG, config);
    sandbox
}

#[test]
fn packed_integers_are_judged_also_by_a_block_under_text_config() {
    let weights =
        json!({"num_bits": 4, "type": "int", "symmetric": true, "strategy": "group", "group_size": 32});
    let block = json!({
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head", "re:.*self_attn.*"],
        "config_groups": {"group_0": {"targets": ["Linear"], "input_activations": null, "weights": weights}},
    });
    let parts: Parts = &[("weight_packed", I32, &[256, 32]), ("weight_scale", BF16, &[256, 8])];
    let sandbox = foreign(parts, json!({"text_config": {"quantization_config": block}}));
    assert_says(&sandbox.ok("verify out")["checks"], &["config"]);
    for (key, wrong) in [("num_bits", json!(8)), ("group_size", json!(128)), ("symmetric", json!(false))] {
        assert_caught(&sandbox, CONFIG, &["text_config.quantization_config", UP], |config| {
            config["text_config"]["quantization_config"]["config_groups"]["group_0"]["weights"][key] = wrong;
        });
    }
}

#[test]
fn hf_quant_config_is_enough_to_describe_a_modelopt_export() {
    let parts: Parts = &[
        ("weight", U8, &[256, 128]),
        ("weight_scale", F8_E4M3, &[256, 16]),
        ("weight_scale_2", F32, &[]),
        ("input_scale", F32, &[]),
    ];
    let sandbox = foreign(parts, json!({"model_type": "llama"}));
    let block = json!({"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]});
    let file = "out/hf_quant_config.json";
    sandbox.write_json(file, json!({"producer": {"name": "modelopt"}, "quantization": block}));
    assert_says(&sandbox.ok("verify out")["checks"], &["config"]);
    assert_caught(&sandbox, file, &["hf_quant_config.json", "quant_algo"], |export| {
        export["quantization"]["quant_algo"] = json!("FP8");
    });
}

#[cfg(unix)]
#[test]
fn deepseek_v4_flash_passes_as_it_was_released() {
    let sandbox = crate::dsv4::flash();
    let block = json!({
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    });
    let config = json!({"model_type": "deepseek_v4", "expert_dtype": "fp4", "quantization_config": block});
    sandbox.write_json("src/config.json", config);
    assert_says(&sandbox.ok("verify src")["checks"], &["config"]);
    sandbox.edit_json("src/config.json", |config| config["expert_dtype"] = json!("fp8"));
    sandbox.fails(1, "verify src", &["expert_dtype"]);
}
