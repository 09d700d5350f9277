//! Decompressing files that have none of our records, as other tools write them.

use serde_json::{Value, json};

use crate::support::*;

/// Compresses `src`, and saves only the tensors as `theirs/model.safetensors`, beside the config.
fn as_theirs(sandbox: &Sandbox, patterns: &str) -> Model {
    sandbox.ok(&format!("compress src ours --patterns {patterns}"));
    let stored = sandbox.load("ours");
    sandbox.save("theirs/model.safetensors", &stored);
    sandbox.write("theirs/config.json", sandbox.read("ours/config.json"));
    stored
}

fn set_in_config(sandbox: &Sandbox, key: &str, value: Value) {
    sandbox.edit_json("theirs/config.json", |config| config[key] = value);
}

fn add(model: &mut Model, prefix: &str, names: &str, shape: &[usize]) {
    model.extend(model_of(names.split(' ').map(|name| format!("{prefix}{name}")), shape));
}

#[test]
fn a_llama_needs_no_shapes_and_is_a_source_for_other_commands() {
    let sandbox = Sandbox::with(&llama());
    as_theirs(&sandbox, "llama");
    assert_says(&sandbox.ok("decompress theirs back")["stages"], &["hidden size"]);
    assert_eq!(sandbox.load("back"), llama());
    sandbox.ok("quantize theirs through");
    sandbox.ok("quantize src direct");
    assert_eq!(sandbox.load("through"), sandbox.load("direct"));

    // Another config does not take the pattern_dict away.
    sandbox.ok("decompress theirs configured --config src/config.json");
    assert_eq!(sandbox.load("configured"), llama());
}

#[test]
fn sizes_that_disagree_are_refused() {
    let sandbox = Sandbox::with(&llama());
    as_theirs(&sandbox, "llama");
    set_in_config(&sandbox, "vocab_size", json!(50));
    sandbox.refuses("decompress theirs back", &["lm_head.weight", "--shapes"]);
    set_in_config(&sandbox, "hidden_size", json!(32));
    sandbox.refuses("decompress theirs back", &["model.layers.{0,1}.mlp.down_proj.weight", "--shapes"]);
    sandbox.write_json("shapes.json", json!({"lm_head.weight": [3, 3]}));
    set_in_config(&sandbox, "hidden_size", json!(64));
    set_in_config(&sandbox, "vocab_size", json!(100));
    sandbox.refuses("decompress theirs back --shapes shapes.json", &["6400 values", "[3, 3]"]);
}

#[test]
fn a_role_that_does_not_tell_the_shape_is_refused() {
    let mut model = Model::new();
    let members = ["self_attn.kv_b_proj", "cross_attn.k_proj", "mlp.w2", "odd"];
    add(&mut model, "h.0.", &members.map(|member| format!("{member}.weight")).join(" "), &[32, 8]);
    add(&mut model, "h.0.", "input_layernorm.weight", &[16]);
    add(&mut model, "h.0.", "odd.bias", &[32]);
    let sandbox = Sandbox::with(&model);
    sandbox.write_json("patterns.json", json!({r"h\.\d+": members}));
    as_theirs(&sandbox, "patterns.json");
    let listed = "for h.0.cross_attn.k_proj.weight, h.0.mlp.w2.weight, h.0.self_attn.kv_b_proj.weight;";
    sandbox.refuses("decompress theirs back", &[listed]);

    sandbox.ok("decompress theirs back --shapes src");
    assert_eq!(sandbox.load("back"), model);
    sandbox.extract_recipe("back", "recipe.json");
    std::fs::remove_dir_all(sandbox.path("src")).unwrap();
    sandbox.ok("run theirs again --recipe recipe.json");
    assert_eq!(sandbox.contents("again"), sandbox.contents("back"));
}

