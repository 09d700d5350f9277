//! What a file names stays inside that file's folder.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use crate::support::*;

/// Moves `name` to `target`, and leaves a link to it.
fn move_out(sandbox: &Sandbox, name: &str, target: &str) {
    sandbox.write(target, sandbox.read(name));
    fs::remove_file(sandbox.path(name)).unwrap();
    symlink(sandbox.path(target), sandbox.path(name)).unwrap();
}

fn edit(sandbox: &Sandbox, name: &str, change: impl FnOnce(&mut Value)) {
    let mut value = sandbox.json(name);
    change(&mut value);
    sandbox.write_json(name, value);
}

#[test]
fn a_caches_links_are_followed_and_so_are_those_that_the_user_names() {
    let sandbox = Sandbox::with(&llama());
    let cache = "hf/hub/models--org--m";
    let snapshot = "hf/hub/models--org--m/snapshots/abc";
    fs::create_dir_all(sandbox.path(snapshot)).unwrap();
    for (number, name) in sandbox.list("src").iter().enumerate() {
        sandbox.write(&format!("{cache}/blobs/{number}"), sandbox.read(&format!("src/{name}")));
        symlink(format!("../../blobs/{number}"), sandbox.path(&format!("{snapshot}/{name}"))).unwrap();
    }
    sandbox.write("secret", "mine");
    symlink(sandbox.path("secret"), sandbox.path(&format!("{snapshot}/notes.txt"))).unwrap();
    symlink(snapshot, sandbox.path("link")).unwrap();
    fs::create_dir(sandbox.path("local")).unwrap();
    for name in sandbox.list(snapshot) {
        symlink(format!("../{snapshot}/{name}"), sandbox.path(&format!("local/{name}"))).unwrap();
    }
    sandbox.ok("rename src direct");
    for source in [snapshot, "link", "local", "hf://org/m@abc"] {
        sandbox.ok(&format!("rename {source} out --force"));
        assert_eq!(sandbox.contents("out"), sandbox.contents("direct"));
        assert!(!sandbox.path("out/tokenizer.json").is_symlink());
    }
    symlink("src/model.safetensors", sandbox.path("file.safetensors")).unwrap();
    sandbox.ok("inspect file.safetensors");
    sandbox
        .refuses("rename file.safetensors src/model.safetensors --force", &["replace or change the input"]);

    sandbox.write(&format!("{cache}/refs/main"), "../../../../src");
    sandbox.refuses("inspect hf://org/m", &["not in the cache"]);
}

#[test]
fn weights_an_index_or_a_config_that_lead_out_are_refused() {
    for name in ["model-00001-of-00003.safetensors", "model.safetensors.index.json", "config.json"] {
        let sandbox = Sandbox::with(&llama());
        sandbox.ok("rename src shards --max-shard-size 80kB");
        move_out(&sandbox, &format!("shards/{name}"), "shards/.store/inside");
        sandbox.ok("inspect shards");
        move_out(&sandbox, "shards/.store/inside", "blobs/outside");
        sandbox.refuses("inspect shards", &[name, "leads out of its folder"]);
    }
    let sandbox = Sandbox::with(&llama());
    let absolute = sandbox.path("src/model.safetensors").display().to_string();
    fs::create_dir(sandbox.path("other")).unwrap();
    symlink("../src", sandbox.path("other/sub")).unwrap();
    for shard in [&absolute, "sub/../../src/model.safetensors", "sub/model.safetensors"] {
        let index = json!({"weight_map": {"lm_head.weight": shard}});
        sandbox.write_json("other/model.safetensors.index.json", index);
        sandbox.refuses("inspect other", &["model.safetensors", " out", "folder"]);
    }
}

