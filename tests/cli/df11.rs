use safetensors::Dtype;
use serde_json::json;

use crate::support::*;

fn with_patterns(model: &Model) -> Sandbox {
    let sandbox = Sandbox::with(model);
    sandbox.write_json("patterns.json", json!({r"model\.layers\.\d+": ([&ATTENTION[..], &MLP].concat())}));
    sandbox
}

/// Compresses `weight` as a group of its own, checks the way back, and returns the stored tensors and the warnings.
fn alone(weight: Tensor) -> (Model, String) {
    let model: Model = [("g.weight".into(), weight)].into();
    let sandbox = Sandbox::with(&model);
    sandbox.write_json("patterns.json", json!({"g": []}));
    let report = sandbox.ok("compress src out --patterns patterns.json");
    sandbox.ok("decompress out back");
    assert_eq!(sandbox.load("back"), model);
    (sandbox.load("out"), report["warnings"].to_string())
}

fn of_exponents(exponents: impl IntoIterator<Item = u16>) -> Tensor {
    let data: Vec<u8> =
        exponents.into_iter().flat_map(|exponent| (exponent << 7 | 0x8005).to_le_bytes()).collect();
    Tensor { dtype: Dtype::BF16, shape: vec![1, data.len() / 2], data }
}

#[test]
fn the_six_tensors_are_those_of_dfloat11() {
    let (stored, _) = alone(of_exponents(
        [120, 121, 122, 123, 124, 124, 121, 121, 122].repeat(4).into_iter().chain([125, 126, 126]),
    ));
    assert_eq!(stored["g.encoded_exponent"].data, 0xf8cb47c65a3e32d1f1968e7bdeu128.to_be_bytes()[3..]);
    assert_eq!(stored["g.sign_mantissa"].data, [0x85; 39]);
    assert_eq!(stored["g.gaps"].data, [&[0, 0xc0][..], &[0; 318]].concat());
    assert_eq!(stored["g.output_positions"].data, [0, 0, 0, 0, 39, 0, 0, 0]);
    assert_eq!(stored["g.luts"].shape, [2, 256]);
    assert_eq!(stored["g.split_positions"], Tensor::new(Dtype::I64, &[0], &[]));
}

#[test]
fn folders_shards_and_single_files_all_come_back() {
    let mut model = llama();
    model.extend(model_of(["model.layers.1.mlp.up_proj.weight"], &[1001, 777]));
    let sandbox = with_patterns(&model);
    for (index, target) in ["folder", "shards --max-shard-size 50kB", "one.safetensors"].iter().enumerate() {
        let report = sandbox.ok(&format!("compress src {target} --patterns patterns.json"));
        assert!(
            report["output"]["bytes"].as_f64() < report["input"]["bytes"].as_f64().map(|bytes| 0.72 * bytes)
        );
        sandbox.ok(&format!("decompress {} back{index}", target.split(' ').next().unwrap()));
        assert_eq!(sandbox.load(&format!("back{index}")), model);
    }
    let config = sandbox.json("folder/config.json");
    assert_eq!(
        (&config["model_type"], &config["dfloat11_config"]["pattern_dict"]),
        (&json!("llama"), &sandbox.json("patterns.json"))
    );
    assert_eq!(sandbox.json("back0/config.json"), sandbox.json("src/config.json"));
    std::fs::remove_file(sandbox.path(&format!("shards/{}", sandbox.list("shards")[3]))).unwrap();
    sandbox.refuses("decompress shards bad", &["missing shard"]);
}

#[test]
fn a_group_that_the_kernel_cannot_read_stays_plain() {
    let mut model = llama();
    let name = "model.layers.1.mlp.up_proj.weight";
    model.insert(name.into(), model[name].with_value(9, f32::INFINITY));
    let sandbox = with_patterns(&model);
    assert_says(
        &sandbox.ok("compress src out --patterns patterns.json")["warnings"],
        &["stays plain", "model.layers.1"],
    );
    let stored = sandbox.load("out");
    assert_eq!((modules_with(&stored, ".luts"), &stored[name]), (vec!["model.layers.0"], &model[name]));
    sandbox.ok("decompress out back");
    assert_eq!(sandbox.load("back"), model);
}

#[test]
fn sparse_and_constant_groups_stay_within_the_kernels_shared_memory() {
    let mut random = fastrand::Rng::with_seed(1);
    let sparse: Vec<u16> =
        (0..300_000).map(|_| if random.u8(..20) == 0 { random.u16(118..124) } else { 0 }).collect();
    for exponents in [sparse, vec![127; 100_000]] {
        let (stored, warnings) = alone(of_exponents(exponents));
        let positions: Vec<u32> = stored["g.output_positions"]
            .data
            .as_chunks()
            .0
            .iter()
            .map(|raw| u32::from_le_bytes(*raw))
            .collect();
        assert!(positions.windows(2).all(|block| block[1] - block[0] <= 23_550));
        assert_says(&warnings, &["would misread"]);
    }
    assert_eq!(alone(of_exponents([127])).0["g.encoded_exponent"].data, [0x80]);
}

