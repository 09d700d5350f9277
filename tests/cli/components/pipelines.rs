//! A diffusers pipeline as a source.

use std::fs;

use safetensors::Dtype;
use serde_json::json;

use super::samples::*;
use crate::hub_mock::Hub;
use crate::support::*;

const WEIGHTS: &str = "diffusion_pytorch_model.safetensors";

#[test]
fn quantize_takes_the_denoiser_and_carries_the_rest_over_byte_for_byte() {
    let sandbox = samples();
    let plan = sandbox.ok("quantize pipeline out --dry-run");
    assert!(!sandbox.path("out").exists());
    let report = sandbox.ok("quantize pipeline out --verify --strict");
    assert_eq!((quantized(&report), status(&report, "diffusers")), (vec!["transformer"], "tested"));
    for folder in ["vae", "text_encoder_2", "tokenizer"] {
        assert_eq!(
            sandbox.contents(&format!("out/{folder}")),
            sandbox.contents(&format!("pipeline/{folder}"))
        );
    }
    assert_eq!(sandbox.read("out/model_index.json"), sandbox.read("pipeline/model_index.json"));
    assert_eq!(report["files"].as_array().unwrap().len(), sandbox.contents("out").len());
    assert_eq!([&plan["output"], &plan["files"]], [&report["output"], &report["files"]]);
    assert_eq!(json!(plan["tensors"].as_array().unwrap().len()), report["output"]["tensors"]);

    // A component is what converting its folder alone gives.
    sandbox.ok("quantize pipeline/transformer alone");
    assert_eq!(sandbox.contents("out/transformer"), sandbox.contents("alone"));
    let inspection = sandbox.ok("inspect out/model_index.json");
    assert_eq!(
        [&inspection["input"], &inspection["compatibility"]],
        [&report["output"], &report["compatibility"]]
    );
    assert_eq!(sandbox.ok("inspect pipeline")["input"], report["input"]);
    assert_says(&sandbox.text("inspect out --all"), &["components", "vae/decoder.mid_block"]);
    sandbox.ok("quantize pipeline out --force --qtype qint8");
}

#[test]
fn each_kind_of_stage_has_its_own_default_and_a_named_component_overrides_it() {
    let sandbox = samples();
    let dtype = |folder: &str| sandbox.load(folder).into_values().next().unwrap().dtype;
    sandbox.write("chain.toml", "[[stage]]\nkind = 'cast'\ndtype = 'f16'\n[[stage]]\nkind = 'quantize'");
    let report = sandbox.ok("run pipeline chain --recipe chain.toml --verify");
    assert_eq!(quantized(&report), ["transformer"]);
    assert_eq!([dtype("chain/vae"), dtype("chain/text_encoder_2")], [Dtype::F16; 2]);

    sandbox.write("one.toml", "component = 'vae'\n[[stage]]\nkind = 'cast'\ndtype = 'f32'");
    sandbox.ok("run pipeline one --recipe one.toml --verify");
    assert_eq!([dtype("one/vae"), dtype("one/transformer")], [Dtype::F32, Dtype::BF16]);

    // diffusers leaves a text encoder to transformers, which reads another format.
    let both = sandbox.ok("quantize pipeline both --component denoiser --component text_encoder_2 --verify");
    assert_eq!(
        [&both["components"][0]["layouts"], &both["components"][1]["layouts"]],
        [&json!(["fp8-channel"]), &json!(["quanto"])]
    );
    assert_ne!(status(&both, "diffusers"), "no");
    let back = sandbox.ok("dequantize both back --verify");
    assert!(quantized(&back).is_empty() && back["components"][2]["converted"] == false);
    assert_eq!(
        sandbox.json("back/transformer/config.json"),
        sandbox.json("pipeline/transformer/config.json")
    );

    sandbox.ok("compress pipeline packed --verify");
    sandbox.ok("decompress packed unpacked --verify");
    assert_eq!(sandbox.load("unpacked/transformer"), sandbox.load("pipeline/transformer"));
}

