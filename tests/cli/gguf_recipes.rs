//! A GGUF before and after other stages, on the demo's models.

use serde_json::json;

use crate::hub_mock::Hub;
use crate::support::*;

fn samples() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.ok("demo try");
    for name in ["llama", "adapter"] {
        std::fs::rename(sandbox.path(&format!("try/{name}")), sandbox.path(name)).unwrap();
    }
    sandbox
}

#[test]
fn a_plain_gguf_comes_back_bit_for_bit_and_a_mix_as_its_blocks_say() {
    let sandbox = samples();
    sandbox.ok("cast llama f32.gguf --dtype f32 --verify");
    sandbox.ok("cast f32.gguf back --dtype bf16 --verify");
    assert_eq!(sandbox.load("back"), sandbox.load("llama"));
    assert_eq!(sandbox.json("back/config.json")["num_key_value_heads"], 2);
    assert_eq!(sandbox.json("back/tokenizer.json")["model"]["vocab"]["Ġ"], 32);

    sandbox.ok("quantize llama q.gguf --format q4_k_m --verify");
    sandbox.ok("dequantize q.gguf decoded --dtype f32 --verify");
    let name = "model.layers.1.self_attn.k_proj.weight";
    let error = relative_rms(&sandbox.load("decoded")[name], &sandbox.load("llama")[name]);
    assert!((0.04..0.09).contains(&error), "{error}");
    sandbox.ok("diff q.gguf decoded");
    sandbox.ok("diff q.gguf llama --max-error 0.1");
    sandbox.run("diff q.gguf llama --max-error 0.01", 1);
}

#[test]
fn a_chain_equals_its_steps_and_a_remote_source_a_local_one() {
    let sandbox = samples();
    let stages = json!([{"kind": "merge", "lora": "adapter"}, {"kind": "quantize", "format": "q5_k_m"}]);
    sandbox.write_json("recipe.json", json!({"stage": stages}));
    sandbox.ok("run llama chained.gguf --recipe recipe.json --verify");
    sandbox.ok("merge llama tuned --lora adapter");
    sandbox.ok("quantize tuned stepped.gguf --format q5_k_m");
    let have_equal_values = |a: &str, b: &str| {
        let output = sandbox.command(&format!("diff {a} {b} --json")).output().unwrap();
        let diff: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        diff["values"] == json!([]) && diff["same"] == 30
    };
    assert!(have_equal_values("chained.gguf", "stepped.gguf"));
    sandbox.refuses("verify chained.gguf --against llama", &["--lora"]);
    sandbox.ok("quantize tuned fine.gguf --format q8_0");
    sandbox.fails(1, "verify fine.gguf --against llama", &["blk."]);

    sandbox.ok("cast llama plain.gguf --dtype bf16");
    sandbox.ok("run plain.gguf from-gguf.gguf --recipe recipe.json --verify");
    assert!(have_equal_values("chained.gguf", "from-gguf.gguf"));

    let hub = Hub::serving(&sandbox, "tuned");
    hub.run(&sandbox, "quantize hf://org/model remote.gguf --format q5_k_m --verify", 0);
    assert!(have_equal_values("remote.gguf", "stepped.gguf"));
}

#[test]
fn quantised_and_compressed_sources_give_what_their_values_give() {
    let sandbox = samples();
    sandbox.ok("quantize llama direct.gguf --format q6_k");
    for command in ["quantize --format fp8-block", "quantize --format int4", "compress"] {
        sandbox.ok(&format!("{command} llama packed/llama --force"));
        let decode = if command == "compress" { "decompress" } else { "dequantize --dtype f32" };
        sandbox.ok(&format!("{decode} packed/llama plain/llama --force"));
        sandbox.ok("quantize packed/llama a.gguf --format q6_k --verify --force");
        sandbox.ok("quantize plain/llama b.gguf --format q6_k --force");
        sandbox.ok("diff a.gguf b.gguf");
        sandbox.run("diff a.gguf direct.gguf", i32::from(command != "compress"));
    }
}

