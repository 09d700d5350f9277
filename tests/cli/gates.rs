//! Gates, and a batch that holds the outputs that it skips to them.

use serde_json::{Value, json};

use crate::hybrid::mixture;
use crate::support::*;

const MXFP8: &str = "quantize src out --format mxfp8";

fn write_job(sandbox: &Sandbox, keys: &str) {
    let recipe = "recipe = { stage = [{ kind = 'quantize', format = 'mxfp8', exclude = 'layers.7' }] }";
    sandbox.write("jobs.toml", format!("[[job]]\nsrc = 'src'\ndst = 'out'\n{recipe}\n{keys}"));
}

/// The first job's status and reason.
fn outcome(report: &Value) -> String {
    let job = &report["jobs"][0];
    format!("{}: {}", job["status"].as_str().unwrap(), job["reason"].as_str().unwrap())
}

#[test]
fn a_miss_exits_1_and_commits_nothing() {
    let sandbox = Sandbox::with(&llama());
    sandbox.fails(
        1,
        &format!("{MXFP8} --max-error 0.01"),
        &["--max-error", "model.layers.", "relative RMS 0.02"],
    );
    sandbox.fails(
        1,
        &format!("{MXFP8} --max-size 100kB"),
        &["max-size allows 100000", "largest tensors", "mlp."],
    );
    sandbox.fails(1, &format!("{MXFP8} --max-size 100kB --dry-run"), &["max-size"]);
    sandbox.fails(1, &format!("{MXFP8} --exclude layres --strict"), &["strict", "layres"]);
    sandbox.fails(1, "compress src out --max-size 100kB", &["max-size"]);
    sandbox.fails(1, "cast src out --dtype f16 --max-error 0", &["--max-error"]);
    sandbox.refuses(&format!("{MXFP8} --max-error 0.1 --part 0/2"), &["--part"]);

    sandbox.ok("quantize src plain --format mxfp8");
    assert_says(
        &sandbox.ok(&format!("{MXFP8} --max-error 0.05 --max-size 1MB --strict"))["checks"],
        &["--max-error"],
    );
    assert_eq!(sandbox.contents("out"), sandbox.contents("plain"));
    sandbox.ok("quantize src overlay --format mxfp8 --overlay");
    sandbox.fails(1, "apply src overlay applied --max-error 0.01", &["--max-error"]);
}

#[test]
fn strict_covers_the_warnings_that_only_the_data_gives() {
    let mut model = llama();
    let name = "model.layers.0.mlp.up_proj.weight";
    model.insert(name.into(), Tensor::new(safetensors::Dtype::BF16, &[160, 64], &[1e-6; 160 * 64]));
    let sandbox = Sandbox::with(&model);
    sandbox.fails(1, "cast src out --dtype f16 --strict", &["strict", "ruined"]);
    sandbox.run("cast src out --dtype f16 --strict --part 0/1", 1);
    sandbox.refuses("finish out", &["missing: 0"]);
}

#[test]
fn a_recipe_and_a_job_have_the_gates_as_keys() {
    let sandbox = Sandbox::with(&llama());
    for (key, words) in [
        ("max_error = 0.01", "model.layers."),
        ("max_size = '100kB'", "largest tensors: model.layers."),
        ("strict = true", "layers.7"),
        ("loader = 'comfyui'", "would not open"),
    ] {
        let stage = "[[stage]]\nkind = 'quantize'\nformat = 'mxfp8'\nexclude = 'layers.7'";
        sandbox.write("recipe.toml", format!("{key}\n{stage}"));
        sandbox.fails(1, "run src out --recipe recipe.toml", &[words]);
        write_job(&sandbox, key);
        let mut command = sandbox.command("batch jobs.toml --junit results.xml");
        command.env("GITHUB_STEP_SUMMARY", "summary.md");
        report_of(command, 1);
        for file in ["results.xml", "summary.md"] {
            assert_says(&String::from_utf8(sandbox.read(file)).unwrap(), &[words]);
        }
        assert!(!sandbox.path("out").exists());
    }
    write_job(&sandbox, "max_error = -1");
    sandbox.refuses("batch jobs.toml", &["max-error"]);
}

