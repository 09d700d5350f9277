//! Control characters never reach the terminal raw.

use serde_json::json;

use crate::support::*;

/// Escape, bell, delete, C1's CSI, a right-to-left override and an isolate.
const HOSTILE: &str = "\u{1b}[2J\u{7}\u{7f}\u{9b}\u{202e}\u{2066}";

#[test]
fn names_metadata_paths_and_arguments_are_escaped() {
    let weight = format!("layers.0.self_attn.{HOSTILE}.weight");
    let sandbox = Sandbox::with(&model_of([&weight], &[2, 32]));
    let header = json!({"__metadata__": {HOSTILE: HOSTILE}}).to_string();
    sandbox.write("meta.safetensors", [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat());
    let job = json!({"name": HOSTILE, "src": "src", "dst": "job", "recipe": {"stage": [{"kind": "rename"}]}});
    sandbox.write_json("jobs.json", json!({"job": [job]}));

    let lines = [
        "inspect src".into(),
        "inspect meta.safetensors --json".into(),
        "quantize src out --dry-run".into(),
        "tier src".into(),
        "batch jobs.json".into(),
        "cast src out --dtype f32 --exclude absent --dry-run".into(),
        "rename src out --drop absent".into(),
        format!("inspect {HOSTILE}"),
        format!("cast src out --dtype {HOSTILE}"),
        format!("inspect src --{HOSTILE}"),
    ];
    for line in lines.iter().flat_map(|line: &String| [line.clone(), line.replace(" --json", "") + " --json"])
    {
        // With colours, clap does not strip escape sequences as it does for a pipe.
        let output = sandbox.command(&line).env("CLICOLOR_FORCE", "1").output().unwrap();
        let shown = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(shown.contains("202e"), "{line:?} shows no name: {shown}");
        let is_raw = |character: char| !character.is_ascii_graphic() && ![' ', '\n'].contains(&character);
        assert!(!shown.contains(is_raw), "{line:?}: {shown:?}");
    }
    assert_eq!(sandbox.ok("inspect src")["tensors"][0]["name"], weight);
    let tier: serde_json::Value = sandbox.text("tier src").parse().unwrap();
    assert_eq!(tier["module_prefixes"][0], weight.trim_end_matches(".weight"));
}

#[test]
fn a_very_long_job_name_fits_the_table() {
    let sandbox = Sandbox::with(&llama());
    let job = json!({"name": "n".repeat(70_000), "src": "src", "dst": "out", "recipe": {"stage": [{"kind": "rename"}]}});
    sandbox.write_json("jobs.json", json!({"job": [job]}));
    assert_says(&sandbox.text("batch jobs.json"), &["1 done"]);
}
