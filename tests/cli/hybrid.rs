//! `tier`, `score` and `hybrid`.

use safetensors::Dtype::{self, *};
use serde_json::{Value, json};

use crate::support::*;

/// Layer 0 is dense, 1 and 2 have four experts, and 3 is an MTP layer with as many.
pub fn mixture() -> Sandbox {
    let mut model =
        model_of(["model.embed_tokens.weight", "lm_head.weight", "model.layers.3.eh_proj.weight"], &[8, 64]);
    for layer in 0..4 {
        let scopes: Vec<String> = if layer == 0 {
            vec!["mlp".into()]
        } else {
            (0..4)
                .map(|expert| format!("mlp.experts.{expert}"))
                .chain(["mlp.shared_experts".into()])
                .collect()
        };
        for scope in scopes {
            model.extend(model_of(
                ["gate", "up"].map(|part| format!("model.layers.{layer}.{scope}.{part}_proj.weight")),
                &[32, 64],
            ));
            model.extend(model_of([format!("model.layers.{layer}.{scope}.down_proj.weight")], &[64, 32]));
        }
        let others =
            ATTENTION.into_iter().chain(["self_attn.indexer.wk"]).chain((layer > 0).then_some("mlp.gate"));
        model
            .extend(model_of(others.map(|module| format!("model.layers.{layer}.{module}.weight")), &[4, 64]));
    }
    // The expert that has most to lose, and a group of zeros.
    let name = "model.layers.1.mlp.experts.2.up_proj.weight";
    model.insert(
        name.into(),
        Tensor::new(
            BF16,
            &[32, 64],
            &model[name].values().iter().map(|value| value * 3.0).collect::<Vec<_>>(),
        ),
    );
    model.get_mut("model.layers.1.mlp.experts.0.down_proj.weight").unwrap().data[..64].fill(0);
    Sandbox::with(&model)
}

fn block(sandbox: &Sandbox, folder: &str) -> Value {
    sandbox.json(&format!("{folder}/config.json"))["quantization_config"].clone()
}

fn kept(sandbox: &Sandbox, folder: &str) -> usize {
    block(sandbox, folder)["hybrid_bit_map"].to_string().matches('4').count()
}

#[test]
fn a_hybrid_has_the_tensors_and_the_config_that_its_loaders_read() {
    let sandbox = mixture();
    let report = sandbox.ok("hybrid src out --keep-experts 1 --verify");
    assert_says(&report["warnings"], &["heuristic", "multiple of 256"]);
    assert_says(&report["loaders"], &["stock vLLM does not load NF3"]);
    let tiers: Vec<_> = report["tiers"]
        .as_array()
        .unwrap()
        .iter()
        .map(|tier| (tier["format"].as_str().unwrap(), tier["weights"].as_u64().unwrap()))
        .collect();
    assert_eq!(
        (tiers, &report["tiers"][1]["bits_per_weight"]),
        (vec![("mxfp8", 28), ("nf3", 18), ("nvfp4/modelopt", 18)], &json!(3.25))
    );

    let block = block(&sandbox, "out");
    let output = sandbox.load("out");
    assert_eq!(
        (&block["quant_algo"], &block["hybrid_bit_map"]["1"], block["hybrid_bit_map"].get("3")),
        (&json!("NVFP4"), &json!([3, 3, 4, 3]), None)
    );
    let ignore = [
        "*.eh_proj",
        "*.mlp.gate",
        "*.mlp.shared_experts.*",
        "*.self_attn.*",
        "lm_head",
        "model.embed_tokens",
        "model.layers.0.mlp.*",
    ];
    assert_eq!(block["ignore"], json!(ignore));
    let part = |name: &str| &output[&format!("model.layers.1.mlp.experts.{name}")];
    assert_eq!(part("2.gate_proj.weight_scale_2"), part("2.up_proj.weight_scale_2"));
    assert_eq!(
        (part("2.up_proj.input_scale").values(), part("0.down_proj.weight_scale").data[0]),
        (vec![1.0], 0)
    );
    assert_eq!(sandbox.json("out/mxfp8_tier.json"), sandbox.text("tier src").parse::<Value>().unwrap());

    sandbox.ok("dequantize out back --dtype f32");
    let back = sandbox.load("back");
    let source = sandbox.load("src");
    let whole = |model: &Model| {
        let values: Vec<f32> = modules_with(&output, ".weight_packed")
            .iter()
            .flat_map(|module| model[&format!("{module}.weight")].values())
            .collect();
        Tensor::new(F32, &[values.len()], &values)
    };
    assert!(
        (report["tiers"][1]["relative_rms"].as_f64().unwrap() - relative_rms(&whole(&back), &whole(&source)))
            .abs()
            < 1e-6
    );
    assert_eq!(
        (sandbox.json("back/config.json"), sandbox.path("back/mxfp8_tier.json").exists()),
        (sandbox.json("src/config.json"), false)
    );

    sandbox.write(
        "out/config.json",
        sandbox.json("out/config.json").to_string().replace("[3,3,4,3]", "[4,3,3,3]"),
    );
    sandbox.fails(1, "verify out", &["another format", "model.layers.1.mlp.experts.2"]);
}

