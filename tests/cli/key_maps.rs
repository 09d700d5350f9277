//! Choosing maps and dialects, params, and maps that users write.

use serde_json::json;

use crate::manual::{Page, in_repository};
use crate::support::*;

const BUILT_IN: &str = "dsv3 dsv4 experts flux flux2 hunyuan-video llama ltx ltx2 mistral sd-unet sd-vae sd3 sdxl-vae umt5 wan zimage";

#[test]
fn every_built_in_map_is_listed_and_prints_as_its_file() {
    let sandbox = Sandbox::new();
    let listed = sandbox.ok("maps");
    let names: Vec<&str> =
        listed["maps"].as_array().unwrap().iter().map(|map| map["name"].as_str().unwrap()).collect();
    assert_eq!(names, Vec::from_iter(BUILT_IN.split_whitespace()));
    for name in names {
        let file = std::fs::read_to_string(fixture(&format!("../../mappings/keys/{name}.toml"))).unwrap();
        assert_eq!(sandbox.text(&format!("maps {name}")), file);
    }
    assert_says(&sandbox.text("maps"), &["hf-per-expert", "(input only)"]);
    sandbox.refuses("maps dsv5", &["dsv3, dsv4"]);
}

#[test]
fn a_copy_of_a_built_in_map_does_what_it_does_and_the_manifest_keeps_it() {
    let sandbox = Sandbox::with(&llama());
    sandbox.write("mine.toml", sandbox.text("maps llama"));
    sandbox.ok("rename src picked --to native --param head_dim=16");
    sandbox.ok("rename src copied --map mine.toml --param head_dim=16");
    assert_eq!(sandbox.load("copied"), sandbox.load("picked"));
    sandbox.extract_recipe("picked", "recorded.json");
    assert_eq!(sandbox.json("recorded.json")["stage"][0]["map"]["about"], "Llama");
    sandbox.ok("run src again --recipe recorded.json");
    assert_eq!(sandbox.load("again"), sandbox.load("picked"));
}