#[test]
fn verify_finds_damage_in_any_component_and_another_source() {
    let sandbox = samples();
    let flip = |name: &str| {
        let mut bytes = sandbox.read(name);
        *bytes.last_mut().unwrap() ^= 1;
        sandbox.write(name, bytes);
    };
    sandbox.ok("quantize pipeline out");
    assert_says(&sandbox.ok("verify out --against pipeline")["checks"], &["transformer: ", "carried files"]);
    sandbox.ok("verify out/transformer --against pipeline");
    for (file, words) in [
        (format!("out/vae/{WEIGHTS}"), "files differ from their checksums: vae/"),
        (format!("out/transformer/{WEIGHTS}"), "transformer: tensors differ"),
        (format!("pipeline/vae/{WEIGHTS}"), "carried files differ from the source's: vae/"),
    ] {
        flip(&file);
        sandbox.fails(1, "verify out --against pipeline", &[words]);
        flip(&file);
    }
    sandbox.refuses("verify out --against pipeline/transformer", &["must name the pipeline"]);
    fs::remove_dir_all(sandbox.path("out/vae")).unwrap();
    sandbox.fails(1, "verify out", &["missing: vae/"]);

    // Another tool's pipeline has no manifest, so each component is compared by its values.
    assert_says(&sandbox.ok("verify pipeline --against pipeline")["checks"], &["vae: 1 tensors equal"]);
}

#[test]
fn a_failure_in_one_component_leaves_no_output() {
    let sandbox = samples();
    sandbox.fails(1, "quantize pipeline out --max-error 0.001", &["transformer: ", "beyond"]);
    sandbox.fails(1, "quantize pipeline out --max-size 1kB", &["max-size", "transformer/"]);
    let mut vae = sandbox.load("pipeline/vae");
    for tensor in vae.values_mut() {
        *tensor = tensor.with_value(0, 1e6);
    }
    sandbox.save(&format!("pipeline/vae/{WEIGHTS}"), &vae);
    sandbox.refuses("cast pipeline out --dtype f16", &["too large"]);
    let whole = sandbox.read(&format!("pipeline/vae/{WEIGHTS}"));
    sandbox.write(&format!("pipeline/vae/{WEIGHTS}"), &whole[..whole.len() - 2]);
    sandbox.refuses("quantize pipeline out", &["vae"]);
}

#[test]
fn what_cannot_be_meant_is_refused_by_name() {
    let sandbox = samples();
    for (line, words) in [
        (
            "quantize pipeline out --component unet",
            &["no component `unet`", "text_encoder_2, transformer, vae"][..],
        ),
        ("quantize pipeline out --component tokenizer", &["no component `tokenizer` with weights"]),
        ("quantize pipeline/transformer out --component transformer", &["is one model"]),
        (
            "quantize pipeline out.safetensors --component vae,transformer",
            &["a single file takes one component"],
        ),
        (
            "cast pipeline out --dtype f16 --config pipeline/vae/config.json",
            &["--config takes one component"],
        ),
        ("quantize pipeline out --overlay", &["--overlay cannot be used on a whole pipeline"]),
        ("quantize pipeline out --include absent", &["transformer: ", "absent"]),
        ("dequantize pipeline out", &["no component has anything to dequantize"]),
        ("quantize pipeline out --loader comfyui", &["end DST in .safetensors"]),
        (
            "quantize pipeline out --loader diffusers --format nvfp4",
            &["does not read nvfp4", "--format quanto"],
        ),
        ("quantize pipeline pipeline/vae --force", &["vae"]),
    ] {
        sandbox.refuses(line, words);
    }
    let report = sandbox.ok("quantize pipeline out --format fp8-channel");
    assert_eq!(status(&report, "diffusers"), "no");
    assert_says(&report["warnings"], &["diffusers does not open the pipeline"]);
    sandbox.refuses(
        "cast out again --dtype f16 --component vae --loader diffusers",
        &["transformer: it does not read"],
    );

    sandbox.edit_json("pipeline/model_index.json", |index| index["transformer"] = json!([null, null]));
    sandbox.refuses("quantize pipeline other", &["--component: text_encoder_2, vae"]);
    sandbox.write("pipeline/model_index.json", "[");
    sandbox.refuses("quantize pipeline other", &["model_index.json"]);
}

#[test]
fn a_release_with_variants_and_spare_files_gives_one_clean_pipeline() {
    let sandbox = samples();
    let weights = sandbox.read(&format!("pipeline/transformer/{WEIGHTS}"));
    for name in ["transformer/diffusion_pytorch_model.fp16.safetensors", "flux1-dev.safetensors"] {
        sandbox.write(&format!("pipeline/{name}"), &weights);
    }
    sandbox.write("pipeline/vae/diffusion_pytorch_model.bin", "the same for PyTorch");
    sandbox
        .write("pipeline/vae/diffusion_pytorch_model.fp16.bin", "a variant that only PyTorch's format has");
    sandbox.write("pipeline/README.md", "# A model\n");
    sandbox.edit_json("pipeline/model_index.json", |index| {
        index["scheduler"] = json!(["diffusers", "EulerDiscreteScheduler"]);
        index["../all-in-one"] = json!(["diffusers", "AutoencoderKL"]);
    });
    let report = sandbox.ok("quantize pipeline out --verify");
    assert_says(&report["not_copied"], &["fp16", "flux1-dev.safetensors", "vae/diffusion_pytorch_model.bin"]);
    assert_says(&report["warnings"], &["files are missing: scheduler"]);
    assert_eq!(sandbox.list("out/vae"), ["config.json", "diffusion_pytorch_model.fp16.bin", WEIGHTS]);
    assert!(sandbox.list("out/transformer").contains(&WEIGHTS.into()));
    assert_says(
        &String::from_utf8_lossy(&sandbox.read("out/README.md")),
        &["Format: quanto", "with diffusers"],
    );
}

