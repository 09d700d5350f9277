//! `--loader diffusers`, `comfyui` and `mmgp`.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::samples::*;
use crate::support::*;

const CONFIG: &str = "pipeline/transformer/config.json";

fn with_native_flux() -> Sandbox {
    let sandbox = samples();
    sandbox.save("flux.safetensors", &under(DENOISER, &sandbox.load("all-in-one.safetensors")));
    sandbox
}

fn reason<'a>(report: &'a Value, loader: &str) -> &'a Value {
    assert_eq!(status(report, loader), "no");
    &report["compatibility"][loader]["reason"]
}

#[test]
fn comfyui_gets_native_names_before_any_scale_is_chosen() {
    let sandbox = with_native_flux();
    let report = sandbox.ok("quantize pipeline ours.safetensors --loader comfyui --verify --strict");
    assert_eq!(status(&report, "comfyui"), "tested");
    sandbox.ok("quantize flux.safetensors native.safetensors --loader comfyui");
    assert_eq!(sandbox.load("ours.safetensors"), sandbox.load("native.safetensors"));

    let report = sandbox.ok("quantize pipeline lost.safetensors --format fp8-comfy");
    assert_says(reason(&report, "comfyui"), &["leaves the scales behind", "--loader comfyui"]);
    assert_says(&report["warnings"], &["leaves the scales behind"]);
    sandbox
        .refuses("rename lost.safetensors late.safetensors --loader comfyui", &["leaves the scales behind"]);
    assert_ne!(status(&sandbox.ok("rename pipeline plain.safetensors"), "comfyui"), "no");
}

#[test]
fn only_the_numbered_blocks_of_a_denoiser_are_quantised() {
    let sandbox = Sandbox::new();
    let outside = [
        "motion_encoder.enc.fc.0",
        "face_adapter.fuser_blocks.0.linear2",
        "time_embedding.0",
        "img_emb.proj.1",
    ];
    let modules = outside.into_iter().chain(["blocks.0.self_attn.q"]);
    let mut wan = model_of(modules.map(|module| format!("{module}.weight")), &[32, 32]);
    // Without its mark, the model is of no known family.
    sandbox.save("unknown.safetensors", &wan);
    wan.extend(model_of(["head.modulation"], &[1, 2, 32]));
    sandbox.save("wan.safetensors", &wan);
    for (source, expected) in [
        ("wan", &["blocks.0.self_attn.q"][..]),
        ("unknown", &["blocks.0.self_attn.q", "face_adapter.fuser_blocks.0.linear2"]),
    ] {
        sandbox.ok(&format!("quantize {source}.safetensors out.safetensors --format fp8-comfy --force"));
        assert_eq!(modules_with(&sandbox.load("out.safetensors"), ".comfy_quant"), expected);
    }
    sandbox.refuses(
        "quantize wan.safetensors x.safetensors --loader comfyui --include fc.0",
        &["bare parameters"],
    );
}

#[test]
fn comfyui_is_refused_what_it_would_misread() {
    let sandbox = with_native_flux();
    let packed = "quantize flux.safetensors x.safetensors --loader comfyui --format nvfp4 --layout comfy";
    sandbox.refuses(&format!("{packed} --include txt_in"), &["width of some weights"]);
    for prefix in ["", "text_model."] {
        sandbox.save("clip.safetensors", &prefixed(prefix, clip()));
        sandbox.refuses(
            "quantize clip.safetensors x.safetensors --loader comfyui",
            &["keeps some modules plain"],
        );
    }
}

#[test]
fn a_table_in_the_header_and_the_legacy_layout_never_meet() {
    let sandbox = with_native_flux();
    sandbox.ok("quantize flux.safetensors half.safetensors --format fp8-comfy --include single_blocks");
    let mut half = sandbox.load("half.safetensors");
    let marked = modules_with(&half, ".comfy_quant").into_iter();
    let layers: serde_json::Map<_, _> =
        marked.map(|module| (module.to_owned(), json!({"format": "float8_e4m3fn"}))).collect();
    half.retain(|name, _| !name.ends_with(".comfy_quant"));
    let views = half.iter().map(|(name, one)| {
        (name, safetensors::tensor::TensorView::new(one.dtype, one.shape.clone(), &one.data).unwrap())
    });
    let header = [(
        "_quantization_metadata".to_owned(),
        json!({"format_version": "1.0", "layers": layers}).to_string(),
    )];
    sandbox.write("table.safetensors", safetensors::serialize(views, Some(header.into())).unwrap());
    assert_ne!(status(&sandbox.ok("inspect table.safetensors"), "comfyui"), "no");

    let legacy = "quantize table.safetensors out.safetensors --format fp8-comfy --layout legacy";
    sandbox.refuses(
        &format!("{legacy} --include double_blocks"),
        &["_quantization_metadata", "--layout legacy"],
    );
    // Once all its weights have moved, the table goes.
    assert_eq!(status(&sandbox.ok(&format!("{legacy} --verify")), "comfyui"), "tested");
    assert_eq!(sandbox.metadata("out.safetensors")["_quantization_metadata"], Value::Null);
}

