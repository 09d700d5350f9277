//! Structural rules, against the same operations done by index.

use safetensors::Dtype;
use serde_json::json;

use crate::support::*;

fn with_rule(model: &Model, rule: &str) -> Sandbox {
    let sandbox = Sandbox::with(model);
    sandbox.write("map.toml", format!("[dialect.a]\n[dialect.b]\n[[group]]\nrules = [{{ {rule} }}]"));
    sandbox
}

/// Runs `rule` from `a` to `b`, checks that the way back restores `model`, and returns the output.
fn there_and_back(model: &Model, rule: &str) -> Model {
    let sandbox = with_rule(model, rule);
    sandbox.ok("rename src out --map map.toml --from a");
    sandbox.ok("rename out back --map map.toml --from b");
    assert_eq!(sandbox.load("back"), *model);
    sandbox.load("out")
}

/// The matrix whose value at (row, column) is `source`'s at `place(row, column)`.
fn indexed(
    source: &Tensor,
    [rows, columns]: [usize; 2],
    place: impl Fn(usize, usize) -> (usize, usize),
) -> Tensor {
    let size = source.dtype.bitsize() / 8;
    let value = |at: usize| {
        let (row, column) = place(at / columns, at % columns);
        &source.data[(row * source.shape[1] + column) * size..][..size]
    };
    Tensor {
        dtype: source.dtype,
        shape: vec![rows, columns],
        data: (0..rows * columns).flat_map(value).copied().collect(),
    }
}

fn matrix(dtype: Dtype, shape: [usize; 2]) -> (Model, Tensor) {
    let tensor = Tensor::noise("x", dtype, &shape);
    ([("x.weight".into(), tensor.clone())].into(), tensor)
}

#[test]
fn splits_by_shares_along_either_axis() {
    let (model, x) = matrix(Dtype::BF16, [600, 300]);
    let output = there_and_back(&model, "a = 'x.weight', b = ['p', 'q', 'r'], sizes = [3, 1, 2]");
    assert_eq!(output["q"], indexed(&x, [100, 300], |row, column| (row + 300, column)));
    let output = there_and_back(&model, "a = 'x.weight', b = ['p', 'q'], axis = 1");
    assert_eq!(output["q"], indexed(&x, [600, 150], |row, column| (row, column + 150)));
    with_rule(&model, "a = 'x.weight', b = ['p', 'q'], sizes = [3, 4]")
        .refuses("rename src out --map map.toml", &["600 does not divide as [3, 4]"]);

    let (model, x) = matrix(Dtype::F32, [2, 1_100_000]);
    assert_eq!(
        there_and_back(&model, "a = 'x.weight', b = ['p', 'q'], axis = 1")["q"],
        indexed(&x, [2, 550_000], |row, column| (row, column + 550_000))
    );
}

#[test]
fn parts_that_could_not_be_split_again_are_not_joined() {
    let rule = "a = ['p', 'q'], b = 'x'";
    for (shape, words) in [([3, 4], "not as [1, 1]"), ([5, 3], "differ in shape")] {
        let mut model = model_of(["p"], &[5, 4]);
        model.extend(model_of(["q"], &shape));
        with_rule(&model, rule).refuses("rename src out --map map.toml", &[words]);
    }
    with_rule(&model_of(["p"], &[5, 4]), rule)
        .refuses("rename src out --map map.toml", &["`q`, which is missing"]);
}

#[test]
fn swaps_halves_permutes_for_rope_and_transposes() {
    let (model, x) = matrix(Dtype::BF16, [24, 7]);
    let output = there_and_back(&model, "a = 'x.weight', b = { name = 'y', swap-halves = true }");
    assert_eq!(output["y"], indexed(&x, [24, 7], |row, column| ((row + 12) % 24, column)));
    let output = there_and_back(&model, "a = 'x.weight', b = { name = 'y', rope = 8 }");
    assert_eq!(
        output["y"],
        indexed(&x, [24, 7], |row, column| (row / 8 * 8 + [0, 2, 4, 6, 1, 3, 5, 7][row % 8], column))
    );

    for (dtype, [rows, columns]) in [(Dtype::U8, [5, 3]), (Dtype::BF16, [3, 9001]), (Dtype::I64, [1501, 701])]
    {
        let (model, x) = matrix(dtype, [rows, columns]);
        let output = there_and_back(&model, "a = 'x.weight', b = { name = 'y', transpose = true }");
        assert_eq!(output["y"], indexed(&x, [columns, rows], |row, column| (column, row)));
    }
}

#[test]
fn stacks_in_numeric_order_on_a_new_axis_or_flat() {
    let model = model_of((0..12).map(|expert| format!("e.{expert}")), &[3, 5]);
    let data: Vec<u8> = (0..12).flat_map(|expert| model[&format!("e.{expert}")].data.clone()).collect();
    for (cell, shape) in [("'all'", vec![12, 3, 5]), ("{ name = 'all', flat = true }", vec![36, 5])] {
        let output = there_and_back(&model, &format!("stack = 'n', count = 12, a = 'e.{{n}}', b = {cell}"));
        assert_eq!(output["all"], Tensor { dtype: Dtype::BF16, shape, data: data.clone() });
    }
}

