use serde_json::json;

use crate::support::*;

const RECIPE: &str = r#"
[[stage]]
kind = "quantize"
format = "mxfp8"
tier = "tier.json"

[[stage]]
kind = "rename"
strip-prefix = "model."
sub = [["self_attn", "attn"]]

[[stage]]
kind = "quantize"
include = "layers.0.mlp"

[[stage]]
kind = "compress"
patterns = "patterns.json"
"#;

fn with_recipe() -> Sandbox {
    let mut model = llama();
    model.extend(model_of(
        ["model.layers.1.mlp.up_proj.weight", "model.layers.1.self_attn.q_proj.weight"],
        &[700, 640],
    ));
    let sandbox = Sandbox::with(&model);
    sandbox.write("conf/recipe.toml", RECIPE);
    sandbox.write_json("conf/tier.json", json!({"module_prefixes": ["self_attn"]}));
    sandbox.write_json("conf/patterns.json", json!({r"layers\.1": MLP, "embed_tokens": []}));
    sandbox
}

#[test]
fn a_chain_equals_its_steps() {
    let sandbox = with_recipe();
    sandbox.ok("run src chain --recipe conf/recipe.toml");
    sandbox.ok("quantize src one --format mxfp8 --tier conf/tier.json");
    sandbox.ok("rename one two --strip-prefix model. --sub self_attn attn");
    sandbox.ok("quantize two three --include layers.0.mlp");
    sandbox.ok("compress three four --patterns conf/patterns.json");
    assert_eq!(sandbox.load("chain"), sandbox.load("four"));
    for file in ["config.json", "quanto_qmap.json", "mxfp8_tier.json"] {
        assert_eq!(sandbox.json(&format!("chain/{file}")), sandbox.json(&format!("four/{file}")), "{file}");
    }

    sandbox
        .write("back.toml", "[[stage]]\nkind = 'decompress'\n[[stage]]\nkind = 'quantize'\nformat = 'mxfp8'");
    sandbox.ok("run chain through --recipe back.toml");
    sandbox.ok("quantize three direct --format mxfp8");
    sandbox.ok("quantize chain implied --format mxfp8");
    assert_eq!(sandbox.load("through"), sandbox.load("direct"));
    assert_eq!(sandbox.load("implied"), sandbox.load("direct"));
}

#[test]
fn bytes_depend_on_neither_threads_nor_instruction_set() {
    let sandbox = with_recipe();
    sandbox.ok("run src first --recipe conf/recipe.toml --max-shard-size 1MB --threads 1");
    for (threads, isa) in [(2, "baseline"), (7, "avx2")] {
        let line = format!(
            "run src {isa} --recipe conf/recipe.toml --max-shard-size 1MB --threads {threads} --quiet"
        );
        let output = sandbox.command(&line).env("CKPTFORGE_SIMD", isa).output().unwrap();
        assert!(output.status.success() && output.stdout.is_empty());
        assert_eq!(sandbox.contents(isa), sandbox.contents("first"));
    }
}

#[test]
fn the_manifest_has_checksums_and_a_recipe_that_runs_again() {
    let sandbox = with_recipe();
    sandbox.ok("run src out --recipe conf/recipe.toml");
    sandbox.ok("run src one.safetensors --recipe conf/recipe.toml");
    let manifest = sandbox.json("out/ckptforge.json");
    let sums = sandbox
        .load("out")
        .into_iter()
        .map(|(name, tensor)| (name, json!(format!("{:08x}", crc32fast::hash(&tensor.data)))));
    assert_eq!((&manifest["format_version"], &manifest["crc32"]), (&json!(1), &sums.collect()));
    let embedded: serde_json::Value =
        serde_json::from_str(sandbox.metadata("one.safetensors")["ckptforge"].as_str().unwrap()).unwrap();
    assert_eq!((&embedded["crc32"], &embedded["recipe"]), (&manifest["crc32"], &manifest["recipe"]));

    sandbox.write_json("recorded.json", manifest["recipe"].clone());
    std::fs::remove_dir_all(sandbox.path("conf")).unwrap();
    sandbox.ok("run src again --recipe recorded.json");
    assert_eq!(sandbox.contents("again"), sandbox.contents("out"));

    sandbox.write_json("out/ckptforge.json", json!({"format_version": 2}));
    sandbox.refuses("inspect out", &["upgrade ckptforge"]);
}

