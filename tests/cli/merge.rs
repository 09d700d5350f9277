//! `merge`. The sums are checked against a plain one in f64; `tests/interop/test_merge.py` has PEFT's and ComfyUI's.

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::hub_mock::Hub;
use crate::support::*;

const Q: &str = "model.layers.0.self_attn.q_proj";
const UP: &str = "model.layers.1.mlp.up_proj";
const PEFT: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];
const KOHYA: [&str; 2] = [".lora_down.weight", ".lora_up.weight"];

/// A down and an up matrix for a weight of this `shape`. Their values depend only on the sizes.
fn pair(module: &str, [down, up]: [&str; 2], shape: &[usize], rank: usize) -> Model {
    Model::from([
        (format!("{module}{down}"), Tensor::random("down", Dtype::F32, &[rank, shape[1]])),
        (format!("{module}{up}"), Tensor::random("up", Dtype::F16, &[shape[0], rank])),
    ])
}

/// `weight` plus the product of each of [`pair`]'s adapters, given by its rank and its scale.
fn merged(weight: &Tensor, adapters: &[(usize, f64)]) -> Tensor {
    let width = weight.shape[1];
    let mut sums: Vec<f64> = weight.values().into_iter().map(f64::from).collect();
    for (rank, scale) in adapters {
        let factors = pair("", ["a", "b"], &weight.shape, *rank);
        let down = factors["a"].values();
        let up = factors["b"].values();
        for (at, sum) in sums.iter_mut().enumerate() {
            let term = |k| f64::from(up[at / width * rank + k]) * f64::from(down[k * width + at % width]);
            *sum += scale * (0..*rank).map(term).sum::<f64>();
        }
    }
    Tensor::new(weight.dtype, &weight.shape, &Vec::from_iter(sums.into_iter().map(|sum| sum as f32)))
}

/// A second rounding to BF16 would move many values, and so exceed this limit.
#[track_caller]
fn assert_close(found: &Tensor, expected: &Tensor) {
    assert_eq!(found.dtype, expected.dtype);
    let limit = if found.dtype == Dtype::F32 { 1e-6 } else { 2e-4 };
    assert!(relative_rms(found, expected) < limit, "{}", relative_rms(found, expected));
}

fn weight<'a>(model: &'a Model, module: &str) -> &'a Tensor {
    &model[&format!("{module}.weight")]
}

fn save_peft(sandbox: &Sandbox, folder: &str, tensors: &Model, settings: Value) {
    let prefixed = tensors.iter().map(|(name, tensor)| (format!("base_model.model.{name}"), tensor.clone()));
    sandbox.save(&format!("{folder}/adapter_model.safetensors"), &prefixed.collect());
    let mut config = json!({"peft_type": "LORA", "r": 4, "lora_alpha": 8});
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    sandbox.write_json(&format!("{folder}/adapter_config.json"), config);
}

/// The Llama in `src`, and in `adapter` one of rank 4 and scale 2 on [`Q`] and [`UP`].
fn with_adapter() -> Sandbox {
    let sandbox = Sandbox::with(&llama());
    let mut tensors = pair(Q, PEFT, &[64, 64], 4);
    tensors.extend(pair(UP, PEFT, &[160, 64], 4));
    save_peft(&sandbox, "adapter", &tensors, json!({}));
    sandbox
}

#[test]
fn only_the_adapted_weights_change_and_several_adapters_round_once() {
    let sandbox = with_adapter();
    let mut kohya = pair(&format!("lora_unet_{}", Q.replace('.', "_")), KOHYA, &[64, 64], 3);
    kohya.insert(format!("lora_unet_{}.alpha", Q.replace('.', "_")), Tensor::new(Dtype::I64, &[], &[6.0]));
    sandbox.save("kohya.safetensors", &kohya);
    let summary = sandbox.text("merge src out --lora adapter:0.5 --lora kohya.safetensors:-3 --verify");
    assert_says(&summary, &["LoRA merged (adapter at 0.5): 2", "LoRA merged (kohya.safetensors at -3): 1"]);

    let mut source = llama();
    let mut out = sandbox.load("out");
    assert_close(weight(&out, Q), &merged(weight(&source, Q), &[(4, 1.0), (3, -6.0)]));
    assert_close(weight(&out, UP), &merged(weight(&source, UP), &[(4, 1.0)]));
    for model in [&mut source, &mut out] {
        model.retain(|name, _| !name.starts_with(Q) && !name.starts_with(UP));
    }
    assert_eq!(out, source);
}

