//! Compressing with no pattern_dict: presets, inferred groups, and storage.

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::*;

fn dict_in(sandbox: &Sandbox, folder: &str) -> Value {
    sandbox.json(&format!("{folder}/config.json"))["dfloat11_config"]["pattern_dict"].clone()
}

/// Compresses `src` to `out`, checks the way back and the recorded recipe, and returns the report.
fn there_and_back(sandbox: &Sandbox, options: &str) -> Value {
    let report = sandbox.ok(format!("compress src out {options}").trim_end());
    sandbox.ok("decompress out back");
    assert_eq!(sandbox.load("back"), sandbox.load("src"));
    assert_eq!(sandbox.json("back/config.json"), sandbox.json("src/config.json"));
    sandbox.extract_recipe("out", "elsewhere/recipe.json");
    sandbox.ok("run src again --recipe elsewhere/recipe.json");
    assert_eq!(sandbox.contents("again"), sandbox.contents("out"));
    report
}

fn weights(modules: &str) -> Model {
    model_of(modules.split_whitespace().map(|module| format!("{module}.weight")), &[8, 16])
}

#[test]
fn a_llama_gets_its_published_dict() {
    for options in ["", "--patterns llama", "--for loader"] {
        let sandbox = Sandbox::with(&llama());
        let report = there_and_back(&sandbox, options);
        let layer = [&ATTENTION[..], &MLP].concat();
        assert_eq!(
            dict_in(&sandbox, "out"),
            json!({"lm_head": [], r"model\.embed_tokens": [], r"model\.layers\.\d+": layer})
        );
        assert_says(&report["stages"], &["preset `llama`"]);
        assert_eq!(report["warnings"], json!([]));
    }
}

#[test]
fn tied_weights_stay_plain_and_their_cost_is_told() {
    for (is_head_stored, config) in
        [(false, json!({"model_type": "llama"})), (true, json!({"tie_word_embeddings": true}))]
    {
        let mut model = llama();
        model.retain(|name, _| is_head_stored || name != "lm_head.weight");
        let sandbox = Sandbox::with(&model);
        sandbox.write_json("src/config.json", config);
        let report = there_and_back(&sandbox, "");
        assert_eq!(modules_with(&sandbox.load("out"), ".luts"), ["model.layers.0", "model.layers.1"]);
        let cost = if is_head_stored {
            "tied; 25.6 kB, about 8.1 kB more"
        } else {
            "tied; 12.8 kB, about 4.1 kB more"
        };
        assert_says(&report["stages"][0]["left_alone"], &[cost]);
    }
}

#[test]
fn the_presets_of_the_two_samples_are_the_samples() {
    for name in ["deepseek-ocr", "hidream"] {
        let sample = std::fs::read(fixture(&format!("df11-{name}.config.json"))).unwrap();
        let dict =
            serde_json::from_slice::<Value>(&sample).unwrap()["dfloat11_config"]["pattern_dict"].take();
        let mut modules = String::new();
        for (regex, members) in dict.as_object().unwrap() {
            let group = regex.replace(r"[1-9]\d*", "1").replace(r"\d+", "0").replace('\\', "");
            let members = members
                .as_array()
                .unwrap()
                .iter()
                .map(|member| format!("{group}.{} ", member.as_str().unwrap()));
            modules += &members.reduce(|all, one| all + &one).unwrap_or(format!("{group} "));
        }
        let sandbox = Sandbox::with(&weights(&modules));
        assert_says(&sandbox.ok("compress src out")["stages"], &[&format!("preset `{name}`")]);
        assert_eq!(dict_in(&sandbox, "out").to_string(), dict.to_string());
    }
}

#[test]
fn inferred_groups_hold_only_linear_layers() {
    let mut model = weights(
        "net.0.a net.0.b net.1.a net.1.b net.2.a net.10.a net.10.b grid.0.1.x grid.1.1.x stem time.0 \
         net.0.pos_embed net.0.mlp.gate net.3.experts.0.w1 net.0.attn.out_proj net.0.transposed",
    );
    model.extend(model_of(["net.0.conv.weight", "net.0.attn.in_proj_weight"], &[4, 4, 3]));
    model.extend(model_of(["net.0.norm.weight", "net.0.transposed.bias"], &[16]));
    model.insert("net.2.b.weight".into(), Tensor::random("b", Dtype::F32, &[8, 16]));
    let sandbox = Sandbox::with(&model);
    let report = there_and_back(&sandbox, "");
    assert_eq!(
        dict_in(&sandbox, "out"),
        json!({r"grid\.\d+\.\d+": ["x"], r"net\.(0|1|10)": ["a", "b"], r"net\.2": ["a"]})
    );
    assert_says(&report["warnings"], &["has not been run in a loader", "experts stay plain"]);
    assert_says(
        &report["stages"],
        &["inferred groups", "experts, which", "not a Linear", "not BF16", "in no group"],
    );

    // A model that brings its own code has a Linear for each expert.
    sandbox.write_json("src/config.json", json!({"auto_map": {}}));
    sandbox.ok("compress src remote");
    assert_eq!(dict_in(&sandbox, "remote")[r"net\.3"], json!(["experts.0.w1"]));
}

