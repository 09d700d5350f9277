//! No command overwrites an input or an unrelated file, or takes a URL for a local path.

use std::fs;
use std::path::Path;

use crate::hybrid::mixture;
use crate::support::*;

fn job(src: &str, dst: &str, stage: &str) -> String {
    format!("[[job]]\nsrc = '{src}'\ndst = '{dst}'\nrecipe.stage = [{{ {stage} }}]\n")
}

/// With a jobs file that renames `src` by `map.json`.
fn project() -> Sandbox {
    let sandbox = Sandbox::with(&llama());
    sandbox.write("map.json", r#"{"lm_head.weight": "head"}"#);
    sandbox.write("jobs.toml", job("src", "out", "kind = 'rename', map = 'map.json', unmapped = 'keep'"));
    sandbox
}

#[track_caller]
fn refuses_and_keeps(sandbox: &Sandbox, line: &str, file: &str, words: &[&str]) {
    let before = sandbox.read(file);
    sandbox.refuses(line, words);
    assert!(sandbox.read(file) == before, "`{line}` changed {file}");
}

#[test]
fn junit_replaces_no_input_and_no_unrelated_file() {
    let sandbox = project();
    sandbox.write("notes.xml", "<notes/>");
    for flags in ["", " --dry-run", " --force"] {
        for input in ["src/model.safetensors", "src/tokenizer.json", "src/../map.json", "jobs.toml"] {
            let line = format!("batch jobs.toml --junit {input}{flags}");
            refuses_and_keeps(&sandbox, &line, input, &["replace or change the input"]);
        }
        let line = format!("batch jobs.toml --junit notes.xml{flags}");
        refuses_and_keeps(&sandbox, &line, "notes.xml", &["is not a JUnit report"]);
    }
    // The sources of a jobs file that cannot be read are unknown, and are safe all the same.
    sandbox.write("jobs.toml", "[[job");
    let line = "batch jobs.toml --force --junit src/model.safetensors";
    refuses_and_keeps(&sandbox, line, "src/model.safetensors", &["is not a JUnit report"]);
}

#[test]
fn junit_replaces_an_earlier_report_but_not_what_the_batch_has_just_written() {
    let sandbox = project();
    let report = sandbox.run("batch jobs.toml --junit out/config.json", 2);
    assert_says(&report["errors"], &["out/config.json", "is not a JUnit report"]);
    assert_eq!(sandbox.read("out/config.json"), sandbox.read("src/config.json"));

    for earlier in ["", "<?xml version=\"1.0\"?>\n<testsuites></testsuites>"] {
        sandbox.write("junit.xml", earlier);
        sandbox.ok("batch jobs.toml --junit junit.xml");
        assert_says(&String::from_utf8_lossy(&sandbox.read("junit.xml")), &["nothing has changed"]);
    }
    sandbox.ok("batch jobs.toml --junit junit.xml");
}

#[test]
fn a_step_summary_is_not_added_to_an_input() {
    let sandbox = project();
    let before = sandbox.contents("src");
    let mut command = sandbox.command("batch jobs.toml");
    command.env("GITHUB_STEP_SUMMARY", "src/config.json");
    assert_says(&report_of(command, 2)["errors"], &["replace or change the input"]);
    assert_eq!(sandbox.contents("src"), before);
}

#[test]
fn the_html_report_replaces_only_an_earlier_one() {
    let sandbox = project();
    sandbox.write("index.html", "<p>mine</p>");
    sandbox.write("src/card.html", "<p>a model card</p>");
    refuses_and_keeps(&sandbox, "verify src --report index.html", "index.html", &["is not a report"]);
    refuses_and_keeps(&sandbox, "verify src --report src/card.html", "src/card.html", &["the input"]);
    for report in ["report.html", "src/report.html"] {
        sandbox.ok(&format!("verify src --report {report}"));
        sandbox.ok(&format!("verify src/model.safetensors --report {report}"));
        assert_says(&String::from_utf8_lossy(&sandbox.read(report)), &["<title>model.safetensors"]);
        sandbox.ok(&format!("verify src --report {report}"));
    }
}

#[test]
fn force_does_not_let_a_survey_replace_its_source() {
    let sandbox = mixture();
    fs::hard_link(sandbox.path("src/config.json"), sandbox.path("linked.json")).unwrap();
    sandbox.write("src/model_map.json", "{}");
    for command in ["tier", "score"] {
        for (source, file) in [
            ("src", "src/model.safetensors"),
            ("src/model.safetensors", "src/model_map.json"),
            #[cfg(unix)]
            ("src", "linked.json"),
        ] {
            refuses_and_keeps(
                &sandbox,
                &format!("{command} {source} -o {file} --force"),
                file,
                &["the input"],
            );
        }
    }
}

#[test]
fn the_demo_replaces_no_input_and_no_other_recipe() {
    let sandbox = Sandbox::with(&llama());
    sandbox.write("mine/recipe.toml", "# mine");
    refuses_and_keeps(&sandbox, "demo mine --force", "mine/recipe.toml", &["the demo's own recipe"]);
    assert_eq!(sandbox.list("mine"), ["recipe.toml"]);
    sandbox.ok("rename src try/llama");
    let config = "try/llama/config.json";
    refuses_and_keeps(&sandbox, &format!("demo try --force --config {config}"), config, &["the input"]);
    assert_eq!(sandbox.list("try"), ["llama"]);
}

#[test]
fn an_old_receipt_does_not_replace_another_model() {
    let mut other = llama();
    let head = other["lm_head.weight"].with_value(0, 1.0);
    other.insert("lm_head.weight".into(), head);
    // With the job's own command, only the checksums tell the two outputs apart.
    for command in ["cast --dtype f32", "cast --dtype f16"] {
        for dst in ["out", "out.safetensors"] {
            let sandbox = Sandbox::with(&llama());
            sandbox.save("other/model.safetensors", &other);
            sandbox.write("jobs.toml", job("src", dst, "kind = 'cast', dtype = 'f16'"));
            sandbox.ok("batch jobs.toml");
            sandbox.ok(&format!("{command} other {dst} --force"));
            let before = sandbox.load(dst);
            sandbox.refuses("batch jobs.toml", &["already exists"]);
            assert_eq!(sandbox.load(dst), before);
            sandbox.ok("batch jobs.toml --force");
            assert_ne!(sandbox.load(dst), before);
        }
    }
}

#[test]
fn a_receipt_does_not_cover_files_that_were_put_there_by_hand() {
    let sandbox = project();
    sandbox.ok("batch jobs.toml");
    sandbox.save("out/model.safetensors", &model_of(["other.weight"], &[2, 2]));
    refuses_and_keeps(&sandbox, "batch jobs.toml", "out/model.safetensors", &["already exists"]);

    sandbox.write("jobs.toml", job("src", "one.safetensors", "kind = 'rename'"));
    sandbox.ok("batch jobs.toml");
    sandbox.write("one_map.json", r#"{"mine": 1}"#);
    sandbox.write("jobs.toml", job("src", "one.safetensors", "kind = 'quantize'"));
    refuses_and_keeps(&sandbox, "batch jobs.toml", "one_map.json", &["one_map.json: already exists"]);

    // A map that the batch wrote itself is replaced with its weights.
    sandbox.ok("batch jobs.toml --force");
    let whole = sandbox.read("one_map.json");
    sandbox.write("jobs.toml", job("src", "one.safetensors", "kind = 'quantize', exclude = 'mlp'"));
    sandbox.ok("batch jobs.toml");
    assert!(sandbox.read("one_map.json").len() < whole.len());
}

#[test]
fn a_receipt_from_just_before_the_commit_or_from_the_first_release_still_counts() {
    let as_killed = |receipt: &mut serde_json::Value| {
        *receipt = serde_json::json!({"staged_manifest": receipt["manifest"]});
    };
    let as_first_release = |receipt: &mut serde_json::Value| {
        let fields = receipt.as_object_mut().unwrap();
        fields.retain(|key, _| ["fingerprint", "output", "tensors", "bytes"].contains(&key.as_str()));
    };
    for edit in [as_killed, as_first_release] {
        let sandbox = project();
        sandbox.ok("batch jobs.toml");
        sandbox.edit_json(".out.ckptforge", edit);
        sandbox.write("map.json", r#"{"lm_head.weight": "new"}"#);
        sandbox.ok("batch jobs.toml");
        assert!(sandbox.load("out").contains_key("new"));
    }
}

#[test]
fn a_job_does_not_write_what_another_job_reads() {
    let sandbox = project();
    sandbox.ok("rename src ours");
    let rename = "kind = 'rename'";
    let with_config = job("src", "out", rename) + "config = 'ours/config.json'\n";
    for (reader, dst) in [
        (with_config, "ours"),
        (job("ours/model.safetensors", "out", rename), "ours"),
        (job("ours", "out", rename), "ours/second.safetensors"),
    ] {
        sandbox.write("jobs.toml", job("src", dst, "kind = 'quantize'") + &reader);
        let before = sandbox.contents("ours");
        sandbox.refuses("batch jobs.toml --force", &["written by another job"]);
        assert_eq!(sandbox.contents("ours"), before);
    }
}

#[test]
fn a_scheme_or_a_container_that_is_not_written_is_refused_by_every_command() {
    let sandbox = mixture();
    sandbox.ok("quantize src overlay --overlay");
    sandbox.write("recipe.toml", "[[stage]]\nkind = 'rename'");
    let commands = [
        "rename src",
        "quantize src",
        "dequantize src",
        "cast --dtype f16 src",
        "hybrid --keep-experts 1 src",
        "compress src",
        "decompress src",
        "run --recipe recipe.toml src",
        "rename --dry-run src",
        "rename --part 0/2 src",
        "apply src overlay",
        "finish",
        "demo",
    ];
    for command in commands {
        sandbox.refuses(&format!("{command} az://bucket/out"), &["does not write to az://"]);
        sandbox.refuses(&format!("{command} out.onnx"), &["does not write .onnx"]);
    }
    let schemes = ["ftp://host/out", "az://bucket/out.safetensors", "file:///out"].map(String::from);
    let files = ["onnx", "pt", "pth", "bin", "ckpt", "npz", "H5"].map(|suffix| format!("out.{suffix}"));
    for dst in schemes.iter().chain(&files) {
        sandbox.refuses(&format!("rename src {dst} --force"), &[dst, "does not write"]);
        sandbox.write("ci/jobs.toml", job("../src", dst, "kind = 'rename'"));
        sandbox.refuses("batch ci/jobs.toml", &[dst, "does not write"]);
        assert_eq!(sandbox.list("ci"), ["jobs.toml"]);
    }
    for command in ["tier src -o", "score src -o", "verify src --report", "batch ci/jobs.toml --junit"] {
        sandbox.refuses(&format!("{command} s3://bucket/x.html"), &["does not write to s3://"]);
    }
    sandbox.refuses("rename src hf://org/model", &["only reads from the Hub"]);
    sandbox.ok("rename src model.pt-v0.1");
}

/// The store writes only to a `Destination` or a `SmallFile`, and both are made by way of its guard.
#[test]
fn only_the_store_writes_files() {
    fn visit(folder: &Path, count: &mut usize) {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            if ["store", "tests", "tests.rs"].iter().any(|name| path.ends_with(name)) {
                continue;
            }
            if path.is_dir() {
                visit(&path, count);
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                let text = fs::read_to_string(&path).unwrap();
                let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
                let calls = ["fs::write", "fs::copy", "fs::rename", "fs::remove_", "fs::create_dir"];
                for call in calls.into_iter().chain(["File::create", "File::options", "OpenOptions"]) {
                    assert!(!code.contains(call), "{} calls {call}", path.display());
                }
                *count += 1;
            }
        }
    }
    let mut count = 0;
    visit(&Path::new(env!("CARGO_MANIFEST_DIR")).join("crates"), &mut count);
    assert!(count > 50);
}
