//! The loop on a hybrid: build once, try other tiers and experts as overlays, compare, and apply the best.

use serde_json::{Value, json};

use crate::hybrid::mixture;
use crate::support::*;

/// The tensors that an overlay stores.
fn stored(sandbox: &Sandbox, overlay: &str) -> Model {
    let files = sandbox.list(overlay).into_iter().filter(|file| file.ends_with(".overlay"));
    files.flat_map(|file| sandbox.load(&format!("{overlay}/{file}"))).collect()
}

/// The tensors of `new` that `old` lacks, or has with other values.
fn changed(sandbox: &Sandbox, old: &str, new: &str) -> Model {
    let old = sandbox.load(old);
    sandbox.load(new).into_iter().filter(|(name, tensor)| old.get(name) != Some(tensor)).collect()
}

/// With the hybrid `old`, and a bit map that exchanges two of its experts in each layer.
fn with_old() -> Sandbox {
    let sandbox = mixture();
    sandbox.write_json("old.json", json!({"1": [4, 4, 3, 3], "2": [3, 4, 3, 4]}));
    sandbox.write_json("new.json", json!({"1": [4, 3, 4, 3], "2": [4, 4, 3, 3]}));
    sandbox.ok("hybrid src old --bit-map old.json");
    sandbox
}

#[test]
fn a_new_tier_costs_only_the_tier_by_either_command() {
    let sandbox = mixture();
    sandbox.ok("tier src -o tier.json");
    sandbox.ok("hybrid src base --keep-experts 2 --dense bf16");
    sandbox.ok("hybrid src direct --keep-experts 2");
    for command in ["hybrid --bit-map base/config.json", "quantize --format mxfp8"] {
        sandbox.ok(&format!("{command} base overlay --tier tier.json --overlay --force --verify"));
        assert_eq!(stored(&sandbox, "overlay"), changed(&sandbox, "base", "direct"));
        sandbox.ok("apply base overlay whole --force");
        sandbox.ok("diff whole direct");
        assert_eq!(sandbox.read("whole/mxfp8_tier.json"), sandbox.read("direct/mxfp8_tier.json"));
    }
}

#[test]
fn a_weight_in_the_wanted_format_is_never_rounded_again() {
    let sandbox = with_old();
    sandbox.ok("hybrid src mx --bit-map old.json --kept-format mxfp4");
    for (source, command) in [
        ("old", "hybrid --bit-map old.json"),
        ("mx", "hybrid --bit-map old.json --kept-format mxfp4"),
        ("old", "quantize --format mxfp8 --tier old/mxfp8_tier.json"),
    ] {
        sandbox.ok(&format!("{command} {source} overlay --overlay --force"));
        assert_eq!(stored(&sandbox, "overlay"), Model::new(), "{command}");
        sandbox.ok(&format!("diff {source} overlay"));
    }
}

#[test]
fn nor_is_one_under_the_names_that_its_loader_wants() {
    let sandbox = with_old();
    sandbox.ok("rename old granite --map experts --to granite-per-expert");
    sandbox.ok("hybrid granite again --bit-map old.json");
    assert_eq!(sandbox.load("again"), sandbox.load("old"));
    sandbox.ok("hybrid src donated --bit-map old.json --donor granite");
    assert_eq!(sandbox.load("donated"), sandbox.load("old"));
}

#[test]
fn a_hybrid_stays_one_through_later_stages() {
    let sandbox = with_old();
    let bit_map = |folder: &str| {
        sandbox.json(&format!("{folder}/config.json"))["quantization_config"]["hybrid_bit_map"].take()
    };
    for command in [
        "cast --dtype f32 --include embed_tokens",
        "dequantize --include self_attn",
        "quantize --format mxfp8 --include indexer",
        "quantize --format mxfp8 --layout compressed-tensors --include indexer",
        "rename --drop indexer",
    ] {
        sandbox.ok(&format!("{command} old out --force --verify"));
        assert_eq!(bit_map("out"), sandbox.json("old.json"), "{command}");
    }
    sandbox.refuses("quantize old no --format fp8-channel --include indexer", &["only MXFP8"]);
}

#[test]
fn other_experts_on_the_same_base_cost_only_those_experts() {
    let sandbox = with_old();
    sandbox.ok("hybrid src direct --bit-map new.json");
    sandbox.ok("hybrid src overlay --bit-map new.json --overlay --base old --verify");
    let expected = changed(&sandbox, "old", "direct");
    assert!(
        stored(&sandbox, "overlay") == expected && expected.keys().all(|name| name.contains(".experts."))
    );
    sandbox.ok("apply old overlay whole --verify");
    assert_eq!(sandbox.contents("whole"), sandbox.contents("direct"));
    sandbox.refuses("apply src overlay no", &["not the overlay's base"]);

    assert_says(&sandbox.ok("verify overlay --base old")["not_checked"], &["--against"]);
    assert_says(&sandbox.ok("verify overlay --base old --against src")["checks"], &["within the nf3 budget"]);
    sandbox.ok("diff overlay direct --base old");
    let report = sandbox.run("diff old overlay", 1);
    assert_says(&report["config"], &["hybrid_bit_map.1"]);
    assert_says(&report["not_checked"], &["itself quantised"]);
    sandbox.refuses("diff overlay overlay", &["--base"]);

    let inspection = sandbox.ok("inspect overlay");
    assert_eq!(inspection["input"]["tensors"], expected.len());
    assert_eq!(inspection["overlay"]["base"], sandbox.ok("inspect old")["input"]);
    assert_eq!(inspection["overlay"]["recipe"]["stage"][0]["bit-map"], sandbox.json("new.json"));
    assert_says(&sandbox.text("inspect overlay"), &["nf3 (6 weights)", "another source"]);
}

