//! A tensor that a lossy stage ruins is named in a warning, without `--verify`.

use safetensors::Dtype::F32;

use crate::support::*;

const RUINED: &str = "model.layers.0.mlp.up_proj.weight";
const SOUND: &str = "model.layers.0.mlp.down_proj.weight";

fn warnings(ruined: Tensor, command: &str) -> String {
    let model = Model::from([(RUINED.into(), ruined), (SOUND.into(), Tensor::random(SOUND, F32, &[64, 64]))]);
    let warnings = Sandbox::with(&model).ok(command)["warnings"].to_string();
    assert!(!warnings.contains("down_proj"), "{warnings}");
    warnings
}

fn scaled(factor: f32) -> Tensor {
    let values: Vec<f32> =
        Tensor::random(RUINED, F32, &[64, 64]).values().iter().map(|value| value * factor).collect();
    Tensor::new(F32, &[64, 64], &values)
}

#[test]
fn a_cast_that_flushes_a_tensor_to_zero() {
    assert_says(&warnings(scaled(1e-7), "cast src out --dtype f16"), &["zero", RUINED]);
    assert_eq!(warnings(scaled(1e-7), "cast src out --dtype bf16"), "[]");
}

#[test]
fn values_too_small_for_the_scales() {
    assert_says(&warnings(scaled(3e-3), "quantize src out --format nf3"), &["ruined", RUINED]);
    assert!(!warnings(scaled(1.0), "quantize src out --format nf3").contains("ruined"));
}

#[test]
fn a_finite_value_that_decodes_to_infinity() {
    let tensor = scaled(1.0).with_value(0, 3.4e38);
    assert_says(&warnings(tensor, "quantize src out --format mxfp8"), &["infinity", RUINED]);
}
