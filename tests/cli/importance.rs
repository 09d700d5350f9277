//! `--importance`.

use std::sync::Arc;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::hub_mock::Hub;
use crate::hybrid::mixture;
use crate::imatrix::{Imatrix, gguf};
use crate::support::*;

const FORMATS: [&str; 3] = ["nf3", "nvfp4", "mxfp4"];
const UP: &str = "model.layers.1.mlp.up_proj";

fn dense() -> Sandbox {
    let sandbox = Sandbox::with(&llama());
    sandbox.write("i.gguf", Imatrix::of_llama().gguf());
    sandbox
}

/// Statistics for [`mixture`], without those of its MTP layer. No token has reached expert 0 of layer 1.
fn of_mixture() -> Imatrix {
    Imatrix::default().with_experts(1, 4, [64, 32]).with_experts(2, 4, [64, 32]).without_tokens(1, 0)
}

/// How many weights the first stage reports under a heading that ends so.
fn tally(report: &Value, ending: &str) -> u64 {
    let changed = report["stages"][0]["changed"].as_array().unwrap().iter();
    let matching = changed.filter(|tally| tally["what"].as_str().unwrap().ends_with(ending));
    matching.map(|tally| tally["count"].as_u64().unwrap()).sum()
}

fn weighted_error(found: &Tensor, original: &Tensor, sums: &Tensor) -> f64 {
    let weighted = |tensor: &Tensor| {
        let pairs = tensor.values().into_iter().zip(sums.values().into_iter().cycle());
        Tensor::new(Dtype::F32, &tensor.shape, &Vec::from_iter(pairs.map(|(value, sum)| value * sum.sqrt())))
    };
    relative_rms(&weighted(found), &weighted(original))
}

#[test]
fn importance_lowers_the_error_that_matters_and_changes_no_layout() {
    let sandbox = dense();
    let name = format!("{UP}.weight");
    let sums = &Imatrix::of_llama().0["blk.1.ffn_up.weight"];
    for format in FORMATS {
        sandbox.ok(&format!("quantize src plain --format {format} --force"));
        let report =
            sandbox.ok(&format!("quantize src out --format {format} --importance i.gguf --verify --force"));
        assert_eq!(tally(&report, "by importance"), 14);
        assert_says(&report["checks"], &["by importance budget", "the one that the recipe records"]);
        assert_eq!(sandbox.json("out/config.json"), sandbox.json("plain/config.json"));
        assert_eq!(sandbox.ok("inspect out")["tensors"], sandbox.ok("inspect plain")["tensors"]);

        let [plain, steered] = ["plain", "out"].map(|folder| {
            sandbox.ok(&format!("dequantize {folder} back --dtype f32 --force"));
            weighted_error(&sandbox.load("back")[&name], &llama()[&name], sums)
        });
        assert!(
            steered < if format == "mxfp4" { plain * 1.001 } else { plain * 0.9 },
            "{format}: {steered} {plain}"
        );
        let verified = sandbox.ok("verify out --against src --importance i.gguf --report page.html");
        let measured = verified["lossy"].as_array().unwrap().iter().find(|one| one["name"] == name).unwrap();
        for reported in [measured, &report["tiers"][0]] {
            assert!(
                (reported["weighted_relative_rms"].as_f64().unwrap() / steered - 1.0).abs() < 0.1,
                "{reported}"
            );
        }
        assert_says(
            &String::from_utf8(sandbox.read("page.html")).unwrap(),
            &["<th class=\"number\">weighted"],
        );
    }
    assert_says(
        &sandbox.text("quantize src text --format nf3 --importance i.gguf"),
        &["(weighted by importance 0."],
    );
    sandbox.refuses("quantize src other --format mxfp8 --importance i.gguf", &["would do nothing for MXFP8"]);
}

#[test]
fn the_bytes_depend_on_neither_the_files_format_nor_its_place_nor_the_blocks() {
    let sandbox = dense();
    sandbox.write("i.dat", Imatrix::of_llama().older());
    let hub = Hub::serving(&sandbox, "src");
    hub.state().files.insert("i.gguf".into(), Arc::new(sandbox.read("i.gguf")));
    for format in FORMATS {
        let line = |rest: &str| format!("quantize src --format {format} --force {rest}");
        sandbox.ok(&line("out --importance i.gguf"));
        sandbox.ok(&line("older --importance i.dat"));
        assert_eq!(sandbox.load("older"), sandbox.load("out"));
        hub.run(&sandbox, &line("remote --importance hf://org/model/i.gguf"), 0);
        assert_eq!(sandbox.contents("remote"), sandbox.contents("out"));
        let mut command = sandbox.command(&line("blocks --importance i.gguf"));
        command.env("CKPTFORGE_BLOCK_BYTES", "4096").env("CKPTFORGE_SIMD", "baseline");
        report_of(command, 0);
        assert_eq!(sandbox.contents("blocks"), sandbox.contents("out"));
    }
}