#[test]
fn each_spelling_of_a_pair_means_the_same() {
    let model = model_of(["model.diffusion_model.mid.attn1.to_out.0.weight"], &[8, 12]);
    let sandbox = Sandbox::with(&model);
    for (module, endings) in [
        ("lora_unet_mid_attn1_to_out_0", KOHYA),
        ("lora_unet__mid_attn1_to_out_0", KOHYA),
        ("lycoris_mid_attn1_to_out_0", KOHYA),
        ("diffusion_model.mid.attn1.to_out.0", [".lora_A", ".lora_B"]),
        ("_orig_mod.mid.attn1.to_out.0", [".lora_A.default.weight", ".lora_B.default.weight"]),
        ("mid._fsdp_wrapped_module._fpw_module.attn1.to_out.0", PEFT),
        ("unet.mid.attn1.to_out.0", [".lora.down.weight", ".lora.up.weight"]),
        ("unet.mid.attn1.processor.to_out", ["_lora.down.weight", "_lora.up.weight"]),
        (
            "transformer.mid.attn1.to_out.0",
            [".lora_linear_layer.down.weight", ".lora_linear_layer.up.weight"],
        ),
    ] {
        sandbox.save("lora.safetensors", &pair(module, endings, &[8, 12], 2));
        sandbox.ok("merge src out --lora lora.safetensors:5 --force --strict");
        let expected = merged(model.values().next().unwrap(), &[(2, 5.0)]);
        assert_close(sandbox.load("out").values().next().unwrap(), &expected);
    }
}

#[test]
fn neither_threads_nor_blocks_change_a_bit() {
    // Both sides are more than one tile, and no multiple of it.
    let shape = [75, 2100];
    let turned = [2100, 75];
    let model = Model::from([
        ("plain.weight".into(), Tensor::random("plain", Dtype::F32, &shape)),
        ("table.weight".into(), Tensor::random("table", Dtype::F32, &shape)),
    ]);
    let sandbox = Sandbox::with(&model);
    sandbox.save("lora.safetensors", &pair("plain", KOHYA, &shape, 5));
    let mut dora = pair("table", [".lora_embedding_A", ".lora_embedding_B"], &turned, 4);
    dora.insert("table.lora_magnitude_vector".into(), Tensor::new(Dtype::F32, &[2100], &[3.0; 2100]));
    save_peft(&sandbox, "dora", &dora, json!({"use_dora": true}));

    let line = "merge src out --lora lora.safetensors:0.3 --lora dora --force";
    sandbox.ok(line);
    let out = sandbox.load("out");
    assert_close(&out["plain.weight"], &merged(&model["plain.weight"], &[(5, 0.3)]));
    let table = out["table.weight"].values();
    for column in 0..2100 {
        let squares: f32 = table[column..].iter().step_by(2100).map(|value| value * value).sum();
        assert!((squares.sqrt() - 3.0).abs() < 1e-4, "{column}: {squares}");
    }
    for (bytes, threads) in [("64", 3), ("30000", 1)] {
        let mut command = sandbox.command(&format!("{line} --threads {threads}"));
        command.env("CKPTFORGE_BLOCK_BYTES", bytes).env("CKPTFORGE_SIMD", "baseline");
        report_of(command, 0);
        assert_eq!(sandbox.load("out"), out);
    }
}

#[test]
fn each_expert_of_a_stack_gets_its_own_product_in_either_orientation() {
    // So many up matrices are read in two banks.
    let [experts, outputs, inputs, rank] = [70, 1000, 2, 16];
    let down = Tensor::random("down", Dtype::F32, &[experts * rank, inputs]);
    let up = Tensor::random("up", Dtype::F32, &[outputs, rank * experts]);
    let (down_values, up_values) = (down.values(), up.values());
    let adapter =
        Model::from([("moe.experts.lora_A.weight".into(), down), ("moe.experts.lora_B.weight".into(), up)]);
    let product = |expert: usize, output: usize, input: usize| {
        let term = |k| {
            up_values[(output * rank + k) * experts + expert]
                * down_values[(expert * rank + k) * inputs + input]
        };
        (0..rank).map(term).sum::<f32>()
    };
    for [rows, columns] in [[outputs, inputs], [inputs, outputs]] {
        let shape = [experts, rows, columns];
        let count = experts * rows * columns;
        let sandbox = Sandbox::with(&Model::from([(
            "moe.experts.w".into(),
            Tensor::new(Dtype::F32, &shape, &vec![0.0; count]),
        )]));
        save_peft(
            &sandbox,
            "adapter",
            &adapter,
            json!({"r": rank, "lora_alpha": rank, "target_parameters": ["experts.w"]}),
        );
        sandbox.ok("merge src out --lora adapter");
        let value = |at: usize| {
            let (expert, row, column) = (at / (rows * columns), at / columns % rows, at % columns);
            if rows == outputs { product(expert, row, column) } else { product(expert, column, row) }
        };
        let expected = Tensor::new(Dtype::F32, &shape, &Vec::from_iter((0..count).map(value)));
        assert_close(&sandbox.load("out")["moe.experts.w"], &expected);
    }
}

