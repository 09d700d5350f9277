//! What a mix makes of patterns and of an imatrix, and what it refuses. `tests/interop` compares its blocks.

use std::collections::BTreeMap;

use safetensors::Dtype;
use serde_json::Value;

use crate::imatrix::Imatrix;
use crate::support::*;

const LAYER: [&str; 3] = ["attn_q", "attn_v", "ffn_down"];

/// A GGUF of F32 tensors, whose other keys are counts.
fn gguf(architecture: &str, counts: &[(&str, usize)], tensors: &Model) -> Vec<u8> {
    let long = |number: usize| (number as u64).to_le_bytes().to_vec();
    let short = |number: usize| (number as u32).to_le_bytes().to_vec();
    let text = |text: &str| [long(text.len()), text.into()].concat();
    let mut header = vec![b"GGUF".to_vec(), short(3), long(tensors.len()), long(1 + counts.len())];
    header.extend([text("general.architecture"), short(8), text(architecture)]);
    for (key, count) in counts {
        header.extend([text(key), short(4), short(*count)]);
    }
    let mut data = Vec::new();
    for (name, tensor) in tensors {
        header.extend([text(name), short(tensor.shape.len())]);
        header.extend(tensor.shape.iter().rev().map(|side| long(*side)));
        header.extend([short(0), long(data.len())]);
        data.extend(&tensor.data);
        data.resize(data.len().next_multiple_of(32), 0);
    }
    let mut header = header.concat();
    header.resize(header.len().next_multiple_of(32), 0);
    [header, data].concat()
}

fn add(model: &mut Model, name: &str, shape: &[usize]) {
    model.insert(name.into(), Tensor::random(name, Dtype::F32, shape));
}

/// Two layers, and an embedding that is the head too.
fn two_layers() -> Model {
    let mut model = Model::new();
    add(&mut model, "token_embd.weight", &[4, 256]);
    add(&mut model, "output_norm.weight", &[256]);
    for layer in 0..2 {
        for module in LAYER.iter().chain(&["ffn_gate_inp"]) {
            add(&mut model, &format!("blk.{layer}.{module}.weight"), &[4, 256]);
        }
    }
    model
}

fn sandbox_with(model: &Model) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("m.gguf", gguf("llama", &[("llama.block_count", 2)], model));
    sandbox
}

fn statistics() -> Imatrix {
    Imatrix::default().with(0, &LAYER, [1, 256]).with(1, &LAYER, [1, 256])
}

/// Each tensor's type, by its name without `.weight`.
fn types(sandbox: &Sandbox, file: &str) -> BTreeMap<String, String> {
    let text = |value: &Value| value.as_str().unwrap().trim_end_matches(".weight").to_owned();
    let tensors = sandbox.ok(&format!("inspect {file}"))["tensors"].take();
    tensors.as_array().unwrap().iter().map(|tensor| (text(&tensor["name"]), text(&tensor["dtype"]))).collect()
}

/// The tensors that are not F32, each with its type.
fn changed(sandbox: &Sandbox, file: &str) -> Vec<String> {
    let changed = types(sandbox, file).into_iter().filter(|(_, kind)| kind != "F32");
    changed.map(|(name, kind)| format!("{name} {kind}")).collect()
}

#[test]
fn patterns_leave_the_other_tensors_the_types_of_the_whole_mix() {
    let sandbox = sandbox_with(&two_layers());
    sandbox
        .ok("quantize m.gguf q.gguf --format q4_k_m --include attn_v --include blk.0 --exclude blk.0.attn_*");
    assert_eq!(changed(&sandbox, "q.gguf"), ["blk.0.ffn_down Q4_K", "blk.1.attn_v Q6_K"]);

    // A later run fills in what the first left out.
    sandbox.ok("quantize q.gguf filled.gguf --format q4_k_m");
    sandbox.ok("quantize m.gguf whole.gguf --format q4_k_m");
    assert_eq!(sandbox.ok("diff filled.gguf whole.gguf")["equal"], true);
}

