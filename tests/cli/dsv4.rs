//! The built-in DeepSeek-V4 map, on the public key map and on the release's own list of tensors.

use std::io::Read;

use safetensors::Dtype;
use serde_json::{Map, Value, json};

use crate::support::*;

fn sample() -> (Map<String, Value>, Model) {
    let pairs: Map<_, _> =
        serde_json::from_slice(&std::fs::read(fixture("dsv4-tiny.key_map.json")).unwrap()).unwrap();
    let model = model_of(pairs.keys(), &[3, 5]);
    (pairs, model)
}

#[test]
fn templates_give_exactly_the_samples_226_pairs() {
    let (pairs, model) = sample();
    let sandbox = Sandbox::with(&model);
    assert_eq!(sandbox.ok("inspect src")["family"], json!({"map": "dsv4", "dialect": "tiny-hf"}));
    sandbox.ok("rename src tiny --to tiny-native");
    let expected: Model =
        pairs.iter().map(|(old, new)| (new.as_str().unwrap().to_owned(), model[old].clone())).collect();
    assert_eq!((sandbox.load("tiny"), expected.len()), (expected.clone(), 226));

    sandbox.ok("rename tiny native --map dsv4 --to native");
    assert_eq!(sandbox.load("native").keys().filter(|name| !expected.contains_key(*name)).count(), 16);
}

#[test]
fn every_dialect_leads_to_every_other() {
    let sandbox = Sandbox::with(&sample().1);
    let dialects = ["native", "hf", "hf-per-expert", "tiny-hf", "tiny-native"];
    for dialect in dialects {
        sandbox.ok(&format!("rename src {dialect} --map dsv4 --to {dialect}"));
    }
    for (from, to) in dialects.into_iter().flat_map(|from| dialects.map(|to| (from, to))) {
        sandbox.ok(&format!("rename {from} out --map dsv4 --to {to} --force"));
        assert_eq!(sandbox.load("out"), sandbox.load(to), "{from} to {to}");
    }
}

#[test]
fn mixed_names_and_missing_experts_are_refused() {
    let sandbox = Sandbox::with(&sample().1);
    sandbox.ok(r"rename src mixed --sub model\.layers\.2\.input_layernorm layers.2.attn_norm");
    sandbox.refuses(
        "rename mixed out --map dsv4 --to hf",
        &["mix dialects", "`native` has layers.2.attn_norm.weight", "`tiny-hf` has"],
    );
    sandbox.refuses(
        "rename mixed out --map dsv4 --to hf --from tiny-hf",
        &["no entry for layers.2.attn_norm.weight"],
    );
    for target in ["hf", "native"] {
        sandbox.refuses(
            &format!("rename src out --to {target} --drop layers.1.mlp.experts.7"),
            &["gap", "model.layers.1.mlp.experts.7.w3.weight"],
        );
        sandbox.refuses(
            &format!("rename src out --to {target} --drop layers.2.mlp.experts.15.w2"),
            &["gap", "model.layers.2.mlp.experts.15.w2.weight"],
        );
    }
    sandbox.write_json("src/config.json", json!({"n_routed_experts": 17}));
    sandbox.refuses("rename src out --to hf", &["16 experts", "says 17"]);

    let mut twice = sample().1;
    twice.extend(model_of(["model.layers.0.self_attn.norm.weight"], &[3]));
    Sandbox::with(&twice).refuses("rename src out --map dsv4 --to native", &["two spellings of one tensor"]);
}

