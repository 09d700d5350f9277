//! `verify` and the manifest: side files' checksums, and recipes whose defaults were other than today's.

use safetensors::Dtype::F32;
use serde_json::{Value, json};

use crate::support::*;

fn run(sandbox: &Sandbox, stages: Value) {
    sandbox.write_json("recipe.json", json!({"stage": stages}));
    sandbox.ok("run src out --recipe recipe.json --verify --force");
}

#[test]
fn a_cut_side_file_fails_and_an_older_manifest_leaves_it_unchecked() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("rename src out");
    let recorded = &sandbox.json("out/ckptforge.json")["file_crc32"]["tokenizer.json"];
    assert_eq!(*recorded, format!("{:08x}", crc32fast::hash(b"tokens")));
    assert_eq!(sandbox.ok("verify out")["not_checked"], json!([]));

    sandbox.write("out/tokenizer.json", "tok");
    sandbox.fails(1, "verify out", &["checksums", "tokenizer.json"]);
    sandbox.edit_json("out/ckptforge.json", |manifest| manifest["file_crc32"] = json!({}));
    assert_says(&sandbox.ok("verify out")["not_checked"], &["tokenizer.json", "config.json"]);
    assert_says(&sandbox.text("verify out"), &["not checked", "tokenizer.json"]);
}

/// Without its options, the recorded stage looks as if an older release had had these as its defaults.
#[test]
fn the_selection_and_the_layout_come_from_the_output() {
    let sandbox = Sandbox::with(&llama());
    let narrower =
        json!({"kind": "quantize", "format": "fp8-block", "layout": "deepseek-v4", "include": "mlp"});
    let wider = json!({"kind": "quantize", "format": "fp8-block", "include": ["mlp", "lm_head"]});
    for quantize in [narrower, wider] {
        for later in [
            vec![],
            vec![json!({"kind": "rename", "add-prefix": "text"})],
            vec![json!({"kind": "dequantize"})],
        ] {
            let mut quantize = quantize.clone();
            if later.iter().any(|stage| stage["kind"] == "dequantize") {
                // Decoded values depend on the layout's scale rule, which the output no longer shows.
                quantize["layout"].take();
            }
            run(&sandbox, [vec![quantize], later].concat().into());
            sandbox.edit_json("out/ckptforge.json", |manifest| {
                manifest["recipe"]["stage"][0] = json!({"kind": "quantize", "format": "fp8-block"})
            });
            sandbox.ok("verify out --against src");

            let mut other = llama();
            let name = "model.layers.1.mlp.up_proj.weight";
            other.insert(name.into(), other[name].with_value(7, 0.5));
            sandbox.save("other/model.safetensors", &other);
            sandbox.fails(1, "verify out --against other", &[name]);
        }
    }
}

#[test]
fn a_recipe_passes_where_a_cast_loses_more_than_the_next_formats_budget() {
    let tiny: Vec<f32> =
        Tensor::random("tiny", F32, &[64, 64]).values().iter().map(|value| value * 1e-6).collect();
    let sandbox =
        Sandbox::with(&Model::from([("layers.0.up_proj.weight".into(), Tensor::new(F32, &[64, 64], &tiny))]));
    run(&sandbox, json!([{"kind": "cast", "dtype": "f16"}, {"kind": "quantize", "format": "mxfp8"}]));
}

#[test]
fn a_hybrid_of_weights_that_the_same_recipe_quantised_passes() {
    let mut model = llama();
    let weights = (0..2).flat_map(|expert| {
        MLP.map(|module| module.replace("mlp", &format!("model.layers.2.mlp.experts.{expert}")) + ".weight")
    });
    model.extend(model_of(weights, &[64, 64]));
    run(
        &Sandbox::with(&model),
        json!([{"kind": "quantize", "format": "fp8-block"}, {"kind": "hybrid", "keep-experts": 1, "dense": "bf16"}]),
    );
}