#[test]
fn patterns_that_do_nothing_are_reported() {
    let sandbox = sandbox_with(&two_layers());
    let quantize = "quantize m.gguf q.gguf --format q8_0";
    sandbox.refuses(&format!("{quantize} --include atn_v"), &["--include", "atn_v", "--allow-unmatched"]);
    sandbox.refuses(
        &format!("{quantize} --include attn_v --include ffn_gate_inp"),
        &["keep their type: ffn_gate_inp"],
    );
    sandbox.refuses(&format!("{quantize} --exclude weight"), &["no tensor to quantise"]);
    assert_says(&sandbox.ok(&format!("{quantize} --exclude lm_head"))["warnings"], &["--exclude", "lm_head"]);
}

#[test]
fn rows_that_do_not_fit_are_tallied() {
    let mut model = two_layers();
    add(&mut model, "blk.0.attn_q.weight", &[4, 96]);
    add(&mut model, "blk.1.attn_q.weight", &[4, 40]);
    let sandbox = sandbox_with(&model);
    let summary = sandbox.text("quantize m.gguf q.gguf --format q4_k_s --include attn_q");
    assert_says(
        &summary,
        &["quantised to Q5_0, since Q4_K needs rows of a multiple of 256", "cast to F16, since Q4_K"],
    );
    assert_eq!(changed(&sandbox, "q.gguf"), ["blk.0.attn_q Q5_0", "blk.1.attn_q F16"]);
}

#[test]
fn blocks_are_rounded_again_only_by_a_recipe() {
    let mut model = two_layers();
    add(&mut model, "blk.0.ffn_up_exps.weight", &[2, 4, 256]);
    let sandbox = sandbox_with(&model);
    sandbox.ok("quantize m.gguf q8.gguf --format mxfp4_moe");
    sandbox.refuses(
        "quantize q8.gguf q4.gguf --format q4_0",
        &["quantised already", "attn_q", "chain dequantize"],
    );
    let summary = sandbox.text("quantize q8.gguf same.gguf --format q8_0");
    assert_says(&summary, &["MXFP4, which is not rounded again", "Q8_0 already"]);
    assert_eq!(types(&sandbox, "same.gguf"), types(&sandbox, "q8.gguf"));

    sandbox.write("again.toml", "stage = [{ kind = 'dequantize' }, { kind = 'quantize', format = 'q4_0' }]");
    sandbox.ok("run q8.gguf q4.gguf --recipe again.toml");
    assert_eq!(types(&sandbox, "q4.gguf")["blk.0.ffn_up_exps"], "Q4_0");
}

#[test]
fn values_that_no_block_holds_are_refused_by_their_tensor() {
    for (value, command, word) in [
        (f32::NAN, "quantize m.gguf q.gguf --format q4_k_m", "NaN"),
        (1e30, "quantize m.gguf q.gguf --format q8_0", "infinite"),
        (1e30, "cast m.gguf q.gguf --dtype f16", "F16"),
    ] {
        let mut model = two_layers();
        let tensor = model.get_mut("blk.1.attn_q.weight").unwrap();
        *tensor = tensor.with_value(700, value);
        sandbox_with(&model).refuses(command, &["blk.1.attn_q.weight", word]);
    }
}

#[test]
fn a_cast_leaves_norms_and_routers_in_f32() {
    let sandbox = sandbox_with(&two_layers());
    sandbox.ok("cast m.gguf half.gguf --dtype f16 --exclude attn_* --exclude blk.1");
    assert_eq!(changed(&sandbox, "half.gguf"), ["blk.0.ffn_down F16", "token_embd F16"]);
    for (dtype, file_type) in [("f32", "0"), ("f16", "1"), ("bf16", "32")] {
        sandbox.ok(&format!("cast half.gguf {dtype}.gguf --dtype {dtype}"));
        assert_eq!(sandbox.ok(&format!("inspect {dtype}.gguf"))["metadata"]["general.file_type"], file_type);
    }
}

#[test]
fn a_file_without_its_layer_count_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("m.gguf", gguf("llama", &[], &two_layers()));
    sandbox.refuses("quantize m.gguf q.gguf --format q4_k_m", &["`llama.block_count`"]);
}

