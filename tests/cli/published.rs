//! Layouts that other tools write, and codes that move between layouts. `tests/interop` has the real libraries' files.

use safetensors::Dtype::{BF16, F8_E4M3, F16, F32, I8, I32, I64, U8};
use serde_json::{Value, json};

use crate::support::*;

const Q: &str = "model.layers.0.self_attn.q_proj";
const STACK: &str = "model.layers.0.mlp.experts.down_proj";

/// `tensors` are named by what follows `stem`.
fn source(stem: &str, tensors: Vec<(&str, Tensor)>, config: Value) -> Sandbox {
    let sandbox =
        Sandbox::with(&tensors.into_iter().map(|(name, tensor)| (format!("{stem}{name}"), tensor)).collect());
    sandbox.write_json("src/config.json", config);
    sandbox
}

fn declaring(block: Value) -> Value {
    match block {
        Value::Null => json!({"model_type": "llama"}),
        block => json!({"model_type": "llama", "quantization_config": block}),
    }
}

fn fp8(shape: &[usize]) -> Tensor {
    Tensor::random("codes", F8_E4M3, shape)
}

/// 1, 2, 3 and so on.
fn counting(shape: &[usize]) -> Tensor {
    Tensor::new(F32, shape, &Vec::from_iter((1..=shape.iter().product::<usize>()).map(|count| count as f32)))
}

fn filled(dtype: safetensors::Dtype, shape: &[usize], value: f32) -> Tensor {
    Tensor::new(dtype, shape, &vec![value; shape.iter().product()])
}

fn words(shape: &[usize], word: u32) -> Tensor {
    Tensor { dtype: I32, shape: shape.into(), data: word.to_le_bytes().repeat(shape.iter().product()) }
}

/// Dequantises a sound source of one weight, which must have `value` at each index. Returns the report.
fn assert_decodes(sandbox: &Sandbox, shape: &[usize], value: impl Fn(usize) -> f32) -> Value {
    sandbox.ok("verify src");
    let report = sandbox.ok("dequantize src out --dtype f32 --verify");
    let [found] = &Vec::from_iter(sandbox.load("out").into_values())[..] else { panic!("scales are left") };
    assert_eq!(found.shape, shape);
    assert_eq!(found.values(), Vec::from_iter((0..shape.iter().product()).map(value)));
    assert!(!sandbox.json("out/config.json").to_string().contains("quantization"));
    report
}

/// FP8 codes of this shape, of which each run of `span` has the next of the scales 1, 2, 3.
fn assert_scaled(sandbox: &Sandbox, shape: &[usize], span: usize) -> Value {
    let codes = fp8(shape).values();
    assert_decodes(sandbox, shape, |at| codes[at] * (at / span + 1) as f32)
}

#[test]
fn one_scale_may_serve_a_matrix_or_each_expert_and_activation_scales_go_with_a_word() {
    let config =
        declaring(json!({"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": null}));
    let tensors = vec![
        (".weight", fp8(&[256, 128])),
        (".weight_scale_inv", counting(&[])),
        (".activation_scale", counting(&[])),
    ];
    let report = assert_scaled(&source(Q, tensors, config.clone()), &[256, 128], usize::MAX);
    assert_says(&report["stages"], &["activation scales removed"]);
    for scales in [&[4][..], &[4, 1, 1]] {
        let tensors = vec![
            ("", fp8(&[4, 8, 16])),
            ("_scale_inv", counting(scales)),
            ("_activation_scale", counting(&[4])),
        ];
        let sandbox = source(STACK, tensors, config.clone());
        assert_scaled(&sandbox, &[4, 8, 16], 128);
    }
}

