use std::fs;
use std::process::Stdio;

use crate::hybrid::mixture;
use crate::support::*;

const OPTIONS: &str = "--max-shard-size 30kB";

fn part(command: &str, part: &str) -> String {
    format!("{command} src out {OPTIONS} --part {part}")
}

fn assert_equals_one_run(sandbox: &Sandbox, command: &str) {
    sandbox.ok(&format!("{command} src single {OPTIONS} --force"));
    assert_eq!(sandbox.contents("out"), sandbox.contents("single"));
    assert!(!sandbox.path("out.partial").exists());
}

#[test]
fn parts_in_any_order_and_run_twice_equal_one_run() {
    for (command, order) in [("quantize", [2, 0, 2, 1]), ("compress", [1, 1, 2, 0]), ("rename", [0, 2, 1, 0])]
    {
        let sandbox = Sandbox::with(&llama());
        let reports = order.map(|index| (index, sandbox.ok(&part(command, &format!("{index}/3")))));
        assert_eq!(reports.iter().filter(|(_, report)| report["resumed"] != 0).count(), 1);
        assert!(!sandbox.path("out").exists());
        fs::rename(sandbox.path("src"), sandbox.path("away")).unwrap();
        let total = sandbox.ok("finish out")["output"]["bytes"].as_u64().unwrap();
        fs::rename(sandbox.path("away"), sandbox.path("src")).unwrap();
        assert_equals_one_run(&sandbox, command);

        let shares = std::collections::BTreeMap::from(
            reports.map(|(index, report)| (index, report["output"]["bytes"].as_u64().unwrap())),
        );
        assert_eq!(shares.values().sum::<u64>(), total);
        assert!(shares.values().all(|bytes| *bytes < total / 2), "{shares:?}");
    }
}

#[test]
fn parts_that_run_at_once_each_twice_equal_one_run() {
    let sandbox = Sandbox::with(&llama());
    let start =
        |at| sandbox.command(&part("quantize", &format!("{}/4", at % 4))).stdout(Stdio::null()).spawn();
    for child in Vec::from_iter((0..8).map(start)) {
        assert!(child.unwrap().wait().unwrap().success());
    }
    sandbox.ok("finish out");
    assert_equals_one_run(&sandbox, "quantize");
}

#[test]
fn parts_of_a_hybrid_or_of_an_overlay_equal_one_run() {
    for command in
        ["hybrid --keep-experts 2", "hybrid --keep-experts 2 --overlay", "rename --drop lm_head --overlay"]
    {
        let sandbox = mixture();
        for share in ["1/2", "0/2"] {
            sandbox.ok(&part(command, share));
        }
        sandbox.ok("finish out");
        assert_equals_one_run(&sandbox, command);
    }
}

#[test]
fn the_size_of_a_part_is_not_given_as_a_share_of_the_source() {
    let sandbox = Sandbox::with(&llama());
    assert_says(&sandbox.text(&format!("{} --dry-run", part("rename", "0/2"))), &["(100.0%)"]);
    assert_says(&sandbox.text(&part("rename", "0/2")), &["(this part)"]);
}

#[test]
fn finish_names_the_missing_parts_and_a_whole_run_can_supply_them() {
    let sandbox = Sandbox::with(&llama());
    sandbox.refuses("finish out", &["no part has been written"]);
    sandbox.ok(&part("rename", "1/4"));
    sandbox.refuses("finish out", &["of 4 parts", "missing: 0,2,3;"]);
    let lost = sandbox.ok(&part("rename", "2/4"))["files"][0].as_str().unwrap().to_owned();
    sandbox.refuses("finish out", &["missing: 0,3;"]);
    sandbox.write(&format!("out.partial/new/{lost}"), "cut short");
    sandbox.refuses("finish out", &["missing: 0,2,3;"]);
    assert!(sandbox.ok(&format!("rename src out {OPTIONS}"))["resumed"].as_u64() > Some(0));
    assert_equals_one_run(&sandbox, "rename");
}

#[test]
fn a_changed_source_recipe_or_map_starts_afresh() {
    let mut changed = llama();
    changed.insert("model.norm.weight".into(), Tensor::random("other", safetensors::Dtype::BF16, &[64]));
    let renaming = "rename --map map.json --unmapped keep";
    type Change<'a> = &'a dyn Fn(&Sandbox);
    let changes: [(&str, Change); 4] = [
        (renaming, &|sandbox| sandbox.save("src/model.safetensors", &changed)),
        (renaming, &|sandbox| sandbox.write("src/config.json", r#"{"model_type": "mistral"}"#)),
        (renaming, &|sandbox| sandbox.write("map.json", r#"{"lm_head.weight": "b"}"#)),
        ("quantize", &|_| {}),
    ];
    for (command, change) in changes {
        let sandbox = Sandbox::with(&llama());
        sandbox.write("map.json", r#"{"lm_head.weight": "a"}"#);
        sandbox.ok(&part(renaming, "0/2"));
        change(&sandbox);
        assert_says(&sandbox.ok(&part(command, "1/2"))["warnings"], &["started afresh"]);
        sandbox.refuses("finish out", &["missing: 0;"]);
        assert_eq!(sandbox.ok(&part(command, "0/2"))["resumed"], 0);
        sandbox.ok("finish out");
        assert_equals_one_run(&sandbox, command);
    }
}

#[test]
fn parts_may_outnumber_the_files_and_pass_force_on_to_finish() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("quantize src single/one.safetensors");
    sandbox.write("to/one.safetensors", "old");
    sandbox.refuses("quantize src to/one.safetensors --part 0/2", &["already exists"]);
    assert_eq!(sandbox.ok("quantize src to/one.safetensors --part 1/2 --force")["output"]["tensors"], 0);
    sandbox.ok("quantize src to/one.safetensors --part 0/2 --force");
    assert_eq!(sandbox.read("to/one.safetensors"), b"old");
    sandbox.ok("finish to/one.safetensors");
    assert_eq!(sandbox.contents("to"), sandbox.contents("single"));
}

#[test]
fn finish_keeps_the_parts_when_the_destination_has_been_taken() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok(&part("rename", "0/1"));
    sandbox.write("out/notes.txt", "mine");
    sandbox.refuses("finish out", &["already exists"]);
    fs::remove_file(sandbox.path("out/notes.txt")).unwrap();
    sandbox.ok("finish out");
    assert_equals_one_run(&sandbox, "rename");
}

#[test]
fn a_part_that_cannot_be_meant_is_refused() {
    let sandbox = Sandbox::with(&llama());
    for wrong in ["2/2", "0/0", "1", "a/b"] {
        sandbox.refuses(&part("rename", wrong), &["I from 0 to N - 1"]);
    }
    sandbox.refuses(&part("rename", "0/2 --verify"), &["after `finish`"]);
}
