//! The command line and its JSON, as scripts rely on them. Flags and fields may be added, and none may go.
//!
//! After a change that is meant: `INSTA_UPDATE=always cargo test --test cli snapshots`, and read the diff.

use std::path::MAIN_SEPARATOR;

use serde_json::Value;

use crate::manual::parse_commands;
use crate::stored_formats::stored;

fn commands() -> Vec<String> {
    ckptforge_cli::command().get_subcommands().map(|command| command.get_name().into()).collect()
}

/// What `--help` prints after `words`, on a terminal of one width.
fn help(words: &[&str]) -> String {
    let arguments = [&["ckptforge"], words, &["--help"]].concat();
    ckptforge_cli::command().term_width(110).try_get_matches_from(arguments).unwrap_err().to_string()
}

fn assert_snapshot(name: &str, text: &str) {
    insta::with_settings!({prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!(name, text);
    });
}

#[test]
fn the_help_of_every_command() {
    assert_snapshot("help", &help(&[]));
    for command in commands() {
        assert_snapshot(&format!("help-{command}"), &help(&[&command]));
    }
}

#[test]
fn every_help_has_an_example_of_its_command_that_parses() {
    let examples =
        |words: &[&str]| parse_commands(help(words).split_once("\nExample").expect("an example").1);
    assert!(!examples(&[]).is_empty());
    for command in commands() {
        assert!(examples(&[&command]).contains(&command), "{command}");
    }
}

#[test]
fn every_converting_command_takes_the_common_flags() {
    let common = "--max-shard-size 1GB --config config.json --allow-unmatched --overlay --dry-run --force --verify \
                  --threads 2 --part 0/2 --json --quiet";
    for command in [
        "rename",
        "quantize",
        "dequantize",
        "cast --dtype f16",
        "merge --lora adapter",
        "hybrid",
        "compress",
        "decompress",
        "run --recipe r",
    ] {
        assert_eq!(parse_commands(&format!("ckptforge {command} src dst {common}")).len(), 1);
    }
}

/// Each runs in a copy of the stored formats. `gpu-check` succeeds only in `tests/interop/test_gpu.py`.
const RUNS: [&[&str]; 22] = [
    &["inspect quantised/mxfp8", "inspect absent", "inspect"],
    &["rename dense out --strip-prefix model", "rename dense out", "rename dense other --drop mpl"],
    &[
        "quantize dense out --format mxfp8 --verify",
        "quantize dense other --dry-run",
        "quantize dense other --format fp9",
    ],
    &["dequantize quantised/nvfp4 out", "dequantize dense other"],
    &["cast dense out --dtype f16", "cast dense other --dtype f16 --include attention"],
    &["merge try/llama out --lora try/adapter:0.5 --verify", "merge dense other --lora try/adapter"],
    &["tier moe", "tier moe -o inputs/tier.json"],
    &["score moe", "score dense"],
    &["hybrid moe out --keep-experts 1", "hybrid moe other --keep-experts 3"],
    &["apply dense overlay out", "apply moe overlay other"],
    &["compress dense out --dry-run", "compress dense out", "compress dense other --patterns flux"],
    &["decompress df11-loader out", "decompress dense other"],
    &[
        "run dense out --recipe inputs/recipe.toml",
        "run dense other --recipe inputs/recipe.toml --set 9.format=nf3",
    ],
    &[
        "verify quantised/mxfp8 --against dense",
        "verify quantised/nf3 --against dense --max-error 0.01",
        "verify absent",
    ],
    &["diff dense df11-loader", "diff dense quantised/mxfp8", "diff dense moe", "diff dense absent"],
    &["infer-map dense df11-loader", "infer-map dense absent"],
    &["gpu-check", "gpu-check --official-ptx decoded.json"],
    &["batch inputs/jobs.toml", "batch inputs/jobs.toml", "batch failing.toml", "batch absent.toml"],
    &[
        "rename dense out --max-shard-size 1kB --part 0/2",
        "finish out",
        "rename dense out --max-shard-size 1kB --part 1/2",
        "finish out",
    ],
    &["completions bash", "completions cmd"],
    &["maps experts", "maps absent"],
    &["demo", "demo inputs"],
];

#[test]
fn the_json_and_the_exit_status_of_every_command() {
    assert_eq!(commands().len(), RUNS.len());
    for (command, lines) in commands().iter().zip(RUNS) {
        assert!(lines.last().unwrap().starts_with(command));
        let sandbox = stored();
        sandbox.write("failing.toml", "[[job]]\nsrc = 'absent'\ndst = 'out'\nrecipe = 'glm52'");
        if command == "merge" {
            sandbox.ok("demo try");
        }
        let folder = sandbox.path("").canonicalize().unwrap().display().to_string();
        let run = |line: &&str| {
            let output =
                sandbox.command(line).arg("--json").env("CUDA_VISIBLE_DEVICES", "-1").output().unwrap();
            let mut report: Value = serde_json::from_slice(&output.stdout).unwrap();
            steady("", &mut report, &folder);
            format!(
                "$ ckptforge {line} --json\nexit status {}\n{}\n",
                output.status.code().unwrap(),
                render(&report)
            )
        };
        assert_snapshot(&format!("json-{command}"), &lines.iter().map(run).collect::<Vec<_>>().join("\n"));
    }
}

/// Takes out what differs between runs and machines, and long texts that are no part of the promise.
fn steady(key: &str, value: &mut Value, folder: &str) {
    match value {
        Value::Object(fields) => fields.iter_mut().for_each(|(key, value)| steady(key, value, folder)),
        Value::Array(items) => items.iter_mut().for_each(|item| steady(key, item, folder)),
        Value::Number(_) if key == "seconds" => *value = 0.0.into(),
        Value::Number(number) if number.is_f64() => {
            *value = ((number.as_f64().unwrap() * 1e3).round() / 1e3).into()
        }
        Value::String(text) if ["destination", "script", "text"].contains(&key) => *text = format!("[{key}]"),
        Value::String(text) if text.contains("CUDA driver") => *text = "[no driver, or no device]".into(),
        Value::String(text) => *text = text.replace(folder, "[folder]").replace(MAIN_SEPARATOR, "/"),
        _ => {}
    }
}

/// A line for each field, and for each object in a list.
fn render(report: &Value) -> String {
    let field = |(key, value): (&String, &Value)| match value.as_array() {
        Some(items) if items.iter().any(Value::is_object) => {
            format!(
                "  \"{key}\": [\n    {}\n  ]",
                items.iter().map(Value::to_string).collect::<Vec<_>>().join(",\n    ")
            )
        }
        _ => format!("  \"{key}\": {value}"),
    };
    format!("{{\n{}\n}}", report.as_object().unwrap().iter().map(field).collect::<Vec<_>>().join(",\n"))
}
