//! What an earlier ckptforge wrote still opens, and what a later one wrote is refused with advice.

use std::path::Path;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::*;

/// A sandbox with a copy of `tests/fixtures/format-1`.
pub fn stored() -> Sandbox {
    copy_of("format-1")
}

fn copy_of(folder: &str) -> Sandbox {
    fn copy(sandbox: &Sandbox, from: &Path, to: &str) {
        for entry in std::fs::read_dir(from).unwrap().map(Result::unwrap) {
            let name = format!("{to}/{}", entry.file_name().display());
            if entry.path().is_dir() {
                copy(sandbox, &entry.path(), &name);
            } else {
                sandbox.write(&name, std::fs::read(entry.path()).unwrap());
            }
        }
    }
    let sandbox = Sandbox::new();
    copy(&sandbox, &fixture(folder), ".");
    sandbox
}

#[test]
fn lossless_outputs_give_back_their_source() {
    let sandbox = stored();
    for (output, source) in [
        ("sharded", "dense"),
        ("single.safetensors", "dense"),
        ("df11-loader", "dense"),
        ("df11-storage.safetensors", "wide.safetensors"),
    ] {
        assert_says(&sandbox.ok(&format!("verify {output} --against {source}"))["checks"], &["checksums"]);
        sandbox.ok(&format!("rename {output} back --force"));
        assert_eq!(sandbox.load("back"), sandbox.load(source), "{output}");
    }
}

#[test]
fn quantised_outputs_decode_to_the_values_that_they_had() {
    assert_outputs_verify_and_decode(&stored(), 21);
}

/// These outputs hold quantised vision towers and routers, which a later default may leave alone.
#[test]
fn outputs_of_an_earlier_default_selection_verify_and_decode_to_the_values_that_they_had() {
    let sandbox = copy_of("format-1-selection");
    for (output, weight) in [
        ("vision-fp8-channel", "model.vision_tower.vision_model.encoder.layers.0.mlp.fc1.weight"),
        ("experts-fp8-channel", "model.layers.0.mlp.gate.wg.weight"),
    ] {
        assert_eq!(sandbox.load(&format!("quantised/{output}"))[weight].dtype, Dtype::F8_E4M3);
    }
    assert_outputs_verify_and_decode(&sandbox, 11);
}

/// Checks each of the `count` outputs that `decoded.json` lists.
fn assert_outputs_verify_and_decode(sandbox: &Sandbox, count: usize) {
    let expected = sandbox.json("decoded.json");
    assert_eq!(expected.as_object().unwrap().len(), count);
    for (name, expected) in expected.as_object().unwrap() {
        let source = expected["source"].as_str().unwrap();
        sandbox.ok(&format!("verify quantised/{name} --against {source}"));
        assert_eq!(sandbox.ok(&format!("inspect quantised/{name}"))["layouts"], expected["layouts"]);
        sandbox.ok(&format!("dequantize quantised/{name} back --dtype f32 --force"));
        let values: Vec<u8> = sandbox.load("back").into_values().flat_map(|tensor| tensor.data).collect();
        assert_eq!(format!("{:08x}", crc32fast::hash(&values)), expected["crc32"], "{name}");
    }
}

#[test]
fn recorded_recipes_still_make_the_same_tensors() {
    let sandbox = stored();
    let decoded = sandbox.json("decoded.json");
    let quantised = decoded.as_object().unwrap().iter().filter(|(name, _)| !name.ends_with(".safetensors"));
    let outputs =
        quantised.map(|(name, about)| (format!("quantised/{name}"), about["source"].as_str().unwrap()));
    for (output, source) in outputs.chain([("df11-loader".into(), "dense")]) {
        sandbox.extract_recipe(&output, "recorded.json");
        sandbox.ok(&format!("run {source} again --recipe recorded.json --force"));
        assert_eq!(sandbox.load("again"), sandbox.load(&output), "{output}");
    }
}

#[test]
fn an_overlay_and_the_recipe_maps_and_jobs_file_behind_it_give_the_same_model() {
    let sandbox = stored();
    sandbox.ok("verify overlay --base dense");
    sandbox.ok("apply dense overlay applied");
    sandbox.ok("run dense run --recipe inputs/recipe.toml");
    sandbox.ok("batch inputs/jobs.toml");
    for output in ["applied", "run", "batch/dense"] {
        assert_eq!(sandbox.load(output), sandbox.load("chain"), "{output}");
        assert_eq!(sandbox.json(&format!("{output}/config.json")), sandbox.json("chain/config.json"));
    }
}