#[test]
fn a_base_serves_any_command_a_recipe_and_a_job() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("cast src jobs/old --dtype f16 --include layers.0");
    sandbox.write("src/generation_config.json", "{}");
    let job = "[[job]]\nsrc = '../src'\ndst = 'overlay'\noverlay = true\nbase = 'old'\n";
    sandbox.write(
        "jobs/jobs.toml",
        format!("{job}recipe = {{ stage = [{{ kind = 'cast', dtype = 'f16', include = 'layers' }}] }}"),
    );
    let status = || sandbox.ok("batch jobs/jobs.toml")["jobs"][0]["status"].take();
    assert_eq!([status(), status()], ["done", "skipped"]);
    assert!(stored(&sandbox, "jobs/overlay").keys().all(|name| name.contains("layers.1")));
    sandbox.ok("apply jobs/old jobs/overlay whole");
    sandbox.ok("cast src direct --dtype f16 --include layers");
    assert_eq!(sandbox.contents("whole"), sandbox.contents("direct"));
    sandbox.ok("cast src jobs/old --dtype f16 --include layers.1 --force");
    assert_eq!(status(), "done");

    sandbox.refuses("cast src out --dtype f16 --base direct", &["--base needs --overlay"]);
    sandbox.refuses("cast src direct --dtype f16 --overlay --base direct --force", &["input"]);
    sandbox.write("src/merges.txt", "a b");
    sandbox.refuses("cast src out --dtype f16 --overlay --base direct", &["merges.txt", "JSON"]);
}

#[test]
fn what_a_quantised_source_cannot_give_back_is_said() {
    let sandbox = with_old();
    let lossy = |report: &Value| -> Vec<Value> {
        let tiers = report["tiers"].as_array().unwrap().iter();
        tiers.filter(|tier| tier["source_is_lossy"] == true).map(|tier| tier["format"].clone()).collect()
    };
    let report = sandbox.ok("hybrid src fresh --bit-map new.json --verify");
    assert!(lossy(&report).is_empty() && !report.to_string().contains("itself quantised"));

    let report = sandbox.ok("hybrid old again --bit-map new.json --exclude o_proj --verify");
    assert_says(
        &report["warnings"],
        &["only in NF3", "layers.1.mlp.experts.2.", "--overlay --base", "BF16 again"],
    );
    assert_eq!(lossy(&report), ["nf3", "nvfp4/modelopt"]);
    assert_says(&report["not_checked"], &["itself quantised"]);
}

#[test]
fn a_donor_of_another_model_gets_a_warning() {
    let sandbox = mixture();
    let other = |(name, tensor): (String, Tensor)| {
        (name.clone(), Tensor::random(&format!("other {name}"), tensor.dtype, &tensor.shape))
    };
    sandbox.save("other/model.safetensors", &sandbox.load("src").into_iter().map(other).collect());
    for (source, is_foreign) in [("src", false), ("other", true)] {
        sandbox.ok(&format!(
            "quantize {source} donor --format nvfp4 --layout modelopt --include experts --force"
        ));
        let report = sandbox.ok("hybrid src out --keep-experts 2 --donor donor --force");
        assert_eq!(report["warnings"].to_string().contains("another model"), is_foreign);
    }
}

#[test]
fn an_overlay_within_its_base_is_no_part_of_it() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("rename src src/names --overlay --strip-prefix model");
    sandbox.ok("quantize src src/overlay --overlay");
    sandbox.ok("quantize src src/overlay --overlay --include mlp --force --verify");
    sandbox.ok("rename src copy");
    assert_eq!(
        sandbox.list("copy"),
        ["ckptforge.json", "config.json", "model.safetensors", "tokenizer.json"]
    );

    // The first release recorded the other overlay's files as side files of the base.
    sandbox.edit_json("src/overlay/ckptforge-overlay.json", |description| {
        description["copies"]["names/ckptforge-overlay.json"] = json!("00000000");
        description["copies"]["names/ckptforge.json"] = json!("00000000");
    });
    sandbox.ok("apply src src/overlay whole");
    sandbox.ok("quantize src direct --include mlp");
    assert_eq!(sandbox.contents("whole"), sandbox.contents("direct"));
}