#[test]
fn comfyui_files_that_differ_in_one_member_are_told_apart() {
    for (preset, modulation) in [("comfy-zimage", 0), ("comfy-lumina2", 1)] {
        let mut model = Model::new();
        for block in ["layers.0.", "layers.1.", "noise_refiner.0.", "context_refiner.0."] {
            add(
                &mut model,
                block,
                "attention.qkv.weight feed_forward.w1.weight feed_forward.w3.weight",
                &[48, 16],
            );
            add(&mut model, block, "attention.out.weight feed_forward.w2.weight", &[16, 48]);
            add(&mut model, block, "attention_norm1.weight ffn_norm1.weight", &[16]);
            if block != "context_refiner.0." {
                add(&mut model, block, &format!("adaLN_modulation.{modulation}.weight"), &[64, 4]);
                add(&mut model, block, &format!("adaLN_modulation.{modulation}.bias"), &[64]);
            }
        }
        let sandbox = Sandbox::with(&model);
        as_theirs(&sandbox, preset);
        assert_says(&sandbox.ok("decompress theirs/model.safetensors back")["warnings"], &[preset]);
        assert_eq!(sandbox.load("back"), model);
    }
}

#[test]
fn any_other_file_with_no_config_needs_its_dict() {
    let sandbox = Sandbox::with(&llama());
    as_theirs(&sandbox, "llama");
    sandbox.refuses("decompress theirs/model.safetensors back", &["--patterns", "could fit: llama"]);
    sandbox.refuses("decompress theirs/model.safetensors back --patterns phi4", &["7 members, but 4"]);
    for (index, patterns) in ["llama", "theirs/config.json"].iter().enumerate() {
        sandbox.ok(&format!("decompress theirs/model.safetensors back{index} --patterns {patterns}"));
        assert_eq!(sandbox.load(&format!("back{index}")), llama());
    }
}

#[test]
fn a_missing_file_of_a_group_is_noticed() {
    let sandbox = Sandbox::with(&llama());
    let stored = as_theirs(&sandbox, "llama");
    set_in_config(&sandbox, "num_hidden_layers", json!(2));
    let without = |prefixes: &[&str]| {
        let mut rest = stored.clone();
        rest.retain(|name, _| !prefixes.iter().any(|prefix| name.starts_with(prefix)));
        sandbox.save("theirs/model.safetensors", &rest);
    };
    for layer in ["model.layers.0", "model.layers.1"] {
        without(&[layer]);
        sandbox.refuses("decompress theirs back", &["not whole", layer]);
    }
    without(&["model.layers", "model.embed", "lm_head"]);
    sandbox.refuses("decompress theirs back", &["no file holds any"]);
    without(&["lm_head"]);
    assert_says(&sandbox.ok("decompress theirs back")["warnings"], &["is one missing? lm_head"]);
}

#[test]
fn a_head_is_dropped_only_if_it_is_tied_and_identical() {
    for (tie, is_copy, is_dropped) in [
        (json!(true), true, true),
        (json!(true), false, false),
        (json!(false), true, false),
        (Value::Null, true, false),
    ] {
        let mut model = llama();
        let embedding = &model["model.embed_tokens.weight"];
        let head = if is_copy { embedding.clone() } else { embedding.with_value(6399, 1.0) };
        model.insert("lm_head.weight".into(), head);
        let sandbox = Sandbox::with(&model);
        as_theirs(&sandbox, "llama");
        set_in_config(&sandbox, "tie_word_embeddings", tie.clone());
        let warnings = sandbox.ok("decompress theirs back")["warnings"].to_string();
        assert_eq!(warnings.contains("both are kept"), tie.is_null());
        model.retain(|name, _| !is_dropped || name != "lm_head.weight");
        assert_eq!(sandbox.load("back"), model);
    }
}

#[test]
fn the_pickles_of_the_first_version_are_refused_by_name() {
    let sandbox = Sandbox::new();
    sandbox.write("old/model_layers_0.pkl", b"\x80\x04\x95");
    for source in ["old", "old/model_layers_0.pkl"] {
        sandbox.refuses(&format!("decompress {source} back"), &["DFloat11 0.1.0"]);
    }
    sandbox.write("old/decode.ptx", "");
    sandbox.save("old/model.safetensors", &model_of(["model.norm.weight"], &[8]));
    sandbox.refuses("rename old back --add-prefix a.", &["DFloat11 0.1.0"]);
}
