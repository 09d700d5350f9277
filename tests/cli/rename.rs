use safetensors::Dtype;
use serde_json::{Map, json};

use crate::support::*;

fn abc() -> (Sandbox, Model) {
    let model = model_of(["a", "b", "c"], &[3, 5]);
    (Sandbox::with(&model), model)
}

fn renamed(model: &Model, pairs: &[(&str, &str)]) -> Model {
    pairs.iter().map(|(old, new)| (new.to_string(), model[*old].clone())).collect()
}

#[test]
fn all_renames_happen_at_once_and_reverse() {
    let (sandbox, model) = abc();
    sandbox.write_json("map.json", json!({"a": "b", "b": "a", "c": "d"}));
    sandbox.ok("rename src out --map map.json");
    assert_eq!(sandbox.load("out"), renamed(&model, &[("a", "b"), ("b", "a"), ("c", "d")]));
    sandbox.ok("rename out back --map map.json --reverse");
    assert_eq!(sandbox.load("back"), model);
}

#[test]
fn unmapped_tensors_are_an_error_unless_kept_or_dropped() {
    let (sandbox, model) = abc();
    sandbox.write_json("map.json", json!({"a": "x"}));
    sandbox.refuses("rename src out --map map.json", &["no entry for b, c"]);
    sandbox.ok("rename src kept --map map.json --unmapped keep");
    assert_eq!(sandbox.load("kept"), renamed(&model, &[("a", "x"), ("b", "b"), ("c", "c")]));
    sandbox.ok("rename src dropped --map map.json --unmapped drop");
    assert_eq!(sandbox.load("dropped"), renamed(&model, &[("a", "x")]));
}

#[test]
fn every_problem_is_reported_together() {
    let (sandbox, _) = abc();
    sandbox.write_json("map.json", json!({"a": "x", "b": "x", "cc": "y"}));
    let words = [
        "`a` and `b` both become `x`",
        "`cc` (nearest: `c`)",
        "no entry for c",
        "--drop: nothing matches `z`",
    ];
    sandbox.refuses("rename src out --map map.json --drop z", &words);
    sandbox.refuses("rename src out --map map.json --reverse", &["cannot be reversed"]);
    sandbox.refuses("rename src out --sub a __metadata__", &["cannot hold"]);
    sandbox.refuses("rename src out --drop *", &["no tensor would be left"]);
    sandbox.refuses("rename src out --reverse", &["needs --map"]);
    assert_says(&sandbox.ok("rename src out --strip-prefix nope --allow-unmatched")["warnings"], &["nope"]);
}

#[test]
fn options_apply_in_their_order() {
    let model = model_of(["model.layers.1.w", "model.layers.10.w", "modelx.w"], &[2]);
    let sandbox = Sandbox::with(&model);
    sandbox.write_json(
        "map.json",
        json!({"layers.1.w": "unused", "layers.10.w": "blocks.10.w", "modelx.w": "x"}),
    );
    sandbox.ok(r"rename src out --add-prefix net --sub blocks\.(\d+) b\1_x --sub (x)$ ${1}y --map map.json --strip-prefix model --drop layers.1");
    assert_eq!(
        sandbox.load("out"),
        renamed(&model, &[("model.layers.10.w", "net.b10_x.w"), ("modelx.w", "net.xy")])
    );
    sandbox.refuses("rename src bad --sub (w) $1_x", &["a group that the regex lacks"]);
    sandbox.refuses(r"rename src bad --sub w \2", &["a group that the regex lacks"]);
}