#[test]
fn a_dry_run_writes_nothing_and_marks_its_estimates() {
    let sandbox = with_recipe();
    let planned = sandbox.ok("run src out --recipe conf/recipe.toml --dry-run");
    assert_eq!(sandbox.list(""), ["conf", "src"]);
    let done = sandbox.ok("run src out --recipe conf/recipe.toml");
    let model = sandbox.load("out");
    let tensors = planned["tensors"].as_array().unwrap();
    assert_eq!(
        (tensors.len(), &planned["output"]["estimate"], &planned["files"]),
        (model.len(), &json!(true), &done["files"])
    );
    for tensor in tensors.iter().filter(|tensor| tensor["estimate"].is_null()) {
        let real = &model[tensor["name"].as_str().unwrap()];
        assert_eq!((&tensor["dtype"], &tensor["shape"]), (&json!(real.dtype), &json!(real.shape)));
    }
    assert_eq!(tensors.iter().filter(|tensor| tensor["estimate"] == true).count(), 8);
    assert_eq!(
        done["output"],
        json!({"tensors": model.len(), "bytes": model.values().map(|tensor| tensor.data.len()).sum::<usize>()})
    );
}

#[test]
fn set_changes_one_option() {
    let sandbox = with_recipe();
    sandbox.write_json("mine.json", json!({"module_prefixes": ["o_proj"]}));
    sandbox.ok(r#"run src out --recipe conf/recipe.toml --set 1.tier=mine.json --set 3.include=["k_proj","v_proj"] --set rename.sub=[]"#);
    let model = sandbox.load("out");
    assert_eq!(
        modules_with(&model, ".weight_scale"),
        ["layers.0.self_attn.o_proj", "layers.1.self_attn.o_proj"]
    );
    assert_eq!(modules_with(&model, ".weight._data").len(), 4);
    sandbox.refuses(
        "run src bad --recipe conf/recipe.toml --set quantize.format=mxfp8 --set 9.x=1 --set 2.nope=1",
        &["several stages", "no such stage", "`nope`"],
    );
}

#[test]
fn a_wrong_recipe_is_refused() {
    let sandbox = Sandbox::with(&llama());
    for (recipe, words) in [
        (
            "threads = 2\n[[stage]]\nkind = 'rename'\ndrp = 'a'",
            &["unknown field `threads`", "stage 1", "unknown field `drp`"][..],
        ),
        ("[[stage]]\nkind = 'quantise'", &["must be one of rename, quantize"]),
        ("[[stage]]\nkind = 'quantize'\nformat = 'fp9'", &["at `format`", "fp9"]),
        ("[[stage]]\nkind = 'compress'\n[[stage]]\nkind = 'rename'", &["must be the last"]),
        ("[[stage]]\nkind = 'rename'\nadd_prefix = 'a'\nadd-prefix = 'b'", &["duplicate key"]),
        ("[[stage]]\nkind = 'rename'\nkind = 'rename'", &["line 3", "duplicate key"]),
        ("[[stage]]\nkind = 'rename'\nmap = 'absent.json'", &["absent.json", "no such file"]),
        ("max-shard-size = 0", &["not a size", "at least one [[stage]]"]),
    ] {
        sandbox.write("recipe.toml", recipe);
        sandbox.refuses("run src out --recipe recipe.toml", words);
    }
}

#[test]
fn the_demo_runs_all_four_stages_and_checks_them() {
    let sandbox = Sandbox::new();
    assert_says(&sandbox.text("demo kept"), &["renamed: ", "quanto", "MXFP8", "DF11", "checked"]);
    let layouts = &sandbox.ok("inspect kept/output")["layouts"];
    assert!(["df11", "mxfp8", "quanto"].iter().all(|layout| layouts[layout].as_u64() > Some(0)));
    sandbox.ok("run kept/source again --recipe kept/recipe.toml");
    assert_eq!(sandbox.contents("again"), sandbox.contents("kept/output"));
    assert_eq!(sandbox.ok("rename kept/deepseek-v4 hf --to hf-per-expert --dry-run")["warnings"], json!([]));
    sandbox.refuses("demo kept", &["--force"]);
    sandbox.ok("demo planned --dry-run");
    assert_eq!(sandbox.list(""), ["again", "kept"]);
}
