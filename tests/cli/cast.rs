use safetensors::Dtype::*;
use serde_json::json;

use crate::support::*;

#[test]
fn only_floats_change_and_the_config_follows() {
    let mut model: Model = [BF16, F16, F32, I64]
        .map(|dtype| (dtype.to_string(), Tensor::random("x", dtype, &[70_001, 3])))
        .into();
    model.insert("F64".into(), Tensor { dtype: F64, shape: vec![], data: 0.3f64.to_le_bytes().into() });
    let sandbox = Sandbox::with(&model);
    sandbox.write_json(
        "src/config.json",
        json!({"torch_dtype": "float32", "text_config": {"dtype": "float32"}}),
    );
    for (option, dtype, name) in
        [("bf16", BF16, "bfloat16"), ("f16", F16, "float16"), ("f32", F32, "float32")]
    {
        sandbox.ok(&format!("cast src {option} --dtype {option} --verify"));
        let output = sandbox.load(option);
        for source in ["BF16", "F16", "F32"] {
            assert_eq!(output[source], Tensor::new(dtype, &[70_001, 3], &model[source].values()));
        }
        assert_eq!((&output["I64"], &output["F64"]), (&model["I64"], &Tensor::new(dtype, &[], &[0.3])));
        assert_eq!(
            sandbox.json(&format!("{option}/config.json")),
            json!({"torch_dtype": name, "text_config": {"dtype": name}})
        );
    }
}

#[test]
fn overflow_is_refused_by_name_and_scales_are_left_alone() {
    let mut model = llama();
    let name = "model.norm.weight";
    model.insert(name.into(), model[name].with_value(5, -65536.0));
    let sandbox = Sandbox::with(&model);
    sandbox.refuses("cast src out --dtype f16", &[name, "too large for F16"]);
    sandbox.ok("quantize src fp8 --format fp8-block");
    sandbox.ok("cast fp8 out --dtype f16 --exclude model.norm");
    let before = sandbox.load("fp8");
    let after = sandbox.load("out");
    assert_eq!(after.keys().filter(|name| after[*name] != before[*name]).count(), 4);
}
