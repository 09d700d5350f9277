//! Long lists of patterns and rules against many names, and signals during a long plan.

use std::process::Stdio;
use std::time::Duration;

use safetensors::Dtype::{BF16, F8_E4M3, F32};
use serde_json::{Map, Value, json};

use crate::faults::under;
use crate::support::*;

const COUNT: usize = 4000;

/// An unoptimised build takes a few seconds for any case here, and minutes if it tries every entry on every name.
const CPU_SECONDS: u32 = 30;

fn module(index: usize) -> String {
    format!("model.layers.{}.blocks.{}.up_proj", index / 50, index % 50)
}

fn escaped(index: usize) -> String {
    module(index).replace('.', r"\.")
}

/// Has `src`, with [`COUNT`] weights.
fn many_weights() -> Sandbox {
    let sandbox = Sandbox::new();
    let tensors: Vec<_> = (0..COUNT).map(|index| (module(index) + ".weight", BF16, vec![32, 32])).collect();
    sandbox.save_sparse("src/model.safetensors", &tensors);
    sandbox.write("src/config.json", "{}");
    sandbox
}

#[track_caller]
fn capped(sandbox: &Sandbox, line: &str, status: i32) -> Value {
    let script = format!(r#"ulimit -t {CPU_SECONDS} && exec "$@" --threads 2"#);
    report_of(under(sandbox, &["sh", "-c", &script, "sh"], line), status)
}

/// Plans a recipe of one `stage`.
#[track_caller]
fn plan(sandbox: &Sandbox, stage: Value, status: i32) -> Value {
    sandbox.write_json("recipe.json", json!({"stage": [stage]}));
    capped(sandbox, "run --recipe recipe.json src out --dry-run", status)
}

/// How many of the planned tensors have `text` in their names.
fn planned(report: &Value, text: &str) -> usize {
    let tensors = report["tensors"].as_array().unwrap().iter();
    tensors.filter(|tensor| tensor["name"].as_str().unwrap().contains(text)).count()
}

#[test]
fn a_pattern_dict_with_an_entry_for_each_group() {
    let sandbox = many_weights();
    let spell = |index: usize| if index.is_multiple_of(2) { escaped(index) } else { module(index) };
    let dict: Map<_, _> = (0..COUNT).map(|index| (spell(index), json!([]))).collect();
    let report = plan(&sandbox, json!({"kind": "compress", "patterns": dict}), 0);
    assert_eq!(planned(&report, ".sign_mantissa"), COUNT);
}

#[test]
fn include_and_exclude() {
    let include: Vec<_> = (1..COUNT).map(module).collect();
    let exclude: Vec<_> = (0..COUNT).step_by(4).map(|index| format!("re:{}", escaped(index))).collect();
    let report =
        plan(&many_weights(), json!({"kind": "quantize", "include": include, "exclude": exclude}), 0);
    assert_eq!(planned(&report, "._scale"), COUNT / 4 * 3);
}

#[test]
fn keep_and_drop() {
    let keep: Vec<_> = (1..COUNT).map(|index| module(index).replace("blocks", "*")).collect();
    let drop: Vec<_> = (1..COUNT).step_by(4).map(module).collect();
    let report = plan(&many_weights(), json!({"kind": "rename", "keep": keep, "drop": drop}), 0);
    assert_eq!(planned(&report, ".weight"), COUNT / 4 * 3 - 1);
}

#[test]
fn a_quanto_map_and_a_tier() {
    let sandbox = many_weights();
    let entry = json!({"weights": "qint8", "activations": "none"});
    let map: Map<_, _> = (1..COUNT).map(|index| (module(index), entry.clone())).collect();
    assert_eq!(planned(&plan(&sandbox, json!({"kind": "quantize", "map": map}), 0), "._scale"), COUNT - 1);
    let tier = json!({"module_prefixes": Vec::from_iter((1..COUNT).map(module))});
    let report = plan(&sandbox, json!({"kind": "quantize", "format": "mxfp8", "tier": tier}), 0);
    assert_eq!(planned(&report, "weight_scale"), COUNT - 1);
}

#[test]
fn a_key_map_with_a_rule_for_each_name() {
    // The rules start with a wildcard and end alike, so that neither end of a name tells them apart.
    let own = |index: usize| module(index).replace("model", "{root}") + ".{kind}";
    let rules: Vec<_> = (0..COUNT / 4 * 3)
        .map(|index| json!({"old": own(index), "new": format!("{{root}}.new_{index}.{{kind}}")}))
        .collect();
    let map = json!({
        "dialect": {"old": {}, "new": {}},
        "placeholders": {"root": "**", "kind": ["weight", "bias"]},
        "carry": Vec::from_iter((COUNT / 4 * 3..COUNT).map(own)),
        "group": [{"rules": rules}],
    });
    let report = plan(&many_weights(), json!({"kind": "rename", "map": map, "to": "new"}), 0);
    assert_eq!([planned(&report, "model.new_"), planned(&report, "up_proj")], [COUNT / 4 * 3, COUNT / 4]);
}

#[test]
fn substitutions_each_see_what_the_one_before_has_left() {
    let sandbox = many_weights();
    let first = (0..COUNT).map(|index| [format!(r"^{}\.", escaped(index)), format!("half_{index}.")]);
    let second = (0..COUNT / 2).map(|index| [format!(r"^half_{index}\."), format!("whole_{index}.")]);
    let sub: Vec<_> = first.chain(second.clone()).collect();
    let report = plan(&sandbox, json!({"kind": "rename", "sub": sub}), 0);
    assert_eq!([planned(&report, "half_"), planned(&report, "whole_")], [COUNT / 2; 2]);

    let dead: Vec<_> = second.collect();
    let errors = &plan(&sandbox, json!({"kind": "rename", "sub": dead}), 2)["errors"];
    assert_says(errors, &["nothing matches `^half_0", &format!("and {} more", COUNT / 2 - 6)]);
}

#[test]
fn a_configs_ignore_list_is_audited_and_follows_a_rename() {
    let sandbox = Sandbox::new();
    let mut tensors: Vec<_> =
        (1..COUNT).map(|index| (module(index) + ".weight", BF16, vec![32, 32])).collect();
    tensors.push((module(0) + ".weight", F8_E4M3, vec![32, 32]));
    tensors.push((module(0) + ".weight_scale", F32, vec![32, 1]));
    sandbox.save_sparse("src/model.safetensors", &tensors);
    let weights = json!({"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": true});
    let ignore: Vec<_> =
        (1..COUNT).map(|index| format!("re:.*{}$", &escaped(index)["model".len()..])).collect();
    let block = json!({
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ignore,
    });
    sandbox.write_json("src/config.json", json!({"quantization_config": block}));
    assert!(!capped(&sandbox, "verify src", 0)["not_checked"].to_string().contains("ignore"));

    capped(&sandbox, r"rename src out --sub layers\.7\.blocks layers.7.moved", 0);
    let moved = |index: usize| module(index).replace("blocks", "moved");
    let expected =
        (1..COUNT).map(|index| if index / 50 == 7 { moved(index) } else { ignore[index - 1].clone() });
    assert_eq!(
        sandbox.json("out/config.json")["quantization_config"]["ignore"],
        json!(Vec::from_iter(expected))
    );

    sandbox
        .edit_json("src/config.json", |config| config["quantization_config"]["ignore"][98] = json!("absent"));
    assert_says(&capped(&sandbox, "verify src", 1)["errors"], &[&module(99)]);
}

#[test]
fn a_signal_ends_a_plan_that_would_take_minutes() {
    let sandbox = many_weights();
    // No shortlist helps against these, and each takes many steps back on every name.
    let slow: Vec<_> = (0..100).map(|index| format!(r"re:(.*)(.*)\1\2\d{{{}}}", 50 + index % 7)).collect();
    sandbox.write_json("recipe.json", json!({"stage": [{"kind": "quantize", "exclude": slow}]}));
    for signal in ["TERM", "INT"] {
        let mut command = sandbox.command("run --recipe recipe.json src out --json --progress-json");
        let mut run = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        // The first line of progress shows that the handlers are set.
        std::io::Read::read_exact(run.stderr.as_mut().unwrap(), &mut [0]).unwrap();
        assert!(sandbox.program("kill", &format!("-{signal} {}", run.id())).status().unwrap().success());
        for _ in 0..200 {
            if run.try_wait().unwrap().is_none() {
                std::thread::sleep(Duration::from_millis(50));
            }
        }
        run.kill().unwrap();
        let output = run.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(130), "{signal}");
        assert_eq!(
            serde_json::from_slice::<Value>(&output.stdout).unwrap()["errors"],
            json!(["interrupted"])
        );
        assert_eq!(sandbox.list(""), ["recipe.json", "src"]);
    }
}