#[test]
fn a_tier_with_scores_or_a_bit_map_gives_the_same_hybrid() {
    let sandbox = stored();
    for choice in ["--keep-experts 1 --scores inputs/scores.json", "--bit-map inputs/bit_map.json"] {
        sandbox.ok(&format!("hybrid moe out --tier inputs/tier.json {choice} --force"));
        assert_eq!(sandbox.load("out"), sandbox.load("quantised/hybrid"), "{choice}");
    }
}

const UPGRADE: [&str; 2] = ["format version 2", "upgrade ckptforge"];

fn from_the_future(mut document: Value) -> Value {
    document["format_version"] = 2.into();
    document["novelty"] = true.into();
    document
}

/// Changes the JSON that the header of `file` holds under `key`.
fn edit_metadata(sandbox: &Sandbox, file: &str, key: &str, edit: impl Fn(Value) -> Value) {
    let bytes = sandbox.read(file);
    let (header, data) = bytes[8..].split_at(u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize);
    let mut header: Value = serde_json::from_slice(header).unwrap();
    let text = &mut header["__metadata__"][key];
    *text = edit(text.as_str().unwrap().parse().unwrap()).to_string().into();
    let header = header.to_string();
    sandbox.write(file, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat());
}

#[test]
fn every_command_refuses_a_checkpoint_from_the_future() {
    let sandbox = stored();
    for manifest in ["sharded/ckptforge.json", "overlay/ckptforge.json"] {
        sandbox.write_json(manifest, from_the_future(sandbox.json(manifest)));
    }
    // A later format may keep nothing that this version would look for.
    sandbox.write_json("strange/ckptforge.json", from_the_future(json!({})));
    edit_metadata(&sandbox, "single.safetensors", "ckptforge", from_the_future);
    edit_metadata(&sandbox, "df11-loader/model.safetensors", "ckptforge.groups", |mut groups| {
        groups["model.layers.0"] = from_the_future(json!({}));
        groups
    });
    let index = "sharded/model.safetensors.index.json";
    for future in ["sharded", index, "strange", "overlay", "single.safetensors", "df11-loader"] {
        let job = format!("[[job]]\nsrc = '{future}'\ndst = 'out'\nrecipe = 'inputs/recipe.toml'");
        sandbox.write("jobs.toml", job);
        for line in [
            "inspect @",
            "rename @ out",
            "quantize @ out",
            "dequantize @ out",
            "cast @ out --dtype f32",
            "tier @",
            "score @",
            "hybrid @ out --keep-experts 1",
            "hybrid moe out --keep-experts 1 --donor @",
            "compress @ out",
            "decompress @ out",
            "run @ out --recipe inputs/recipe.toml",
            "apply @ overlay out",
            "verify @",
            "verify dense --against @",
            "batch jobs.toml",
        ] {
            sandbox.refuses(&line.replace('@', future), &UPGRADE);
        }
    }
    for future in ["overlay", "strange"] {
        for line in ["apply dense @ out", "verify @ --base dense", "rename dense @ --force"] {
            sandbox.refuses(&line.replace('@', future), &UPGRADE);
        }
    }
}

#[test]
fn unfinished_output_from_the_future_is_refused_and_kept() {
    let sandbox = stored();
    sandbox.ok("rename dense out --part 0/1");
    sandbox.write_json("out.partial/format.json", from_the_future(json!({})));
    for line in ["finish out", "quantize dense out", "quantize dense out --part 0/2"] {
        sandbox.refuses(line, &UPGRADE);
    }
    assert_eq!(sandbox.load("out.partial/new"), sandbox.load("dense"));
}

#[test]
fn recipes_maps_and_jobs_files_may_name_their_version() {
    let run = "run dense out --recipe inputs/recipe.toml --dry-run";
    let batch = "batch inputs/jobs.toml --dry-run";
    let rename = "rename dense out --map inputs/key_map.toml --dry-run";
    let verify = "verify dense --against dense --map inputs/key_map.toml";
    for (file, lines) in [
        ("inputs/recipe.toml", &[run, batch][..]),
        ("inputs/key_map.toml", &[rename, run, batch, verify]),
        ("inputs/jobs.toml", &[batch]),
    ] {
        let sandbox = stored();
        let text = String::from_utf8(sandbox.read(file)).unwrap();
        sandbox.write(file, format!("format-version = 1\n{text}"));
        sandbox.ok(lines[0]);
        sandbox.write(file, format!("format-version = 'two'\n{text}"));
        sandbox.refuses(lines[0], &["format-version"]);
        sandbox.write(file, format!("format-version = 2\nnovelty = true\n{text}"));
        lines.iter().for_each(|line| sandbox.refuses(line, &UPGRADE));
    }
    let sandbox = stored();
    sandbox.write_json("inputs/scores.json", from_the_future(sandbox.json("inputs/scores.json")));
    sandbox.refuses("hybrid moe out --keep-experts 1 --scores inputs/scores.json", &UPGRADE);
}