#[test]
fn a_preset_that_fits_only_in_part_is_not_used() {
    let mut model = llama();
    model.extend(model_of(["tower.0.fc1.weight"], &[300, 300]));
    assert_says(&Sandbox::with(&model).ok("compress src out")["stages"], &["inferred groups", "tower.0"]);

    let mut model = llama();
    model.insert("lm_head.weight".into(), Tensor::random("head", Dtype::F32, &[100, 64]));
    let sandbox = Sandbox::with(&model);
    assert_says(&there_and_back(&sandbox, "")["warnings"], &["`llama` fits the names", "inferred"]);
    sandbox.refuses("compress src named --patterns llama", &["lm_head.weight", "F32"]);
}

#[test]
fn a_model_with_nothing_to_compress_is_told_what_to_do() {
    let half = llama().into_iter().map(|(name, tensor)| (name, Tensor { dtype: Dtype::F16, ..tensor }));
    for model in [half.collect(), [("a.weight".into(), Tensor::random("a", Dtype::F16, &[8, 8]))].into()] {
        for line in ["compress src out", "compress src out --for storage"] {
            Sandbox::with(&model).refuses(line, &["F16", "ckptforge cast SRC DST --dtype bf16", "lossy"]);
        }
    }
    let sandbox = Sandbox::with(&weights("a b"));
    sandbox.refuses("compress src out", &["--patterns", "--for storage"]);
    sandbox.refuses("compress src out --for storage", &["large enough"]);
}

#[test]
fn a_comfyui_model_becomes_one_file_once_its_prefix_is_gone() {
    let modules =
        "img_attn.qkv img_attn.proj img_mlp.0 img_mlp.2 txt_attn.qkv txt_attn.proj txt_mlp.0 txt_mlp.2";
    let modules = modules.split(' ').map(|member| format!("double_blocks.0.{member}"));
    let modules = modules.chain(["single_blocks.0.linear1".into(), "single_blocks.0.linear2".into()]);
    let sandbox = Sandbox::with(&model_of(
        modules.map(|module| format!("model.diffusion_model.{module}.weight")),
        &[8, 8],
    ));
    assert_says(
        &sandbox.ok("compress src whole.safetensors --keep-names")["warnings"],
        &["--strip-prefix model.diffusion_model."],
    );

    sandbox.ok("rename src bare --strip-prefix model.diffusion_model.");
    let report = sandbox.ok("compress bare comfy.safetensors");
    assert_eq!(report["warnings"], json!([]));
    assert_says(&report["loaders"], &["ComfyUI"]);
    assert_says(&sandbox.metadata("comfy.safetensors")["dfloat11_config"], &["linear1"]);
    sandbox.ok("decompress comfy.safetensors back.safetensors");
    assert_eq!(sandbox.metadata("back.safetensors")["dfloat11_config"], Value::Null);
}

#[test]
fn storage_takes_every_large_bf16_tensor_whatever_its_name() {
    let mut model = llama();
    model.extend(model_of(
        ["moe.0.experts.gate_up_proj", "moe.0.experts", "table", "bad.weight"],
        &[4, 64, 80],
    ));
    model.insert("bad.weight".into(), model["bad.weight"].with_value(5, f32::NAN));
    model.insert("wide.weight".into(), Tensor::random("wide", Dtype::F32, &[200, 200]));
    let large = ["moe.0.experts.gate_up_proj", "moe.0.experts", "table"];
    let grouped = ["lm_head", "model.embed_tokens", "model.layers.0", "model.layers.1"];
    for (options, groups) in [("--for storage", &[][..]), ("--for storage --patterns llama", &grouped)] {
        let sandbox = Sandbox::with(&model);
        let report = there_and_back(&sandbox, options);
        assert_eq!(modules_with(&sandbox.load("out"), ".luts"), [groups, &large].concat());
        assert_says(&report["loaders"], &["ckptforge decompress"]);
        assert_says(&report["warnings"], &["stays plain", "bad.weight"]);
        assert_eq!(sandbox.read("out/config.json"), sandbox.read("src/config.json"));
    }
}

#[test]
fn many_tensors_share_their_groups_in_storage() {
    let tensor = Tensor::random("expert", Dtype::BF16, &[128, 128]);
    let expert = |at: usize| {
        let mut expert = tensor.clone();
        expert.data[0..2].copy_from_slice(&(at as u16).to_le_bytes());
        (format!("experts.{at}.weight"), expert)
    };
    let model: Model = (0..4097).map(expert).collect();
    let sandbox = Sandbox::with(&model);
    assert_eq!(sandbox.ok("compress src out --for storage")["output"]["tensors"], 6 * 2049);
    sandbox.ok("decompress out back");
    assert!(sandbox.load("back") == model);
}

