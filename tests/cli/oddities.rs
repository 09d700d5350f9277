//! Input that is unusual but sound, through every command.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use safetensors::Dtype::{BF16, F32, U8};
use serde_json::{Value, json};

use crate::hybrid::mixture;
use crate::support::*;

/// Stands for `%` in a command line.
const ODD: &[u8] = b"a b \xc3\xa9\xff";

fn odd(word: &str) -> OsString {
    OsStr::from_bytes(&Vec::from_iter(word.split('%').map(str::as_bytes)).join(ODD)).into()
}

#[track_caller]
fn ok(sandbox: &Sandbox, line: &str) -> Value {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ckptforge"));
    command.args(line.split(' ').map(odd)).current_dir(sandbox.path("")).env_remove("GITHUB_STEP_SUMMARY");
    report_of(command, 0)
}

/// A file whose data begins at an odd offset.
fn unaligned(model: &Model) -> Vec<u8> {
    let mut header = serde_json::Map::new();
    let mut data = Vec::<u8>::new();
    for (name, tensor) in model {
        let offsets = [data.len(), data.len() + tensor.data.len()];
        header.insert(
            name.clone(),
            json!({"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}),
        );
        data.extend(&tensor.data);
    }
    let mut header = Value::from(header).to_string();
    header.extend(header.len().is_multiple_of(2).then_some(' '));
    [&header.len().to_le_bytes(), header.as_bytes(), &data].concat()
}

#[test]
fn unaligned_empty_and_scalar_tensors_with_any_names_and_paths() {
    let sandbox = mixture();
    let mut model = sandbox.load("src");
    for (name, dtype, shape) in [
        ("model.layers.0.self_attn.投影 é.weight", BF16, &[4, 64][..]),
        ("model.layers.0.mlp.none.weight", BF16, &[0, 64]),
        ("model.layers.0.mlp.thin.weight", BF16, &[64, 0]),
        ("model.layers.0.mlp.scalar.weight", BF16, &[]),
        ("model.scalar", F32, &[]),
        ("model.large", BF16, &[20_001]),
        ("model.layers.1.bytes", U8, &[3]),
    ] {
        model.insert(name.into(), Tensor::random(name, dtype, shape));
    }
    sandbox.save("src/model.safetensors", &model);
    let path = |name: &str| sandbox.path("").join(odd(name));
    fs::create_dir(path("%")).unwrap();
    fs::write(path("%/%.safetensors"), unaligned(&model)).unwrap();
    fs::copy(path("src/config.json"), path("%/config.json")).unwrap();
    fs::write(path("%.toml"), "[[stage]]\nkind = 'cast'\ndtype = 'f16'").unwrap();
    let load = |name: &str| {
        fs::copy(path(name), path("copy.safetensors")).unwrap();
        sandbox.load("copy.safetensors")
    };

    assert_eq!(ok(&sandbox, "inspect %")["input"]["tensors"], model.len());
    ok(&sandbox, "tier % -o %tier.json");
    ok(&sandbox, "score % -o %scores.json");
    let formats = ["fp8-channel", "fp8-block", "fp8-comfy", "mxfp8", "mxfp4", "nvfp4", "nf3"];
    let others = [
        "rename --sub 投影 p --to stacked",
        "cast --dtype f32",
        "run --recipe %.toml",
        "quantize --format mxfp8 --tier %tier.json",
        "hybrid --keep-experts 2 --scores %scores.json",
        "compress --for storage",
        "compress",
        "quantize --qtype qint4",
    ];
    for command in formats
        .map(|format| format!("quantize --format {format}"))
        .into_iter()
        .chain(others.map(String::from))
    {
        ok(&sandbox, &format!("{command} src plain.safetensors --force"));
        ok(&sandbox, &format!("{command} % %out.safetensors --force --verify"));
        assert_eq!(load("%out.safetensors"), sandbox.load("plain.safetensors"), "{command}");
    }
    assert!(path("%out_map.json").exists());
    ok(&sandbox, "dequantize %out.safetensors %plain --verify");
    ok(&sandbox, "verify %plain --report %.html");

    ok(&sandbox, "compress % %overlay --overlay --part 0/1");
    ok(&sandbox, "finish %overlay");
    ok(&sandbox, "apply % %overlay %applied --verify");
    ok(&sandbox, "decompress %applied %back.safetensors");
    assert_eq!(load("%back.safetensors"), model);

    fs::write(
        path("%/jobs.toml"),
        "[[job]]\nsrc = '.'\ndst = '../é job'\nrecipe.stage = [{ kind = 'rename' }]",
    )
    .unwrap();
    ok(&sandbox, "batch %/jobs.toml --junit %.xml");
    assert_eq!(sandbox.load("é job"), model);
}

#[test]
fn a_config_with_pythons_infinity_can_stand_for_its_pattern_dict() {
    let sandbox = Sandbox::with(&llama());
    let config =
        r#"{"time_step_limit": [0.0, Infinity], "dfloat11_config": {"pattern_dict": {"lm_head": []}}}"#;
    sandbox.write("config.json", config);
    sandbox.ok("compress src out --patterns config.json --verify");
    assert_eq!(modules_with(&sandbox.load("out"), ".sign_mantissa"), ["lm_head"]);
}

#[test]
fn a_template_that_mixes_group_names_and_numbers_is_told_why_it_cannot() {
    let sandbox = Sandbox::with(&model_of(["a.0.weight"], &[2, 32]));
    sandbox.refuses(r"rename src out --sub (a).(?P<n>0) \g<n>.\1", &["only their names"]);
}

#[test]
fn names_that_only_look_alike_are_spelt_out() {
    let sandbox = Sandbox::with(&model_of(["caf\u{e9}.weight"], &[2, 32]));
    sandbox.write_json("tier.json", json!({"module_prefixes": ["cafe\u{301}"]}));
    sandbox.refuses("quantize src out --format mxfp8 --tier tier.json", &["cafe", "u{301}", "u{e9}"]);
}