#[test]
fn fp4_is_repacked_and_judged_against_the_source_itself() {
    let sandbox = samples();
    for format in ["nvfp4", "mxfp4"] {
        let line = format!("quantize llama q.gguf --format {format} --force");
        sandbox.fails(1, &format!("{line} --max-error 0.05"), &["--max-error"]);
        sandbox.ok(&format!("{line} --verify"));
        sandbox.ok(&line.replace("q.gguf", "fp4"));
        sandbox.ok("dequantize fp4 decoded --dtype f32 --force");
        sandbox.ok("diff q.gguf decoded --max-error 0.000001");

        let mut damaged = sandbox.load("fp4");
        damaged.get_mut("model.layers.1.mlp.up_proj.weight_scale").unwrap().data[9] = 0xFF;
        sandbox.save("nan/model.safetensors", &damaged);
        for name in ["config.json", "tokenizer.json"] {
            sandbox.write(&format!("nan/{name}"), sandbox.read(&format!("fp4/{name}")));
        }
        sandbox.refuses("quantize nan nan.gguf", &["layers.1.mlp.up_proj", "NaN"]);
    }
}

#[test]
fn a_changed_tokenizer_fails_verify_and_is_not_resumed() {
    let sandbox = samples();
    let line = "quantize llama q.gguf --max-shard-size 500kB";
    sandbox.ok("quantize llama whole.gguf");
    sandbox.ok(&format!("{line} --part 0/2"));
    sandbox.edit_json("llama/tokenizer.json", |tokenizer| {
        tokenizer["model"]["vocab"]["a"] = json!(98);
        tokenizer["model"]["vocab"]["b"] = json!(97);
    });
    assert_eq!(sandbox.ok(line)["resumed"], 0);
    sandbox.fails(1, "verify whole.gguf --against llama", &["tokenizer.ggml.tokens"]);
    assert_eq!(sandbox.run("diff whole.gguf q.gguf", 1)["config"][0]["key"], "tokenizer.ggml.tokens");
}

#[test]
fn what_a_gguf_cannot_hold_is_refused() {
    let sandbox = samples();
    sandbox.ok("quantize llama q.gguf --loader llama.cpp");
    sandbox.ok("quantize llama overlay --overlay");
    sandbox.write_json(
        "late.json",
        json!({"stage": [{"kind": "quantize", "format": "q4_0"}, {"kind": "rename"}]}),
    );
    for (line, word) in [
        ("quantize llama out --format q4_k_m", "must end in .gguf"),
        ("quantize llama out --loader llama.cpp", "must end in .gguf"),
        ("run llama out.gguf --recipe late.json", "no stage may follow"),
        ("quantize llama out.gguf --format fp8-block", "q4_k_m"),
        ("quantize llama out.gguf --format q4_0 --group-size 64", "--group-size"),
        ("quantize llama out.gguf --loader vllm", "is for llama.cpp"),
        ("quantize llama out.gguf --overlay", "--overlay"),
        ("quantize llama out --pre-tokenizer qwen2", "--pre-tokenizer"),
        ("cast llama out.gguf --dtype e4m3", "FP8"),
        ("compress llama out.gguf", "compress"),
        ("apply llama overlay out.gguf", "apply"),
        ("dequantize q.gguf out --include blk.0", "--include"),
        ("dequantize q.gguf out --overlay", "--overlay"),
        ("merge llama out --lora q.gguf", "GGUF"),
        ("verify q.gguf --map llama --against llama", "--map"),
    ] {
        sandbox.refuses(line, &[word]);
    }
    sandbox.fails(1, "quantize llama out.gguf --format q2_k --max-error 0.05", &["--max-error"]);
    sandbox.fails(1, "quantize llama out.gguf --max-size 1kB", &["max-size"]);
    assert!(sandbox.list("").iter().all(|name| !name.starts_with("out")));
}