#[test]
#[cfg(unix)]
fn a_component_behind_a_link_is_not_silently_lost() {
    let sandbox = samples();
    fs::rename(sandbox.path("pipeline/vae"), sandbox.path("shared-vae")).unwrap();
    std::os::unix::fs::symlink("../shared-vae", sandbox.path("pipeline/vae")).unwrap();
    sandbox.refuses("quantize pipeline out", &["--follow-links"]);
    sandbox.ok("quantize pipeline out --follow-links --verify");
    assert_eq!(sandbox.contents("out/vae"), sandbox.contents("shared-vae"));
}

#[test]
fn parts_and_a_batch_give_the_bytes_of_one_run() {
    let sandbox = samples();
    let options = "--dtype f16 --max-shard-size 500kB";
    sandbox.ok(&format!("cast pipeline whole {options} --verify"));
    assert!(sandbox.path("whole/transformer/diffusion_pytorch_model.safetensors.index.json").exists());
    sandbox.ok(&format!("cast pipeline parts {options} --part 1/2"));
    sandbox.run("finish parts", 2);
    assert!(sandbox.ok(&format!("cast pipeline parts {options} --part 0/2"))["resumed"] == 0);
    sandbox.ok("finish parts");
    assert_eq!(sandbox.contents("parts"), sandbox.contents("whole"));

    sandbox.ok(&format!("cast pipeline resumed {options} --part 1/2"));
    assert!(sandbox.ok(&format!("cast pipeline resumed {options}"))["resumed"].as_u64().unwrap() > 0);
    assert_eq!(sandbox.contents("resumed"), sandbox.contents("whole"));

    sandbox.write("recipe.toml", "max-shard-size = '500kB'\n[[stage]]\nkind = 'cast'\ndtype = 'f16'");
    sandbox.write("jobs.toml", "[[job]]\nsrc = 'pipeline'\ndst = 'batch'\nrecipe = 'recipe.toml'");
    assert_says(&sandbox.ok("batch jobs.toml --verify")["jobs"][0]["status"], &["done"]);
    assert_eq!(sandbox.contents("batch"), sandbox.contents("whole"));
    assert_says(&sandbox.ok("batch jobs.toml --verify")["jobs"][0]["status"], &["skipped"]);
}

#[test]
fn a_single_file_takes_one_component_and_verify_finds_it_again() {
    let sandbox = samples();
    let report = sandbox.ok("cast pipeline t5.safetensors --dtype f16 --component text_encoder_2");
    assert_eq!(report["not_copied"], json!(["transformer/", "vae/"]));
    assert!(sandbox.load("t5.safetensors").contains_key("shared.weight"));
    sandbox.ok("verify t5.safetensors --against pipeline");
    sandbox.ok("verify t5.safetensors --against pipeline/text_encoder_2");

    // Wan2.2 has two denoisers.
    for (_, name) in sandbox.contents("pipeline/transformer") {
        sandbox.write(
            &format!("pipeline/transformer_2/{name}"),
            sandbox.read(&format!("pipeline/transformer/{name}")),
        );
    }
    sandbox.edit_json("pipeline/model_index.json", |index| {
        index["transformer_2"] = index["transformer"].clone()
    });
    sandbox.refuses("quantize pipeline one.safetensors", &["transformer, transformer_2", "--component"]);
    assert_eq!(quantized(&sandbox.ok("quantize pipeline out --verify")), ["transformer", "transformer_2"]);
    sandbox.save("lora.safetensors", &model_of(["transformer.proj_out.lora_A.weight"], &[4, 128]));
    for choice in ["", " --component denoiser"] {
        sandbox.refuses(
            &format!("merge pipeline merged --lora lora.safetensors{choice}"),
            &["transformer, transformer_2", "--component"],
        );
    }
}

