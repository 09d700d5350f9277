//! `infer-map`, on pairs that a known map made. `tests/interop` has the built-in families.

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::*;

type Shapes<'a> = &'a [(&'a str, &'a [usize])];

/// A tensor for each name, and for each layer where a name has `#`.
fn layered(shapes: Shapes, layers: usize) -> Model {
    let of_layer = |layer: usize| {
        shapes.iter().flat_map(move |(name, shape)| model_of([name.replace('#', &layer.to_string())], shape))
    };
    (0..layers).flat_map(of_layer).collect()
}

/// Infers a map from `tiny` and what `rules` make of it. It must convert `deep` as those do, and back.
#[track_caller]
fn recovers(rules: &str, tiny: &Model, deep: &Model) -> Value {
    let sandbox = Sandbox::new();
    sandbox.write("known.toml", format!("[dialect.a]\n[dialect.b]\n[[group]]\nrules = [{rules}]"));
    for (name, model) in [("tiny", tiny), ("deep", deep)] {
        sandbox.save(&format!("{name}.safetensors"), model);
        sandbox.ok(&format!("rename {name}.safetensors {name}-b.safetensors --map known.toml --from a"));
    }
    for pair in ["tiny-b.safetensors tiny.safetensors", "tiny.safetensors tiny-b.safetensors"] {
        let report = sandbox.ok(&format!("infer-map {pair} -o map.toml --force"));
        assert_eq!(report["complete"], true, "{report:#}");
        for (source, expected) in [("deep", "deep-b"), ("deep-b", "deep")] {
            sandbox.ok(&format!("rename {source}.safetensors out --map map.toml --force"));
            assert_eq!(
                sandbox.load("out"),
                sandbox.load(&format!("{expected}.safetensors")),
                "{}",
                report["map"]
            );
        }
    }
    sandbox.ok("infer-map tiny.safetensors tiny-b.safetensors")
}

#[test]
fn each_operation_is_found_from_two_layers() {
    let cases: [(&str, &[usize]); 11] = [
        ("b = { name = 'y.{n}.w', transpose = true }", &[300, 300]),
        ("b = ['y.{n}.q', 'y.{n}.k', 'y.{n}.v'], sizes = [5, 1, 2]", &[400, 100]),
        ("b = ['y.{n}.left', 'y.{n}.right'], sizes = [1, 3], axis = 1", &[6, 8]),
        ("b = { name = 'y.{n}.w', swap-halves = true }", &[200, 100]),
        ("b = { name = 'y.{n}.w', rope = 16 }", &[256, 100]),
        ("b = { name = 'y.{n}.w', rope = 6 }", &[24]),
        ("b = { name = 'y.{n}.w', reshape = { from = [0, 0], to = [0, 0, 1, 1] } }", &[5, 7]),
        ("stack = 'e', b = ['y.{n}.{e}.gate', 'y.{n}.{e}.up']", &[11, 8, 6]),
        ("stack = 'e', b = { name = 'y.{n}.{e}.w', transpose = true }", &[3, 6, 6]),
        ("stack = 'e', b = { name = 'y.{n}.w', transpose = true }", &[3, 6, 6]),
        ("b = 'y.{2*n+1}.w'", &[4, 4]),
    ];
    for (cell, shape) in cases {
        let model = |layers| layered(&[("x.#.w", shape)], layers);
        recovers(&format!("{{ a = 'x.{{n}}.w', {cell} }}"), &model(2), &model(12));
    }
    let model = |layers| layered(&[("x.#.w", &[3, 6, 8])], layers);
    let stack = "{ name = 'x.{n}.w', interleave = true, transpose = true }";
    recovers(
        &format!("{{ stack = 'e', a = {stack}, b = ['y.{{n}}.{{e}}.gate', 'y.{{n}}.{{e}}.up'] }}"),
        &model(2),
        &model(3),
    );
}

#[test]
fn numbers_that_are_names_stay_and_a_lone_layer_is_an_index() {
    let model = |layers| layered(&[("h#.mlp.0.weight", &[4, 6]), ("h#.mlp.2.weight", &[4, 6])], layers);
    let rules = "{ a = 'h{n}.mlp.0.weight', b = 'blocks.{n}.fc2.weight' }, { a = 'h{n}.mlp.2.weight', b = 'blocks.{n}.fc1.weight' }";
    assert_eq!(recovers(rules, &model(1), &model(11))["rules"], 2);
}

#[test]
fn the_layers_number_need_not_come_first() {
    let model = |layers| {
        let mut model = layered(&[("layer1.#.conv.w", &[4, 6]), ("layer2.#.conv.w", &[4, 6])], layers);
        model.extend(model_of((1..layers).map(|layer| format!("layer2.{layer}.skip.w")), &[4, 6]));
        model
    };
    let rule = |a, b| format!("{{ a = '{a}.w', b = 'stages.{b}.w' }}");
    let rules = [
        rule("layer1.{n}.conv", "0.layers.{n}.c"),
        rule("layer2.{n}.conv", "1.layers.{n}.c"),
        rule("layer2.{n}.skip", "1.layers.{n}.s"),
    ];
    assert_eq!(recovers(&rules.join(", "), &model(2), &model(5))["rules"], 3);
}

