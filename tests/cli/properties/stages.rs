//! Random chains of stages, most of which suit the models of [`super::models`].

use std::ops::RangeInclusive;

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use crate::formats::FORMATS;

pub const KINDS: [&str; 6] = ["rename", "quantize", "dequantize", "cast", "hybrid", "compress"];
const DTYPES: [&str; 3] = ["bf16", "f16", "f32"];

pub fn chain(length: RangeInclusive<usize>) -> impl Strategy<Value = Vec<Value>> {
    let stage = prop_oneof![4 => rename(), 6 => quantize(), 3 => dequantize(), 2 => cast(), 2 => hybrid()];
    let last = proptest::option::weighted(0.5, compress());
    (proptest::collection::vec(stage, length), last).prop_map(|(mut stages, last)| {
        // With nothing to decode, it would only be refused.
        if stages[0]["kind"] == "dequantize" {
            stages.insert(0, json!({"kind": "quantize", "format": "fp8-block"}));
        }
        stages.into_iter().chain(last).collect()
    })
}

/// For each format, the stage that writes it and the one that reads it.
pub fn there_and_back() -> impl Iterator<Item = [Value; 2]> {
    let dtypes = DTYPES.into_iter().cycle();
    let quantised = FORMATS.into_iter().zip(dtypes).map(|((flags, ..), dtype)| {
        [quantize_by(flags, json!({})), json!({"kind": "dequantize", "dtype": dtype})]
    });
    let compressed = ["loader", "storage"]
        .map(|purpose| [json!({"kind": "compress", "for": purpose}), json!({"kind": "decompress"})]);
    quantised.chain(compressed)
}

fn rename() -> impl Strategy<Value = Value> {
    select(vec![
        json!({"kind": "rename"}),
        json!({"kind": "rename", "add-prefix": "language_model"}),
        json!({"kind": "rename", "sub": ["layers\\.0", "layers.7"]}),
        json!({"kind": "rename", "sub": ["self_attn", "attention"]}),
        json!({"kind": "rename", "drop": "v_proj"}),
        json!({"kind": "rename", "map": "experts", "to": "stacked"}),
        json!({"kind": "rename", "map": "experts", "to": "per-expert"}),
        json!({"kind": "rename", "map": "experts", "to": "stacked-transposed"}),
        json!({"kind": "rename", "map": "experts", "to": "mixtral"}),
    ])
}

fn quantize() -> impl Strategy<Value = Value> {
    (select(&FORMATS[..]), selection()).prop_map(|((flags, ..), selection)| quantize_by(flags, selection))
}

fn quantize_by(flags: &str, mut stage: Value) -> Value {
    stage["kind"] = "quantize".into();
    for flag in flags.split("--").skip(1) {
        let (key, value) = flag.trim().split_once(' ').unwrap_or((flag.trim(), "true"));
        stage[key] = value.parse().unwrap_or(value.into());
    }
    stage
}

fn dequantize() -> impl Strategy<Value = Value> {
    (proptest::option::of(dtype()), proptest::option::weighted(0.2, Just("q_proj"))).prop_map(
        |(dtype, exclude)| json!({"kind": "dequantize", "dtype": dtype, "exclude": Vec::from_iter(exclude)}),
    )
}

fn cast() -> impl Strategy<Value = Value> {
    (dtype(), selection()).prop_map(|(dtype, mut stage)| {
        (stage["kind"], stage["dtype"]) = ("cast".into(), dtype.into());
        stage
    })
}

fn hybrid() -> impl Strategy<Value = Value> {
    let choices = [["mxfp8", "bf16"], ["nvfp4", "mxfp4"], ["weighted", "absmax"]];
    choices.map(|values| select(values.to_vec())).prop_map(|[dense, kept, rule]| {
        json!({"kind": "hybrid", "keep-experts": 1, "dense": dense, "kept-format": kept, "scale-rule": rule})
    })
}

fn compress() -> impl Strategy<Value = Value> {
    select(&["loader", "storage"][..]).prop_map(|purpose| json!({"kind": "compress", "for": purpose}))
}

fn dtype() -> impl Strategy<Value = &'static str> {
    select(&DTYPES[..])
}

fn selection() -> impl Strategy<Value = Value> {
    select(vec![
        json!({}),
        json!({"exclude": "layers.0"}),
        json!({"exclude": "experts"}),
        json!({"include": "mlp"}),
        json!({"include": "{q,k,v}_proj"}),
        json!({"include": ["o_proj", "lm_head"]}),
    ])
}