#[test]
fn a_wrong_pattern_dict_is_refused() {
    let mut model = llama();
    model.insert("half.weight".into(), Tensor::random("half", Dtype::F16, &[4, 4]));
    let sandbox = Sandbox::with(&model);
    for (patterns, words) in [
        (json!({r"model\.layer\.\d+": ["mlp.up_proj"]}), &["nothing matches", "nearest: `model.layers."][..]),
        (json!({r"model\.layers\.\d+": ["mlp.upproj"]}), &["model.layers.0.mlp.upproj.weight"]),
        (json!({r"model\.layers\.\d+": ["mlp.up_proj"], r"model\.layers\.0": ["mlp.down_proj"]}), &["both"]),
        (
            json!({r"model\.layers\.0": ["mlp.up_proj"], r"model\.layers\.0\.mlp": ["down_proj"]}),
            &["lies inside"],
        ),
        (json!({r"model\.layers\.0": ["mlp.up_proj", "mlp.up_proj"]}), &["twice"]),
        (json!({"half": []}), &["F16", "lossy", "ckptforge cast"]),
        (json!({r"(?<end>lm_head)": []}), &["`(?<`", "Python"]),
        (json!({r"lm_\p{L}+": []}), &[r"`\\p`", "Python"]),
        (json!({r"model\.layers\.[[:digit:]]": MLP}), &["Python"]),
        (json!({"(": []}), &["bad pattern"]),
        (json!({"model_type": "llama"}), &["expected a config.json with `dfloat11_config`"]),
        (
            json!({"dfloat11_config": {"bytes_per_thread": 16, "pattern_dict": {"lm_head": []}}}),
            &["bytes_per_thread"],
        ),
    ] {
        sandbox.write_json("patterns.json", patterns);
        sandbox.refuses("compress src out --patterns patterns.json", words);
    }
    sandbox.refuses("compress src out --patterns lama", &["no such file or preset", "llama, gemma3"]);
    sandbox.write_json("patterns.json", json!({r"(?i)(?P<list>model\.layers)\.(?<!x)\d++\Z": MLP}));
    sandbox.ok("compress src python --patterns patterns.json");
    sandbox.refuses("decompress src out", &["no DF11 group"]);
}

#[test]
fn the_pattern_dict_that_is_written_lists_only_what_was_compressed() {
    let sandbox = with_patterns(&llama());
    sandbox.ok("quantize src fp8 --include layers.1.self_attn");
    sandbox.refuses(
        "compress fp8 out --patterns patterns.json",
        &["quantised", "model.layers.1.self_attn.q_proj"],
    );
    sandbox.ok("compress fp8 out --patterns patterns.json --allow-unmatched");
    let expected = json!({r"model\.layers\.0": ([&ATTENTION[..], &MLP].concat()), r"model\.layers\.1": MLP});
    assert_eq!(sandbox.json("out/config.json")["dfloat11_config"]["pattern_dict"], expected);
    sandbox.ok("decompress out back");
    assert_eq!(sandbox.load("back"), sandbox.load("fp8"));
}

#[test]
fn a_tied_head_is_stored_for_the_loader_and_dropped_on_the_way_back() {
    let mut model = llama();
    model.remove("lm_head.weight");
    let sandbox = Sandbox::with(&model);
    sandbox.write_json("src/config.json", json!({"tie_word_embeddings": true}));
    sandbox.write_json("patterns.json", json!({r"model\.embed_tokens": []}));
    sandbox.ok("compress src out --patterns patterns.json");
    assert_eq!(sandbox.load("out")["lm_head.weight"], model["model.embed_tokens.weight"]);
    sandbox.ok("decompress out back");
    assert_eq!(sandbox.load("back"), model);
}

#[test]
fn members_that_the_loader_cannot_run_are_named() {
    let sandbox = Sandbox::with(&llama());
    sandbox.write_json("patterns.json", json!({r"model\.layers\.\d+": ["mlp.up_proj", "input_layernorm"]}));
    let report = sandbox.ok("compress src out --patterns patterns.json");
    assert_says(&report["warnings"], &["only Linear", "model.layers.{0,1}.input_layernorm.weight"]);
    assert_says(&report["loaders"], &["only ckptforge"]);
}

#[test]
fn damage_is_found_in_every_one_of_the_six_tensors() {
    let sandbox = with_patterns(&llama());
    sandbox.ok("compress src good.safetensors --patterns patterns.json");
    let file = sandbox.read("good.safetensors");
    let stored = sandbox.load("good.safetensors");
    for (part, at, status) in [
        ("sign_mantissa", 77, 1),
        ("encoded_exponent", 50, 2),
        ("gaps", 320, 2),
        ("luts", 0, 2),
        ("output_positions", 4, 2),
        ("split_positions", 0, 2),
    ] {
        let (_, header) = safetensors::SafeTensors::read_metadata(&file).unwrap();
        let name = format!("model.layers.1.{part}");
        let start = file.len() - header.data_len() + header.info(&name).unwrap().data_offsets.0 + at;
        let mut damaged = file.clone();
        damaged[start..start + (stored[&name].data.len() - at).min(40)]
            .iter_mut()
            .for_each(|byte| *byte = !*byte);
        sandbox.write("bad.safetensors", damaged);
        sandbox.fails(status, "decompress bad.safetensors back", &["model.layers.1", "damaged"]);
    }
}