#[test]
fn head_dim_is_never_guessed() {
    let sandbox = Sandbox::with(&llama());
    sandbox.refuses("rename src out --to native", &["--param head_dim=N"]);
    sandbox.refuses("rename src out --to native --param headdim=16", &["no such param"]);
    sandbox.refuses("rename src out --to native --param head_dim", &["NAME=N"]);
    sandbox.ok("rename src given --to native --param head_dim=16");
    sandbox.write_json(
        "src/config.json",
        json!({"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}),
    );
    sandbox.ok("rename src derived --to native");
    assert_eq!(sandbox.load("derived"), sandbox.load("given"));
    sandbox.refuses("rename src out --to native --param head_dim=8", &["not 4 heads", "not 2 heads"]);
}

#[test]
fn a_config_is_made_from_params_json() {
    let sandbox = Sandbox::with(&llama());
    sandbox
        .ok("rename src/model.safetensors native/consolidated.safetensors --to native --param head_dim=16");
    sandbox.write_json("native/params.json", json!({"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "multiple_of": 32, "use_scaled_rope": true}));
    assert_says(&sandbox.ok("rename native hf --to hf")["warnings"], &["use_scaled_rope"]);
    assert_eq!(sandbox.load("hf/model.safetensors"), llama());
    let expected = json!({
        "model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4,
        "num_key_value_heads": 2, "vocab_size": 100, "intermediate_size": 160, "tie_word_embeddings": false,
    });
    assert_eq!(sandbox.json("hf/config.json"), expected);
    sandbox.ok("rename native/consolidated.safetensors lone --to hf --config native/params.json");
    assert_eq!(sandbox.json("lone/config.json"), expected);
}

#[test]
fn every_key_is_accounted_for() {
    let mut model = llama();
    model.extend(model_of(["model.layers.0.self_attn.rotary_emb.inv_freq", "xmodel.norm.weight"], &[8]));
    let sandbox = Sandbox::with(&model);
    assert!(sandbox.ok("inspect src")["family"].is_null());
    let command = "rename src out --to native --param head_dim=16";
    sandbox.refuses(command, &["closest is llama", "xmodel.norm.weight"]);
    sandbox.refuses(&format!("{command} --drop xmodel"), &["no entry for", "inv_freq"]);
    sandbox.refuses("rename src out --map flux", &["knows none of these names"]);
    sandbox.refuses("rename src out --map llama --to diffusers", &["no dialect `diffusers`"]);
    sandbox.refuses("rename src out --map lama", &["neither a file nor a built-in map"]);
    sandbox.ok(&format!("{command} --drop rotary_emb --unmapped keep"));
    assert_eq!(sandbox.load("out")["xmodel.norm.weight"], model["xmodel.norm.weight"]);
}

#[test]
fn names_that_two_dialects_read_differently_need_from() {
    let model = model_of(["m.0.mlp.experts.gate_up_proj", "m.0.mlp.experts.down_proj"], &[2, 4, 4]);
    let sandbox = Sandbox::with(&model);
    sandbox.ok("rename src plain --to per-expert");
    sandbox.write_json("src/config.json", json!({"model_type": "qwen3_vl_moe"}));
    sandbox.refuses(
        "rename src out --to per-expert",
        &["both `stacked` and `stacked-transposed`", "m.0.mlp.experts."],
    );
    sandbox.ok("rename src out --to per-expert --from stacked-transposed");
    assert_ne!(sandbox.load("out"), sandbox.load("plain"));
    sandbox.write_json("src/config.json", json!({"model_type": "gpt_oss"}));
    sandbox
        .refuses("rename src oss --map experts --from stacked --to per-expert", &["not for this model type"]);
}

#[test]
fn an_experts_tensor_that_no_rule_has_is_not_carried() {
    let model = model_of(
        [
            "m.mlp.experts.0.down_proj.weight",
            "m.mlp.experts.0.down_proj.bias",
            "m.mlp.shared_experts.down_proj.bias",
        ],
        &[2, 2],
    );
    Sandbox::with(&model).refuses(
        "rename src out --map experts --to stacked",
        &["no entry for m.mlp.experts.0.down_proj.bias;"],
    );
}

#[test]
fn deepseek_v3_takes_its_scales_and_its_config_along() {
    let module = "model.layers.3.self_attn.kv_a_proj_with_mqa";
    let mut model = model_of(
        [
            "lm_head.weight",
            "model.layers.3.self_attn.q_a_layernorm.weight",
            "model.layers.3.mlp.experts.0.up_proj.weight",
        ],
        &[2, 2],
    );
    model.extend(model_of(
        ["gate", "down"].map(|part| format!("model.layers.3.mlp.experts.0.{part}_proj.weight")),
        &[2, 2],
    ));
    model.insert(format!("{module}.weight"), Tensor::noise("w", safetensors::Dtype::F8_E4M3, &[576, 128]));
    model.insert(format!("{module}.weight_scale_inv"), Tensor::noise("s", safetensors::Dtype::F32, &[5, 1]));
    let sandbox = Sandbox::with(&model);
    sandbox.write_json(
        "src/config.json",
        json!({"quantization_config": {"modules_to_not_convert": ["lm_head"]}}),
    );
    sandbox.ok("rename src out --to native");
    let output = sandbox.load("out");
    assert_eq!(output["layers.3.attn.wkv_a.scale"], model[&format!("{module}.weight_scale_inv")]);
    assert_eq!(
        output["layers.3.ffn.experts.0.w3.weight"],
        model["model.layers.3.mlp.experts.0.up_proj.weight"]
    );
    assert_eq!(
        sandbox.json("out/config.json")["quantization_config"]["modules_to_not_convert"],
        json!(["head"])
    );
}

#[test]
fn a_map_that_could_not_run_both_ways_is_refused() {
    let sandbox = Sandbox::with(&llama());
    for (rule, words) in [
        ("a = 'x.{n}', b = 'y'", "different placeholders"),
        ("a = 'x', c = 'y'", "`c` is neither a dialect"),
        ("a = ['x', 'y'], b = ['p', 'q', 'r']", "one for each of the 3 parts"),
        ("a = 'x', b = ['p', 'q'], sizes = [1]", "1 sizes for 2 parts"),
        ("a = 'x.*', b = 'y.*'", "write a placeholder"),
        ("a = 'x.{n', b = 'y'", "never closed"),
        ("a = 'x', b = { name = 'y', transposed = true }", "unknown field `transposed`"),
        ("a = 'x', b = { name = 'y', flat = true }", "`flat` is for a stacked cell"),
    ] {
        sandbox.write("map.toml", format!("[dialect.a]\n[dialect.b]\n[[group]]\nrules = [{{ {rule} }}]"));
        sandbox.refuses("rename src out --map map.toml", &["map.toml", words]);
    }
}

#[test]
fn the_guides_own_map_works() {
    let blocks = Page::read(&in_repository("docs/recipes-and-maps.md")).blocks;
    let mut model = model_of(["wte.weight", "h.0.ln.weight", "h.0.attn.qkv.weight"], &[32, 4]);
    model.extend(model_of(["h.0.moe.0.weight", "h.0.moe.1.weight"], &[3, 4]));
    let sandbox = Sandbox::with(&model);
    sandbox.write("mine.toml", &blocks.iter().find(|(info, _)| info == "toml file=mine.toml").unwrap().1);
    sandbox.ok("rename src out --map mine.toml --to hf --param heads=4 --param kv_heads=2");
    let output = sandbox.load("out");
    assert_eq!(
        output["model.layers.0.self_attn.k_proj.weight"].data,
        model["h.0.attn.qkv.weight"].data[128..192]
    );
    assert_eq!(output["model.layers.0.mlp.experts"].shape, [2, 3, 4]);
}
