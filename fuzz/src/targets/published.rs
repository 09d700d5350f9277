//! The layouts that only other tools write, each with its config block.

use ckptforge_pipeline::inspect;

use crate::bundle::{self, file};
use crate::runs::{self, Outcome};

const STEM: &str = "model.layers.0.mlp.down_proj";

/// The tensors of one weight, by what follows [`STEM`] in their names, and the block that declares it.
const SOURCES: [(&str, &str); 11] = [
    (
        ".qweight I32 8,8\n.qzeros I32 2,1\n.scales BF16 2,8",
        r#"{"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"}"#,
    ),
    (
        ".qweight I32 64,1\n.qzeros I32 2,1\n.scales BF16 2,8",
        r#"{"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}"#,
    ),
    (
        ".weight U32 4,8\n.scales BF16 4,2\n.biases BF16 4,2",
        r#"{"bits": 4, "group_size": 32, "mode": "affine"}"#,
    ),
    (
        ".weight I32 8,4\n.weight_scale BF16 8\n.weight_zero_point I32 1",
        r#"{"quant_method": "quark", "export": {"pack_method": "reorder"},
        "global_quant_config": {"weight": {"dtype": "int4", "qscheme": "per_channel", "ch_axis": 0}}}"#,
    ),
    (".weight I8 4,8\n.SCB F32 4", r#"{"quant_method": "bitsandbytes", "load_in_8bit": true}"#),
    (
        ".weight U8 32,1\n.weight.absmax F32 1\n.weight.quant_map F32 16\n.weight.quant_state.bitsandbytes__nf4 U8 1 state",
        r#"{"quant_method": "bitsandbytes", "load_in_4bit": true}"#,
    ),
    ("._weight_qdata F8_E4M3 1,4\n._weight_scale F32 1,1", r#"{"quant_method": "torchao"}"#),
    (".weight F8_E4M3 1,4\n.qscale_weight F32\n.qscale_act F32", "null"),
    (
        ".weight_packed I32 4,8\n.weight_scale BF16 4,2\n.weight_shape I64 2 shape",
        r#"{"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed",
        "config_groups": {"a": {"targets": ["Linear"],
        "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}}}}"#,
    ),
    (
        ".weight U8 1,16\n.weight_scale F8_E4M3 1,2\n.weight_scale_2 F32\n.pre_quant_scale BF16 32",
        r#"{"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}"#,
    ),
    (".weight F8_E4M3 1,4\n.weight_scale_inv F32", r#"{"quant_method": "fp8", "weight_block_size": null}"#),
];

const STATE: &str = r#"{"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [2, 32]}"#;

pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |(tensors, block): (&str, &str)| {
        let listing: String = tensors.lines().flat_map(|line| [STEM, line, "\n"]).collect();
        let files = [
            file("src/model.tensors", listing),
            file("src/config.json", format!(r#"{{"model_type": "llama", "quantization_config": {block}}}"#)),
            file("state", STATE),
            file("shape", [4i64, 64].map(i64::to_le_bytes).concat()),
        ];
        files.concat()
    };
    SOURCES.map(seed).into()
}

pub fn run(input: &[u8]) -> Outcome {
    bundle::unpack(input);
    runs::blaming_input(inspect("src"))?;
    // Made-up codes may be NaN, which verify is right to report, and few of them can move to another layout.
    let _ = runs::verify("src", None, None);
    let _ = runs::convert("src", &runs::recipe("kind = 'quantize'\nformat = 'int4'")?);
    runs::convert("src", &runs::recipe("kind = 'rename'\nsub = ['mlp', 'ffn']")?)?;
    runs::convert("src", &runs::recipe("kind = 'dequantize'\ndtype = 'f32'")?)
}
