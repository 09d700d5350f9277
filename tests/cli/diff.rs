//! `diff`.

use safetensors::Dtype;
use serde_json::json;

use crate::support::*;

const UP: &str = "model.layers.1.mlp.up_proj.weight";

#[test]
fn shards_and_lossless_compression_make_no_difference() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("rename src sharded --max-shard-size 20KB");
    sandbox.ok("compress src df11");
    for other in ["sharded", "df11", "src/model.safetensors"] {
        let report = sandbox.ok(&format!("diff src {other}"));
        assert_eq!((&report["equal"], &report["same"]), (&json!(true), &json!(llama().len())), "{other}");
    }
}

#[test]
fn each_kind_of_difference_is_named() {
    let model = llama();
    let mut other = model.clone();
    other.insert(UP.into(), model[UP].with_value(10_239, 0.5));
    other.insert(
        "model.norm.weight".into(),
        Tensor::new(Dtype::F32, &[64], &model["model.norm.weight"].values()),
    );
    other.get_mut("lm_head.weight").unwrap().shape = vec![64, 100];
    other.remove("model.embed_tokens.weight");
    other.extend(model_of(["wte.weight"], &[100, 64]));
    for layer in 0..2 {
        let moved = other.remove(&format!("model.layers.{layer}.self_attn.k_proj.weight")).unwrap();
        other.insert(format!("h.{}.k.weight", layer + 1), moved);
    }
    let sandbox = Sandbox::with(&model);
    sandbox.save("other/model.safetensors", &other);
    sandbox.write_json(
        "other/config.json",
        json!({"model_type": "mistral", "tie_word_embeddings": false, "rope": {}}),
    );

    let report = sandbox.run("diff src other", 1);
    assert_says(&report["errors"], &["names, shapes, dtypes, values, config"]);
    assert_eq!(report["only_in_a"], json!(["model.embed_tokens.weight"]));
    assert_eq!(report["only_in_b"], json!(["wte.weight"]));
    let renamed = json!({"from": ["model.layers.{0,1}.self_attn.k_proj.weight"], "to": ["h.{1,2}.k.weight"], "operations": []});
    assert_eq!(report["renamed"], json!([renamed]));
    assert_eq!(report["shapes"], json!([{"names": ["lm_head.weight"], "a": "[100, 64]", "b": "[64, 100]"}]));
    assert_eq!(report["dtypes"], json!([{"names": ["model.norm.weight"], "a": "BF16", "b": "F32"}]));
    assert_eq!(
        report["config"],
        json!([{"key": "model_type", "a": "llama", "b": "mistral"}, {"key": "rope", "b": {}}])
    );
    assert_eq!((report["values"].as_array().unwrap().len(), &report["values"][0]["worst"]), (1, &json!(UP)));
    let measured = report["values"][0]["relative_rms"].as_f64().unwrap();
    assert!((measured / relative_rms(&other[UP], &model[UP]) - 1.0).abs() < 1e-4);
}

#[test]
fn quantised_sides_are_decoded_and_held_to_the_limit() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("quantize src fp8 --format fp8-channel");
    sandbox.ok("quantize src fp4 --format nvfp4");
    sandbox.ok("dequantize fp8 decoded --dtype f32");
    sandbox.fails(1, "diff src fp8", &["dtypes, values, config"]);
    sandbox.fails(1, "diff src fp8 --max-error 0.01", &["differ in values"]);
    assert_eq!(
        sandbox.ok("diff src fp8 --max-error 0.04")["values"],
        sandbox.ok("diff fp8 src --max-error 0.04")["values"]
    );
    sandbox.fails(1, "diff fp8 fp4 --max-error 0.04", &["differ in values"]);
    sandbox.ok("diff fp8 fp4 --max-error 0.15");
    sandbox.ok("diff fp8 decoded --max-error 0");
}

#[test]
fn no_limit_hides_a_nan_or_another_integer() {
    let ids = |last: f32| ("ids".to_owned(), Tensor::new(Dtype::I64, &[2], &[1.0, last]));
    let mut model = llama();
    model.extend([ids(2.0)]);
    let sandbox = Sandbox::with(&model);
    for (name, tensor) in [ids(3.0), (UP.into(), model[UP].with_value(5, f32::NAN))] {
        let mut other = model.clone();
        other.insert(name, tensor);
        sandbox.save("other.safetensors", &other);
        sandbox.fails(1, "diff src other.safetensors --max-error 100", &["values"]);
        sandbox.fails(1, "diff other.safetensors src --max-error 100", &["values"]);
        sandbox.ok("diff other.safetensors other.safetensors");
    }
}

#[test]
fn a_map_shows_a_missing_permute() {
    let sandbox = Sandbox::with(&llama());
    sandbox.write_json("src/config.json", json!({"model_type": "llama", "head_dim": 16}));
    sandbox.ok("rename src native --to native");
    sandbox.ok("diff src native --map llama");
    sandbox.ok("diff native src --map llama");
    sandbox.ok("rename src unpermuted --to native --param head_dim=2");
    let report = sandbox.run("diff src unpermuted --map llama", 1);
    assert_says(&report["values"], &["layers.{0,1}.attention.wq.weight", "layers.{0,1}.attention.wk.weight"]);
    assert_eq!(report["same"], llama().len() - 4);
}
