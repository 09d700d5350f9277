//! `verify` must be able to fail. Each fault is planted with the checksums taken away.

use serde_json::json;

use crate::formats::FORMATS;
use crate::imatrix::Imatrix;
use crate::support::*;

const UP: &str = "model.layers.1.mlp.up_proj";
const GATE: &str = "model.layers.1.mlp.gate_proj";

fn converted(command: &str) -> Sandbox {
    let sandbox = Sandbox::with(&llama());
    sandbox.write("i.gguf", Imatrix::of_llama().gguf());
    sandbox.ok(command);
    sandbox.edit_json("out/ckptforge.json", |manifest| manifest["crc32"] = json!({}));
    assert_says(&sandbox.ok("verify out --against src")["warnings"], &["no checksums"]);
    sandbox
}

/// Checks that `harm` is caught with these `words`, then undoes it.
#[track_caller]
fn assert_caught(sandbox: &Sandbox, words: &[&str], harm: impl FnOnce(&mut Model)) {
    let sound = sandbox.load("out");
    let mut harmed = sound.clone();
    harm(&mut harmed);
    sandbox.save("out/model.safetensors", &harmed);
    sandbox.fails(1, "verify out --against src", words);
    sandbox.save("out/model.safetensors", &sound);
}

fn exchange(model: &mut Model) {
    let other =
        |name: String| if name.starts_with(UP) { name.replace(UP, GATE) } else { name.replace(GATE, UP) };
    *model = std::mem::take(model).into_iter().map(|(name, tensor)| (other(name), tensor)).collect();
}

/// The largest tensor of a module.
fn codes<'a>(model: &'a mut Model, module: &str) -> &'a mut Tensor {
    model
        .iter_mut()
        .filter(|(name, _)| name.starts_with(module))
        .map(|(_, tensor)| tensor)
        .max_by_key(|tensor| tensor.data.len())
        .unwrap()
}

#[test]
fn exchanged_weights_a_zeroed_block_and_a_missing_tensor_are_caught_in_every_format() {
    let commands = FORMATS.map(|(options, ..)| format!("quantize src out {options}"));
    let steered = ["nf3", "nvfp4", "mxfp4", "int4 --group-size 32", "int4 --group-size 32 --asymmetric"]
        .map(|name| format!("quantize src out --format {name} --importance i.gguf"));
    for command in commands
        .iter()
        .chain(&steered)
        .map(String::as_str)
        .chain(["rename src out", "cast src out --dtype f16"])
    {
        let sandbox = converted(command);
        assert_caught(&sandbox, &[UP, GATE], exchange);
        assert_caught(&sandbox, &[UP], |model| codes(model, UP).data[96..144].fill(0));
        assert_caught(&sandbox, &["missing", "model.norm.weight"], |model| {
            drop(model.remove("model.norm.weight"))
        });
    }
}

#[test]
fn an_inverted_scale_is_caught() {
    for (options, part) in [
        ("fp8-block", "weight_scale_inv"),
        ("nvfp4", "weight_global_scale"),
        ("nvfp4 --importance i.gguf", "weight_global_scale"),
        ("fp8-comfy", "weight_scale"),
        ("quanto", "weight._scale"),
    ] {
        assert_caught(
            &converted(&format!("quantize src out --format {options}")),
            &[UP, "beyond"],
            |model| {
                let scale = model.get_mut(&format!("{UP}.{part}")).unwrap();
                *scale = scale.with_value(0, 1.0 / scale.values()[0]);
            },
        );
    }
}

#[test]
fn exchanged_nibbles_are_caught() {
    for options in [
        "--format nvfp4",
        "--format mxfp4",
        "--qtype qint4",
        "--format nvfp4 --importance i.gguf",
        "--format nvfp4 --layout comfy",
        "--format int4 --group-size 32",
    ] {
        let swap =
            |model: &mut Model| codes(model, UP).data.iter_mut().for_each(|byte| *byte = byte.rotate_left(4));
        assert_caught(&converted(&format!("quantize src out {options}")), &[UP, "beyond"], swap);
    }
}

