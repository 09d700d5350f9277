use safetensors::Dtype::{self, *};
use serde_json::json;

use crate::support::*;

#[test]
fn a_file_an_index_and_a_folder_give_the_same_tensors() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("rename src shards --max-shard-size 40kB");
    let file = sandbox.ok("inspect src/model.safetensors");
    assert_eq!(file["input"], json!({"tensors": 19, "bytes": 198_016}));
    assert_eq!(file["tensors"][0], json!({"name": "lm_head.weight", "dtype": "BF16", "shape": [100, 64]}));
    for source in ["src", "shards", "shards/model.safetensors.index.json"] {
        assert_eq!(sandbox.ok(&format!("inspect {source}"))["tensors"], file["tensors"]);
    }
    assert_says(
        &sandbox.text("inspect src"),
        &["model.layers.{0,1}.mlp.up_proj.weight", "[160, 64]", "198.0 kB", "quantised  none"],
    );
}

#[test]
fn layouts_are_told_apart_by_dtypes_and_shapes() {
    type Part = (&'static str, Dtype, &'static [usize]);
    let cases: [(&str, &[Part]); 9] = [
        ("quanto", &[("weight._data", I8, &[4, 64]), ("weight._scale", F16, &[4, 1])]),
        ("mxfp8", &[("weight", F8_E4M3, &[4, 64]), ("weight_scale", U8, &[4, 2])]),
        ("fp8-channel", &[("weight", F8_E4M3, &[4, 64]), ("weight_scale", BF16, &[4, 1])]),
        ("fp8-block", &[("weight", F8_E4M3, &[200, 64]), ("weight_scale_inv", F32, &[2, 1])]),
        ("fp4/deepseek", &[("weight", I8, &[4, 32]), ("scale", F8_E8M0, &[4, 2])]),
        ("nf3", &[("weight_packed", U8, &[4, 24]), ("weight_scale", F8_E4M3, &[4, 2])]),
        (
            "nvfp4",
            &[
                ("weight_packed", U8, &[4, 16]),
                ("weight_scale", F8_E4M3, &[4, 2]),
                ("weight_global_scale", F32, &[1]),
            ],
        ),
        ("mxfp4", &[("weight_packed", U8, &[4, 32]), ("weight_scale", U8, &[4, 2])]),
        ("fp8-unscaled", &[("weight", F8_E4M3, &[4, 64])]),
    ];
    for (layout, parts) in cases {
        let mut model: Model = parts
            .iter()
            .map(|(part, dtype, shape)| (format!("m.{part}"), Tensor::random(part, *dtype, shape)))
            .collect();
        model.extend(model_of(["norm.weight", "norm.scale"], &[4, 1]));
        assert_eq!(Sandbox::with(&model).ok("inspect src")["layouts"], json!({layout: 1}));
    }
}

/// Each layer has other experts in 4 bits, so no two layers fold into one line.
fn scattered_experts() -> Model {
    let mut model = Model::new();
    for layer in 0..60 {
        for expert in 0..64 {
            let name = format!("layers.{layer}.experts.{expert}.codes");
            let dtype = if expert == layer { U8 } else { I8 };
            model.insert(name.clone(), Tensor::noise(&name, dtype, &[2, 5]));
        }
    }
    model
}

#[test]
fn a_long_table_joins_its_layers_and_all_lists_them() {
    let sandbox = Sandbox::with(&scattered_experts());
    let short = sandbox.text("inspect src");
    let rows: Vec<&str> = short.lines().take(3).collect();
    assert_eq!(
        rows,
        [
            "layers.*.experts.*.codes  U8  [2, 5]    x60    600 B",
            "layers.*.experts.*.codes  I8  [2, 5]  x3780  37.8 kB",
            "* stands for several numbers; --all lists them",
        ]
    );
    assert_says(&short, &["60 tensors, 600 B (1.6%)"]);
    let whole = sandbox.text("inspect src --all");
    assert_eq!(whole.lines().filter(|line| line.starts_with("layers.")).count(), 120);
    assert_eq!(sandbox.ok("inspect src"), sandbox.ok("inspect src --all"));
}

#[test]
fn a_table_that_is_still_too_long_keeps_the_largest_and_counts_the_rest() {
    let mut model = model_of((0..100).map(|at| format!("small_{at}")), &[1]);
    model.extend(model_of(["very.large"], &[1000]));
    let text = Sandbox::with(&model).text("inspect src");
    assert_eq!(text.lines().count(), 40);
    let hidden = 100 - text.lines().filter(|line| line.starts_with("small_")).count();
    assert_says(&text, &["very.large", &format!("... and {hidden} more tensors, {} B", 2 * hidden)]);
}

#[test]
fn a_summary_gives_shares_and_names_absent_blocks() {
    let sandbox = Sandbox::with(&llama());
    assert_says(&sandbox.text("quantize src out --format fp8-channel"), &[": 14 of 19 weights"]);
    let entry = |layer| {
        (format!("model.layers.{layer}.mlp.up_proj"), json!({"weights": "qint8", "activations": "none"}))
    };
    sandbox.write_json("map.json", (0..24).map(entry).collect());
    let folded = "22 of its 24 entries: blocks 2 to 23 of `model.layers`";
    sandbox.refuses("quantize src other --map map.json", &[folded]);
}

#[test]
fn control_characters_in_names_never_reach_the_terminal() {
    let text = Sandbox::with(&model_of(["a\u{1b}[2Jb"], &[1])).text("inspect src");
    assert!(text.contains(r"a\u{1b}[2Jb") && !text.contains('\u{1b}'));
}