#[test]
fn a_quantised_base_is_decoded_only_where_it_changes_and_can_be_quantised_again() {
    let sandbox = with_adapter();
    sandbox.ok("quantize src fp8 --format fp8-channel");
    sandbox.ok("dequantize fp8 decoded");
    let report = sandbox.ok("merge fp8 mixed --lora adapter --verify");
    assert_says(&report["stages"], &["decoded from fp8-channel to BF16"]);
    assert_says(&report["warnings"], &["servers fuse these modules"]);
    let mixed = sandbox.load("mixed");
    assert_close(weight(&mixed, UP), &merged(weight(&sandbox.load("decoded"), UP), &[(4, 2.0)]));
    assert_eq!(modules_with(&mixed, ".weight_scale").len(), 12);

    let merge = json!({"kind": "merge", "lora": "../adapter"});
    let quantize = json!({"kind": "quantize", "format": "fp8-channel"});
    sandbox.write_json("recipes/again.json", json!({"stage": [merge, quantize]}));
    sandbox.ok("run fp8 chained --recipe recipes/again.json --verify --strict");
    sandbox.ok("quantize mixed stepwise --format fp8-channel");
    let chained = sandbox.load("chained");
    assert_eq!(chained, sandbox.load("stepwise"));
    assert_eq!(modules_with(&chained, ".weight_scale").len(), 14);

    let cast = json!({"kind": "cast", "dtype": "f16"});
    sandbox.write_json("recipes/long.json", json!({"stage": [cast, quantize, merge, merge, quantize]}));
    sandbox.ok("run src long --recipe recipes/long.json --verify");
}

#[test]
fn what_was_merged_into_another_tools_output_is_quantised_again_when_the_rest_moves() {
    let sandbox = with_adapter();
    sandbox.ok("quantize src theirs --format nvfp4 --layout modelopt");
    std::fs::remove_file(sandbox.path("theirs/ckptforge.json")).unwrap();
    let stages = json!([{"kind": "merge", "lora": "adapter"}, {"kind": "quantize", "format": "nvfp4"}]);
    sandbox.write_json("again.json", json!({"stage": stages}));
    assert_says(&sandbox.ok("run theirs out --recipe again.json --verify")["stages"], &["with no rounding"]);
    assert_eq!(modules_with(&sandbox.load("out"), ".weight_scale").len(), 14);
}

#[test]
fn verify_takes_the_recorded_adapter_and_no_other() {
    let sandbox = with_adapter();
    sandbox.ok("merge src out --lora adapter:0.5");
    let file = sandbox.read("adapter/adapter_model.safetensors");
    let recorded = &sandbox.json("out/ckptforge.json")["recipe"]["stage"][0]["lora"][0];
    assert_eq!(recorded["crc32"], format!("{:08x}", crc32fast::hash(&file)));
    assert_eq!((&recorded["bytes"], &recorded["strength"]), (&json!(file.len()), &json!(0.5)));

    for lora in ["adapter", "adapter:0.5", "adapter/adapter_model.safetensors"] {
        sandbox.ok(&format!("verify out --against src --lora {lora}"));
    }
    sandbox.refuses("verify out --against src", &["--lora"]);
    sandbox.fails(1, "verify out --against src --lora adapter:1", &["strength 0.5"]);
    save_peft(&sandbox, "other", &pair(Q, PEFT, &[64, 64], 4), json!({}));
    sandbox.fails(1, "verify out --against src --lora other", &["is no adapter that"]);
    let mut changed = llama();
    changed.insert(format!("{UP}.weight"), weight(&changed, UP).with_value(7, 1.0));
    sandbox.save("changed.safetensors", &changed);
    sandbox.fails(1, "verify out --against changed.safetensors --lora adapter", &["up_proj"]);

    sandbox.extract_recipe("out", "recorded.json");
    sandbox.refuses("run src again --recipe recorded.json", &["merge.lora=FILE"]);
    sandbox.ok("run src again --recipe recorded.json --set merge.lora=adapter:0.5");
    assert_eq!(sandbox.contents("again"), sandbox.contents("out"));
    sandbox.edit_json("adapter/adapter_config.json", |config| config["lora_alpha"] = json!(4));
    sandbox.fails(1, "verify out --against src --lora adapter", &["another adapter_config.json"]);
}

