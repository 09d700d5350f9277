//! Folders as people have them.

use std::fs;

use serde_json::json;

use crate::support::*;

const INDEX: &str = "sharded/model.safetensors.index.json";
const SHARDS: &str = "--max-shard-size 80kB";

fn sharded() -> Sandbox {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok(&format!("rename src sharded {SHARDS}"));
    fs::remove_file(sandbox.path("sharded/ckptforge.json")).unwrap();
    sandbox
}

#[test]
fn a_whole_file_beside_an_index_is_taken_unless_the_index_is_named() {
    let sandbox = sharded();
    let whole = model_of(["other.weight"], &[4]);
    sandbox.save("sharded/model.safetensors", &whole);
    assert_says(&sandbox.ok("rename sharded a")["warnings"], &["model.safetensors is taken", "left behind"]);
    assert_says(&sandbox.ok(&format!("rename {INDEX} b"))["warnings"], &["left behind", "model.safetensors"]);
    fs::remove_file(sandbox.path("sharded/model-00001-of-00003.safetensors")).unwrap();
    sandbox.ok("rename sharded c");
    assert_eq!(["a", "b", "c"].map(|folder| sandbox.load(folder)), [whole.clone(), llama(), whole]);
}

#[test]
fn no_tensor_is_left_behind_in_silence() {
    let sandbox = sharded();
    sandbox.edit_json(INDEX, |index| {
        let map = index["weight_map"].as_object_mut().unwrap();
        map.retain(|_, shard| shard != "model-00002-of-00003.safetensors");
        map["lm_head.weight"] = json!("model-00003-of-00003.safetensors");
    });
    for name in ["mtp.safetensors", "2_Dense/pytorch_model.bin", "pytorch_model.bin"] {
        sandbox.save(&format!("sharded/{name}"), &model_of(["extra"], &[4]));
    }
    let warnings = sandbox.ok("rename sharded out --verify")["warnings"].clone();
    assert_says(
        &warnings,
        &["the index omits", "wrong shard", ": 2_Dense/pytorch_model.bin, mtp.safetensors\""],
    );
    assert_eq!(sandbox.load("out"), llama());
}

#[test]
fn a_stale_entry_of_an_index_can_be_dropped() {
    let sandbox = sharded();
    sandbox.edit_json(INDEX, |index| {
        index["weight_map"]["mtp.fc.weight"] = json!("model-00001-of-00003.safetensors")
    });
    sandbox.refuses("rename sharded out", &["mtp.fc.weight", "--drop"]);
    sandbox.ok("rename sharded out --drop mtp --verify");
    assert_eq!(sandbox.load("out"), llama());
}

#[test]
#[cfg(unix)]
fn links_that_leave_the_folder_need_follow_links() {
    let sandbox = Sandbox::with(&llama());
    sandbox.write("elsewhere/template.jinja", "chat");
    fs::create_dir(sandbox.path("linked")).unwrap();
    let targets = ["src/model.safetensors", "src/config.json", "elsewhere", "gone/tokenizer.json"];
    for target in targets.map(|target| sandbox.path(target)) {
        std::os::unix::fs::symlink(&target, sandbox.path("linked").join(target.file_name().unwrap()))
            .unwrap();
    }
    sandbox.refuses("rename linked out", &["--follow-links"]);
    let report = sandbox.ok("rename linked out --follow-links --verify");
    assert_says(&report["warnings"], &["lead to no file", "tokenizer.json"]);
    assert_eq!(
        (sandbox.load("out"), sandbox.read("out/elsewhere/template.jinja")),
        (llama(), b"chat".into())
    );
}

#[test]
fn other_spellings_of_the_suffix_are_weights_too() {
    for name in ["flux.sft", "flux.SAFETENSORS"] {
        let sandbox = Sandbox::new();
        sandbox.save(&format!("src/{name}"), &llama());
        sandbox.ok("rename src out");
        assert_eq!(sandbox.list("out"), ["ckptforge.json", "flux.safetensors"]);
        sandbox.ok(&format!("quantize src {name} --verify"));
        assert!(sandbox.path(name).is_file() && sandbox.path("flux_map.json").is_file());
        sandbox.refuses("rename src out.pth.tar", &["does not write .pth.tar"]);
    }
}

