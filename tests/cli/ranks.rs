//! Tensor-parallel ranks, as a source and as an output. `tests/interop` has DeepSeek-V4's and Meta's own forms.

use safetensors::Dtype;
use serde_json::json;

use crate::support::*;

const FIRST: &str = "ranks/model0-mp2.safetensors";
const SECOND: &str = "ranks/model1-mp2.safetensors";

/// A small V4 under its native names, in `src`, and its two ranks.
fn with_ranks() -> (Sandbox, Model) {
    let matrices = ["embed", "head", "layers.0.attn.wq_a", "layers.0.attn.wq_b", "layers.0.attn.wo_b"];
    let mut model = model_of(matrices.map(|module| format!("{module}.weight")), &[8, 32]);
    model.extend(model_of(["norm.weight", "layers.0.attn.attn_sink"], &[4]));
    for expert in 0..4 {
        model.extend(model_of(
            ["w1", "w2", "w3"].map(|part| format!("layers.0.ffn.experts.{expert}.{part}.weight")),
            &[32, 32],
        ));
    }
    let sandbox = Sandbox::new();
    sandbox.save("src/model.safetensors", &model);
    sandbox.ok("rename src ranks --ranks 2 --verify");
    (sandbox, model)
}

#[test]
fn each_rank_has_its_slices_its_experts_and_a_copy_of_the_rest() {
    let (sandbox, model) = with_ranks();
    assert_eq!(sandbox.list("ranks"), ["ckptforge.json", "model0-mp2.safetensors", "model1-mp2.safetensors"]);
    let second = sandbox.load(SECOND);
    assert_eq!(second["embed.weight"].data, model["embed.weight"].data[4 * 64..]);
    let right_halves: Vec<u8> =
        model["layers.0.attn.wo_b.weight"].data.chunks(64).flat_map(|row| row[32..].to_vec()).collect();
    assert_eq!(second["layers.0.attn.wo_b.weight"].data, right_halves);
    assert_eq!(second["layers.0.attn.wq_a.weight"], model["layers.0.attn.wq_a.weight"]);
    assert_eq!(modules_with(&second, ".w1.weight"), ["layers.0.ffn.experts.2", "layers.0.ffn.experts.3"]);
}

#[test]
fn a_folder_of_ranks_is_a_source_for_every_command() {
    let (sandbox, model) = with_ranks();
    let inspection = sandbox.ok("inspect ranks");
    assert_eq!((&inspection["ranks"], &inspection["input"]["tensors"]), (&json!(2), &json!(model.len())));
    assert_eq!(inspection["compatibility"]["transformers"]["status"], "no");
    for command in ["rename", "cast --dtype f32", "quantize --format mxfp8", "rename --to hf"] {
        sandbox.ok(&format!("{command} ranks merged --force --verify"));
        sandbox.ok(&format!("{command} src direct --force"));
        assert_eq!(sandbox.load("merged"), sandbox.load("direct"), "{command}");
        assert_eq!(sandbox.list("merged"), sandbox.list("direct"), "{command}");
    }
    sandbox.ok("diff ranks src");
    sandbox.ok("cast ranks overlay --dtype f32 --include norm --overlay");
    sandbox.ok("apply ranks overlay applied");
    assert_eq!(sandbox.load("applied")["embed.weight"], model["embed.weight"]);
    sandbox.ok("rename ranks four --ranks 4");
    sandbox.ok("diff four src");
}

#[test]
fn copies_that_differ_are_an_error() {
    let (sandbox, _) = with_ranks();
    let mut second = sandbox.load(SECOND);
    second.insert("norm.weight".into(), second["norm.weight"].with_value(3, 7.0));
    sandbox.save(SECOND, &second);
    sandbox.refuses("rename ranks out", &["rank 1", "`norm.weight`", "copies differ"]);
    sandbox.fails(1, "verify ranks", &["differ from their checksums", "norm.weight@1"]);
    std::fs::remove_file(sandbox.path("ranks/ckptforge.json")).unwrap();
    sandbox.fails(1, "verify ranks", &["`norm.weight`", "copies differ"]);

    second.remove("head.weight");
    second.extend(model_of(["embed.weight"], &[3, 32]));
    sandbox.save(SECOND, &second);
    sandbox.refuses("rename ranks out", &["lack", "head.weight", "cannot merge embed.weight"]);
}