#[test]
fn odd_tensors_come_through() {
    let mut model = model_of(["größe.重み", "a b"], &[7]);
    model.insert("scalar".into(), Tensor::new(Dtype::I64, &[], &[5.0]));
    model.insert("empty".into(), Tensor::new(Dtype::F32, &[0, 3], &[]));
    model.insert("odd".into(), Tensor::new(Dtype::U8, &[3], &[1.0, 2.0, 3.0]));
    model.insert("nibbles".into(), Tensor { dtype: Dtype::F4, shape: vec![2, 3], data: vec![1, 2, 3] });
    model.extend(model_of(["large"], &[300_001]));
    let sandbox = Sandbox::with(&model);
    sandbox.ok("rename src out.safetensors --add-prefix p_");
    assert_eq!(
        sandbox.load("out.safetensors"),
        model.into_iter().map(|(name, tensor)| (format!("p_{name}"), tensor)).collect()
    );
}

#[test]
fn a_quantised_weight_moves_whole_and_its_map_and_config_follow() {
    let sandbox = Sandbox::with(&llama());
    let map: Map<_, _> = llama()
        .into_keys()
        .map(|name| (name.clone(), json!(name.replace("model.", "").replace("lm_head", "head"))))
        .collect();
    sandbox.write_json("map.json", map.into());
    sandbox.write_json("tier.json", json!({"module_prefixes": ["layers.0.mlp"]}));
    sandbox.ok("rename src renamed --map map.json");
    for (index, options) in ["--format quanto", "--format mxfp8 --tier tier.json"].iter().enumerate() {
        sandbox.ok(&format!("quantize src first{index} {options}"));
        sandbox.ok(&format!("rename first{index} then{index} --map map.json"));
        sandbox.ok(&format!("quantize renamed other{index} {options}"));
        assert_eq!(sandbox.load(&format!("then{index}")), sandbox.load(&format!("other{index}")));
    }
    assert_eq!(sandbox.json("then0/quanto_qmap.json"), sandbox.json("other0/quanto_qmap.json"));
    let ignore = &sandbox.json("then1/config.json")["quantization_config"]["ignore"];
    assert!(
        ignore.as_array().unwrap().contains(&json!("layers.1.mlp.up_proj"))
            && !ignore.to_string().contains("model.")
    );

    sandbox.ok(r"rename first1 subbed --sub down_proj\.weight$ w2.weight");
    assert!(sandbox.load("subbed").contains_key("model.layers.0.mlp.w2.weight_scale"));
    assert_eq!(
        sandbox.json("subbed/mxfp8_tier.json")["module_prefixes"],
        json!(["layers.0.mlp.gate_up_proj", "layers.0.mlp.w2"])
    );
    sandbox.refuses("rename first1 torn --drop weight_scale", &["would lose its scales"]);
    sandbox.refuses(r"rename first1 torn --sub (.*)_scale elsewhere.\1", &["would lose its scales"]);
}

#[test]
fn patterns_in_another_tools_config_keep_selecting_the_same_weights() {
    let sandbox = Sandbox::with(&llama());
    let list =
        |entries| json!({"quantization_config": {"quant_method": "fp8", "modules_to_not_convert": entries}});
    sandbox.write_json(
        "src/config.json",
        list(json!(["lm_head", "re:.*down_proj", "*.1.self_attn.q_proj", "absent"])),
    );
    sandbox.ok("rename src out --sub down_proj w2 --sub lm_head head");
    let expected =
        json!(["head", "model.layers.0.mlp.w2", "model.layers.1.mlp.w2", "*.1.self_attn.q_proj", "absent"]);
    assert_eq!(sandbox.json("out/config.json"), list(expected));
}

#[test]
fn keep_takes_one_component_out_with_its_scales() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("quantize src fp8 --format fp8-channel");
    sandbox.ok(
        "rename fp8 out --keep layers.1.mlp --keep model.norm --drop {gate,up}_proj --strip-prefix model",
    );
    let expected = ["layers.1.mlp.down_proj.weight", "layers.1.mlp.down_proj.weight_scale", "norm.weight"];
    assert_eq!(Vec::from_iter(sandbox.load("out").keys()), expected);
    sandbox.refuses("rename src none --keep layers.7", &["--keep", "nothing matches"]);
}
