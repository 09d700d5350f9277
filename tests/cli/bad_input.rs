use std::fs;

use serde_json::json;

use crate::support::*;

const SHARD: &str = "shards/model-00002-of-00003.safetensors";
const INDEX: &str = "shards/model.safetensors.index.json";

fn sharded() -> Sandbox {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("rename src shards --max-shard-size 80kB");
    sandbox
}

#[test]
fn a_damaged_shard_is_named_with_its_cause() {
    let sandbox = sharded();
    let whole = sandbox.read(SHARD);
    let expected = format!("expected {} bytes, found {}", whole.len(), whole.len() - 1);
    for (bytes, cause) in [
        (&whole[..whole.len() - 1], expected.as_str()),
        (&whole[..20], "truncated"),
        (&[], "truncated"),
        (&[&whole[..], &[0]].concat(), "follow the last tensor"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "web page"),
    ] {
        sandbox.write(SHARD, bytes);
        sandbox.refuses("quantize shards out", &[SHARD, cause]);
    }
}

#[test]
fn a_missing_shard_is_named_with_or_without_an_index() {
    let sandbox = sharded();
    assert_says(&sandbox.ok(&format!("inspect {SHARD}"))["warnings"], &["one shard of 3"]);
    for file in [SHARD, INDEX] {
        fs::remove_file(sandbox.path(file)).unwrap();
        sandbox.refuses("inspect shards", &["missing shard: model-00002-of-00003.safetensors"]);
    }
    sandbox.refuses("inspect absent", &["absent", "no such file"]);
}

#[test]
fn an_index_must_agree_with_its_shards_and_stay_in_its_folder() {
    let sandbox = sharded();
    for (shard, cause) in
        [("../src/model.safetensors", "outside"), ("model-00001-of-00003.safetensors", "`ghost` is not in")]
    {
        sandbox.write_json(INDEX, json!({"weight_map": {"ghost": shard}}));
        sandbox.refuses("inspect shards", &[cause]);
    }
}

#[test]
fn several_candidates_are_listed() {
    let sandbox = Sandbox::with(&llama());
    sandbox.save("src/model.fp16.safetensors", &llama());
    sandbox.refuses("inspect src", &["model.fp16.safetensors, model.safetensors"]);
    sandbox.save("pipeline/unet/diffusion_pytorch_model.safetensors", &llama());
    sandbox.save("pipeline/vae/diffusion_pytorch_model.safetensors", &llama());
    sandbox.refuses("inspect pipeline", &["unet/, vae/"]);
}

#[test]
fn a_header_that_lies_is_refused() {
    let sandbox = Sandbox::new();
    let tensor = |shape: &str, from: u8, to: u8| {
        format!(r#"{{"dtype":"U8","shape":{shape},"data_offsets":[{from},{to}]}}"#)
    };
    for (header, cause) in [
        (format!(r#"{{"a":{},"a":{}}}"#, tensor("[2]", 0, 2), tensor("[2]", 2, 4)), "`a` is listed twice"),
        (format!(r#"{{"a":{},"b":{}}}"#, tensor("[3]", 0, 3), tensor("[2]", 2, 4)), "`b` starts at byte 2"),
        (format!(r#"{{"a":{}}}"#, tensor("[5]", 0, 4)), "`a` needs 5 bytes"),
        (format!(r#"{{"a":{}}}"#, tensor("[4294967296,4294967296]", 0, 4)), "`a` has more than"),
        (format!(r#"{{"a":{}}}"#, tensor("[3]", 0, 4).replace("U8", "F4")), "impossible shape"),
        (format!(r#"{{"a":{}}}"#, tensor("[4]", 0, 4).replace("U8", "U9")), "`a`: unknown variant `U9`"),
    ] {
        sandbox.write(
            "bad.safetensors",
            [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 4]].concat(),
        );
        sandbox.refuses("rename bad.safetensors out", &["bad.safetensors", cause]);
    }
}

#[test]
fn unaligned_data_is_read_rightly() {
    let sandbox = Sandbox::with(&model_of(["m.weight"], &[4, 32]));
    let mut header = String::from(r#"{"m.weight":{"dtype":"BF16","shape":[4,32],"data_offsets":[0,256]}}"#);
    header.extend(header.len().is_multiple_of(2).then_some(' '));
    sandbox.write(
        "odd.safetensors",
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &sandbox.load("src")["m.weight"].data]
            .concat(),
    );
    sandbox.ok("quantize odd.safetensors odd");
    sandbox.ok("quantize src even");
    assert_eq!(sandbox.load("odd"), sandbox.load("even"));
}

#[test]
fn bad_usage_is_json_too() {
    let sandbox = Sandbox::with(&llama());
    sandbox.refuses("rename src", &["<DST>"]);
    sandbox.refuses("rename src out --threads 0", &["--threads"]);
    sandbox.refuses("rename src out --max-shard-size lots", &["`lots` is not a size"]);
    sandbox.write("map.json", "{\n\"a\": \"b\",\n\"a\": \"c\"}");
    sandbox.refuses("rename src out --map map.json", &["map.json: line 3: duplicate key `a`"]);
}
