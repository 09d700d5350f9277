//! The public files in `tests/fixtures`, clean and as pasted, each on a small model with its names.

use serde_json::Value;

use crate::support::*;

fn sample(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(fixture(name)).unwrap()).unwrap()
}

/// Converts `model` with the clean file and with its twin. The two outputs must be the same bytes.
fn convert(model: &Model, command: &str, name: &str, wrapping: &str) -> Sandbox {
    let sandbox = Sandbox::with(model);
    sandbox.write("clean.json", std::fs::read(fixture(name)).unwrap());
    sandbox.write("pasted.json", std::fs::read(fixture(&format!("as-pasted/{name}"))).unwrap());
    assert_eq!(sandbox.ok(&format!("{command} clean.json src out"))["warnings"], serde_json::json!([]));
    assert_says(
        &sandbox.ok(&format!("{command} pasted.json src twin"))["warnings"],
        &["pasted.json: read past", wrapping],
    );
    assert_eq!(sandbox.contents("out"), sandbox.contents("twin"));
    sandbox
}

#[test]
fn the_key_map_gives_its_226_names() {
    let name = "dsv4-tiny.key_map.json";
    let map = sample(name).as_object().unwrap().clone();
    let model = model_of(map.keys(), &[2, 3]);
    let output = convert(&model, "rename --map", name, "line numbers").load("out");
    assert_eq!(output.len(), 226);
    assert!(map.iter().all(|(old, new)| output[new.as_str().unwrap()] == model[old]));
}

#[test]
fn the_quanto_map_selects_168_modules() {
    let name = "quanto-t5-encoder.map.json";
    let map = sample(name);
    let modules =
        map.as_object().unwrap().keys().map(String::as_str).chain(["token_embedding", "blocks.24.attn.q"]);
    let sandbox = convert(
        &model_of(modules.map(|module| format!("{module}.weight")), &[4, 8]),
        "quantize --map",
        name,
        "table bars",
    );
    assert_eq!(modules_with(&sandbox.load("out"), ".weight._data").len(), 168);
    assert_eq!(sandbox.json("out/quanto_qmap.json"), map);
}

#[test]
fn the_tier_selects_624_weights() {
    let mut names = Vec::new();
    for layer in 0..79 {
        let attention = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj", "indexer.wq_b"]
            .map(|module| format!("self_attn.{module}"));
        let scopes = if layer < 3 { &["mlp"][..] } else { &["mlp.shared_experts", "mlp.experts.0"] };
        let mlps =
            scopes.iter().flat_map(|scope| ["gate", "up", "down"].map(|part| format!("{scope}.{part}_proj")));
        names.extend(
            attention.into_iter().chain(mlps).map(|module| format!("model.layers.{layer}.{module}.weight")),
        );
    }
    let name = "glm52.mxfp8_tier.json";
    let sandbox = convert(&model_of(names, &[2, 32]), "quantize --format mxfp8 --tier", name, "a title line");
    assert_eq!(modules_with(&sandbox.load("out"), ".weight_scale").len(), 624);
    assert_eq!(
        (sandbox.json("out/mxfp8_tier.json"), sandbox.read("out/mxfp8_tier.json").len()),
        (sample(name), 19_870)
    );
}

#[test]
fn both_df11_configs_give_their_groups() {
    for (name, wrapping, count) in
        [("df11-deepseek-ocr.config.json", "table bars", 8), ("df11-hidream.config.json", "a title line", 2)]
    {
        let dict = sample(name)["dfloat11_config"]["pattern_dict"].clone();
        let mut groups = Vec::new();
        let mut weights = Vec::new();
        for (regex, members) in dict.as_object().unwrap() {
            let group = regex.replace(r"[1-9]\d*", "11").replace(r"\d+", "3").replace('\\', "");
            let members = members.as_array().unwrap();
            weights
                .extend(members.iter().map(|member| format!("{group}.{}.weight", member.as_str().unwrap())));
            weights.extend(members.is_empty().then(|| format!("{group}.weight")));
            groups.push(group);
        }
        groups.sort();
        let model = model_of(weights, &[8, 16]);
        let sandbox = convert(&model, "compress --patterns", name, wrapping);
        let output = sandbox.load("out");
        assert_eq!(
            (modules_with(&output, ".luts"), output.len()),
            (groups.iter().map(String::as_str).collect(), 6 * count)
        );
        assert_eq!(sandbox.json("out/config.json")["dfloat11_config"]["pattern_dict"], dict);
        sandbox.ok("decompress out back");
        assert_eq!(sandbox.load("back"), model);
    }
}