#[test]
fn diffusers_gets_a_block_that_lists_last_segments() {
    let sandbox = samples();
    let report =
        sandbox.ok("quantize pipeline/transformer out --loader diffusers --exclude to_q --verify --strict");
    assert_eq!((status(&report, "diffusers"), status(&report, "transformers")), ("tested", "absent"));
    let plain = ["context_embedder", "linear_1", "linear_2", "to_q", "x_embedder"];
    let block = json!({"quant_method": "quanto", "weights_dtype": "float8", "modules_to_not_convert": plain});
    assert_eq!(sandbox.json("out/config.json")["quantization_config"], block);
    // The final layer shares its name with layers in the blocks, so it is quantised with them.
    assert!(sandbox.load("out").contains_key("proj_out.weight._data"));

    sandbox.ok("dequantize out less --include to_k --verify");
    assert_says(&sandbox.json("less/config.json")["quantization_config"], &["to_k", "to_q"]);
    for (options, words) in [
        ("--exclude single_transformer_blocks", "only by the last segment"),
        ("--qtype qfloat8_e5m2", "one qtype for all layers"),
    ] {
        sandbox.refuses(&format!("quantize pipeline/transformer x --loader diffusers {options}"), &[words]);
        assert_says(
            reason(&sandbox.ok(&format!("quantize pipeline/transformer y --force {options}")), "diffusers"),
            &[words],
        );
        assert_eq!(sandbox.json("y/config.json")["quantization_config"], Value::Null);
    }

    std::fs::remove_file(sandbox.path("out/ckptforge.json")).unwrap();
    sandbox.edit_json("out/config.json", |config| {
        config["quantization_config"]["modules_to_not_convert"][0] = json!("to_v")
    });
    sandbox.fails(1, "verify out", &["leaves out", "to_v"]);
    assert_says(reason(&sandbox.ok("inspect out"), "diffusers"), &["to_v"]);
}

#[test]
fn diffusers_gets_its_names_for_tensors_and_files() {
    let sandbox = with_native_flux();
    sandbox.save("named.safetensors", &sandbox.load("pipeline/transformer"));
    for (source, words) in
        [("flux", "only by diffusers' names"), ("named", "files called diffusion_pytorch_model")]
    {
        let cast = format!("cast {source}.safetensors out --force --dtype bf16 --config {CONFIG}");
        assert_says(reason(&sandbox.ok(&cast), "diffusers"), &[words]);
        assert_eq!(
            status(&sandbox.ok(&format!("{cast} --loader diffusers --verify")), "diffusers"),
            "tested"
        );
        assert_eq!(
            sandbox.load("out/diffusion_pytorch_model.safetensors"),
            sandbox.load("pipeline/transformer")
        );
    }
}

#[test]
fn mmgp_gets_the_config_in_the_header_and_that_config_is_read_back() {
    let sandbox = with_native_flux();
    let embedded = |file: &str| -> Value {
        let text = sandbox.metadata(file)["config_base64"].take();
        serde_json::from_slice(&BASE64_STANDARD.decode(text.as_str().unwrap()).unwrap()).unwrap()
    };
    sandbox
        .write("recipe.toml", format!("loader = 'mmgp'\nconfig = '{CONFIG}'\n[[stage]]\nkind = 'quantize'"));
    let report = sandbox.ok("run flux.safetensors out.safetensors --recipe recipe.toml");
    assert_eq!((status(&report, "mmgp"), embedded("out.safetensors")), ("tested", sandbox.json(CONFIG)));
    assert_eq!(sandbox.ok("inspect out.safetensors")["compatibility"], report["compatibility"]);
    // The recipe's record has the config, so its file is no longer needed.
    let config = sandbox.json(CONFIG);
    std::fs::remove_file(sandbox.path(CONFIG)).unwrap();
    sandbox.ok("verify out.safetensors --against flux.safetensors");
    sandbox.ok("dequantize out.safetensors back --loader diffusers --verify");
    assert_eq!(sandbox.json("back/config.json"), config);

    sandbox.ok("quantize pipeline t5.safetensors --loader mmgp --component text_encoder_2");
    sandbox.ok("dequantize t5.safetensors t5-plain.safetensors");
    sandbox.ok("cast t5-plain.safetensors t5-f16.safetensors --dtype f16");
    assert_eq!(
        [&embedded("t5.safetensors")["dtype"], &embedded("t5-f16.safetensors")["dtype"]],
        ["bfloat16", "float16"]
    );

    // Without a config, the names stay as they are, for the model's own code.
    let report = sandbox.ok("quantize flux.safetensors bare.safetensors --loader mmgp");
    assert_eq!(status(&report, "mmgp"), "untested");
    assert_says(&report["compatibility"]["mmgp"]["reason"], &["--config"]);
    assert!(sandbox.load("bare.safetensors").contains_key("img_in.weight"));
    sandbox.refuses("quantize flux.safetensors folder --loader mmgp", &["reads a single file"]);
}
