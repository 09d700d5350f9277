use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::*;

fn entry(weights: &str, activations: &str) -> Value {
    json!({"weights": weights, "activations": activations})
}

fn e4m3() -> Value {
    entry("qfloat8_e4m3fn", "none")
}

/// quanto's codes and scales, by its formula and the half and float8 crates.
fn quanto_parts(weight: &Tensor) -> (Tensor, Vec<f32>) {
    let round = |values: &[f32]| Tensor::new(weight.dtype, &[], values).values();
    let values = weight.values();
    let mut scaled = Vec::new();
    let mut scales = Vec::new();
    for row in values.chunks(values.len() / weight.shape[0]) {
        let scale = round(&[row.iter().fold(0f32, |a, b| a.max(b.abs())) / 448.0])[0];
        scaled.extend(round(&row.iter().map(|value| value / scale).collect::<Vec<_>>()));
        scales.push(scale);
    }
    (Tensor::new(Dtype::F8_E4M3, &weight.shape, &scaled), scales)
}

#[test]
fn quanto_tensors_follow_the_formula_for_every_dtype_and_shape() {
    let shapes: [(&[usize], &[usize]); 4] =
        [(&[700, 200], &[700, 1]), (&[1, 9], &[]), (&[4, 3, 2, 2], &[4, 1, 1, 1]), (&[2, 270_001], &[2, 1])];
    for dtype in [Dtype::BF16, Dtype::F16, Dtype::F32] {
        for (shape, scale_shape) in shapes {
            let weight = Tensor::random("w", dtype, shape).with_value(3, 0.9);
            let sandbox = Sandbox::with(&[("m.weight".into(), weight.clone())].into());
            sandbox.write_json("map.json", json!({"m": entry("qfloat8", "none")}));
            sandbox.ok("quantize src out --map map.json");
            let ((codes, scales), one) = (quanto_parts(&weight), Tensor::new(dtype, &[], &[1.0]));
            let parts = [
                ("weight._data", codes),
                ("weight._scale", Tensor::new(dtype, scale_shape, &scales)),
                ("input_scale", one.clone()),
                ("output_scale", one),
            ];
            assert_eq!(sandbox.load("out"), parts.map(|(part, tensor)| (format!("m.{part}"), tensor)).into());
            assert_eq!(sandbox.json("out/quanto_qmap.json"), json!({"m": e4m3()}));
        }
    }
}

#[test]
fn a_single_file_gets_its_map_beside_it_and_in_its_header() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("quantize src fp8.safetensors --include layers.0.mlp.up_proj");
    assert_eq!(sandbox.json("fp8_map.json"), json!({"model.layers.0.mlp.up_proj": e4m3()}));
    assert!(sandbox.metadata("fp8.safetensors")["quantization_map_base64"].is_string());
    sandbox.write("other_map.json", "mine");
    sandbox.refuses("quantize src other.safetensors", &["other_map.json", "already exists"]);
}

#[test]
fn the_default_takes_linear_layers_and_patterns_change_that() {
    let mut model = model_of(
        ["embed", "lm_head", "l.0.a", "l.0.gate", "l.1.a", "l.10.a", "l.1.norm"]
            .map(|name| format!("{name}.weight")),
        &[4, 32],
    );
    model.extend(model_of(["l.1.table"], &[4, 32]));
    model.extend(model_of(["l.1.conv.weight"], &[4, 2, 3, 3]));
    let sandbox = Sandbox::with(&model);
    for (options, expected) in [
        ("--force", "l.0.a l.1.a l.10.a"),
        ("--exclude l.1", "l.0.a l.10.a"),
        ("--include l.0", "l.0.a"),
        ("--include lm_head --include conv", "l.0.a l.1.a l.1.conv l.10.a lm_head"),
        ("--include l.1 --include lm_head", "l.1.a lm_head"),
        (r"--include re:l\.1.* --exclude l.10", "l.1.a"),
    ] {
        sandbox
            .ok(&format!("quantize src out {options}{}", if options == "--force" { "" } else { " --force" }));
        assert_eq!(modules_with(&sandbox.load("out"), ".weight._data").join(" "), expected, "{options}");
        assert_eq!(
            sandbox.json("out/quanto_qmap.json").as_object().unwrap().len(),
            expected.split(' ').count()
        );
    }
    sandbox.refuses("quantize src bad --include lm_hed", &["`lm_hed` (nearest: `lm_head`)"]);
    assert_says(
        &sandbox.ok("quantize src warned --exclude nothing")["warnings"],
        &["--exclude: nothing matches"],
    );
    assert_says(&sandbox.ok("quantize src embedded --include embed")["loaders"], &["only ckptforge"]);
}

#[test]
fn a_zero_row_never_becomes_nan() {
    let weight = Tensor::new(Dtype::F16, &[3, 2], &[0.0, -0.0, 1e-7, 0.0, 1.0, -1.0]);
    let sandbox = Sandbox::with(&[("m.weight".into(), weight)].into());
    assert_says(&sandbox.ok("quantize src out")["warnings"], &["scale 0", "m.weight"]);
    assert_eq!(sandbox.load("out")["m.weight._data"].data, [0, 0, 0x7e, 0, 0x7e, 0xfe]);
}