#[test]
fn a_config_that_names_the_wrong_modules_is_caught() {
    for (options, list) in
        [("mxfp8", "ignore"), ("nvfp4 --layout modelopt", "ignore"), ("fp8-block", "modules_to_not_convert")]
    {
        let sandbox = converted(&format!("quantize src out --format {options} --exclude layers.0"));
        sandbox.edit_json("out/config.json", |config| {
            let list = &mut config["quantization_config"][list];
            *list = list.to_string().replace("layers.0", "layers.1").parse().unwrap();
        });
        sandbox.fails(
            1,
            "verify out",
            &[
                "leaves out modules",
                "layers.1.mlp.up_proj",
                "calls modules quantised that are not",
                "layers.0.mlp.up_proj",
            ],
        );
        sandbox.write("out/config.json", sandbox.read("src/config.json"));
        sandbox.fails(1, "verify out", &["config.json leaves out modules"]);
    }
    let sandbox = converted("quantize src out");
    sandbox.edit_json("out/quanto_qmap.json", |map| {
        (map[UP]["weights"], map["lm_head"]) = (json!("qint8"), map[GATE].clone())
    });
    sandbox.fails(1, "verify out", &["gives another format", UP, "that are not: lm_head"]);
}

#[test]
fn damage_is_caught_without_the_source() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("compress src out --max-shard-size 100kB");
    assert_says(
        &sandbox.ok("verify out --against src")["checks"],
        &["DF11 groups", "match their checksums", "19 tensors equal"],
    );
    let shard = format!("out/{}", sandbox.list("out")[2]);
    let mut bytes = sandbox.read(&shard);
    *bytes.last_mut().unwrap() ^= 0x80;
    sandbox.write(&shard, &bytes);
    sandbox.fails(1, "verify out", &["differ from their checksums"]);
    sandbox.write(&shard, &bytes[..bytes.len() - 1]);
    sandbox.fails(1, "verify out", &["truncated"]);
    sandbox.refuses("verify absent", &["no such file"]);

    assert_caught(&converted("quantize src out --format nvfp4"), &["companions are missing"], |model| {
        drop(model.remove(&format!("{UP}.weight_scale")))
    });
}

#[test]
fn another_tools_output_is_compared_through_a_map() {
    let sandbox = Sandbox::with(&llama());
    sandbox.write_json("src/config.json", json!({"head_dim": 16}));
    sandbox.ok("rename src native --to native");
    sandbox.ok("quantize native fp8 --format fp8-channel");
    sandbox.save("theirs.safetensors", &sandbox.load("fp8"));
    sandbox.fails(1, "verify theirs.safetensors --against src", &["--map"]);
    let lossy = sandbox.ok("verify theirs.safetensors --against src --map llama")["lossy"].clone();
    let worst = lossy[0]["name"].as_str().unwrap();
    sandbox.ok("dequantize fp8 back --dtype f32");
    let expected = relative_rms(&sandbox.load("back")[worst], &sandbox.load("native")[worst]);
    assert!(
        lossy.as_array().unwrap().len() == 14
            && (lossy[0]["relative_rms"].as_f64().unwrap() - expected).abs() < 1e-6
    );
    sandbox.fails(
        1,
        "verify theirs.safetensors --against src --map llama --max-error 0.01",
        &["--max-error"],
    );
}

#[test]
fn clipping_is_counted() {
    let sandbox = Sandbox::with(
        &[(
            "m.weight".into(),
            Tensor::new(safetensors::Dtype::BF16, &[1, 32], &[&[1.9, -1.9][..], &[1.0; 30]].concat()),
        )]
        .into(),
    );
    for (rule, saturated) in [("floor", 2), ("ceil", 0)] {
        sandbox.ok(&format!("quantize src {rule} --format mxfp8 --scale-rule {rule}"));
        assert_eq!(sandbox.ok(&format!("verify {rule} --against src"))["lossy"][0]["saturated"], saturated);
    }
}

#[test]
fn a_conversion_that_fails_its_verification_leaves_nothing() {
    // Too small for NF3's least scale.
    let tiny = Tensor::random("w", safetensors::Dtype::F32, &[4, 32])
        .values()
        .iter()
        .map(|value| value / 500.0)
        .collect::<Vec<_>>();
    let sandbox =
        Sandbox::with(&[("m.weight".into(), Tensor::new(safetensors::Dtype::F32, &[4, 32], &tiny))].into());
    sandbox.fails(1, "quantize src out --format nf3 --verify", &["m.weight", "nf3 budget"]);
}

#[test]
fn the_report_is_one_page_in_which_names_stay_text() {
    let sandbox = Sandbox::with(&model_of([r#"l.0.<script>alert("x")</script>.weight"#], &[4, 32]));
    sandbox.ok("quantize src out");
    sandbox.ok("verify out --against src --report report.html");
    let page = String::from_utf8(sandbox.read("report.html")).unwrap();
    assert_says(
        &page,
        &[
            "&lt;script&gt;alert(&quot;x&quot;)",
            "Size by format",
            "Error by layer and module",
            "Worst tensors",
        ],
    );
    assert!(!["<script", "src=", "href=", "url("].iter().any(|mark| page.contains(mark)));
    sandbox.refuses("verify out --report src/config.json", &["must end in .html"]);
}
