//! Changes every field of every config, side file and header record that ckptforge writes, one at a time.
//! With the manifest deleted, `verify` must fail on each change for which [`excuses`] gives no reason.

mod change;
pub mod document;
mod excuses;

use std::num::NonZeroUsize;

use ckptforge::{Checks, ErrorKind, Options, Progress};
use fastrand::Rng;
use serde_json::{Value, json};

use self::document::{Document, remove_manifests};
use self::excuses::Mutation;
use crate::formats::FORMATS;
use crate::hybrid::mixture;
use crate::support::*;

const SEED: u64 = 0x5eed;
/// Every output of the Llama has this module in another form than its source, and every hybrid that expert.
const CONVERTED_MODULE: &str = "model.layers.1.mlp.up_proj";
const CONVERTED_EXPERT: &str = "model.layers.1.mlp.experts.0.up_proj";

/// What `verify` lists as not checked, or `None` if it does not pass the output.
fn passed(sandbox: &Sandbox, output: &str) -> Option<String> {
    let mut options = Options::default();
    options.threads = NonZeroUsize::new(1);
    match ckptforge::verify(sandbox.path(output), &Checks::default(), &options, &Progress::default()) {
        Ok(found) if found.problems.is_empty() => Some(json!(found.not_checked).to_string()),
        Ok(_) => None,
        Err(error) if error.kind() == ErrorKind::Input => None,
        Err(error) => panic!("{error}"),
    }
}

/// Runs `commands`, of which the last writes `out` or a file in it. Returns the changes that were missed.
fn missed(sandbox: &Sandbox, commands: &[&str], intruder: &str) -> Vec<String> {
    let output = commands.last().unwrap().split(' ').nth(2).unwrap();
    for command in commands {
        sandbox.ok(command);
    }
    remove_manifests(sandbox, "out");
    assert!(passed(sandbox, output).is_some(), "{commands:?}");

    let source_config = sandbox.json("src/config.json");
    let mut random = Rng::with_seed(SEED);
    let mut missed = Vec::new();
    for document in Document::all_in(sandbox, "out") {
        for (path, old) in change::fields(&document.value) {
            // What was copied from the source's config describes the architecture, which only the model knows.
            let is_copied = |key: &String| source_config.get(key) == document.value.get(key);
            if document.name() == "config.json" && is_copied(&path[0]) {
                continue;
            }
            for change in change::changes(path.last().unwrap(), old, intruder, &mut random) {
                let changed: Value = change.applied(&document.value, &path);
                if changed == document.value {
                    continue;
                }
                document.write(sandbox, &changed);
                let Some(not_checked) = passed(sandbox, output) else { continue };
                let mutation = Mutation {
                    output: commands.join("; "),
                    field: format!("{}/{}", document.name(), path.join("/")),
                    old: old.to_string(),
                    change: change.to_string(),
                    not_checked,
                };
                if !mutation.is_excused() {
                    let Mutation { output, field, old, change, .. } = mutation;
                    missed.push(format!("{output}: {field} ({old:.60}) {change}"));
                }
            }
        }
        document.write(sandbox, &document.value);
    }
    // If a document had not been restored, every later change would have seemed to be caught.
    assert!(passed(sandbox, output).is_some(), "{commands:?}");
    missed
}

/// The second layer of the Llama, which is enough for every format and halves the number of fields.
fn small_llama() -> Sandbox {
    let mut model = llama();
    model.retain(|name, _| !name.contains("layers.0."));
    Sandbox::with(&model)
}

#[track_caller]
fn assert_none(missed: impl IntoIterator<Item = String>) {
    let missed: Vec<String> = missed.into_iter().collect();
    assert!(missed.is_empty(), "verify passed these changes:\n{}", missed.join("\n"));
}

#[test]
fn in_every_format() {
    assert_none(FORMATS.iter().flat_map(|(options, ..)| {
        let command = format!("quantize src out {options} --exclude o_proj");
        missed(&small_llama(), &[&command], CONVERTED_MODULE)
    }));
}

#[test]
fn in_mixes_tiers_shards_and_single_files() {
    let outputs: [&[&str]; 6] = [
        &["quantize src a --format mxfp8 --include self_attn", "quantize a out --format nvfp4"],
        &[
            "quantize src a --format mxfp8 --layout modelopt --include self_attn",
            "quantize a out --format nvfp4 --layout modelopt",
        ],
        &["quantize src out --format mxfp8 --tier tier.json"],
        &["quantize src out --format fp8-channel --max-shard-size 30kB"],
        &["quantize src out/one.safetensors --qtype qint8"],
        &["quantize src out/one.safetensors --format fp8-comfy"],
    ];
    assert_none(outputs.iter().flat_map(|commands| {
        let sandbox = small_llama();
        sandbox.write("tier.json", r#"{"module_prefixes": ["layers.1.mlp"]}"#);
        missed(&sandbox, commands, CONVERTED_MODULE)
    }));
}

#[test]
fn in_a_model_whose_head_was_untied() {
    let mut model = llama();
    model.remove("lm_head.weight");
    let sandbox = Sandbox::with(&model);
    sandbox.edit_json("src/config.json", |config| config["tie_word_embeddings"] = true.into());
    assert_none(missed(&sandbox, &["quantize src out --include lm_head --include mlp"], CONVERTED_MODULE));
}

#[test]
fn in_hybrids() {
    assert_none(["--dense mxfp8", "--dense bf16", "--kept-format mxfp4"].iter().flat_map(|options| {
        missed(&mixture(), &[&format!("hybrid src out --keep-experts 2 {options}")], CONVERTED_EXPERT)
    }));
}

#[test]
fn in_df11() {
    let commands = ["compress src out", "compress src out/one.safetensors"];
    assert_none(commands.iter().flat_map(|command| missed(&small_llama(), &[command], CONVERTED_MODULE)));
}