#[test]
fn scales_are_stacked_and_respelt_and_mtp_is_carried() {
    let mut model = model_of(["layers.0.hc_attn_scale"], &[3]);
    let mut add = |module: &str, dtype, codes: [usize; 2], scales: [usize; 2]| {
        for (part, dtype, shape) in [("weight", dtype, codes), ("scale", Dtype::F8_E8M0, scales)] {
            model
                .insert(format!("{module}.{part}"), Tensor::noise(&format!("{module}{part}"), dtype, &shape));
        }
    };
    add("layers.0.attn.wkv", Dtype::F8_E4M3, [130, 256], [2, 2]);
    add("mtp.0.e_proj", Dtype::F8_E4M3, [4, 4], [1, 1]);
    for expert in 0..11 {
        ["w1", "w3"].iter().for_each(|part| {
            add(&format!("layers.0.ffn.experts.{expert}.{part}"), Dtype::I8, [32, 48], [32, 3])
        });
        add(&format!("layers.0.ffn.experts.{expert}.w2"), Dtype::I8, [96, 16], [96, 1]);
    }
    let sandbox = Sandbox::with(&model);
    sandbox.ok("rename src hf --to hf");
    let hf = sandbox.load("hf");
    for (part, suffix, width) in [("weight", "", 48), ("scale", "_scale_inv", 3)] {
        let rows = (0..11).flat_map(|expert| {
            ["w1", "w3"].map(|name| &model[&format!("layers.0.ffn.experts.{expert}.{name}.{part}")].data[..])
        });
        let stacked = &hf[&format!("model.layers.0.mlp.experts.gate_up_proj{suffix}")];
        assert_eq!(
            (&stacked.shape[..], &stacked.data),
            (&[11, 64, width][..], &rows.collect::<Vec<_>>().concat())
        );
    }
    assert_eq!(hf["model.layers.0.self_attn.kv_proj.weight_scale_inv"], model["layers.0.attn.wkv.scale"]);
    assert_eq!(
        (&hf["model.layers.0.attn_hc.scale"], &hf["mtp.0.e_proj.scale"]),
        (&model["layers.0.hc_attn_scale"], &model["mtp.0.e_proj.scale"])
    );
    sandbox.ok("rename hf back --map dsv4 --to native");
    assert_eq!(sandbox.load("back"), model);
}

#[test]
fn the_emitted_map_is_the_sample_dry_or_not() {
    let sandbox = Sandbox::with(&sample().1);
    let rename = "rename src out --to tiny-native --emit-map map.json";
    sandbox.ok(&format!("{rename} --dry-run"));
    assert_eq!(sandbox.list(""), ["map.json", "src"]);
    assert!(sandbox.read("map.json") == std::fs::read(fixture("dsv4-tiny.key_map.json")).unwrap());
    sandbox.ok(rename);

    sandbox.refuses("rename src hf --to hf --emit-map map.json", &["already exists"]);
    sandbox.refuses("rename src hf --to hf --emit-map hf/map.json", &["outside DST"]);
    sandbox.refuses("rename src hf --to hf --emit-map src/config.json --force", &["input"]);
    let report = sandbox.ok("rename src hf --to hf --emit-map map.json --force");
    assert_says(&report["warnings"], &["a literal map cannot repeat"]);
    assert_eq!(
        sandbox.json("map.json")["model.layers.1.mlp.experts.7.w3.weight"],
        "model.layers.1.mlp.experts.gate_up_proj"
    );
    assert_says(
        &sandbox.text("rename hf back --to native --dry-run"),
        &["model.layers.{0..2}.mlp.experts.gate_up_proj -> layers.{0..2}.ffn.experts.{0..15}.w1.weight + \
           layers.{0..2}.ffn.experts.{0..15}.w3.weight  (unstack, split)"],
    );
}

#[test]
fn a_key_that_the_config_lacks_is_a_warning_and_none_is_foreign() {
    let sandbox = Sandbox::with(&sample().1);
    let config =
        json!({"model_type": "deepseek_v4", "hidden_size": 5, "num_experts_per_tok": 3, "use_cache": true});
    sandbox.write_json("src/config.json", config.clone());
    assert_says(
        &sandbox.ok("rename src native --to native")["warnings"],
        &["lacks keys", "num_hidden_layers"],
    );
    assert_eq!(sandbox.json("native/config.json"), config);
    let own = sandbox.json("native/inference/config.json");
    assert_eq!((&own["dim"], &own["n_activated_experts"]), (&json!(5), &json!(3)));
    assert!(["use_cache", "model_type", "n_layers"].iter().all(|key| own.get(key).is_none()));
}

