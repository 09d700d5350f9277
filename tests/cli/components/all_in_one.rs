//! An all-in-one file as a source.

use safetensors::Dtype;
use serde_json::json;

use super::samples::*;
use crate::support::*;

const SOURCE: &str = "all-in-one.safetensors";

#[test]
fn quantize_takes_the_denoiser_and_cast_takes_all() {
    let sandbox = samples();
    let source = sandbox.load(SOURCE);
    let report =
        sandbox.ok(&format!("quantize {SOURCE} out.safetensors --format fp8-comfy --verify --strict"));
    assert_eq!((quantized(&report), status(&report, "comfyui")), (vec!["diffusion_model"], "tested"));
    let output = sandbox.load("out.safetensors");
    for prefix in ["text_encoders.", "vae."] {
        assert_eq!(under(prefix, &output), under(prefix, &source));
    }
    assert_eq!(sandbox.ok("inspect out.safetensors")["components"], report["components"]);

    sandbox.ok(&format!("cast {SOURCE} all.safetensors --dtype f16"));
    assert!(sandbox.load("all.safetensors").values().all(|tensor| tensor.dtype == Dtype::F16));
    sandbox.ok(&format!("cast {SOURCE} one.safetensors --dtype f16 --component t5xxl --verify"));
    assert!(
        sandbox
            .load("one.safetensors")
            .iter()
            .all(|(name, one)| (one.dtype == Dtype::F16) == name.starts_with(T5))
    );

    // A pattern still reaches any component.
    let named = sandbox.ok(&format!("quantize {SOURCE} t5.safetensors --format fp8-comfy --include t5xxl"));
    assert_eq!(quantized(&named), ["t5xxl"]);
    sandbox.refuses(
        &format!("quantize {SOURCE} x.safetensors --component unet"),
        &["diffusion_model, clip_l, t5xxl, vae"],
    );
}

#[test]
fn clip_stays_plain_and_each_component_gets_its_own_legacy_marker() {
    let sandbox = samples();
    let options =
        "--loader comfyui --format fp8-comfy --layout legacy --component denoiser,t5xxl,clip_l --verify";
    let report = sandbox.ok(&format!("quantize {SOURCE} out.safetensors {options}"));
    assert_eq!(quantized(&report), ["diffusion_model", "t5xxl"]);
    let mut output = sandbox.load("out.safetensors");
    assert_eq!(modules_with(&output, "scaled_fp8"), [DENOISER, T5]);

    let back = sandbox.ok("dequantize out.safetensors back.safetensors --component t5xxl --verify");
    assert_eq!(quantized(&back), ["diffusion_model"]);

    output.remove(&format!("{T5}scaled_fp8"));
    sandbox.save("unmarked.safetensors", &output);
    assert_eq!(status(&sandbox.ok("inspect unmarked.safetensors"), "comfyui"), "no");
    sandbox.fails(1, "verify unmarked.safetensors", &["scaled_fp8", "t5xxl"]);
}

#[test]
fn a_component_is_taken_out_where_the_output_cannot_hold_the_others() {
    let sandbox = samples();
    let source = sandbox.load(SOURCE);
    sandbox.ok(&format!("rename {SOURCE} t5.safetensors --component t5xxl --verify"));
    assert_eq!(sandbox.load("t5.safetensors"), under(T5, &source));
    sandbox.refuses(
        &format!("rename {SOURCE} x.safetensors --component t5xxl,vae"),
        &["rename takes one component"],
    );

    let config = "--config pipeline/transformer/config.json";
    let report = sandbox.ok(&format!("rename {SOURCE} flux --loader diffusers {config} --verify"));
    assert_eq!(status(&report, "diffusers"), "tested");
    let weights = "diffusion_pytorch_model.safetensors";
    assert_eq!(sandbox.load(&format!("flux/{weights}")), sandbox.load("pipeline/transformer"));

    sandbox.ok(&format!("quantize {SOURCE} quanto --loader diffusers {config}"));
    sandbox.ok(&format!("verify quanto --against {SOURCE}"));
    sandbox.extract_recipe("quanto", "recorded.json");
    sandbox.ok(&format!("run {SOURCE} again --recipe recorded.json"));
    assert_eq!(sandbox.load("again"), sandbox.load("quanto"));

    // Without a component, a rename sees the whole file, as it always has.
    let report = sandbox.ok(&format!("rename {SOURCE} rest.safetensors --drop vae"));
    assert_eq!(report["output"]["tensors"], json!(source.len() - 1));
}