#[test]
fn an_imatrix_of_another_model_is_refused() {
    let sandbox = sandbox_with(&two_layers());
    for (imatrix, words) in [
        (statistics().with(1, &["attn_v"], [1, 512]), ["another model", "blk.1.attn_v"]),
        (statistics().with(1, &["attn_v"], [2, 256]), ["another model", "blk.1.attn_v"]),
        (statistics().with(2, &LAYER, [1, 256]), ["another model", "blk.2."]),
        (statistics().with_experts(0, 4, [256, 256]), ["another model", "ffn_down_exps"]),
        (Imatrix::default().with(0, &["ssm_in"], [1, 256]), ["none of the model's", "ssm_in"]),
    ] {
        sandbox.write("i.gguf", imatrix.gguf());
        sandbox.refuses("quantize m.gguf q.gguf --format q4_k_m --importance i.gguf", &words);
    }
}

#[test]
fn an_imatrix_that_would_do_nothing_is_refused() {
    let sandbox = sandbox_with(&two_layers());
    sandbox.write("i.gguf", statistics().gguf());
    for options in ["--format q8_0", "--format mxfp4_moe", "--format q4_k_m --include token_embd"] {
        sandbox
            .refuses(&format!("quantize m.gguf q.gguf --importance i.gguf {options}"), &["would do nothing"]);
    }
}

#[test]
fn missing_statistics_are_a_warning_unless_the_mix_needs_them() {
    let sandbox = sandbox_with(&two_layers());
    let mut imatrix = statistics();
    imatrix.0.remove("blk.1.attn_q.weight");
    sandbox.write("private/i.gguf", imatrix.gguf());
    sandbox.refuses("quantize m.gguf q.gguf --format q2_k_s", &["give --importance"]);
    sandbox.refuses(
        "quantize m.gguf q.gguf --format q2_k_s --importance private/i.gguf",
        &["lacks blk.1.attn_q"],
    );
    let report = sandbox.ok("quantize m.gguf q.gguf --format q2_k --importance private/i.gguf");
    assert_says(&report["warnings"], &["the imatrix lacks them (1): blk.1.attn_q"]);
    assert_eq!(sandbox.ok("inspect q.gguf")["metadata"]["quantize.imatrix.file"], "i.gguf");
    assert!(!sandbox.read("q.gguf").windows(7).any(|window| window == b"private"));
}

/// The first layers of Wan, under `prefix`.
fn wan(prefix: &str) -> Model {
    let matrices = ["blocks.0.self_attn.q", "blocks.0.self_attn.v", "blocks.0.ffn.2", "text_embedding.2"];
    let mut model = model_of(matrices.map(|module| format!("{prefix}{module}.weight")), &[8, 256]);
    model.extend(model_of([format!("{prefix}blocks.0.ffn.0.weight")], &[16, 96]));
    model.extend(model_of([format!("{prefix}blocks.0.self_attn.norm_q.weight")], &[256]));
    model.extend(model_of([format!("{prefix}head.modulation")], &[1, 6, 256]));
    model.extend(model_of([format!("{prefix}patch_embedding.weight")], &[256, 16, 1, 2, 2]));
    model
}

#[test]
fn a_denoiser_gets_the_types_of_comfyui_ggufs_tools() {
    let sandbox = Sandbox::new();
    sandbox.save("wan.safetensors", &wan(""));
    sandbox.ok("quantize wan.safetensors q.gguf --format q4_k_m --strict");
    let wanted = [
        "blocks.0.ffn.0 F16",
        "blocks.0.ffn.2 Q6_K",
        "blocks.0.self_attn.q Q4_K",
        "blocks.0.self_attn.v Q6_K",
        "text_embedding.2 BF16",
    ];
    assert_eq!(changed(&sandbox, "q.gguf"), wanted);
    sandbox.refuses("quantize wan.safetensors x.gguf --format mxfp4_moe", &["ComfyUI-GGUF", "MXFP4_MOE"]);
}