#[test]
fn side_files_that_lead_out_are_not_copied_and_a_pipe_is_not_opened() {
    let sandbox = Sandbox::with(&llama());
    move_out(&sandbox, "src/tokenizer.json", "secret");
    symlink("config.json", sandbox.path("src/alias.json")).unwrap();
    let report = sandbox.ok("rename src out");
    assert_says(&report["warnings"], &["lead out", "tokenizer.json"]);
    assert_eq!(sandbox.list("out"), ["alias.json", "ckptforge.json", "config.json", "model.safetensors"]);

    for (name, line, cause) in [
        ("out/ckptforge.json", "rename src out --force", "did not write"),
        ("src/config.json", "inspect src", "not a regular file"),
    ] {
        fs::remove_file(sandbox.path(name)).unwrap();
        assert!(std::process::Command::new("mkfifo").arg(sandbox.path(name)).status().unwrap().success());
        sandbox.refuses(line, &[cause]);
    }
}

#[test]
fn a_manifest_names_nothing_outside() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("rename src out");
    sandbox.write_json("private.json", json!({"a secret": "b"}));
    edit(&sandbox, "out/ckptforge.json", |manifest| {
        manifest["recipe"]["stage"][0]["map"] = json!("private.json")
    });
    let errors = sandbox.run("verify out --against src", 1)["errors"].to_string();
    assert!(errors.contains("names the file private.json") && !errors.contains("a secret"), "{errors}");

    // --force removes a link that the manifest lists, and not what it leads to.
    symlink("../src", sandbox.path("out/link")).unwrap();
    edit(&sandbox, "out/ckptforge.json", |manifest| {
        manifest["files"].as_array_mut().unwrap().push(json!("link"))
    });
    sandbox.ok("rename src/model.safetensors out --force");
    assert_eq!(sandbox.load("src"), llama());

    edit(&sandbox, "out/ckptforge.json", |manifest| manifest["files"] = json!(["../private.json"]));
    sandbox.refuses("verify out", &["../private.json", "outside its folder"]);
    sandbox.refuses("rename src out --force", &["did not write"]);
}

#[test]
fn an_overlay_names_nothing_outside_and_replaces_no_weights() {
    let sandbox = Sandbox::with(&llama());
    for name in ["tensors-00001.overlay", "ckptforge-overlay.json", "ckptforge.json"] {
        let folder = format!("with-{name}-out");
        sandbox.ok(&format!("quantize src {folder} --overlay"));
        move_out(&sandbox, &format!("{folder}/{name}"), "outside");
        sandbox.refuses(&format!("apply src {folder} out"), &[name, "leads out"]);
    }
    for name in ["/absolute.json", "", "a\0.json", "model.safetensors", "ckptforge.json"] {
        sandbox.ok("quantize src overlay --overlay --force");
        edit(&sandbox, "overlay/ckptforge-overlay.json", |overlay| overlay["texts"][name] = json!("{}"));
        sandbox.refuses("apply src overlay out", &["damaged overlay"]);
    }
}

#[test]
fn a_partial_folder_cannot_direct_a_write_elsewhere() {
    let sandbox = Sandbox::with(&llama());
    sandbox.write("victim", "mine");
    for name in ["ckptforge.lock", "fingerprint.draft", "new/config.json", "records/0.draft"] {
        sandbox.ok("rename src out --part 0/1");
        let link = sandbox.path(&format!("out.partial/{name}"));
        let _ = fs::remove_file(&link);
        symlink(sandbox.path("victim"), link).unwrap();
        sandbox.refuses("rename src out", &["out.partial", "did not write"]);
        fs::remove_dir_all(sandbox.path("out.partial")).unwrap();
    }
    sandbox.ok("rename src out --part 0/1");
    edit(&sandbox, "out.partial/records/division", |record| {
        record["outline"]["index"] = json!("../../victim")
    });
    sandbox.refuses("finish out", &["../../victim"]);

    sandbox.ok("rename src one.safetensors --part 0/1");
    sandbox.write("one.safetensors.partial/new/victim", "planted");
    sandbox.ok("finish one.safetensors");

    symlink("victim", sandbox.path(".done.ckptforge")).unwrap();
    sandbox.write("jobs.toml", "[[job]]\nsrc = 'src'\ndst = 'done'\nrecipe.stage = [{ kind = 'rename' }]");
    sandbox.ok("batch jobs.toml");
    assert_eq!(sandbox.read("victim"), b"mine");
}