#[test]
fn an_adapter_is_merged_into_the_denoiser_of_either_kind_of_source() {
    let sandbox = samples();
    let module = "transformer.transformer_blocks.0.attn.to_q";
    let mut lora = model_of([format!("{module}.lora_A.weight")], &[4, 128]);
    lora.extend(model_of([format!("{module}.lora_B.weight")], &[128, 4]));
    sandbox.save("lora.safetensors", &lora);
    sandbox.write(
        "r.toml",
        "[[stage]]\nkind = 'merge'\nlora = 'lora.safetensors'\n[[stage]]\nkind = 'cast'\ndtype = 'f32'",
    );
    sandbox.ok("run pipeline out --recipe r.toml --verify");
    sandbox.ok("verify out --against pipeline --lora lora.safetensors");
    sandbox.ok("cast pipeline plain --dtype f32");
    let [merged, plain] = ["out", "plain"].map(|folder| sandbox.load(&format!("{folder}/transformer")));
    let changed: Vec<&String> = merged.keys().filter(|name| merged[*name] != plain[*name]).collect();
    assert_eq!(changed, ["transformer_blocks.0.attn.to_q.weight"]);

    let module = "diffusion_model.double_blocks.0.img_attn.proj";
    let mut lora = model_of([format!("{module}.lora_A.weight")], &[4, 128]);
    lora.extend(model_of([format!("{module}.lora_B.weight")], &[128, 4]));
    sandbox.save("lora.safetensors", &lora);
    let merge = "merge all-in-one.safetensors one.safetensors --lora lora.safetensors --component";
    sandbox.refuses(&format!("{merge} t5xxl"), &["components that --component leaves out"]);
    sandbox.ok(&format!("{merge} denoiser --verify"));
}

#[test]
fn an_adapter_for_two_components_is_shared_between_them() {
    let sandbox = samples();
    let modules = [
        ("transformer", "transformer_blocks.0.attn.to_q"),
        ("text_encoder_2", "encoder.block.0.layer.0.SelfAttention.q"),
    ];
    let mut both = Model::new();
    for (component, module) in modules {
        let shape = &sandbox.load(&format!("pipeline/{component}"))[&format!("{module}.weight")].shape;
        let mut own = model_of([format!("{component}.{module}.lora_A.weight")], &[4, shape[1]]);
        own.extend(model_of([format!("{component}.{module}.lora_B.weight")], &[shape[0], 4]));
        sandbox.save(&format!("{component}.safetensors"), &own);
        both.extend(own);
    }
    sandbox.save("both.safetensors", &both);

    let adapters = "--lora both.safetensors:0.5 --lora transformer.safetensors";
    sandbox.ok(&format!("merge pipeline out {adapters} --verify"));
    sandbox.ok(&format!("verify out --against pipeline {adapters}"));
    let stranger = format!("verify out --against pipeline {adapters} --lora text_encoder_2.safetensors");
    sandbox.fails(1, &stranger, &["no adapter that the output was made with"]);
    for (component, more) in [("transformer", " --lora transformer.safetensors"), ("text_encoder_2", "")] {
        sandbox
            .ok(&format!("merge pipeline/{component} {component} --lora {component}.safetensors:0.5{more}"));
        let merged = sandbox.load(&format!("out/{component}"));
        assert!(
            merged == sandbox.load(component) && merged != sandbox.load(&format!("pipeline/{component}"))
        );
    }
    sandbox.refuses(
        "merge pipeline part --lora both.safetensors --component denoiser",
        &["text_encoder_2.encoder"],
    );
}

#[test]
fn a_pipeline_on_the_hub_converts_to_the_same_bytes_as_its_folder() {
    let sandbox = samples();
    let hub = Hub::serving(&sandbox, "pipeline/tokenizer");
    let files = sandbox.contents("pipeline").into_iter();
    hub.state().files =
        files.map(|(_, name)| (name.clone(), sandbox.read(&format!("pipeline/{name}")).into())).collect();
    for (end, options) in [("", "--loader diffusers"), (".safetensors", "--loader comfyui")] {
        sandbox.ok(&format!("quantize pipeline local{end} {options}"));
        hub.run(&sandbox, &format!("quantize hf://org/model remote{end} {options} --verify"), 0);
        let requests = std::mem::take(&mut hub.state().requests);
        assert_eq!(requests.iter().filter(|request| request.path.contains("/revision/")).count(), 1);
    }
    assert_eq!(sandbox.contents("remote"), sandbox.contents("local"));
    assert_eq!(sandbox.load("remote.safetensors"), sandbox.load("local.safetensors"));
}