#[test]
fn mistrals_scales_are_read_and_its_block_leaves_params_json() {
    let sandbox = source(
        Q,
        vec![(".weight", fp8(&[8, 16])), (".qscale_weight", counting(&[])), (".qscale_act", counting(&[]))],
        declaring(Value::Null),
    );
    sandbox.write_json(
        "src/params.json",
        json!({"dim": 16, "quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}}),
    );
    assert_scaled(&sandbox, &[8, 16], usize::MAX);
    assert_eq!(sandbox.json("out/params.json"), json!({"dim": 16}));
}

#[test]
fn fp8_is_read_under_modelopts_torchaos_and_trainers_names() {
    let stack =
        vec![("", fp8(&[4, 8, 16])), ("_weight_scale", counting(&[])), ("_input_scale", counting(&[]))];
    let modelopt = declaring(json!({"quant_method": "modelopt", "quant_algo": "FP8"}));
    assert_scaled(&source(STACK, stack, modelopt), &[4, 8, 16], usize::MAX);
    let subclass = vec![("._weight_qdata", fp8(&[8, 16])), ("._weight_scale", counting(&[8, 1]))];
    assert_scaled(&source(Q, subclass, declaring(json!({"quant_method": "torchao"}))), &[8, 16], 16);
    for (scales, span) in [(&[8, 2, 1][..], 8), (&[8, 1], 16)] {
        let legacy = vec![(".weight", fp8(&[8, 16])), (".scale_weight", counting(scales))];
        assert_scaled(&source(Q, legacy, declaring(Value::Null)), &[8, 16], span);
    }
}

#[test]
fn a_grid_of_blocks_starts_again_in_each_rank_where_the_architecture_has_that() {
    let tensors = vec![(".weight", fp8(&[768, 128])), (".weight_scale_inv", counting(&[8, 1]))];
    let mut config = declaring(
        json!({"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}),
    );
    config["num_key_value_heads"] = 4.into();
    let module = "model.layers.0.self_attn.qkv_proj";
    source(module, tensors.clone(), config.clone()).refuses("dequantize src out", &["do not fit blocks"]);
    config["model_type"] = "mimo_v2".into();
    let codes = fp8(&[768, 128]).values();
    let scale = |row: usize| (row / 192 * 2 + row % 192 / 128 + 1) as f32;
    assert_decodes(&source(module, tensors, config), &[768, 128], |at| codes[at] * scale(at / 128));
}

/// NVFP4 whose even columns are 1 and whose odd ones are -2, before the global scales.
fn nvfp4(stack: &[usize]) -> Vec<(&'static str, Tensor)> {
    vec![
        (".weight", filled(U8, &[stack, &[16, 16]].concat(), 194.0)),
        (".weight_scale", filled(F8_E4M3, &[stack, &[16, 2]].concat(), 1.0)),
        (".weight_scale_2", counting(stack)),
    ]
}

fn fp4_at(at: usize) -> f32 {
    [1.0, -2.0][at % 2]
}

#[test]
fn nvfp4_takes_a_global_scale_for_each_expert_and_a_factor_for_each_column() {
    let config = |algorithm: &str| declaring(json!({"quant_method": "modelopt", "quant_algo": algorithm}));
    let stack = source("model.layers.0.moe.up_proj", nvfp4(&[3]), config("W4A16_NVFP4"));
    assert_decodes(&stack, &[3, 16, 32], |at| fp4_at(at) * (at / 512 + 1) as f32);
    let smoothed =
        source(Q, [nvfp4(&[]), vec![(".pre_quant_scale", counting(&[32]))]].concat(), config("NVFP4_AWQ"));
    assert_decodes(&smoothed, &[16, 32], |at| fp4_at(at) * (at % 32 + 1) as f32);
    smoothed.refuses("quantize src moved --format nvfp4", &["no weight to quantise"]);
}

#[test]
fn comfyuis_nvfp4_has_the_even_column_high_and_its_scales_in_tiles() {
    let marker = br#"{"format": "nvfp4"}"#.to_vec();
    let mut tensors = nvfp4(&[]);
    // The place of the second scale of row 3.
    tensors[1].1 = filled(F8_E4M3, &[128, 4], 1.0).with_value(3 * 16 + 1, 4.0);
    tensors.push((".comfy_quant", Tensor { dtype: U8, shape: vec![marker.len()], data: marker }));
    let scale = |at: usize| if at / 16 == 7 { 4.0 } else { 1.0 };
    assert_decodes(&source(Q, tensors, declaring(Value::Null)), &[16, 32], |at| fp4_at(at + 1) * scale(at));
}

#[test]
fn gpt_oss_experts_come_back_transposed() {
    let tensors =
        vec![("_blocks", filled(U8, &[2, 3, 1, 16], 194.0)), ("_scales", filled(U8, &[2, 3, 1], 128.0))];
    let sandbox = source(
        STACK,
        tensors,
        json!({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}),
    );
    assert_decodes(&sandbox, &[2, 32, 3], |at| 2.0 * fp4_at(at / 3));
}

#[test]
fn bitsandbytes_int8_is_read_only_in_rows() {
    let with_order = |order| {
        let tensors = vec![
            (".weight", filled(I8, &[4, 8], -127.0)),
            (".SCB", counting(&[4])),
            (".weight_format", filled(U8, &[], order)),
        ];
        source(Q, tensors, declaring(json!({"quant_method": "bitsandbytes", "load_in_8bit": true})))
    };
    assert_decodes(&with_order(0.0), &[4, 8], |at| -((at / 8 + 1) as f32));
    with_order(2.0).refuses("dequantize src out", &["weight_format", Q]);
}

/// INT4 in groups of 32, whose columns count from -8 to -1 again and again.
fn packed(stack: &[usize], width: f32, order: Option<Tensor>) -> Sandbox {
    let sizes: Vec<f32> = stack.iter().map(|size| *size as f32).chain([4.0, width]).collect();
    let mut tensors = vec![
        (".weight_packed", words(&[stack, &[4, 8]].concat(), 0x7654_3210)),
        (".weight_scale", counting(&[stack, &[4, 2]].concat())),
        (".weight_shape", Tensor::new(I64, &[sizes.len()], &sizes)),
    ];
    let actorder = order.as_ref().map(|_| "group");
    tensors.extend(order.map(|order| (".weight_g_idx", order)));
    let weights =
        json!({"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "actorder": actorder});
    let groups = json!({"group_0": {"targets": [Q], "weights": weights}});
    let block = json!({"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed", "config_groups": groups});
    source(Q, tensors, declaring(block))
}

#[test]
fn packed_integers_are_read_stacked_and_with_reordered_groups() {
    let integer = |at: usize| (at % 8) as f32 - 8.0;
    assert_decodes(&packed(&[], 64.0, None), &[4, 64], |at| integer(at) * (at / 32 + 1) as f32);
    assert_decodes(&packed(&[3], 64.0, None), &[3, 4, 64], |at| integer(at) * (at / 32 + 1) as f32);
    let alternating = Tensor::new(I32, &[64], &[0.0, 1.0].repeat(32));
    assert_decodes(&packed(&[], 64.0, Some(alternating)), &[4, 64], |at| {
        integer(at) * (at / 64 * 2 + at % 2 + 1) as f32
    });
    packed(&[], 62.0, None).refuses("dequantize src out", &["weight_shape", Q]);
    packed(&[], 64.0, Some(filled(I32, &[64], 2.0))).refuses("dequantize src out", &["g_idx", Q]);
    packed(&[], 64.0, None)
        .refuses("rename src out --map llama --to native --param head_dim=2", &["packs its rows"]);
}

/// GPTQ of 8 by 64 in groups of 32, whose codes are all 5 and whose scales are all 1.
fn gptq(zeros: u32, groups: [f32; 2], settings: Value) -> Sandbox {
    let order: Vec<f32> = (0..64).map(|column| groups[column / 32]).collect();
    let tensors = vec![
        (".qweight", words(&[8, 8], 0x5555_5555)),
        (".qzeros", words(&[2, 1], zeros)),
        (".scales", filled(F16, &[2, 8], 1.0)),
        (".g_idx", Tensor::new(I32, &[64], &order)),
    ];
    let mut block = json!({"quant_method": "gptq", "bits": 4, "group_size": 32});
    block.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    source(Q, tensors, declaring(block))
}

#[test]
fn the_config_says_how_gptq_stores_a_zero_point() {
    for (settings, zero_points) in [
        (json!({}), [0.0, 3.0, 3.0]),
        (json!({"checkpoint_format": "gptq_v2"}), [15.0, 2.0, 2.0]),
        (json!({"meta": {"quantizer": ["gptqmodel:2.2.0"]}}), [0.0, 4.0, 3.0]),
    ] {
        let zero_point = |row: usize| zero_points[row.min(2)];
        assert_decodes(&gptq(0x2222_222f, [0.0, 1.0], settings), &[8, 64], |at| 5.0 - zero_point(at / 64));
    }
    gptq(0, [0.0, 1.0], json!({"checkpoint_format": "marlin"})).refuses("dequantize src out", &["marlin"]);
}

#[test]
fn codes_do_not_move_where_the_new_layout_would_change_them() {
    let command = "quantize src out --format int4";
    gptq(0x7777_7777, [1.0, 0.0], json!({"desc_act": true})).refuses(command, &["desc_act", Q]);
    gptq(0x7777_7776, [0.0, 1.0], json!({"sym": true})).refuses(command, &["symmetric", Q]);
    let sandbox = gptq(0x7777_7777, [0.0, 1.0], json!({}));
    sandbox.refuses(&format!("{command} --group-size 64"), &["chain dequantize and quantize"]);
    sandbox.ok(&format!("{command} --verify"));
    let weights = json!({"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32});
    let block =
        json!({"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}});
    let too_wide = vec![(".weight", filled(I8, &[4, 64], 9.0)), (".weight_scale", counting(&[4, 2]))];
    source(Q, too_wide, declaring(block)).refuses(command, &["more than the four bits", Q]);
    assert_eq!(sandbox.load("out")[&format!("{Q}.weight_packed")], words(&[8, 8], 0x5555_5555));
}

#[test]
fn weights_that_need_their_block_are_not_left_without_it() {
    let sandbox = gptq(0x7777_7777, [0.0, 1.0], json!({}));
    let mut model = sandbox.load("src");
    model.extend(model_of(["model.layers.0.mlp.up_proj.weight"], &[64, 64]));
    sandbox.save("src/model.safetensors", &model);
    sandbox.refuses("quantize src out --format fp8-channel", &["gptq", Q]);
    assert_says(&sandbox.ok("quantize src out --format int4")["stages"], &["makers left it plain"]);
    sandbox.write(
        "again.toml",
        "[[stage]]\nkind = 'dequantize'\n[[stage]]\nkind = 'quantize'\nformat = 'fp8-channel'",
    );
    sandbox.ok("run src again --recipe again.toml --verify");
}

#[test]
fn moving_there_and_back_gives_the_same_tensors_and_verify_allows_it_no_error() {
    let names = ATTENTION.map(|module| format!("model.layers.0.{module}.weight"));
    for (format, first, others) in [
        ("nvfp4", "modelopt", &["comfy", "compressed-tensors"][..]),
        ("mxfp8", "modelopt", &["comfy"]),
        ("mxfp4", "modelopt", &["compressed-tensors"]),
        ("fp8-block", "deepseek", &["compressed-tensors"]),
        ("fp8-comfy", "current", &["legacy"]),
    ] {
        let sandbox = Sandbox::with(&model_of(&names, &[160, 160]));
        sandbox.ok(&format!("quantize src first --format {format} --layout {first}"));
        for other in others {
            let report =
                sandbox.ok(&format!("quantize first moved --format {format} --layout {other} --force"));
            assert_says(&report["stages"], &["no rounding"]);
            sandbox.ok("verify moved --against first");
            sandbox.ok("diff first moved --max-error 0.000001");
            sandbox.ok(&format!("quantize moved back --format {format} --layout {first} --force"));
            // The reciprocal of a reciprocal may differ in its last bit.
            let exact = |folder: &str| {
                Model::from_iter(sandbox.load(folder).into_iter().filter(|(name, _)| !name.ends_with("_2")))
            };
            assert_eq!(exact("back"), exact("first"), "{format} {other}");
        }
        // The manifest's checksums would catch a change to the output, so the source is changed.
        let mut model = sandbox.load("first");
        model.get_mut(&names[0]).unwrap().data[0] ^= 1;
        sandbox.save("first/model.safetensors", &model);
        sandbox.fails(1, "verify moved --against first", &["q_proj"]);
    }
}

#[test]
fn a_cast_to_fp8_takes_the_matrices_and_comes_back() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("cast src fp8 --dtype e4m3 --verify");
    sandbox.ok("cast fp8 back --dtype bf16 --verify");
    let narrow = sandbox.load("fp8");
    let back = sandbox.load("back");
    for (name, tensor) in llama() {
        let wanted = if tensor.shape.len() > 1 {
            Tensor::new(F8_E4M3, &tensor.shape, &tensor.values())
        } else {
            tensor
        };
        assert_eq!(narrow[&name], wanted);
        assert_eq!(back[&name], Tensor::new(BF16, &wanted.shape, &wanted.values()));
    }
    Sandbox::with(&[(Q.to_owned(), filled(BF16, &[2, 2], 500.0))].into())
        .refuses("cast src out --dtype e4m3", &["too large"]);
}

#[test]
fn a_hybrid_is_built_from_packed_integers() {
    let sandbox = Sandbox::new();
    sandbox.ok("demo demo");
    sandbox.ok("quantize demo/moe int4 --format int4 --group-size 32 --include experts");
    sandbox.ok("hybrid int4 hybrid --keep-experts 2 --verify");
}

#[test]
fn gpt_oss_stacks_have_the_same_bits_by_the_fast_way_and_the_general() {
    // Only rows in whole tiles go the fast way. These are two pieces of those, and three rows more.
    let values = Tensor::random("stack", BF16, &[2, 96, 547]).values();
    let cut = |values: &[f32]| Vec::from_iter(values.chunks(547).flat_map(|row| &row[..544]).copied());
    let round_trip = |rows: usize, values: &[f32], dtype: &str| {
        let sandbox = source(
            STACK,
            vec![("", Tensor::new(BF16, &[2, 96, rows], values))],
            json!({"model_type": "gpt_oss"}),
        );
        sandbox.ok("quantize src out --format mxfp4 --verify");
        sandbox.ok(&format!("dequantize out back --dtype {dtype}"));
        sandbox.load("back")[STACK].values()
    };
    for dtype in ["bf16", "f32"] {
        assert_eq!(round_trip(544, &cut(&values), dtype), cut(&round_trip(547, &values, dtype)));
    }
}
