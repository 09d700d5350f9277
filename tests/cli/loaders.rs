//! `--loader`, and what reports claim. The matrix in tests/interop holds those claims against the real loaders.

use serde_json::{Value, json};

use crate::architectures::{mixture, source};
use crate::support::*;

fn status<'a>(report: &'a Value, loader: &str) -> &'a str {
    report["compatibility"][loader]["status"].as_str().unwrap_or("absent")
}

fn qwen3_moe() -> Sandbox {
    source(&mixture("mlp", ["gate_proj", "up_proj", "down_proj"]), "qwen3_moe", "Qwen3MoeForCausalLM")
}

#[test]
fn qint2_does_not_inherit_the_status_of_qint4() {
    let sandbox = source(&llama(), "llama", "LlamaForCausalLM");
    for (qtype, expected) in [("qint4", "tested"), ("qint2", "untested")] {
        assert_eq!(status(&sandbox.ok(&format!("quantize src {qtype} --qtype {qtype}")), "quanto"), expected);
    }
}

#[test]
fn a_loader_picks_the_format_and_the_record_keeps_it() {
    let sandbox = source(&llama(), "llama", "LlamaForCausalLM");
    for (loader, layout) in [("transformers", "fp8-channel"), ("vllm", "fp8-channel"), ("quanto", "quanto")] {
        let report = sandbox.ok(&format!("quantize src {loader} --loader {loader} --verify"));
        assert_eq!((status(&report, loader), &report["warnings"]), ("tested", &json!([])));
        let inspection = sandbox.ok(&format!("inspect {loader}"));
        assert_eq!(inspection["layouts"], json!({layout: 14}));
        assert_eq!(inspection["compatibility"], report["compatibility"]);
    }
    let recipe = &sandbox.json("vllm/ckptforge.json")["recipe"];
    assert_eq!((&recipe["loader"], &recipe["stage"][0]["format"]), (&json!("vllm"), &json!("fp8-channel")));
    sandbox.write("recipe.toml", "loader = 'vllm'\n[[stage]]\nkind = 'quantize'");
    sandbox.ok("run src again --recipe recipe.toml");
    assert_eq!(sandbox.contents("again"), sandbox.contents("vllm"));

    sandbox.ok("quantize src comfy.safetensors --loader comfyui");
    assert_eq!(sandbox.ok("inspect comfy.safetensors")["layouts"], json!({"fp8-comfy": 14}));
    assert_says(&sandbox.text("inspect vllm"), &["vllm", "tested: LlamaForCausalLM in fp8-channel"]);
}

#[test]
fn a_bare_quantize_writes_quanto_and_says_who_misreads_it() {
    let sandbox = source(&llama(), "llama", "LlamaForCausalLM");
    let report = sandbox.ok("quantize src out");
    assert_says(&report["warnings"], &["from_pretrained", "--loader"]);
    assert_eq!([status(&report, "quanto"), status(&report, "transformers")], ["tested", "no"]);
    assert_eq!(sandbox.ok("quantize src asked --format quanto")["warnings"], json!([]));
}

#[test]
fn what_cannot_work_is_refused_with_a_command_that_does() {
    let sandbox = qwen3_moe();
    let advice = "--loader transformers --format fp8-channel";
    sandbox.refuses("quantize src out --loader transformers --format nvfp4", &["routed experts", advice]);
    sandbox.refuses(
        "quantize src out --loader vllm --format mxfp4 --layout modelopt",
        &["does not read mxfp4/modelopt"],
    );
    sandbox.refuses("quantize src out --loader vllm --exclude experts.1", &["all of a layer's experts"]);
    sandbox.refuses("quantize src out.safetensors --loader vllm", &["write a folder"]);
    sandbox.refuses("hybrid src out --keep-experts 1 --loader vllm", &["does not read nf3"]);
    sandbox.refuses("compress src out --for storage --loader dfloat11", &["decompress"]);
    sandbox.refuses("cast src out --dtype f16 --loader llama.cpp", &["GGUF"]);
    assert_eq!(sandbox.list(""), ["src"]);
    sandbox.ok(&format!("quantize src out {advice}"));

    let report = sandbox.ok("quantize src for-vllm --format nvfp4");
    assert_eq!([status(&report, "transformers"), status(&report, "vllm")], ["no", "tested"]);
    assert_says(&report["compatibility"]["transformers"]["reason"], &[advice]);

    sandbox.ok("quantize src overlay --format nvfp4 --overlay");
    sandbox.refuses("apply src overlay applied --loader transformers", &["routed experts"]);
    assert_eq!(
        sandbox.ok("apply src overlay applied --loader vllm")["compatibility"],
        report["compatibility"]
    );
}

#[test]
fn loaders_that_rename_nothing_get_the_names_of_the_class() {
    let sandbox = qwen3_moe();
    assert_eq!(status(&sandbox.ok("quantize src bare"), "quanto"), "no");
    assert_eq!(status(&sandbox.ok("compress src packed"), "dfloat11"), "no");
    sandbox.ok("rename src stacked --map experts --to stacked");
    let stack = "model.layers.0.mlp.experts.gate_up_proj";
    for (command, loader) in [("quantize", "quanto"), ("compress", "dfloat11")] {
        let report = sandbox.ok(&format!("{command} src {loader} --loader {loader} --verify"));
        assert_eq!(status(&report, loader), "tested");
        assert_eq!(sandbox.load(loader)[stack], sandbox.load("stacked")[stack]);
        // The record has the rename, so it does not depend on the facts of a later release.
        sandbox.extract_recipe(loader, "recorded.json");
        assert_says(&sandbox.json("recorded.json"), &["experts.gate_up_proj"]);
    }
}