#[test]
fn a_batch_says_why_and_checks_what_it_skips() {
    let sandbox = Sandbox::with(&llama());
    write_job(&sandbox, "");
    let run = |flags: &str| outcome(&sandbox.ok(format!("batch jobs.toml {flags}").trim()));
    assert_eq!(run(""), "done: it has no output yet");
    assert_says(&sandbox.ok("batch jobs.toml")["jobs"][0]["warnings"], &["layers.7"]);
    assert_says(&sandbox.text("batch jobs.toml"), &["why", "nothing has changed"]);
    assert_eq!(run("--verify"), "skipped: nothing has changed, and its output is verified");
    assert_eq!(run("--redo"), "done: --redo");

    let sound = sandbox.read("out/model.safetensors");
    sandbox.write("out/model.safetensors", [&sound[..sound.len() - 8], b"damaged!"].concat());
    assert_eq!(run("--verify"), "done: its output failed verification");
    for key in ["strict = true", "max_size = 9", "max_error = 0.01"] {
        write_job(&sandbox, key);
        sandbox.run("batch jobs.toml", 1);
    }
    assert!(sandbox.read("out/model.safetensors") == sound);

    write_job(&sandbox, "max_shard_size = '1MB'");
    assert_eq!(run("--dry-run"), "planned: its recipe, or a file that it names, has changed");
    write_job(&sandbox, "");
    sandbox.write("src/tokenizer.json", "others");
    assert_eq!(run(""), "done: its source, or ckptforge, has changed");
}

#[test]
fn only_picks_jobs_by_name() {
    let sandbox = Sandbox::with(&llama());
    let job =
        |name| json!({"src": "src", "dst": format!("out/{name}"), "recipe": {"stage": [{"kind": "rename"}]}});
    sandbox.write_json("jobs.json", json!({"job": (["a1", "a2", "b"].map(job))}));
    assert_eq!(outcome(&sandbox.ok("batch jobs.json --only b")), "skipped: --only does not pick it");
    sandbox.ok("batch jobs.json --only out/*2");
    assert_eq!(sandbox.list("out"), [".a2.ckptforge", ".b.ckptforge", "a2", "b"]);
    sandbox.refuses("batch jobs.json --only c", &["picks no job", "out/a1"]);
}

#[test]
fn an_input_that_another_job_writes_is_refused_even_before_it_is_there() {
    let sandbox = mixture();
    for (stage, dst) in [
        (json!({"kind": "hybrid", "keep-experts": 2, "donor": "made"}), "made"),
        (json!({"kind": "hybrid", "bit-map": "made/config.json"}), "made"),
        (json!({"kind": "hybrid", "keep-experts": 2, "scores": "made/scores.json"}), "made"),
        (json!({"kind": "quantize", "map": "made_map.json"}), "made.safetensors"),
    ] {
        let job = |dst, stage| json!({"src": "src", "dst": dst, "recipe": {"stage": [stage]}});
        sandbox.write_json(
            "jobs.json",
            json!({"job": [job("out", stage), job(dst, json!({"kind": "quantize"}))]}),
        );
        assert_eq!(sandbox.run("batch jobs.json --keep-going", 2)["jobs"], Value::Null);
    }
}

#[test]
#[cfg(unix)]
fn more_shards_than_open_files_convert_whole_and_in_parts() {
    let model = model_of((0..200).map(|at| format!("layers.{at}.weight")), &[32, 32]);
    let sandbox = Sandbox::with(&model);
    sandbox.ok("rename src shards --max-shard-size 2048");
    let line = "\"$0\" rename shards out --max-shard-size 2048 --threads 4";
    let script = format!("ulimit -n 64 && {line} --verify && {line} --force --part 0/1 && \"$0\" finish out");
    let mut command = sandbox.program("sh", "-c");
    let output = command.args([&script, env!("CARGO_BIN_EXE_ckptforge")]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(sandbox.load("out"), model);
}