#[cfg(unix)]
type Tensors = Vec<(String, Dtype, Vec<usize>)>;

/// Sparse files with the tensors of DeepSeek-V4-Flash.
#[cfg(unix)]
pub fn flash() -> Sandbox {
    sparse(&flash_tensors())
}

#[cfg(unix)]
fn flash_tensors() -> Tensors {
    let mut list = String::new();
    flate2::read::GzDecoder::new(std::fs::File::open(fixture("dsv4-flash.tensors.tsv.gz")).unwrap())
        .read_to_string(&mut list)
        .unwrap();
    (list.lines().map(|line| line.split('\t').collect::<Vec<_>>()))
        .map(|row| {
            (
                row[0].to_owned(),
                serde_json::from_value(row[1].into()).unwrap(),
                row[2].split(',').map(|size| size.parse().unwrap()).collect(),
            )
        })
        .collect()
}

#[cfg(unix)]
fn sparse(tensors: &Tensors) -> Sandbox {
    let sandbox = Sandbox::new();
    for (shard, number) in tensors.chunks(tensors.len().div_ceil(46)).zip(1..) {
        sandbox.save_sparse(&format!("src/model-{number:05}-of-00046.safetensors"), shard);
    }
    sandbox
}

#[cfg(unix)]
#[test]
fn a_dry_run_accounts_for_every_byte_of_flash() {
    let report = flash().ok("rename src out --to hf --dry-run");
    assert_eq!(report["input"], json!({"tensors": 69_187, "bytes": 159_609_485_896u64}));
    assert_eq!(report["output"]["bytes"], 159_609_485_896u64);
    let names =
        || report["tensors"].as_array().unwrap().iter().map(|tensor| tensor["name"].as_str().unwrap());
    // transformers' own model has 1,285 keys, and the release has 1,575 tensors of MTP.
    assert_eq!(
        names().filter(|name| !name.starts_with("mtp.") && !name.ends_with("_scale_inv")).count(),
        1285
    );
    assert_eq!(names().filter(|name| name.starts_with("mtp.")).count(), 1575);
}

#[cfg(unix)]
#[test]
fn the_release_recipe_makes_exactly_flashs_tensors_of_a_bf16_copy() {
    let mut released = flash_tensors();
    let plain = |(name, dtype, shape): &(String, Dtype, Vec<usize>)| match dtype {
        Dtype::F8_E8M0 => None,
        Dtype::I64 => Some((name.clone(), *dtype, shape.clone())),
        Dtype::I8 => Some((name.clone(), Dtype::BF16, vec![shape[0], 2 * shape[1]])),
        _ => Some((name.clone(), Dtype::BF16, shape.clone())),
    };
    let report = sparse(&released.iter().filter_map(plain).collect())
        .ok("run src out --recipe dsv4-release --dry-run");
    let row = |tensor: &Value| {
        serde_json::from_value(json!([tensor["name"], tensor["dtype"], tensor["shape"]])).unwrap()
    };
    let mut planned: Tensors = report["tensors"].as_array().unwrap().iter().map(row).collect();
    planned.sort();
    released.sort();
    assert!(planned == released && planned.len() == 69_187);
}

#[cfg(unix)]
#[test]
fn flash_as_released_plans_as_a_hybrid() {
    let report = flash().ok("hybrid src out --keep-experts 64 --dry-run");
    let weights = |format: &str| {
        report["tiers"].as_array().unwrap().iter().find(|tier| tier["format"] == format).unwrap()["weights"]
            .clone()
    };
    assert_eq!(
        (weights("nf3"), weights("nvfp4/modelopt")),
        (json!(43 * 192 * 3), json!((43 * 64 + 256) * 3))
    );
}
