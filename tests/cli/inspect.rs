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

#[test]
fn control_characters_in_names_never_reach_the_terminal() {
    let text = Sandbox::with(&model_of(["a\u{1b}[2Jb"], &[1])).text("inspect src");
    assert!(text.contains(r"a\u{1b}[2Jb") && !text.contains('\u{1b}'));
}