#[test]
fn rearranging_a_quantised_weight_equals_quantising_the_rearranged_one() {
    let model = model_of(["x.weight"], &[48, 128]);
    let split = "a = 'x.weight', b = ['p.weight', 'q.weight'], sizes = [1, 3]";
    let rope = "a = 'x.weight', b = { name = 'y.weight', rope = 8, swap-halves = true }";
    for (format, rule) in [
        ("quanto", split),
        ("quanto", rope),
        ("mxfp8", split),
        ("mxfp8", rope),
        ("mxfp8", &format!("{split}, axis = 1")),
    ] {
        let sandbox = with_rule(&model, rule);
        sandbox.ok("rename src moved --map map.toml");
        sandbox.ok(&format!("quantize moved expected --format {format}"));
        sandbox.write("recipe.toml", format!("stage = [{{ kind = 'quantize', format = '{format}' }}, {{ kind = 'rename', map = 'map.toml' }}]"));
        sandbox.ok("run src chained --recipe recipe.toml");
        assert_eq!(sandbox.load("chained"), sandbox.load("expected"));

        sandbox.ok(&format!("quantize src plain --format {format}"));
        sandbox.ok("rename chained back --map map.toml");
        assert_eq!(sandbox.load("back"), sandbox.load("plain"));
        assert!(
            format != "quanto"
                || sandbox.json("back/quanto_qmap.json") == sandbox.json("plain/quanto_qmap.json")
        );
    }
}

#[test]
fn block_scales_follow_unless_a_block_would_be_cut() {
    let (mut model, _) = matrix(Dtype::F8_E4M3, [384, 200]);
    let scales = Tensor::noise("scales", Dtype::F32, &[3, 2]);
    model.insert("x.weight_scale_inv".into(), scales.clone());
    let moved = |rule: &str| there_and_back(&model, rule)["y.weight_scale_inv"].clone();
    assert_eq!(
        moved("a = 'x.weight', b = ['p.weight', 'y.weight'], sizes = [1, 2]"),
        indexed(&scales, [2, 2], |row, column| (row + 1, column))
    );
    assert_eq!(
        moved("a = 'x.weight', b = { name = 'y.weight', transpose = true }"),
        indexed(&scales, [2, 3], |row, column| (column, row))
    );
    assert_eq!(moved("a = 'x.weight', b = { name = 'y.weight', rope = 64 }"), scales);

    for cell in [
        "['p.weight', 'q.weight']",
        "{ name = 'y.weight', rope = 192 }",
        "{ name = 'y.weight', swap-halves = true }",
    ] {
        with_rule(&model, &format!("a = 'x.weight', b = {cell}"))
            .refuses("rename src out --map map.toml", &["x.weight", "cut through", "128"]);
    }
    let sandbox = with_rule(&model, "a = 'x.weight', b = ['p.weight', 'q.weight', 'r.weight']");
    sandbox.write_json("src/config.json", json!({"quantization_config": {"weight_block_size": [64, 64]}}));
    sandbox.refuses("rename src out --map map.toml", &["do not fit blocks"]);
}

#[test]
fn interleaves_by_row_and_in_rounds() {
    let (model, x) = matrix(Dtype::BF16, [24, 5]);
    let output = there_and_back(&model, "a = { name = 'x.weight', interleave = true }, b = ['p', 'q']");
    assert_eq!(output["q"], indexed(&x, [12, 5], |row, column| (2 * row + 1, column)));
    let by_head = "a = { name = 'x.weight', interleave = 3 }, b = ['q', 'k', 'v'], sizes = [2, 1, 1]";
    assert_eq!(
        there_and_back(&model, by_head)["k"],
        indexed(&x, [6, 5], |row, column| (row / 2 * 8 + 4 + row % 2, column))
    );
    with_rule(&model, "a = { name = 'x.weight', interleave = 5 }, b = ['p', 'q']")
        .refuses("rename src out --map map.toml", &["24 does not divide into 5 rounds"]);
}

#[test]
fn reshapes_only_where_that_can_be_undone() {
    let (model, x) = matrix(Dtype::F32, [4, 30]);
    let output = there_and_back(
        &model,
        "a = 'x.weight', b = { name = 'y', reshape = { from = [0, -1], to = [0, -1, 2, 3] } }",
    );
    assert_eq!(output["y"], Tensor { shape: vec![4, 5, 2, 3], ..x });
    with_rule(&model, "a = 'x.weight', b = { name = 'y', reshape = { from = [8, -1], to = [-1] } }")
        .refuses("rename src out --map map.toml", &["does not fit", "reshape"]);
}

#[test]
fn computes_with_indices() {
    let model = model_of(["x.1.w", "x.2.w", "x.10.w"], &[2]);
    let output = there_and_back(&model, "a = 'x.{n+1}.w', b = 'y.{2*n+1}.w'");
    assert_eq!(Vec::from_iter(output.keys()), ["y.1.w", "y.19.w", "y.3.w"]);
    assert_eq!(output["y.19.w"], model["x.10.w"]);
    with_rule(&model, "a = 'x.{n}.w', b = 'y.{n-2}.w'")
        .refuses("rename src out --map map.toml", &["no entry for x.1.w"]);
}