#[test]
fn another_tools_merge_is_compared_within_a_given_error() {
    let sandbox = with_adapter();
    let mut theirs = llama();
    for module in [Q, UP] {
        let exact = merged(weight(&theirs, module), &[(4, 2.0)]);
        theirs.insert(format!("{module}.weight"), exact.with_value(0, exact.values()[0] + 0.001));
    }
    sandbox.save("theirs.safetensors", &theirs);
    let line = "verify theirs.safetensors --against src --lora adapter";
    sandbox.fails(1, line, &["--max-error"]);
    assert_eq!(sandbox.ok(&format!("{line} --max-error 0.01"))["lossy"].as_array().unwrap().len(), 2);
    sandbox.fails(1, &format!("{line}:0.5 --max-error 0.01"), &["q_proj"]);
}

#[test]
fn an_unfinished_output_is_kept_only_for_the_same_adapter_and_strength() {
    let line = "merge src out --max-shard-size 30kB --lora adapter";
    for (strength, alpha, is_kept) in [("", 8, true), (":2", 8, false), ("", 4, false)] {
        let sandbox = with_adapter();
        sandbox.ok(&format!("{line} --part 0/2"));
        sandbox.edit_json("adapter/adapter_config.json", |config| config["lora_alpha"] = json!(alpha));
        let report = sandbox.ok(&format!("{line}{strength} --verify"));
        assert_eq!(report["resumed"] != 0, is_kept, "{report}");
    }
}

#[test]
fn a_tensor_that_cannot_be_used_is_refused_by_name() {
    let sandbox = Sandbox::with(&llama());
    let of_q = |ending: &str| format!("{Q}{ending}");
    let square = Tensor::random("", Dtype::BF16, &[4, 4]);
    let down = Tensor::random("", Dtype::F32, &[4, 64]);
    for (name, tensor, words) in [
        ("stray.weight".into(), square.clone(), "not part of any LoRA"),
        (of_q(".hada_w1_a"), square.clone(), "LoHa"),
        (of_q(".lokr_w1"), square.clone(), "LoKr"),
        (format!("{UP}.lora_down.weight"), down.clone(), "lack their module's"),
        (of_q(".lora_A.weight"), down.clone(), "other tensors of the adapter change too"),
        (of_q(".diff"), Tensor::random("", Dtype::F32, &[64, 64]), "other tensors of the adapter change too"),
        (of_q(".diff_b"), Tensor::random("", Dtype::F32, &[64]), "has no weight for"),
        (of_q(".alpha"), square.clone(), "one finite number"),
        (of_q(".alpha"), Tensor::new(Dtype::F32, &[], &[f32::NAN]), "one finite number"),
        (
            of_q(".lora_down.weight"),
            Tensor::random("", Dtype::F32, &[4, 65]),
            "does not fit [64, 4] and [4, 65]",
        ),
        (of_q(".lora_down.weight"), Tensor::random("", Dtype::F32, &[]), "does not fit"),
        (of_q(".lora_down.weight"), Tensor::random("", Dtype::F8_E4M3, &[4, 64]), "F8_E4M3"),
        (of_q(".lora_down.weight"), down.with_value(9, f32::INFINITY), "NaN or infinity"),
        (of_q(".lora_mid.weight"), Tensor::random("", Dtype::F32, &[4, 4, 0, 3]), "does not fit"),
        (of_q(".dora_scale"), Tensor::random("", Dtype::F32, &[64]), "does not fit"),
    ] {
        let mut adapter = pair(Q, KOHYA, &[64, 64], 4);
        adapter.insert(name.clone(), tensor);
        sandbox.save("lora.safetensors", &adapter);
        let module = name.rsplit_once('.').unwrap().0.trim_end_matches(".lora_A");
        sandbox.refuses("merge src out --lora lora.safetensors", &[words, module]);
    }
    sandbox.save("lora.safetensors", &pair(Q, KOHYA, &[64, 64], 0));
    sandbox.refuses("merge src out --lora lora.safetensors", &["does not fit"]);
    sandbox.refuses("merge src out --lora src", &["holds no tensor of a LoRA"]);
    sandbox.refuses("merge src out --lora absent:0.5", &["absent"]);
}