#[test]
fn a_layer_that_is_unlike_the_others_gets_a_rule_of_its_own() {
    let model = |layers| layered(&[("x.#.w", &[4, 6])], layers);
    recovers("{ a = 'x.0.w', b = 'first.w' }, { a = 'x.{n+1}.w', b = 'y.{n}.w' }", &model(3), &model(12));
    recovers(
        "{ a = 'x.0.w', b = 'y.2.w' }, { a = 'x.1.w', b = 'y.1.w' }, { a = 'x.2.w', b = 'y.0.w' }",
        &model(3),
        &model(3),
    );
}

fn filled(name: &str, size: usize, value: f32) -> (String, Tensor) {
    (name.into(), Tensor::new(Dtype::BF16, &[size], &vec![value; size]))
}

#[test]
fn a_bias_of_zeros_is_split_and_permuted_as_its_weight_is() {
    let shapes: Shapes = &[
        ("x.#.qkv.weight", &[12, 5]),
        ("x.#.qkv.bias", &[12]),
        ("x.#.mod.weight", &[12, 5]),
        ("x.#.mod.bias", &[12]),
    ];
    let mut tiny = layered(shapes, 1);
    tiny.extend([filled("x.0.qkv.bias", 12, 0.0), filled("x.0.mod.bias", 12, 0.0)]);
    let rule = |end| {
        let split = format!(
            "{{ a = 'x.{{n}}.qkv.{end}', b = ['y.{{n}}.q.{end}', 'y.{{n}}.kv.{end}'], sizes = [1, 2] }}"
        );
        format!(
            "{split}, {{ a = 'x.{{n}}.mod.{end}', b = {{ name = 'y.{{n}}.lin.{end}', swap-halves = true }} }}"
        )
    };
    let report = recovers(&["weight", "bias"].map(rule).join(", "), &tiny, &layered(shapes, 3));
    assert_says(&report["settled"], &["x.0.qkv.bias", "x.0.mod.bias"]);
    assert_says(&report["map"], &["# Paired by their neighbours' names"]);
}

#[test]
fn equal_tensors_are_settled_by_their_neighbours_or_listed() {
    let mut model = llama();
    model.insert("lm_head.weight".into(), model["model.embed_tokens.weight"].clone());
    model.extend(
        ["model.norm", "model.layers.0.input_layernorm", "model.layers.1.input_layernorm"]
            .map(|module| filled(&format!("{module}.weight"), 64, 1.0)),
    );
    let infer = |model: &Model| {
        let sandbox = Sandbox::with(model);
        sandbox.write_json("src/config.json", json!({"model_type": "llama", "head_dim": 16}));
        sandbox.ok("rename src native --to native");
        sandbox.ok("infer-map src native")
    };
    let report = infer(&model);
    assert_eq!(report["complete"], true);
    assert_says(
        &report["map"].as_str().unwrap(),
        &[r#"a = "lm_head.weight", b = "output.weight""#, "#   lm_head.weight -> output.weight"],
    );

    // With two norms of ones in a layer, nothing says which is which.
    model.extend(
        (0..2).map(|layer| filled(&format!("model.layers.{layer}.post_attention_layernorm.weight"), 64, 1.0)),
    );
    let report = infer(&model);
    assert_eq!(report["complete"], false);
    assert_eq!(
        report["unmatched_in_b"],
        json!(["layers.{0,1}.attention_norm.weight", "layers.{0,1}.ffn_norm.weight"])
    );
    assert_says(&report["warnings"], &["equal to others", "input_layernorm"]);
}

#[test]
fn a_value_that_the_samples_missed_is_reported() {
    let model = model_of(["x.weight"], &[300, 300]);
    let sandbox = Sandbox::with(&model);
    sandbox.save("b.safetensors", &[("y.weight".into(), model["x.weight"].with_value(50_000, 9.0))].into());
    let report = sandbox.ok("infer-map src b.safetensors");
    assert_eq!((&report["complete"], &report["differing"]), (&json!(false), &json!(["y.weight"])));
}

#[test]
fn a_quantised_copy_matches_what_it_decodes_to() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("quantize src fp8 --format fp8-channel");
    sandbox.ok("dequantize fp8 decoded");
    sandbox.ok("rename decoded renamed --sub self_attn attn");
    for pair in ["fp8 renamed", "renamed fp8"] {
        let report = sandbox.ok(&format!("infer-map {pair}"));
        assert_eq!(report["complete"], true, "{}", report["warnings"]);
        assert_says(&report["casts"], &["fp8-channel", "BF16"]);
    }
}

#[test]
fn two_models_give_no_map_and_no_file_is_replaced() {
    let sandbox = Sandbox::with(&llama());
    sandbox.save("other.safetensors", &model_of(["x.weight"], &[64, 64]));
    sandbox.refuses("infer-map src other.safetensors -o map.toml", &["the same weights twice"]);
    sandbox.refuses("infer-map src src -o src/config.json --force", &["input"]);
    sandbox.write("map.toml", "mine");
    sandbox.refuses("infer-map src src -o map.toml", &["already exists"]);
}

#[test]
fn odd_names_stay_text_in_the_map() {
    let names = ["a\"b'\\.weight", "line\nbreak.weight", "é\u{7f}.weight"];
    let sandbox = Sandbox::with(&model_of(names.into_iter().chain(["{x}\n[y]"]), &[4, 4]));
    sandbox.ok("rename src b --add-prefix m");
    sandbox.write("map.toml", sandbox.text("infer-map src b"));
    sandbox.ok("rename src out --map map.toml --unmapped drop");
    assert_eq!(sandbox.load("out").len(), names.len());
}