#[test]
fn what_the_file_lacks_gets_the_plain_rule_and_is_counted() {
    let sandbox = mixture();
    sandbox.write("i.gguf", of_mixture().gguf());
    sandbox.write("i.dat", of_mixture().older());
    sandbox.write_json("bits.json", json!({"1": [3, 3, 4, 4], "2": [3, 3, 4, 4]}));
    sandbox.ok("hybrid src plain --bit-map bits.json");
    for file in ["i.gguf", "i.dat"] {
        let report =
            sandbox.ok(&format!("hybrid src out --bit-map bits.json --importance {file} --verify --force"));
        let counts = ["by importance", "no token reached them", "lacks them"].map(|end| tally(&report, end));
        assert_eq!(counts, [21, 3, 12]);
        assert_says(&report["warnings"], &["no token reached them (3): model.layers.1.mlp.experts.0"]);
        let plain = sandbox.load("plain");
        for (name, tensor) in sandbox.load("out").iter().filter(|(name, _)| name.ends_with("weight_scale")) {
            let is_steered = name.contains(".experts.")
                && !name.contains("layers.3.")
                && !name.contains("1.mlp.experts.0");
            assert_eq!(*tensor != plain[name], is_steered, "{name}");
        }
    }
}

#[test]
fn every_dialect_finds_its_statistics() {
    let sandbox = mixture();
    sandbox.write("i.gguf", of_mixture().gguf());
    sandbox.ok("rename src experts --keep experts --drop layers.3");
    let scales = |source: &str| {
        let report = sandbox.ok(&format!("quantize {source} out --format nf3 --importance i.gguf --force"));
        assert_eq!(tally(&report, "by importance"), 21, "{source}");
        let tensors = sandbox.load("out").into_iter().filter(|(name, _)| name.ends_with("weight_scale"));
        std::collections::BTreeSet::from_iter(tensors.map(|(_, tensor)| tensor.data))
    };
    for dialect in ["stacked", "mixtral", "numbered", "granite-per-expert", "granite-stacked"] {
        sandbox.ok(&format!("rename experts {dialect} --map experts --to {dialect}"));
        assert_eq!(scales(dialect), scales("experts"));
    }

    let sandbox = dense();
    sandbox.ok("rename src native --to native --param head_dim=16");
    assert_eq!(
        tally(&sandbox.ok("quantize native out --format nf3 --importance i.gguf"), "by importance"),
        14
    );
}

#[test]
fn experts_rank_by_their_output_energy() {
    let sandbox = mixture();
    let imatrix = Imatrix::default().with_experts(1, 4, [64, 32]).without_tokens(1, 0);
    sandbox.write("i.gguf", imatrix.gguf());
    let report = sandbox.ok("score src --importance i.gguf -o scores.json");
    assert_says(
        &report["warnings"],
        &["get the heuristic: 2", "rank last (1): model.layers.1.mlp.experts.0"],
    );
    assert_eq!(report["scores"]["2"], sandbox.ok("score src")["scores"]["2"]);

    let sums = imatrix.0["blk.1.ffn_down_exps.weight"].values();
    let energy = |expert: usize| {
        let down =
            sandbox.load("src")[&format!("model.layers.1.mlp.experts.{expert}.down_proj.weight")].values();
        let pairs = down.into_iter().zip(sums[32 * expert..][..32].iter().cycle());
        pairs.map(|(value, sum)| f64::from(value).powi(2) * f64::from(*sum)).sum::<f64>()
    };
    let score = |expert: usize| report["scores"]["1"][expert].as_f64().unwrap();
    assert!((score(2) / score(3) / (energy(2) / energy(3)) - 1.0).abs() < 1e-9);

    sandbox.ok("hybrid src out --keep-experts 3 --importance i.gguf");
    assert_eq!(
        sandbox.json("out/config.json")["quantization_config"]["hybrid_bit_map"]["1"],
        json!([3, 4, 4, 4])
    );
    sandbox.ok("hybrid src scored --keep-experts 3 --importance i.gguf --scores scores.json");
    assert_eq!(sandbox.load("scored"), sandbox.load("out"));
}