#[test]
fn a_readme_or_a_file_managers_litter_blocks_no_run() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("rename src out --part 0/1");
    for name in [".DS_Store", "README.md"] {
        sandbox.write(&format!("out.partial/{name}"), "mine");
    }
    sandbox.ok("finish out");
    for name in [".DS_Store", "README.md"] {
        sandbox.write(&format!("out/{name}"), "mine");
    }
    sandbox.ok("cast src out --dtype f32 --force");
    assert_eq!(
        ["out", "out.partial"].map(|folder| sandbox.read(&format!("{folder}/README.md"))),
        [b"mine"; 2]
    );

    sandbox.write("src/README.md", "theirs");
    sandbox.refuses("rename src out --force", &["never removes: README.md"]);
}

#[test]
#[cfg(unix)]
fn a_destination_keeps_its_mode() {
    use std::os::unix::fs::PermissionsExt;
    let sandbox = Sandbox::with(&llama());
    fs::create_dir(sandbox.path("out")).unwrap();
    sandbox.write("out.safetensors", "");
    for (name, mode) in [("out", 0o700), ("out.safetensors", 0o600)] {
        fs::set_permissions(sandbox.path(name), fs::Permissions::from_mode(mode)).unwrap();
        sandbox.ok(&format!("rename src {name} --force"));
        assert_eq!(fs::metadata(sandbox.path(name)).unwrap().permissions().mode() & 0o777, mode);
    }
}

/// Writes over the file's last bytes, and puts its modification time back.
fn overwrite_in_secret(sandbox: &Sandbox, name: &str, ending: &[u8]) {
    let modified = fs::metadata(sandbox.path(name)).unwrap().modified().unwrap();
    let bytes = sandbox.read(name);
    sandbox.write(name, [&bytes[..bytes.len() - ending.len()], ending].concat());
    fs::File::options().write(true).open(sandbox.path(name)).unwrap().set_modified(modified).unwrap();
}

#[test]
#[cfg(unix)]
fn a_source_of_the_same_size_and_time_is_not_taken_for_the_old_one() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok(&format!("rename src out {SHARDS} --part 0/1"));
    overwrite_in_secret(&sandbox, "src/model.safetensors", &[0; 64]);
    assert_eq!(sandbox.ok(&format!("rename src out {SHARDS}"))["resumed"], 0);
    assert_eq!(sandbox.load("out"), sandbox.load("src"));
}

#[test]
#[cfg(unix)]
fn damage_to_unfinished_output_is_never_committed() {
    let sandbox = Sandbox::with(&llama());
    let part = format!("rename src out {SHARDS} --part 0/1");
    let shard = "out.partial/new/model-00002-of-00003.safetensors";
    let harms: [&dyn Fn(); 4] = [
        &|| overwrite_in_secret(&sandbox, shard, &[0; 64]),
        &|| overwrite_in_secret(&sandbox, shard, &vec![0; sandbox.read(shard).len()]),
        &|| fs::remove_file(sandbox.path("out.partial/new/tokenizer.json")).unwrap(),
        &|| sandbox.write("out.partial/new/config.json", "{}"),
    ];
    for harm in harms {
        sandbox.ok(&part);
        harm();
        sandbox.refuses("finish out", &["missing: 0"]);
    }
    // A file that was only touched is kept.
    overwrite_in_secret(&sandbox, shard, &[]);
    assert_eq!(sandbox.ok(&part)["resumed"], 3);
    sandbox.ok("finish out");
    sandbox.ok("verify out --against src");
}

#[test]
fn a_name_is_no_command_for_a_runner_and_breaks_no_report() {
    let name = "::error::a\u{1b}[2J\u{ffff}##[error].weight";
    let sandbox = Sandbox::with(&model_of([name], &[32, 32]));
    let recipe = json!({"max_error": 0, "stage": [{"kind": "quantize", "format": "mxfp8"}]});
    sandbox.write_json(
        "jobs.json",
        json!({"job": [{"name": name, "src": "src", "dst": "gated", "recipe": recipe}]}),
    );
    sandbox.ok("quantize src out --format mxfp8");
    let mut texts = Vec::new();
    for line in [
        "inspect src",
        "inspect src --json",
        "verify out --against src --report r.html",
        "batch jobs.json --junit r.xml",
    ] {
        let output = sandbox.command(line).output().unwrap();
        texts.extend([output.stdout, output.stderr]);
    }
    for text in texts.into_iter().chain(["r.html", "r.xml"].map(|file| sandbox.read(file))) {
        let text = String::from_utf8(text).unwrap();
        let is_command = text.lines().any(|line| line.trim_start().starts_with("::")) || text.contains("##[");
        assert!(!is_command && !text.contains(['\u{1b}', '\u{ffff}']), "{text}");
    }
}