#[test]
fn a_setting_that_is_unknown_or_untrue_is_refused_by_name() {
    let sandbox = Sandbox::with(&llama());
    for (settings, words) in [
        (json!({"use_new_trick": false}), "`use_new_trick`"),
        (json!({"peft_type": "VERA"}), "VERA"),
        (json!({"layer_replication": [[0, 2]]}), "`layer_replication`"),
        (json!({"init_lora_weights": "olora"}), "olora"),
        (json!({"use_dora": true}), "`use_dora`"),
        (json!({"r": 8}), "rank 8"),
        (json!({"r": 0}), "rank 0"),
        (json!({"r": "4"}), "`r`"),
        (json!({"alpha_pattern": {"q_proj": "much"}}), "q_proj"),
        (json!({"rank_pattern": {"q_(": 4}}), "q_("),
    ] {
        save_peft(&sandbox, "adapter", &pair(Q, PEFT, &[64, 64], 4), settings);
        sandbox.refuses("merge src out --lora adapter", &[words]);
    }
    std::fs::remove_file(sandbox.path("adapter/adapter_config.json")).unwrap();
    sandbox.refuses("merge src out --lora adapter", &["no adapter_config.json"]);
    sandbox.write("lone.safetensors", sandbox.read("adapter/adapter_model.safetensors"));
    assert_says(&sandbox.ok("merge src out --lora lone.safetensors")["warnings"], &["alpha"]);
}

#[test]
fn weights_that_cannot_take_a_sum_are_refused() {
    let sandbox = with_adapter();
    sandbox.ok("cast src f16 --dtype f16");
    sandbox.refuses("merge f16 out --lora adapter:1e9", &["F16"]);
    sandbox.ok("cast src fp8 --dtype e4m3");
    sandbox.refuses("merge fp8 out --lora adapter", &["q_proj", "--allow-unscaled"]);
    sandbox.edit_json("src/config.json", |config| {
        config["quantization_config"] = json!({"quant_method": "hqq"})
    });
    sandbox.refuses("merge src out --lora adapter", &["hqq"]);
}

#[test]
fn an_adapter_is_no_source_and_no_destination() {
    let sandbox = with_adapter();
    sandbox.save("kohya.safetensors", &pair("lora_unet_blocks_0_q", KOHYA, &[64, 64], 32));
    for source in ["adapter", "adapter/adapter_model.safetensors", "kohya.safetensors"] {
        for command in ["quantize --format mxfp8", "hybrid --keep-experts 1", "merge --lora adapter"] {
            sandbox.refuses(&format!("{command} {source} out"), &["SRC is an adapter"]);
        }
    }
    sandbox.ok("cast adapter smaller --dtype bf16");
    sandbox.ok("merge src out --lora smaller");
    sandbox.refuses("merge src smaller --lora smaller --force", &["smaller"]);

    // A model may have low-rank matrices of its own.
    let mut model = llama();
    model.extend(pair(Q, PEFT, &[64, 64], 32));
    sandbox.save("model.safetensors", &model);
    sandbox.ok("quantize model.safetensors quantised --format mxfp8");
}

#[test]
fn a_trainers_folder_serves_with_its_other_files_and_from_the_hub() {
    let sandbox = with_adapter();
    for name in ["optimizer.pt", "rng_state.pth", "training_args.bin", "tokenizer.json"] {
        sandbox.write(&format!("adapter/{name}"), "not read");
    }
    sandbox.ok("merge src out --lora adapter --strict");
    Hub::serving(&sandbox, "adapter").run(&sandbox, "merge src fetched --lora hf://org/model:1 --verify", 0);
    assert_eq!(sandbox.contents("fetched"), sandbox.contents("out"));
}