#[test]
fn scores_bit_maps_and_the_recorded_recipe_all_give_the_same_choice() {
    let sandbox = mixture();
    sandbox.ok("hybrid src direct --keep-experts 2");
    assert_says(&sandbox.ok("score src -o scores.json")["heuristic"], &["heuristic"]);
    sandbox.refuses("score src -o scores.json", &["--force"]);
    sandbox.refuses("tier src -o src/config.json --force", &["replace or change the input"]);
    sandbox.extract_recipe("direct", "recipe.json");
    assert_eq!(sandbox.json("recipe.json")["stage"][0]["scores"], sandbox.json("scores.json"));
    for command in [
        "hybrid src out --keep-experts 2 --scores scores.json",
        "hybrid src out --bit-map direct/config.json",
        "run src out --recipe recipe.json",
    ] {
        sandbox.ok(&format!("{command} --force"));
        assert_eq!(sandbox.load("out"), sandbox.load("direct"));
    }
    sandbox.write_json("mine.json", json!({"1": [0, 9, 1, 2], "2": [5, 1, 1, 0.5]}));
    sandbox.ok("hybrid src mine --keep-experts 1 --scores mine.json");
    assert_eq!(block(&sandbox, "mine")["hybrid_bit_map"], json!({"1": [3, 4, 3, 3], "2": [4, 3, 3, 3]}));
}

#[test]
fn a_layer_that_the_bit_map_lacks_is_nvfp4_whatever_the_kept_format() {
    let sandbox = mixture();
    sandbox.write_json("bits.json", json!({"2": [4, 3, 3, 4]}));
    sandbox.ok("hybrid src out --bit-map bits.json --kept-format mxfp4 --dense bf16 --verify");
    assert_eq!(
        sandbox.ok("inspect out")["layouts"],
        json!({"mxfp4/modelopt": 6, "nf3": 6, "nvfp4/modelopt": 24})
    );
    assert_eq!(block(&sandbox, "out")["kept_format"], "mxfp4_e8m0k32");
    for (bits, words) in [
        (json!({"2": [3, 3, 3, 3]}), "at least one"),
        (json!({"2": [4, 3]}), "2 entries"),
        (json!({"2": [4, 3, 5, 3]}), "neither 4 nor 3"),
        (json!({"0": [4]}), "no experts"),
    ] {
        sandbox.write_json("bits.json", bits);
        sandbox.refuses("hybrid src bad --bit-map bits.json", &[words]);
    }
    sandbox.refuses("hybrid src bad", &["one of --bit-map"]);
    sandbox.refuses("hybrid src bad --keep-experts 0", &["from 1 to 4"]);
    Sandbox::with(&llama()).refuses("hybrid src bad --keep-experts 1", &["no routed experts"]);
}

#[test]
fn fit_keeps_as_many_as_fit() {
    let sandbox = mixture();
    let [least, more] = [1, 2].map(|count| {
        sandbox.ok(&format!("hybrid src out --keep-experts {count} --dry-run"))["output"]["bytes"]
            .as_u64()
            .unwrap()
    });
    sandbox.refuses(&format!("hybrid src out --fit {}", least - 1), &[&format!("is {least} bytes")]);
    for (size, count) in [(least, 2), (more - 1, 3), (more, 4), (10 * more, 8)] {
        assert!(
            sandbox.ok(&format!("hybrid src out --fit {size} --force"))["output"]["bytes"].as_u64()
                <= Some(size)
        );
        assert_eq!(kept(&sandbox, "out"), count);
    }
}

#[test]
fn a_donors_experts_are_copied_byte_for_byte() {
    let sandbox = mixture();
    sandbox.ok("quantize src first --format fp8-channel");
    sandbox.ok("dequantize first rough");
    sandbox.ok("quantize rough donor --format nvfp4 --layout modelopt --include experts");
    sandbox.ok("hybrid src out --keep-experts 1 --donor donor --verify");
    sandbox.ok("hybrid src own --keep-experts 1");
    let [output, donor, own] = ["out", "donor", "own"].map(|folder| sandbox.load(folder));
    for name in modules_with(&output, "_scale_2") {
        assert!(
            output[name] == donor[name]
                && output[name] != own[name]
                && output[&format!("{name}_scale")] == donor[&format!("{name}_scale")]
        );
    }
    assert_eq!(kept(&sandbox, "out"), 2);
    sandbox
        .refuses("hybrid src bad --keep-experts 1 --donor first", &["does not hold them as ModelOpt NVFP4"]);
}