#[test]
fn fit_gives_its_room_to_the_layer_whose_experts_stand_out() {
    let sandbox = mixture();
    let size = sandbox.ok("hybrid src two --keep-experts 2")["output"]["bytes"].clone();
    let mut imatrix = Imatrix::default();
    // Layer 2 has the larger outputs, but its experts are all alike.
    for (layer, levels) in [(1, [1.0, 2.0, 90.0, 80.0]), (2, [1000.0; 4])] {
        let sums = Vec::from_iter(levels.iter().flat_map(|level| [*level; 32]));
        imatrix
            .0
            .insert(format!("blk.{layer}.ffn_down_exps.weight"), Tensor::new(Dtype::F32, &[4, 32], &sums));
    }
    sandbox.write("i.gguf", imatrix.gguf());
    let kept = |rest: &str| {
        sandbox.ok(&format!("hybrid src out --importance i.gguf --force {rest}"));
        let map = &sandbox.json("out/config.json")["quantization_config"]["hybrid_bit_map"];
        ["1", "2"].map(|layer| map[layer].to_string().matches('4').count())
    };
    let one = sandbox.ok("hybrid src one --keep-experts 1")["output"]["bytes"].as_u64().unwrap();
    let three = (one + size.as_u64().unwrap()) / 2;
    assert_eq!(kept(&format!("--fit {three}")), [2, 1]);
    assert_eq!(kept("--keep-experts 2"), [2, 2]);
    let scores = json!({"scores": {"1": [0, 0, 10, 20], "2": [5, 5, 9, 9]}, "across_layers": true});
    sandbox.write_json("scores.json", scores);
    assert_eq!(kept(&format!("--fit {three} --scores scores.json")), [1, 2]);
}

#[test]
fn another_models_file_is_refused_by_name() {
    let sandbox = mixture();
    let experts = |layer, count, sizes| Imatrix::default().with_experts(layer, count, sizes);
    let mut not_finite = of_mixture();
    not_finite.0.values_mut().for_each(|sums| *sums = sums.with_value(70, f32::NAN));
    let no_counts = [("blk.1.ffn_down_exps.weight.in_sum2".into(), Tensor::noise("", Dtype::F32, &[4, 32]))];
    for (file, cause) in [
        (experts(1, 8, [64, 32]).gguf(), "`blk.1.ffn_down_exps.weight` has the shape [8, 32]"),
        (experts(1, 8, [32, 16]).gguf(), "where this model needs [4, 32]"),
        (experts(1, 4, [96, 32]).older(), "has the shape [384], where this model needs [4, 64]"),
        (of_mixture().with(1, &["attn_q"], [1, 128]).gguf(), "model.layers.1.self_attn.q_proj.weight"),
        (of_mixture().with(9, &["attn_q"], [1, 64]).gguf(), "no such layers, or no experts in them: blk.9"),
        (of_mixture().with_experts(0, 4, [64, 32]).gguf(), "no experts in them: blk.0"),
        (experts(9, 4, [64, 32]).gguf(), "none of the model's weights"),
        (not_finite.gguf(), "not finite"),
        (gguf("imatrix", &no_counts.into()), "no counts"),
        (gguf("imatrix", &Model::new()), "no entries"),
        (gguf("model", &Model::new()), "no imatrix"),
        (sandbox.read("src/config.json"), "no imatrix"),
        (sandbox.read("src/model.safetensors"), "no imatrix"),
        (Vec::new(), "no imatrix"),
    ] {
        sandbox.write("i.gguf", file);
        for line in ["score src", "hybrid src out --keep-experts 1", "quantize src out --format nf3"] {
            sandbox.refuses(&format!("{line} --importance i.gguf"), &["i.gguf", cause]);
        }
    }
    sandbox.write("i.gguf", of_mixture().with(9, &["attn_q"], [1, 64]).gguf());
    sandbox.ok("score src --importance i.gguf --allow-unmatched");
    sandbox.refuses("score src --importance i.gguf -o i.gguf --force", &["input"]);
    sandbox.write("i.gguf", Imatrix::default().with(0, &["attn_q"], [1, 64]).gguf());
    sandbox.refuses("score src --importance i.gguf", &["no statistics of routed experts"]);
}