#[test]
fn fused_modules_stay_together_for_a_named_loader() {
    let sandbox = source(&llama(), "llama", "LlamaForCausalLM");
    assert_eq!(status(&sandbox.ok("quantize src split --format nvfp4 --exclude k_proj"), "vllm"), "no");
    sandbox.ok("quantize src whole --format nvfp4 --exclude k_proj --loader vllm");
    assert!(sandbox.load("whole").contains_key("model.layers.0.self_attn.v_proj.weight"));

    // Two runs give two global scales, of which vLLM would keep one.
    sandbox.ok("quantize src first --format nvfp4 --include q_proj");
    assert_eq!(status(&sandbox.ok("quantize first second --format nvfp4"), "vllm"), "no");
    assert_eq!(status(&sandbox.ok("inspect second"), "vllm"), "no");
}

#[test]
fn a_config_too_thin_to_build_from_gets_no_claim() {
    let report = Sandbox::with(&llama()).ok("quantize src out --format fp8-channel");
    assert_eq!([status(&report, "transformers"), status(&report, "vllm")], ["no", "no"]);
    assert_says(&report["compatibility"]["transformers"]["reason"], &["hidden_size", "--config"]);
}

#[test]
fn a_rename_that_loses_a_parameter_is_not_claimed() {
    let sandbox = source(&llama(), "llama", "LlamaForCausalLM");
    for (options, expected) in [
        ("--max-shard-size 100kB", "tested"),
        ("--sub input_layernorm ln", "no"),
        ("--drop up_proj", "no"),
        ("--add-prefix x", "no"),
    ] {
        assert_eq!(
            status(&sandbox.ok(&format!("rename src out --force {options}")), "transformers"),
            expected,
            "{options}"
        );
    }
    assert_eq!(status(&sandbox.ok("rename out back --strip-prefix x"), "transformers"), "tested");
}

#[test]
fn inspect_finds_a_list_that_lacks_the_loaders_names() {
    let tower = "visual.blocks.0.attn.proj";
    let model =
        model_of([format!("{tower}.weight"), "model.layers.0.self_attn.o_proj.weight".into()], &[128, 128]);
    let sandbox = source(&model, "qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration");
    sandbox.ok("quantize src out --format fp8-channel");
    assert_eq!(status(&sandbox.ok("inspect out"), "transformers"), "tested");
    sandbox.edit_json("out/config.json", |config| {
        config["quantization_config"]["ignore"] = json!(["lm_head", tower])
    });
    let inspection = sandbox.ok("inspect out");
    assert_eq!(status(&inspection, "transformers"), "no");
    assert_says(&inspection["compatibility"]["transformers"]["reason"], &["model.visual"]);
}

#[test]
fn inspect_sees_an_unknown_module_inside_a_df11_group() {
    let mut model = llama();
    model.extend(model_of(["model.layers.0.mlp.extra_proj.weight"], &[128, 128]));
    let sandbox = source(&model, "llama", "LlamaForCausalLM");
    let patterns = json!({r"model\.layers\.0": ["mlp.up_proj", "mlp.extra_proj"]});
    sandbox.write_json("patterns.json", patterns);
    for report in [sandbox.ok("compress src out --patterns patterns.json"), sandbox.ok("inspect out")] {
        assert_eq!(status(&report, "dfloat11"), "untested");
        assert_says(&report["compatibility"]["dfloat11"]["reason"], &["extra_proj"]);
    }
}

#[test]
fn a_class_that_recasts_a_buffer_gets_another_convention() {
    let model = model_of(["transformer.h.0.multi_head_attention.Wq.weight"], &[128, 128]);
    let sandbox = source(&model, "ctrl", "CTRLLMHeadModel");
    sandbox.edit_json("src/config.json", |config| {
        (config["n_embd"], config["n_layer"]) = (json!(128), json!(1));
    });
    sandbox.refuses("quantize src out --loader transformers --format mxfp8", &["`forward`", "fp8-block"]);
}

#[test]
fn dfloat11_gets_a_tied_parameter_once_and_under_the_name_that_it_knows() {
    let embedding = "roberta.embeddings.word_embeddings.weight";
    let mut model = model_of([embedding], &[100, 128]);
    model.extend(model_of(["roberta.encoder.layer.0.output.dense.weight"], &[128, 128]));
    let sandbox = source(&model, "camembert", "CamembertForCausalLM");
    assert_eq!(status(&sandbox.ok("compress src bare"), "dfloat11"), "no");
    sandbox.ok("compress src out --loader dfloat11 --verify");
    assert_eq!(sandbox.load("out")["lm_head.decoder.weight"], model[embedding]);

    let mut model = model_of(["model.embed_tokens.weight", "lm_head.weight"], &[100, 128]);
    model.extend(model_of(["model.layers.0.mlp.up_proj.weight"], &[128, 128]));
    let tied = |model: &Model| {
        let sandbox = source(model, "qwen3", "Qwen3ForCausalLM");
        sandbox.edit_json("src/config.json", |config| config["tie_word_embeddings"] = json!(true));
        sandbox
    };
    tied(&model).refuses("compress src out --loader dfloat11", &["second copy", "lm_head"]);
    model.insert("lm_head.weight".into(), model["model.embed_tokens.weight"].clone());
    let sandbox = tied(&model);
    assert_eq!(status(&sandbox.ok("compress src bare"), "dfloat11"), "no");
    sandbox.ok("compress src out --loader dfloat11 --verify");
    assert!(!sandbox.load("out").contains_key("lm_head.weight"));
}
