//! Input that asks for too much is refused, within a cap on memory and on time.

use safetensors::Dtype::{BF16, F8_E4M3, U8};
use serde_json::{Value, json};

use crate::faults::under;
use crate::pytorch::{archive, dict, text, view};
use crate::support::*;

/// Runs `line` with so many megabytes, and twenty seconds of an unoptimised build's time.
#[track_caller]
fn capped(sandbox: &Sandbox, megabytes: usize, line: &str, status: i32) -> Value {
    let script = format!(r#"ulimit -d {} && ulimit -t 20 && exec "$@" --threads 2"#, megabytes << 10);
    report_of(under(sandbox, &["sh", "-c", &script, "sh"], line), status)
}

#[track_caller]
fn refused(sandbox: &Sandbox, line: &str, words: &[&str]) {
    let before = sandbox.list("");
    let errors = capped(sandbox, 128, line, 2)["errors"].to_string();
    assert_says(&errors, words);
    assert!(errors.len() < 5000, "the error repeats its input");
    assert_eq!(sandbox.list(""), before);
}

fn small() -> Sandbox {
    Sandbox::with(&model_of(["model.layers.0.mlp.up_proj.weight"], &[2, 32]))
}

/// A file of empty or sparse tensors, whose shapes need not be possible.
fn save_header(sandbox: &Sandbox, name: &str, shape: &[u64]) {
    let size = u64::from(!shape.contains(&0));
    let header = json!({name: {"dtype": "U8", "shape": shape, "data_offsets": [0, size]}}).to_string();
    let bytes = [&header.len().to_le_bytes(), header.as_bytes(), &vec![0; size as usize]].concat();
    sandbox.write("bad.safetensors", bytes);
}

#[test]
fn headers_names_and_shapes() {
    let sandbox = small();
    for (name, shape, cause) in [
        ("n".repeat(1 << 20), vec![1], "1024 bytes in a name"),
        ("t".into(), vec![1; 100_000], "32 dimensions"),
        ("t".into(), vec![0, 1 << 62, 1 << 62], "empty tensor"),
    ] {
        save_header(&sandbox, &name, &shape);
        refused(&sandbox, "inspect bad.safetensors", &["bad.safetensors", cause]);
    }
    save_header(&sandbox, &"n".repeat(1024), &[1; 32]);
    capped(&sandbox, 128, "inspect bad.safetensors", 0);
    refused(&sandbox, "rename bad.safetensors out --add-prefix p", &["1024 bytes in a name"]);

    sandbox.write("bad.safetensors", [&(1u64 << 30).to_le_bytes()[..], b"{"].concat());
    sandbox.resize("bad.safetensors", 1 << 31);
    refused(&sandbox, "inspect bad.safetensors", &["100000000 bytes in a header"]);

    sandbox.save("many/model-00001-of-99999999999999999999999.safetensors", &llama());
    refused(&sandbox, "inspect many", &["99999 shards"]);
}

#[test]
#[ignore = "slow without optimisation"]
fn three_hundred_thousand_tensors_are_within_every_limit() {
    let sandbox = Sandbox::new();
    let tensor = |at: usize| {
        (format!("model.layers.{}.mlp.experts.{}.up_proj.weight", at / 1000, at % 1000), BF16, vec![1, 32])
    };
    sandbox.save_sparse("src/model.safetensors", &Vec::from_iter((0..300_000).map(tensor)));
    sandbox.ok("rename src overlay --overlay --add-prefix p --max-shard-size 1MB");
    sandbox.ok("apply src overlay out");
    assert_eq!(sandbox.ok("verify out")["input"]["tensors"], 300_000);
}

#[test]
fn documents_by_size_items_and_nesting() {
    let sandbox = small();
    let dotted = format!("{}a = {{", "a.".repeat(70)).repeat(70) + "a = 1" + &"}".repeat(70);
    for (name, text, cause) in [
        ("map.json", format!("[{}0]", "0,".repeat(11_000_000)), "10000000 items"),
        ("map.json", "[".repeat(100_000), "levels of nesting"),
        ("map.json", format!("```\n{}{}\n```", "[".repeat(40), "]".repeat(40)), "levels of nesting"),
        ("map.toml", format!("a = {}", "[".repeat(100_000)), "levels of nesting"),
        ("map.toml", dotted, "levels of nesting"),
        ("map.toml", "= ".repeat(6_000_000), "10000000 items"),
        // Each of these would take quadratic time if its end were looked for again and again.
        ("map.json", "/* \u{a0}".repeat(100_000), "not valid JSON"),
        ("map.json", format!("{{\"{}", "\\\"#".repeat(100_000)), "not valid JSON"),
    ] {
        sandbox.write(name, text);
        refused(&sandbox, &format!("rename src out --map {name}"), &[name, cause]);
    }
    for (name, line) in [
        ("map.json", "rename src out --map map.json"),
        ("recipe.toml", "run src out --recipe recipe.toml"),
        ("jobs.toml", "batch jobs.toml"),
        ("src/model.safetensors.index.json", "inspect src"),
        ("src/config.json", "inspect src"),
    ] {
        sandbox.write(name, "{");
        sandbox.resize(name, 1 << 40);
        refused(&sandbox, line, &[name, "268435456 bytes"]);
    }
    assert_says(&capped(&sandbox, 768, "run x out --recipe /dev/zero", 2)["errors"], &["268435456 bytes"]);
}

#[test]
fn patterns_and_substitutions() {
    let sandbox = small();
    let ranges = "{0..9999}".repeat(5000);
    for (pattern, cause) in [
        (ranges.as_str(), "bytes in a regex"),
        (r"re:((\w{100}){100}){100}", "cost of a regex"),
        (r"re:(?:(?=m).){2000000000}", "cost of a regex"),
        (r"re:(a\g<1>?\g<1>?\g<1>?)", "cost of a regex"),
        (r"re:(?:(?=.).|.|.)*(?=!)", "backtrack"),
    ] {
        refused(&sandbox, &format!("rename src out --drop {pattern}"), &["bad pattern", cause]);
    }
    let patterns = Vec::from_iter((0..5000).map(|number| format!("re:[a]{{100}}{number}")));
    sandbox.write_json("recipe.json", json!({"stage": [{"kind": "rename", "drop": patterns}]}));
    refused(&sandbox, "run src out --recipe recipe.json", &["cost of a list of patterns"]);
    refused(&sandbox, &format!("rename src out{}", " --sub . $0$0".repeat(60)), &["bytes in a name"]);
}

#[test]
fn a_configs_regex_that_gives_up_is_not_tried_on_every_name() {
    let names = (0..2000).map(|layer| format!("model.layers.{layer}.mlp.up_proj.weight"));
    let sandbox = Sandbox::with(&model_of(names, &[1, 1]));
    let block = json!({"quant_method": "compressed-tensors", "ignore": [r"re:(?:(?=.).|.|.)*(?=!)"]});
    sandbox.write_json("src/config.json", json!({"quantization_config": block}));
    capped(&sandbox, 128, "verify src", 0);
}

#[test]
fn key_maps_params_stages_and_jobs() {
    let sandbox = small();
    let map = |more: Value, rules: Vec<Value>| {
        let mut map = json!({"dialect": {"a": {}, "b": {}}, "group": [{"rules": rules}]});
        map.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        map
    };
    let rule = |name: &str| json!({"a": name, "b": name});
    let dialects: Value = (0..100).map(|number| (format!("d{number}"), json!({}))).collect();
    let roped = json!({"a": "model.layers.0.mlp.up_proj.weight", "b": {"name": "w", "rope": "p"}});
    for (map, cause) in [
        (map(json!({"dialect": dialects}), vec![]), "64 dialects"),
        (map(json!({}), vec![rule("x"); 10_001]), "10000 rules"),
        (map(json!({"placeholders": {"c": vec!["x"; 300]}}), vec![rule("{c}")]), "256 choices"),
        (map(json!({"placeholders": {"c": ["m", "m"]}}), vec![rule(&"{c}".repeat(60))]), "3 wildcards"),
        (map(json!({}), vec![rule(&"{n}".repeat(100_000))]), "bytes in a name"),
        (map(json!({"params": {"p": ["hidden/".repeat(200_000)]}}), vec![roped]), "pass --param p=N"),
    ] {
        sandbox.write_json("map.json", map);
        refused(&sandbox, "rename src out --map map.json --to b", &[cause]);
    }
    refused(&sandbox, "rename src out --map llama --param head_dim=99999999999", &["head_dim", "as a param"]);

    sandbox.write("recipe.toml", "[[stage]]\nkind = 'rename'\n".repeat(17));
    refused(&sandbox, "run src out --recipe recipe.toml", &["recipe.toml", "16 stages"]);
    let job = |sources: Value| json!({"job": [{"src": sources, "dst": "out", "recipe": "glm52"}]});
    sandbox.write_json("jobs.json", job(json!(vec!["src"; 5000])));
    refused(&sandbox, "batch jobs.json", &["4096 jobs"]);
    sandbox.write_json("jobs.json", job(json!("*/../".repeat(40) + "absent")));
    refused(&sandbox, "batch jobs.json", &["cannot follow a wildcard"]);
}

#[test]
fn stacks_and_rows() {
    let sandbox = small();
    let stack = |layer: usize, shape: &[usize]| {
        (format!("model.layers.{layer}.mlp.experts.gate_up_proj"), BF16, shape.to_vec())
    };
    let per_expert = "rename big.safetensors out --map experts --to per-expert";
    sandbox.save_sparse("big.safetensors", &[stack(0, &[1 << 30, 2, 1])]);
    refused(&sandbox, per_expert, &["2000000 tensors"]);
    refused(&sandbox, "quantize big.safetensors out --format fp8-block", &["65536 experts"]);
    sandbox.save_sparse("big.safetensors", &Vec::from_iter((0..500).map(|at| stack(at, &[1 << 16, 0, 0]))));
    refused(&sandbox, per_expert, &["2000000 tensors"]);

    let part = |name: &str, dtype, shape: &[usize]| (format!("m.weight{name}"), dtype, shape.to_vec());
    let scales = ["._scale", "._shift"].map(|name| part(name, BF16, &[2, 1]));
    sandbox
        .save_sparse("big.safetensors", &[&scales[..], &[part("._data._data", U8, &[1, 1 << 32])]].concat());
    refused(&sandbox, "dequantize big.safetensors out", &["values in a row"]);
    let blocks = [part("_scale_inv", BF16, &[1, 1 << 27]), part("", F8_E4M3, &[1, 1 << 34])];
    sandbox.save_sparse("big.safetensors", &blocks);
    refused(&sandbox, "dequantize big.safetensors out", &["values in a row"]);
}

#[test]
fn pickles_and_zip_directories() {
    let sandbox = Sandbox::new();
    let tensor = view(0, &[1], &[1]);
    let long = [text(&"x".repeat(60_000)), b"q\x01".into()].concat();
    for (pickle, cause) in [
        (dict(&[("t", view(0, &[1 << 20, 1 << 20], &[0, 0]))]), "for each byte stored"),
        (dict(&[("t", view(0, &[1; 40], &[1; 40]))]), "32 dimensions"),
        (dict(&[(&"n".repeat(2000), tensor.clone())]), "bytes in a name"),
        (dict(&[("__metadata__", tensor.clone())]), "reserves"),
        // Pairs of pairs of one tensor.
        ([tensor, b"2\x86".repeat(30)].concat(), "nested without end"),
        ([long, b"h\x01h\x01\x93".repeat(100_000)].concat(), "bytes in a name"),
    ] {
        sandbox.write("bad.pth", archive(&pickle));
        refused(&sandbox, "inspect bad.pth", &["bad.pth", cause]);
    }
    // Dictionaries that are each made from one long list of pairs.
    let pairs =
        [b"ccollections\nOrderedDict\nq\x01(NN\x86".into(), b"2".repeat(100_000), b"l\x85q\x02".into()];
    sandbox.write("bad.pth", archive(&[pairs.concat(), b"h\x01h\x02R".repeat(100_000)].concat()));
    assert_says(&capped(&sandbox, 768, "inspect bad.pth", 2)["errors"], &["objects in a pickle"]);

    let size = 1u64 << 40;
    sandbox.write("bad.pth", b"PK\x03\x04");
    sandbox.resize("bad.pth", size as usize);
    refused(&sandbox, "inspect bad.pth", &["zip directory is missing"]);
    // A directory that claims four billion entries.
    let count = (1u64 << 32).to_le_bytes();
    let half = (size / 2).to_le_bytes();
    let ending: [&[u8]; 9] = [
        b"PK\x06\x06\x2c\0\0\0\0\0\0\0\x2d\0\x2d\0\0\0\0\0\0\0\0\0",
        &count,
        &count,
        &half,
        &half,
        b"PK\x06\x07\0\0\0\0",
        &size.to_le_bytes(),
        b"\x01\0\0\0",
        b"PK\x05\x06\0\0\0\0\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\0\0",
    ];
    let mut file = std::fs::File::options().append(true).open(sandbox.path("bad.pth")).unwrap();
    std::io::Write::write_all(&mut file, &ending.concat()).unwrap();
    refused(&sandbox, "inspect bad.pth", &["bad.pth", "2000000 tensors"]);
}

#[test]
fn an_overlay_cannot_multiply_its_base_and_a_large_side_file_is_streamed() {
    let sandbox = Sandbox::with(&model_of(["w"], &[1 << 19]));
    sandbox.resize("src/tokenizer.json", 300 << 20);
    capped(&sandbox, 128, "rename src overlay --overlay", 0);
    let mut description = sandbox.json("overlay/ckptforge-overlay.json");
    description["rearranged"]["big"] = json!(["U8", [1000 << 20], vec![json!(["w", 0, 1 << 20]); 1000]]);
    sandbox.write_json("overlay/ckptforge-overlay.json", description);
    refused(&sandbox, "apply src overlay out", &["damaged overlay", "for each byte stored"]);
}