#[test]
fn a_damaged_header_gives_an_error_and_never_a_panic() {
    let sandbox = mixture();
    let imatrix = Imatrix::default().with(1, &["ffn_down_exps"], [4, 32]);
    for sound in [imatrix.gguf(), imatrix.older()] {
        for at in (8..sound.len() - 512).step_by(3) {
            sandbox.write("i.gguf", &sound[..at]);
            sandbox.refuses("score src --importance i.gguf", &["truncated"]);
            let mut damaged = sound.clone();
            damaged[at] = 0xff;
            sandbox.write("i.gguf", damaged);
            let status = sandbox.command("score src --importance i.gguf").output().unwrap().status.code();
            assert!([Some(0), Some(2)].contains(&status), "byte {at}: {status:?}");
        }
    }
}

#[test]
fn parts_a_batch_and_verify_know_the_file_by_its_checksum() {
    let sandbox = dense();
    let sound = sandbox.read("i.gguf");
    let other = Imatrix::of_llama().with(0, &["ffn_up"], [1, 64]).without_tokens(0, 0).gguf();
    sandbox.write("other.gguf", &other);
    sandbox.write("jobs.toml", "[[job]]\nsrc = 'src'\ndst = 'out'\nrecipe = 'recipe.toml'");
    sandbox.write("recipe.toml", "[[stage]]\nkind = 'quantize'\nformat = 'nf3'\nimportance = 'i.gguf'");
    for (file, status) in [(&other, "done"), (&sound, "done"), (&sound, "skipped")] {
        sandbox.write("i.gguf", file);
        assert_eq!(sandbox.ok("batch jobs.toml")["jobs"][0]["status"], status);
    }
    assert_eq!(
        sandbox.json("out/ckptforge.json")["recipe"]["stage"][0]["importance"],
        json!({"crc32": format!("{:08x}", crc32fast::hash(&sound)), "bytes": sound.len()})
    );
    sandbox.ok("verify out --against src");
    sandbox.fails(1, "verify out --against src --importance other.gguf", &["is not the imatrix"]);
    sandbox.extract_recipe("out", "recorded.json");
    sandbox.refuses("run src again --recipe recorded.json", &["records only its checksum"]);
    sandbox.ok("run src again --recipe recorded.json --set quantize.importance=i.gguf");
    assert_eq!(sandbox.contents("again"), sandbox.contents("out"));

    let line = "quantize src parts --format nf3 --max-shard-size 10kB --importance";
    sandbox.ok(&format!("{line} other.gguf --part 0/2"));
    let report = sandbox.ok(&format!("{line} i.gguf"));
    assert_says(&report["warnings"], &["started afresh"]);
    assert_eq!(sandbox.load("parts"), sandbox.load("out"));
}

#[test]
fn a_recipe_that_decodes_its_own_scales_is_verified_with_the_file() {
    let sandbox = dense();
    let quantize = json!({"kind": "quantize", "format": "nvfp4", "importance": "i.gguf"});
    sandbox.write_json("decode.json", json!({"stage": [quantize, {"kind": "dequantize"}]}));
    sandbox.ok("run src out --recipe decode.json --verify");
    sandbox.refuses("verify out --against src", &["--importance"]);
    sandbox.ok("verify out --against src --importance i.gguf");

    sandbox.write_json("rename.json", json!({"stage": [quantize, {"kind": "rename", "add-prefix": "mine"}]}));
    sandbox.ok("run src renamed --recipe rename.json --verify");
    sandbox.ok("verify renamed --against src");
}

#[test]
fn the_budgets_hold_when_one_column_in_each_group_is_all_that_matters() {
    // Weights with heavy tails lose most when their largest value is clipped.
    let heavy = |tensor: &Tensor| Vec::from_iter(tensor.values().iter().map(|value| (value * 25.0).sinh()));
    let model = llama()
        .into_iter()
        .map(|(name, tensor)| (name, Tensor::new(Dtype::BF16, &tensor.shape, &heavy(&tensor))));
    let sandbox = Sandbox::with(&model.collect());
    let mut imatrix = Imatrix::of_llama();
    for sums in imatrix.0.values_mut() {
        let values = Vec::from_iter((0..sums.shape[1]).map(|at| if at % 32 == 0 { 1e30 } else { 1e-30 }));
        *sums = Tensor::new(Dtype::F32, &sums.shape, &values);
    }
    sandbox.write("i.gguf", imatrix.gguf());
    for format in FORMATS {
        sandbox.ok(&format!("quantize src {format} --format {format} --importance i.gguf --verify"));
    }
}