#[test]
fn the_source_may_be_stacked_native_or_quantised() {
    let sandbox = mixture();
    sandbox.ok("hybrid src expected --keep-experts 1");
    sandbox.ok("rename src stacked --to stacked");
    sandbox.ok("hybrid stacked out --keep-experts 1 --verify");
    assert_eq!(sandbox.load("out"), sandbox.load("expected"));

    sandbox.ok("rename src v3 --drop indexer --drop {k,v}_proj");
    sandbox.ok("quantize v3 fp8 --format fp8-block");
    sandbox.ok("rename fp8 native --map dsv3 --to native");
    sandbox.ok("dequantize fp8 floats");
    sandbox.ok("hybrid floats expected --keep-experts 1 --force");
    sandbox.ok("hybrid native out --keep-experts 1 --force --verify");
    assert_eq!(
        (sandbox.load("out"), block(&sandbox, "out")),
        (sandbox.load("expected"), block(&sandbox, "expected"))
    );
}

#[test]
fn weights_too_small_for_nf3_get_a_warning() {
    let sandbox = mixture();
    let name = "model.layers.2.mlp.experts.1.down_proj.weight";
    let mut model = sandbox.load("src");
    model.insert(
        name.into(),
        Tensor::new(
            BF16,
            &[64, 32],
            &model[name].values().iter().map(|value| value / 100.0).collect::<Vec<_>>(),
        ),
    );
    sandbox.save("src/model.safetensors", &model);
    assert_says(
        &sandbox.ok("hybrid src out --keep-experts 1")["warnings"],
        &[&format!("passes 0.22 in: {name}")],
    );
}

/// Sparse files with the tensors of GLM-5.2.
#[cfg(unix)]
fn glm() -> Sandbox {
    let mut tensors: Vec<(String, Dtype, Vec<usize>)> = Vec::new();
    let mut add = |name: String, shape: &[usize]| {
        tensors.push((name.clone(), if name.ends_with("correction_bias") { F32 } else { BF16 }, shape.into()))
    };
    ["model.embed_tokens", "lm_head"]
        .iter()
        .for_each(|module| add(format!("{module}.weight"), &[154_880, 6144]));
    add("model.norm.weight".into(), &[6144]);
    for layer in 0..79 {
        let mut add_all = |scope: &str, rows: &[(&str, &[usize])]| {
            rows.iter().for_each(|(name, shape)| add(format!("model.layers.{layer}.{scope}{name}"), shape))
        };
        add_all("", &[("input_layernorm.weight", &[6144]), ("post_attention_layernorm.weight", &[6144])]);
        add_all(
            "self_attn.q_",
            &[
                ("a_proj.weight", &[2048, 6144]),
                ("a_layernorm.weight", &[2048]),
                ("b_proj.weight", &[16384, 2048]),
            ],
        );
        add_all(
            "self_attn.kv_",
            &[
                ("a_proj_with_mqa.weight", &[576, 6144]),
                ("a_layernorm.weight", &[512]),
                ("b_proj.weight", &[28672, 512]),
            ],
        );
        add_all("self_attn.", &[("o_proj.weight", &[6144, 16384])]);
        if layer < 3 || layer % 4 == 2 {
            add_all(
                "self_attn.indexer.",
                &[
                    ("wq_b.weight", &[4096, 2048]),
                    ("wk.weight", &[128, 6144]),
                    ("weights_proj.weight", &[32, 6144]),
                ],
            );
            add_all("self_attn.indexer.k_norm.", &[("weight", &[128]), ("bias", &[128])]);
        }
        let experts =
            (0..256).map(|expert| format!("mlp.experts.{expert}.")).chain(["mlp.shared_experts.".into()]);
        let (scopes, width) =
            if layer < 3 { (vec!["mlp.".to_owned()], 12288) } else { (experts.collect(), 2048) };
        for scope in scopes {
            add_all(
                &scope,
                &[
                    ("gate_proj.weight", &[width, 6144]),
                    ("up_proj.weight", &[width, 6144]),
                    ("down_proj.weight", &[6144, width]),
                ],
            );
        }
        if layer >= 3 {
            add_all("mlp.gate.", &[("weight", &[256, 6144]), ("e_score_correction_bias", &[256])]);
        }
        if layer == 78 {
            add_all(
                "",
                &[
                    ("eh_proj.weight", &[6144, 12288]),
                    ("enorm.weight", &[6144]),
                    ("hnorm.weight", &[6144]),
                    ("shared_head.norm.weight", &[6144]),
                ],
            );
        }
    }
    let sandbox = Sandbox::new();
    sandbox.save_sparse("src/model.safetensors", &tensors);
    sandbox
}

#[cfg(unix)]
#[test]
fn glm_gives_the_published_tier_and_totals() {
    let sandbox = glm();
    sandbox.ok("tier src --exclude layers.0 -o tier.json");
    let sample: Value =
        serde_json::from_slice(&std::fs::read(fixture("glm52.mxfp8_tier.json")).unwrap()).unwrap();
    assert_eq!((sandbox.json("tier.json"), sandbox.read("tier.json").len()), (sample, 19_870));
    assert_eq!(
        sandbox.ok("tier src --exclude layers.0 --fused-qkv-a")["module_prefixes"].as_array().unwrap().len(),
        546 + 78
    );
    assert_eq!(
        sandbox.ok("run src out --recipe glm52 --dry-run")["output"],
        json!({"tensors": 148_289, "bytes": 365_968_736_768u64})
    );
}
