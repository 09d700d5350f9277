//! `score --importance`.

use safetensors::Dtype;
use serde_json::json;

use crate::hybrid::mixture;
use crate::support::*;

/// A GGUF file of this `general.type`, with F32 tensors whose sizes are multiples of 32 bytes.
fn gguf(kind: &str, tensors: &Model) -> Vec<u8> {
    let long = |number: usize| (number as u64).to_le_bytes().to_vec();
    let short = |number: usize| (number as u32).to_le_bytes().to_vec();
    let text = |text: &str| [long(text.len()), text.into()].concat();
    let mut parts = vec![b"GGUF".to_vec(), short(3), long(tensors.len()), long(2)];
    parts.extend([text("imatrix.datasets"), short(9), short(8), long(1), text("text.txt")]);
    parts.extend([text("general.type"), short(8), text(kind)]);
    let mut offset = 0;
    for (name, tensor) in tensors {
        parts.extend([text(name), short(tensor.shape.len())]);
        parts.extend(tensor.shape.iter().rev().map(|side| long(*side)));
        parts.extend([short(0), long(offset)]);
        offset += tensor.data.len();
    }
    let mut bytes = parts.concat();
    bytes.resize(bytes.len().next_multiple_of(32), 0);
    bytes.extend(tensors.values().flat_map(|tensor| &tensor.data));
    bytes
}

/// Statistics of one layer's down projections. No token has reached expert 0, and more have reached each next one.
fn sums(layer: usize, [experts, columns]: [usize; 2]) -> (String, Tensor) {
    let values: Vec<f32> =
        (0..experts * columns).map(|at| (at / columns * (1 + at % columns)) as f32).collect();
    (
        format!("blk.{layer}.ffn_down_exps.weight.in_sum2"),
        Tensor::new(Dtype::F32, &[experts, columns], &values),
    )
}

#[test]
fn experts_rank_by_their_output_energy() {
    let sandbox = mixture();
    let (name, statistics) = sums(1, [4, 32]);
    sandbox.write("i.gguf", gguf("imatrix", &[(name, statistics.clone()), sums(3, [4, 32])].into()));
    let report = sandbox.ok("score src --importance i.gguf -o scores.json");
    assert_says(
        &report["warnings"],
        &["get the heuristic: 2", "rank last (1): model.layers.1.mlp.experts.0"],
    );
    assert_eq!(report["scores"]["2"], sandbox.ok("score src")["scores"]["2"]);

    let down = sandbox.load("src")["model.layers.1.mlp.experts.2.down_proj.weight"].values();
    let squared_norm = |column: usize| {
        down.iter().skip(column).step_by(32).map(|value| f64::from(*value).powi(2)).sum::<f64>()
    };
    let expected: f64 =
        (0..32).map(|column| squared_norm(column) * f64::from(statistics.values()[64 + column])).sum();
    assert!((report["scores"]["1"][2].as_f64().unwrap() / expected - 1.0).abs() < 1e-9);
    sandbox.ok("hybrid src out --keep-experts 2 --scores scores.json");
    assert_eq!(
        sandbox.json("out/config.json")["quantization_config"]["hybrid_bit_map"]["1"],
        json!([3, 3, 4, 4])
    );
}

#[test]
fn another_models_file_is_refused_by_name() {
    let sandbox = mixture();
    let (name, sound) = sums(1, [4, 32]);
    let gate = ("blk.1.ffn_gate_exps.weight.in_sum2".to_owned(), Tensor::noise("", Dtype::F32, &[4, 32]));
    for (file, cause) in [
        (
            gguf("imatrix", &[sums(1, [8, 32])].into()),
            "blk.1.ffn_down_exps.weight.in_sum2` has the shape [8, 32]",
        ),
        (gguf("imatrix", &[sums(1, [4, 32]), gate].into()), "where this model needs [4, 64]"),
        (gguf("imatrix", &[sums(9, [4, 32])].into()), "experts in layer 9"),
        (gguf("imatrix", &[(name, sound.with_value(40, f32::NAN))].into()), "not finite"),
        (gguf("imatrix", &Model::new()), "no statistics of routed experts"),
        (gguf("model", &[sums(1, [4, 32])].into()), "no imatrix"),
        (vec![1, 0, 0, 0, 9], "older imatrix format"),
    ] {
        sandbox.write("i.gguf", file);
        sandbox.refuses("score src --importance i.gguf -o scores.json", &[cause]);
    }
    sandbox.refuses("score src --importance i.gguf -o i.gguf --force", &["input"]);
}

#[test]
fn a_damaged_header_gives_an_error_and_never_a_panic() {
    let sandbox = mixture();
    let sound = gguf("imatrix", &[sums(1, [4, 32])].into());
    for at in (4..sound.len() - 512).step_by(3) {
        sandbox.write("i.gguf", &sound[..at]);
        sandbox.refuses("score src --importance i.gguf", &["truncated"]);
        let mut damaged = sound.clone();
        damaged[at] = 0xff;
        sandbox.write("i.gguf", damaged);
        let status = sandbox.command("score src --importance i.gguf").output().unwrap().status.code();
        assert!([Some(0), Some(2)].contains(&status), "byte {at}: {status:?}");
    }
}