#[test]
fn a_stored_head_follows_the_embedding_only_if_it_is_a_copy() {
    const EMBEDDING: &str = "model.embed_tokens.weight";
    for is_copy in [true, false] {
        let mut model = llama();
        if is_copy {
            model.insert("lm_head.weight".into(), model[EMBEDDING].clone());
        }
        let sandbox = Sandbox::with(&model);
        sandbox.edit_json("src/config.json", |config| config["tie_word_embeddings"] = json!(true));
        save_peft(&sandbox, "adapter", &pair("lm_head", PEFT, &[100, 64], 4), json!({}));
        let report = sandbox.ok("merge src out --lora adapter");
        assert_eq!(report["warnings"].to_string().contains("is tied to"), is_copy);
        let out = sandbox.load("out");
        assert_close(&out["lm_head.weight"], &merged(&model["lm_head.weight"], &[(4, 2.0)]));
        assert_eq!(&out[EMBEDDING], if is_copy { &out["lm_head.weight"] } else { &model[EMBEDDING] });
    }
}

#[test]
fn a_saved_weight_neither_undoes_an_earlier_adapter_nor_resizes_half_a_vocabulary() {
    let sandbox = with_adapter();
    save_peft(&sandbox, "saved", &model_of([format!("{Q}.base_layer.weight")], &[64, 64]), json!({}));
    sandbox.refuses("merge src out --lora adapter --lora saved", &["an earlier adapter", Q]);
    assert_says(&sandbox.ok("merge src out --lora saved:2 --lora adapter")["warnings"], &["strength"]);
    let saved = sandbox.load("saved").pop_first().unwrap().1;
    assert_close(weight(&sandbox.load("out"), Q), &merged(&saved, &[(4, 2.0)]));

    sandbox.edit_json("src/config.json", |config| config["vocab_size"] = json!(100));
    for (held, lacking) in [("model.embed_tokens", "lm_head"), ("lm_head", "embed_tokens")] {
        save_peft(&sandbox, "grown", &model_of([format!("{held}.weight")], &[103, 64]), json!({}));
        sandbox.refuses("merge src other --lora grown", &["103 tokens", lacking]);
    }
}

#[test]
fn the_card_calls_a_merged_model_a_fine_tune_even_once_it_is_quantised() {
    let sandbox = with_adapter();
    sandbox.write("src/README.md", "---\nlicense: mit\n---\nWords.\n");
    Hub::serving(&sandbox, "src").run(&sandbox, "merge hf://org/model out --lora adapter", 0);
    sandbox.ok("quantize out fp8 --format mxfp8");
    for folder in ["out", "fp8"] {
        let card = String::from_utf8(sandbox.read(&format!("{folder}/README.md"))).unwrap();
        assert_says(&card, &["base_model: org/model\nbase_model_relation: finetune\n"]);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn memory_grows_neither_with_a_weight_nor_with_the_adapter() {
    // In F32 the large weight takes 64 MiB, and the down matrices of the small ones 96 MiB together.
    let shapes = [[4096, 4096]].into_iter().chain([[2, 32768]; 48]);
    let mut weights = Vec::new();
    let mut factors = Vec::new();
    for (layer, [rows, columns]) in shapes.enumerate() {
        weights.push((format!("layers.{layer}.weight"), Dtype::BF16, vec![rows, columns]));
        factors.push((format!("layers.{layer}.lora_down.weight"), Dtype::BF16, vec![16, columns]));
        factors.push((format!("layers.{layer}.lora_up.weight"), Dtype::BF16, vec![rows, 16]));
    }
    let sandbox = Sandbox::new();
    sandbox.save_sparse("model.safetensors", &weights);
    sandbox.save_sparse("lora.safetensors", &factors);
    // A child's peak RSS starts at that of the tests' process, so the limit is on what it may allocate, in KiB.
    sandbox.write("limited.sh", "ulimit -d 61440 && exec \"$@\"");
    let mut command = sandbox.program("sh", "limited.sh");
    command.arg(env!("CARGO_BIN_EXE_ckptforge"));
    command.args("merge model.safetensors out --lora lora.safetensors --threads 2".split(' '));
    assert_eq!(report_of(command, 0)["stages"][0]["changed"][0]["count"], 49);
}

#[test]
fn an_alpha_that_is_no_number_is_shown_as_it_was_written() {
    let sandbox = with_adapter();
    sandbox.write("adapter/adapter_config.json", r#"{"r": 4, "lora_alpha": NaN}"#);
    sandbox.refuses("merge src out --lora adapter", &["`lora_alpha`", "`NaN`, expected a number"]);
}