#[test]
fn groups_stay_within_the_kernels_counters() {
    // Three weights of 1.6 billion values, in a sparse file.
    let sandbox = Sandbox::new();
    let bytes = 2 * 40_000u64 * 40_000;
    let entry = |at: u64| {
        let info = json!({"dtype": "BF16", "shape": [40_000, 40_000], "data_offsets": [at * bytes, (at + 1) * bytes]});
        (format!("h.0.w{at}.weight"), info)
    };
    let header = Value::from_iter((0..3).map(entry)).to_string();
    sandbox.write("big.safetensors", [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat());
    let file = std::fs::File::options().write(true).open(sandbox.path("big.safetensors")).unwrap();
    file.set_len(8 + header.len() as u64 + 3 * bytes).unwrap();

    assert_says(
        &sandbox.ok("compress big.safetensors out --dry-run")["tensors"],
        &["h.0.w0.luts", "h.0.w2.luts"],
    );
    for (members, words) in [(&["w0", "w1"][..], "2^31 values or more"), (&["w0", "w1", "w2"], "stays plain")]
    {
        sandbox.write_json("patterns.json", json!({r"h\.0": members}));
        let report =
            sandbox.ok("compress big.safetensors out --dry-run --patterns patterns.json --allow-unmatched");
        assert_says(&report["warnings"], &[words]);
    }
}

/// A model with the blocks of FLUX.2, whose norms are spelt as Black Forest Labs spells them.
fn with_scales(prefix: &str) -> Model {
    let double =
        "img_attn.qkv img_attn.proj img_mlp.0 img_mlp.2 txt_attn.qkv txt_attn.proj txt_mlp.0 txt_mlp.2";
    let weights = double.split(' ').map(|member| format!("double_blocks.0.{member}.weight"));
    let weights = weights.chain([1, 2].map(|number| format!("single_blocks.0.linear{number}.weight")));
    let mut model = model_of(weights.map(|name| format!("{prefix}{name}")), &[8, 8]);
    let norms = ["double_blocks.0.img_attn.norm.key_norm.scale", "single_blocks.0.norm.query_norm.scale"];
    model.extend(model_of(norms.map(|name| format!("{prefix}{name}")), &[8]));
    model
}

#[test]
fn a_comfyui_preset_stores_the_names_that_comfyui_holds_and_decompress_gives_back_the_sources() {
    for prefix in ["", "model.diffusion_model."] {
        for options in ["", " --patterns comfy-flux2-alt"] {
            let model = with_scales(prefix);
            let sandbox = Sandbox::with(&model);
            let report = sandbox.ok(&format!("compress src out.safetensors --verify{options}"));
            assert_eq!(report["warnings"], json!([]));
            assert_says(&report["stages"], &["respelt", "preset `comfy-flux2-alt`"]);
            let stored = sandbox.load("out.safetensors");
            assert_eq!(
                stored["single_blocks.0.norm.query_norm.weight"],
                model[&format!("{prefix}single_blocks.0.norm.query_norm.scale")]
            );
            assert!(stored.keys().all(|name| !name.ends_with(".scale") && !name.starts_with("model.")));

            sandbox.ok("verify out.safetensors --against src");
            sandbox.ok("decompress out.safetensors back.safetensors --verify");
            assert_eq!(sandbox.load("back.safetensors"), model);
            assert_eq!(sandbox.metadata("back.safetensors")["ckptforge.respelling"], Value::Null);
        }
    }
}

#[test]
fn names_are_kept_on_request_for_storage_and_in_an_all_in_one_file() {
    let norm = "single_blocks.0.norm.query_norm.scale";
    for options in ["--keep-names", "--for storage --patterns comfy-flux2-alt"] {
        let sandbox = Sandbox::with(&with_scales(""));
        sandbox.ok(&format!("compress src out {options}"));
        assert!(sandbox.load("out").contains_key(norm));
    }
    let mut whole = with_scales("model.diffusion_model.");
    whole.extend(model_of(["vae.conv_in.bias"], &[8]));
    let sandbox = Sandbox::with(&whole);
    assert_says(&sandbox.ok("compress src out")["warnings"], &["ComfyUI will not load this"]);
    assert!(sandbox.load("out").contains_key(&format!("model.diffusion_model.{norm}")));
}

#[test]
fn a_norm_under_both_spellings_is_refused() {
    let mut model = with_scales("");
    model.extend(model_of(["single_blocks.0.norm.query_norm.weight"], &[8]));
    Sandbox::with(&model).refuses("compress src out", &["query_norm.weight", "--keep-names"]);
}

#[test]
fn a_damaged_record_of_the_sources_names_is_refused() {
    let sandbox = Sandbox::with(&with_scales("model.diffusion_model."));
    sandbox.ok("compress src out.safetensors");
    let mut file = sandbox.read("out.safetensors");
    let field = br#"{\"prefix\""#;
    let at = file.windows(field.len()).position(|bytes| bytes == field).unwrap();
    file[at] = b'[';
    sandbox.write("damaged.safetensors", file);
    sandbox.refuses("decompress damaged.safetensors back", &["`ckptforge.respelling`, is damaged"]);
}

#[test]
fn hunyuan_video_in_comfyuis_names_is_not_taken_for_flux() {
    let mut model = with_scales("");
    model.extend(model_of(["txt_in.individual_token_refiner.blocks.0.norm1.weight"], &[8]));
    assert_says(&Sandbox::with(&model).ok("compress src out")["stages"], &["inferred groups"]);
}
