use std::fs;

use serde_json::Value;

use crate::hybrid::mixture;
use crate::support::*;

const JOBS: &str = r#"
[defaults]
recipe = "recipes/rename.toml"
dst = "out/{name}"
max_shard_size = "100kB"

[[job]]
src = "models/*"

[[job]]
name = "fp8"
src = "models/a"
dst = "out/fp8.safetensors"
recipe = { stage = [{ kind = "quantize" }] }
"#;

/// All in the folder `ci`, so that paths from the current folder would be wrong.
fn project() -> Sandbox {
    let sandbox = Sandbox::new();
    for name in ["a", "b"] {
        sandbox.save(&format!("ci/models/{name}/model.safetensors"), &llama());
        sandbox.write(&format!("ci/models/{name}/tokenizer.json"), name);
    }
    sandbox
        .write("ci/recipes/rename.toml", "[[stage]]\nkind = 'rename'\nmap = 'map.json'\nunmapped = 'keep'");
    sandbox.write("ci/recipes/map.json", r#"{"lm_head.weight": "head"}"#);
    sandbox.write("ci/jobs.toml", JOBS);
    sandbox
}

fn statuses(report: &Value) -> String {
    let jobs = report["jobs"].as_array().unwrap().iter();
    jobs.map(|job| job["status"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn jobs_give_what_single_commands_give_and_only_changed_ones_run_again() {
    let sandbox = project();
    let run = || statuses(&sandbox.ok("batch ci/jobs.toml"));
    assert_eq!(statuses(&sandbox.ok("batch ci/jobs.toml --dry-run")), "planned planned planned");
    assert!(!sandbox.path("ci/out").exists());
    assert_eq!(run(), "done done done");
    sandbox.ok("run ci/models/b b --recipe ci/recipes/rename.toml --max-shard-size 100kB");
    assert_eq!(sandbox.contents("ci/out/b"), sandbox.contents("b"));
    assert_eq!(run(), "skipped skipped skipped");

    // A new checkout changes the times of recipes and maps, but not what they say.
    sandbox.write("ci/recipes/map.json", r#"{ "lm_head.weight": "head" }"#);
    assert_eq!(run(), "skipped skipped skipped");
    sandbox.write("ci/recipes/map.json", r#"{"lm_head.weight": "other"}"#);
    assert_eq!(run(), "done done skipped");
    assert!(sandbox.load("ci/out/a").contains_key("other"));
    sandbox.save("ci/models/b/model.safetensors", &model_of(["lm_head.weight"], &[2, 2]));
    assert_eq!(run(), "skipped done skipped");
    assert_eq!(sandbox.list("ci/out/b"), ["ckptforge.json", "model.safetensors", "tokenizer.json"]);

    sandbox.write("ci/out/b/model.safetensors", "damaged");
    fs::remove_dir_all(sandbox.path("ci/out/a")).unwrap();
    fs::remove_file(sandbox.path("ci/out/fp8_map.json")).unwrap();
    assert_eq!(run(), "done done done");
}

#[test]
fn a_batch_replaces_only_its_own_output() {
    let sandbox = project();
    sandbox.ok("rename ci/models/a ci/out/a");
    assert_says(&sandbox.run("batch ci/jobs.toml", 2)["errors"], &["out/a", "already exists"]);
    sandbox.ok("batch ci/jobs.toml --force");

    sandbox.write("ci/out/a/notes.txt", "mine");
    assert_eq!(statuses(&sandbox.ok("batch ci/jobs.toml")), "skipped skipped skipped");
    sandbox.write("ci/models/a/tokenizer.json", "changed");
    sandbox.save("ci/out/fp8.safetensors", &llama());
    let report = sandbox.run("batch ci/jobs.toml --keep-going", 2);
    assert_eq!(statuses(&report), "failed skipped failed");
    assert_says(&report["errors"], &["notes.txt", "fp8.safetensors: already exists"]);
    assert_eq!(sandbox.load("ci/out/fp8.safetensors"), llama());
}

#[test]
fn a_job_that_cannot_be_planned_stops_all_unless_told_to_keep_going() {
    let sandbox = project();
    sandbox.write("ci/models/c<&>/model.safetensors", "broken, and long enough");
    assert_eq!(statuses(&sandbox.run("batch ci/jobs.toml", 2)), "not_run not_run failed not_run");
    assert!(!sandbox.path("ci/out").exists());

    sandbox.write("summary.md", "earlier\n");
    let mut command = sandbox.command("batch ci/jobs.toml --keep-going --junit reports/junit.xml");
    let output = command.env("GITHUB_STEP_SUMMARY", "summary.md").output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    let text = |bytes: Vec<u8>| String::from_utf8(bytes).unwrap();
    assert_says(&text(output.stdout), &["out/c<&>  failed", "3 done, 1 failed"]);
    assert_says(&text(output.stderr), &["done: out/a", "error: out/c<&>: ", "not a safetensors file"]);
    assert_says(
        &text(sandbox.read("summary.md")),
        &["earlier\n###", "| out/a | done |", r"| out/c\<\&\> | failed |"],
    );
    let junit = text(sandbox.read("reports/junit.xml"));
    assert_says(
        &junit,
        &[r#"tests="4""#, r#"failures="1""#, r#"name="out/c&lt;&amp;&gt;""#, "<failure message="],
    );
    assert_eq!(
        statuses(&sandbox.run("batch ci/jobs.toml --keep-going", 2)),
        "skipped skipped failed skipped"
    );
}

#[test]
fn a_job_that_fails_on_its_data_stops_those_after_it() {
    let sandbox = project();
    let nan = Tensor::new(safetensors::Dtype::F32, &[1, 1], &[f32::NAN]);
    sandbox.save("ci/nan.safetensors", &[("m.weight".into(), nan)].into());
    let job = "[[job]]\nsrc = ['models/a', 'nan.safetensors', 'models/b']\ndst = 'out/{name}'\n";
    sandbox.write("ci/jobs.toml", format!("{job}[[job.recipe.stage]]\nkind = 'quantize'"));
    assert_eq!(statuses(&sandbox.run("batch ci/jobs.toml --verify", 2)), "done failed not_run");
    assert_eq!(sandbox.list("ci/out"), [".a.ckptforge", "a"]);
    assert_eq!(statuses(&sandbox.run("batch ci/jobs.toml --keep-going", 2)), "skipped failed done");
}

#[test]
fn an_overlay_is_skipped_until_its_donor_changes_and_a_recipe_may_be_built_in() {
    let sandbox = mixture();
    let make_donor = "quantize src donor --format nvfp4 --layout modelopt --include experts --force";
    sandbox.ok(make_donor);
    let job = "[[job]]\nsrc = '../src'\ndst = 'out'\noverlay = true\n";
    let stage = "[[job.recipe.stage]]\nkind = 'hybrid'\nkeep-experts = 1\ndonor = '../donor'";
    sandbox.write("ci/jobs.toml", format!("{job}{stage}"));
    let run = || statuses(&sandbox.ok("batch ci/jobs.toml"));
    assert_eq!([run(), run()], ["done", "skipped"]);
    sandbox.ok(make_donor);
    assert_eq!([run(), run()], ["done", "skipped"]);
    assert!(sandbox.path("ci/out/ckptforge-overlay.json").exists());

    // It is for another model, so the batch must fail as the command does.
    sandbox.write("ci/jobs.toml", format!("{job}recipe = 'glm52'"));
    let errors = sandbox.run("run ci/../src other --recipe glm52", 2)["errors"].clone();
    assert_eq!(sandbox.run("batch ci/jobs.toml", 2)["jobs"][0]["errors"], errors);
}

#[test]
fn what_set_names_counts_from_the_jobs_file() {
    let sandbox = project();
    sandbox.write("ci/own.json", r#"{"lm_head.weight": "own"}"#);
    sandbox.write(
        "ci/jobs.toml",
        JOBS.replace("src = \"models/*\"", "src = 'models/b'\nset = 'rename.map=own.json'"),
    );
    sandbox.ok("batch ci/jobs.toml");
    assert!(sandbox.load("ci/out/b").contains_key("own"));
}

#[test]
fn a_jobs_file_that_is_wrong_is_refused_whole() {
    let sandbox = project();
    for (from, to, words) in [
        ("out/{name}", "out/same", &["have one dst"][..]),
        ("out/fp8.safetensors", "out/../out/a", &["have one dst"]),
        ("out/fp8.safetensors", "out/a/inner", &["inside another dst"]),
        ("\"models/a\"", "'out/b'", &["written by another job"]),
        ("name = ", "nmae = ", &["job 2", "nmae", "`name`"]),
        ("name = ", "max-shard-size = ", &["job 2", "is not a size", "5GB or 2GiB\"]"]),
        ("dst = \"out/{name}\"", "", &["job 1", "missing field `dst`"]),
        ("[[job]]", "[[jobs]]", &["unknown field `jobs`"]),
        ("models/*", "modles/*", &["modles/*", "nothing matches"]),
    ] {
        sandbox.write("ci/jobs.toml", JOBS.replace(from, to));
        sandbox.refuses("batch ci/jobs.toml", words);
        assert!(!sandbox.path("ci/out").exists());
    }
    sandbox.write("ci/jobs.toml", "[defaults]");
    sandbox.run("batch ci/jobs.toml --junit junit.xml", 2);
    assert_says(
        &String::from_utf8_lossy(&sandbox.read("junit.xml")),
        &[r#"errors="1""#, "at least one [[job]]"],
    );
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish", "powershell"] {
        assert_says(&Sandbox::new().text(&format!("completions {shell}")), &["finish", "keep-going"]);
    }
}