#[test]
fn one_rank_of_several_is_not_converted() {
    let (sandbox, model) = with_ranks();
    sandbox.refuses(&format!("rename {FIRST} out --to hf"), &["one of several", "name its folder"]);
    assert_says(&sandbox.ok(&format!("inspect {FIRST}"))["warnings"], &["one of several"]);
    std::fs::remove_file(sandbox.path(SECOND)).unwrap();
    sandbox.refuses("rename ranks out", &["missing", "model1-mp2.safetensors"]);

    sandbox.save("meta/consolidated.00.safetensors", &model);
    sandbox.ok("rename meta/consolidated.00.safetensors whole");
    sandbox.save("meta/consolidated.01.safetensors", &model);
    sandbox.refuses("rename meta/consolidated.00.safetensors out", &["one of several"]);
}

#[test]
fn params_json_shows_that_the_last_ranks_are_missing() {
    let sandbox = Sandbox::new();
    sandbox.write_json("meta/params.json", json!({"dim": 24, "n_heads": 6}));
    let add_rank = |rank: usize| {
        let slice = model_of(["layers.0.attention.wq.weight"], &[8, 24]);
        sandbox.save(&format!("meta/consolidated.0{rank}.safetensors"), &slice);
    };
    add_rank(0);
    sandbox.refuses("cast meta out --dtype f32", &["one of several"]);
    add_rank(1);
    sandbox.refuses("cast meta out --dtype f32", &["16 rows", "gives 24", "missing"]);
    add_rank(2);
    sandbox.ok("cast meta out --dtype f32");
}

#[test]
fn what_cannot_be_shared_is_refused_while_planning() {
    let (sandbox, _) = with_ranks();
    sandbox.refuses("rename src out --ranks 8", &["8 ranks", "4 experts"]);
    sandbox.refuses("rename src out --ranks 8 --drop experts", &["cannot split layers.0.attn.attn_sink"]);
    sandbox.refuses("rename src out --ranks 4 --param heads=6", &["`heads` is 6"]);
    sandbox.refuses("rename src out --ranks 999", &["--ranks", "limit"]);
    sandbox.refuses("rename src out --ranks 2 --to hf", &["`native`"]);
    sandbox.refuses("rename src out.safetensors --ranks 2", &["single file"]);
    sandbox.refuses("rename src out --ranks 2 --overlay", &["--overlay"]);
    sandbox.refuses("rename src out --ranks 2 --loader transformers", &["a file for each rank"]);

    let block = [
        ("layers.0.attn.wq_b.weight", Dtype::F8_E4M3, [384, 128]),
        ("layers.0.attn.wq_b.scale", Dtype::F8_E8M0, [3, 1]),
    ];
    let mut model: Model =
        block.map(|(name, dtype, shape)| (name.into(), Tensor::noise(name, dtype, &shape))).into();
    model.extend(model_of(["layers.0.attn.attn_sink"], &[6]));
    sandbox.save("fp8/model.safetensors", &model);
    sandbox.refuses("rename fp8 out --ranks 2", &["index 192", "block of 128"]);
    sandbox.ok("rename fp8 out --ranks 3");
    assert_eq!(
        sandbox.load("out/model2-mp3.safetensors")["layers.0.attn.wq_b.scale"].data,
        model["layers.0.attn.wq_b.scale"].data[2..]
    );
}

#[test]
fn a_map_of_ones_own_says_which_axis_is_split() {
    let model = model_of(["x.weight", "y.weight"], &[6, 4]);
    let sandbox = Sandbox::with(&model);
    let rules = "[{ a = 'x.weight', b = 'p.weight' }, { a = 'y.weight', b = 'q.weight' }]";
    let ranks = "[ranks]\ndialect = 'b'\nsplit = [{ axis = 1, names = ['p.weight'] }]";
    sandbox.write("map.toml", format!("[dialect.a]\n[dialect.b]\n[[group]]\nrules = {rules}\n{ranks}"));
    sandbox.ok("rename src ranks --map map.toml --ranks 2 --verify");
    assert_eq!(sandbox.load(FIRST)["p.weight"].shape, [6, 2]);
    assert_eq!(sandbox.ok("inspect ranks")["tensors"][0]["shape"], json!([6, 4]));

    std::fs::remove_file(sandbox.path("ranks/ckptforge.json")).unwrap();
    sandbox.refuses("rename ranks back", &["no built-in map", "[ranks]"]);
    sandbox.ok("rename ranks back --map map.toml --verify");
    assert_eq!(sandbox.load("back"), model);
}

#[test]
fn deepseeks_code_gets_one_rank_and_only_its_own_set_of_quantised_weights() {
    let (sandbox, _) = with_ranks();
    let report = sandbox.ok("rename src one --loader deepseek");
    assert_eq!(report["compatibility"]["deepseek"]["status"], "untested");
    assert_says(&report["files"], &["model0-mp1.safetensors"]);
    let some = "quantize src out --format fp8-block --layout deepseek-v4 --include wq_a --loader deepseek";
    sandbox.refuses(some, &["fixed set", "layers.0.attn.wq_b", "dsv4-release"]);
}