#[test]
fn an_all_in_one_file_gives_its_denoiser_and_a_warning() {
    let sandbox = Sandbox::new();
    sandbox.save("wan.safetensors", &wan(""));
    let mut all = wan("model.diffusion_model.");
    all.extend(model_of(["vae.decoder.conv_in.weight", "v_pred"], &[4, 4]));
    sandbox.save("all.safetensors", &all);
    let report = sandbox.ok("quantize all.safetensors a.gguf --format q4_0");
    assert_says(&report["warnings"], &["left out", "vae", "v_pred"]);
    sandbox.ok("quantize all.safetensors named.gguf --format q4_0 --component denoiser --strict");
    sandbox.ok("quantize wan.safetensors w.gguf --format q4_0");
    assert_eq!(types(&sandbox, "a.gguf"), types(&sandbox, "w.gguf"));
    assert_eq!(sandbox.ok("diff a.gguf named.gguf")["equal"], true);
    sandbox.refuses("quantize all.safetensors v.gguf --format q4_0 --component vae", &["`vae`"]);
}

#[test]
fn a_quantised_denoiser_is_decoded_first() {
    let sandbox = Sandbox::new();
    sandbox.save("wan.safetensors", &wan(""));
    sandbox.ok("quantize wan.safetensors scaled.safetensors --format fp8-comfy");
    sandbox.ok("cast wan.safetensors unscaled.safetensors --dtype e4m3");
    for name in ["scaled", "unscaled"] {
        sandbox.ok(&format!("quantize {name}.safetensors {name}.gguf --format q8_0 --verify"));
        sandbox.ok(&format!("dequantize {name}.gguf {name}-back.safetensors"));
        let back = sandbox.load(&format!("{name}-back.safetensors"));
        assert!(back.keys().eq(wan("").keys()));
        for (name, original) in wan("") {
            assert!(relative_rms(&back[&name], &original) < 0.04, "{name}");
        }
    }
}

#[test]
fn what_comfyui_gguf_cannot_load_is_refused_by_name() {
    let sandbox = Sandbox::new();
    let mut model = wan("");
    model.insert("steps".into(), Tensor::new(Dtype::I64, &[1], &[7.0]));
    sandbox.save("wan.safetensors", &model);
    sandbox.refuses("cast wan.safetensors q.gguf --dtype f16", &["steps", "rename --drop"]);

    sandbox.save("sana/diffusion_pytorch_model.safetensors", &model_of(["blocks.0.attn.weight"], &[8, 256]));
    sandbox.write("sana/config.json", r#"{"_class_name": "SanaTransformer2DModel"}"#);
    sandbox.refuses("quantize sana q.gguf --format q8_0", &["no architecture for SanaTransformer2DModel"]);

    let marks = ["joint_transformer_blocks.0.attn.add_k_proj.weight", "register_tokens"];
    sandbox.save("aura.safetensors", &model_of(marks, &[8, 256]));
    sandbox.refuses("quantize aura.safetensors q.gguf --format q8_0", &["AuraFlow under its makers' names"]);
}

#[test]
fn patterns_name_a_joined_tensors_weights_together_or_not_at_all() {
    let mut model = model_of(["cap_embedder.1.weight", "layers.0.adaLN_modulation.0.weight"], &[8, 256]);
    for stack in ["context_refiner", "noise_refiner", "layers"] {
        model.extend(model_of(
            ["q", "k", "v"].map(|part| format!("{stack}.0.attention.to_{part}.weight")),
            &[8, 256],
        ));
    }
    let sandbox = Sandbox::new();
    sandbox.save("z.safetensors", &model);
    sandbox.refuses("cast z.safetensors z.gguf --dtype f32 --exclude to_q", &["only some", "attention.qkv"]);
    sandbox.ok("cast z.safetensors z.gguf --dtype f32 --exclude layers.0.attention.to_{q,k,v}");
    assert_eq!(changed(&sandbox, "z.gguf"), ["layers.0.attention.qkv BF16"]);
}

#[test]
fn a_recorded_shape_that_is_no_shape_is_refused() {
    let sandbox = Sandbox::new();
    let mut model = Model::new();
    add(&mut model, "out.2.weight", &[2, 256]);
    sandbox.write("m.gguf", gguf("sd1", &[("comfy.gguf.orig_shape.out.2.weight", 512)], &model));
    sandbox.refuses("cast m.gguf m.safetensors --dtype f16", &["orig_shape.out.2.weight"]);
}