#[test]
fn nan_and_infinity_are_refused_by_name() {
    for (format, bad) in
        [("quanto", f32::NAN), ("quanto", f32::INFINITY), ("mxfp8", f32::NAN), ("mxfp8", f32::NEG_INFINITY)]
    {
        let mut model = llama();
        let name = "model.layers.1.mlp.up_proj.weight";
        model.insert(name.into(), model[name].with_value(5000, bad));
        let sandbox = Sandbox::with(&model);
        sandbox.refuses(&format!("quantize src out --format {format}"), &[name, "NaN or infinity"]);
        sandbox.ok(&format!("quantize src out --format {format} --exclude layers.1.mlp.up_proj"));
    }
}

#[test]
fn a_map_that_cannot_be_honoured_is_refused() {
    let sandbox = Sandbox::with(&llama());
    let map = json!({
        "model.layers.0.mlp.up_proj": entry("qfloat7", "none"),
        "model.layers.1.mlp.up_proj": entry("qfloat8", "qint8"),
        "model.layers.1.mlp.up_prj": e4m3(),
        "model.norm": e4m3(),
    });
    sandbox.write_json("map.json", map);
    sandbox.refuses(
        "quantize src out --map map.json",
        &["qfloat7", "calibration", "nearest: `model.layers.1.mlp.up_proj`", "of a Conv2d: model.norm"],
    );
    sandbox.write_json("tier.json", json!({"module_prefixes": []}));
    sandbox.refuses("quantize src out --map tier.json", &["tier.json", "expected a quanto map"]);
    sandbox.refuses("quantize src out --format mxfp8 --tier tier.json", &["no weight to quantise"]);
}

#[test]
fn a_tied_head_is_made_from_the_embedding() {
    let mut model = llama();
    model.remove("lm_head.weight");
    let sandbox = Sandbox::with(&model);
    sandbox.write_json("src/config.json", json!({"tie_word_embeddings": true}));
    sandbox.write_json("map.json", json!({"lm_head": e4m3()}));
    sandbox.ok("quantize src out --map map.json");
    let output = sandbox.load("out");
    let embedding = &model["model.embed_tokens.weight"];
    assert_eq!(
        (&output["lm_head.weight._data"], &output["model.embed_tokens.weight"]),
        (&quanto_parts(embedding).0, embedding)
    );
    assert_eq!(sandbox.json("out/config.json"), json!({"tie_word_embeddings": false}));
}

#[test]
fn nothing_is_quantised_twice() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("quantize src once --format mxfp8 --include mlp");
    sandbox.refuses("quantize once twice --include mlp", &["already quantised"]);
    assert_says(&sandbox.ok("quantize once mixed")["loaders"], &["only ckptforge"]);
    assert_eq!(modules_with(&sandbox.load("mixed"), ".weight._data").len(), 8);
    assert_eq!(sandbox.json("mixed/config.json"), sandbox.json("src/config.json"));
}

#[test]
fn mxfp8_decodes_to_the_source_and_its_config_ignores_the_rest() {
    let model = llama();
    let sandbox = Sandbox::with(&model);
    sandbox.write_json(
        "tier.json",
        json!({"module_prefixes": ["layers.0.mlp.gate_up_proj", "layers.0.self_attn.qkv_proj", "layers.1"]}),
    );
    sandbox.ok("quantize src out --format mxfp8 --tier tier.json");
    let output = sandbox.load("out");
    assert_eq!(modules_with(&output, ".weight_scale").len(), 12);
    for module in modules_with(&output, ".weight_scale") {
        let codes = output[&format!("{module}.weight")].values();
        let scales = &output[&format!("{module}.weight_scale")];
        let source = &model[&format!("{module}.weight")];
        assert_eq!(
            (scales.dtype, &scales.shape[..]),
            (Dtype::U8, &[source.shape[0], source.shape[1] / 32][..])
        );
        for (at, value) in source.values().iter().enumerate() {
            let scale = 2f32.powi(i32::from(scales.data[at / 32]) - 127);
            assert!(
                (codes[at] * scale - value).abs() <= (value.abs() / 16.0).max(scale / 1024.0),
                "{module} {at}"
            );
        }
    }
    let block = &sandbox.json("out/config.json")["quantization_config"];
    assert_eq!(block["quant_method"], "compressed-tensors");
    assert_eq!(
        block["ignore"],
        json!([
            "lm_head",
            "model.embed_tokens",
            "model.layers.0.mlp.down_proj",
            "model.layers.0.self_attn.o_proj"
        ])
    );
    assert_says(&sandbox.ok("quantize src one.safetensors --format mxfp8")["warnings"], &["config.json"]);
}

#[test]
fn a_shape_that_does_not_fit_is_an_error_only_if_it_was_named() {
    let mut model = model_of(["l.gate_proj.weight"], &[4, 32]);
    model.extend(model_of(["l.ragged.weight"], &[4, 40]));
    let sandbox = Sandbox::with(&model);
    sandbox.refuses("quantize src out --format mxfp8 --include ragged", &["l.ragged", "multiple of 32"]);
    assert_says(
        &sandbox.ok("quantize src out --format mxfp8")["stages"][0]["left_alone"],
        &["l.ragged", "multiple of 32"],
    );
    sandbox.write_json("tier.json", json!({"module_prefixes": ["l.gate_up_proj", "gate"]}));
    sandbox.refuses("quantize src half --format mxfp8 --tier tier.json", &["`l.up_proj`", "`gate`"]);
}
