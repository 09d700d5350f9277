//! The key maps of diffusion models, and what the map format has for them. `tests/interop` compares them with diffusers.

use serde_json::{Value, json};

use crate::support::*;

/// A model from lines of a name and a shape.
fn shaped(lines: &str) -> Model {
    let tensor = |line: &str| {
        let mut words = line.split_whitespace();
        let name = words.next().unwrap();
        model_of([name], &Vec::from_iter(words.map(|side| side.parse().unwrap())))
    };
    lines.trim().lines().flat_map(tensor).collect()
}

/// The tensors of FLUX.1 that its config is read from.
fn flux(head: usize) -> Model {
    shaped(&format!(
        "img_in.weight 256 12
        txt_in.weight 256 10
        vector_in.in_layer.weight 256 6
        final_layer.linear.weight 8 256
        double_blocks.0.img_attn.norm.query_norm.scale {head}
        double_blocks.1.img_attn.norm.query_norm.scale {head}
        single_blocks.0.norm.query_norm.scale {head}"
    ))
}

fn wan() -> Model {
    shaped(
        "patch_embedding.weight 256 3 1 2 2
        head.head.weight 20 256
        text_embedding.0.weight 256 6
        time_embedding.0.weight 256 4
        blocks.0.ffn.0.weight 10 256",
    )
}

/// A sandbox whose `src` has no config.
fn unconfigured(model: &Model) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.save("src/model.safetensors", model);
    sandbox
}

fn family(model: &Model) -> Value {
    unconfigured(model).ok("inspect src")["family"]["map"].take()
}

#[test]
fn a_config_is_made_from_the_shapes_and_the_summary_says_what_was_assumed() {
    let sandbox = unconfigured(&flux(128));
    let report = sandbox.ok("rename src out --to diffusers --strict --verify");
    assert_says(&report["stages"], &["made from the shapes", "axes_dims_rope = [16,56,56]"]);
    let expected = json!({
        "_class_name": "FluxTransformer2DModel", "patch_size": 1, "in_channels": 12, "out_channels": 8, "num_layers": 2,
        "num_single_layers": 1, "attention_head_dim": 128, "num_attention_heads": 2, "joint_attention_dim": 10,
        "pooled_projection_dim": 6, "guidance_embeds": false, "axes_dims_rope": [16, 56, 56],
    });
    assert_eq!(sandbox.json("out/config.json"), expected);

    sandbox.extract_recipe("out", "recorded.json");
    sandbox.ok("run src again --recipe recorded.json");
    assert_eq!(sandbox.json("again/config.json"), expected);
}

#[test]
fn a_key_that_shapes_do_not_settle_is_named_and_can_be_given_alone() {
    let sandbox = unconfigured(&flux(16));
    let warnings = &sandbox.ok("rename src bare --to diffusers")["warnings"];
    assert_says(warnings, &["no config.json was made", "do not settle axes_dims_rope;"]);
    assert!(!sandbox.path("bare/config.json").exists());

    sandbox.write_json("given.json", json!({"axes_dims_rope": [4, 6, 6], "num_layers": 19, "note": "mine"}));
    let warnings = &sandbox.ok("rename src out --to diffusers --config given.json")["warnings"];
    assert_says(warnings, &["disagrees with the tensors", "num_layers = 2, not 19"]);
    let config = sandbox.json("out/config.json");
    assert_eq!(config["axes_dims_rope"], json!([4, 6, 6]));
    assert_eq!([&config["num_attention_heads"], &config["num_layers"]], [16, 2]);
    assert_eq!(config["note"], "mine");
}

#[test]
fn part_of_a_model_gets_no_config() {
    let sandbox = unconfigured(&flux(128));
    for (index, (dropped, key)) in
        [("txt_in", "joint_attention_dim"), ("double_blocks.0", "num_layers")].iter().enumerate()
    {
        let report = sandbox.ok(&format!("rename src out{index} --to diffusers --drop {dropped}"));
        assert_says(&report["warnings"], &["no config.json was made", key]);
        assert!(!sandbox.path(&format!("out{index}/config.json")).exists());
    }
}

#[test]
fn a_config_that_names_a_class_is_kept_unless_it_is_the_makers_own() {
    let sandbox = unconfigured(&wan());
    let theirs = json!({"_class_name": "MyWanTransformer", "num_layers": 7});
    sandbox.write_json("src/config.json", theirs.clone());
    sandbox.ok("rename src kept --to diffusers");
    assert_eq!(sandbox.json("kept/config.json"), theirs);

    let own = json!({"_class_name": "WanModel", "model_type": "t2v", "dim": 256, "num_heads": 4, "eps": 1e-5, "qk_norm": true});
    sandbox.write_json("src/config.json", own);
    sandbox.ok("rename src made --to diffusers --strict");
    let config = sandbox.json("made/config.json");
    assert_eq!(config["_class_name"], "WanTransformer3DModel");
    assert_eq!(
        [&config["num_attention_heads"], &config["attention_head_dim"], &config["out_channels"]],
        [4, 64, 5]
    );
    assert_eq!(config["eps"], 1e-5);
    assert!(config.get("model_type").is_none() && config.get("dim").is_none());

    sandbox.write_json("stub.json", json!({"model_type": "llama"}));
    sandbox.ok("rename src stub --to diffusers --config stub.json");
    assert_eq!(sandbox.json("stub/config.json")["_class_name"], "WanTransformer3DModel");

    let report = sandbox.ok("rename src part --to diffusers --drop head");
    assert_says(&report["warnings"], &["config.json still describes `WanModel`", "out_channels"]);
}

#[test]
fn diff_makes_no_config() {
    let sandbox = unconfigured(&flux(16));
    sandbox.ok("rename src out --to diffusers");
    assert_eq!(sandbox.ok("diff src out --map flux")["warnings"], json!([]));
}

#[test]
fn only_the_last_modulation_of_sd3s_text_stream_has_its_halves_swapped() {
    let native =
        |block: usize, part: &str| format!("joint_blocks.{block}.context_block.adaLN_modulation.1.{part}");
    let model = shaped(&format!(
        "{} 24 4\n{} 24\n{} 8 4\n{} 8",
        native(0, "weight"),
        native(0, "bias"),
        native(1, "weight"),
        native(1, "bias")
    ));
    let sandbox = unconfigured(&model);
    sandbox.ok("rename src out --to diffusers");
    let output = sandbox.load("out");
    for part in ["weight", "bias"] {
        assert_eq!(
            output[&format!("transformer_blocks.0.norm1_context.linear.{part}")],
            model[&native(0, part)]
        );
        let mut swapped = model[&native(1, part)].data.clone();
        let half = swapped.len() / 2;
        swapped.rotate_left(half);
        assert_eq!(output[&format!("transformer_blocks.1.norm1_context.linear.{part}")].data, swapped);
    }
    sandbox.ok("rename out back --map sd3");
    assert_eq!(sandbox.load("back"), model);
    // A bias alone does not show which kind of block it is from.
    sandbox.refuses(
        "rename src lone --map sd3 --keep bias",
        &["adaLN_modulation.1.bias", "only in a model where"],
    );
}

#[test]
fn the_levels_of_a_vaes_decoder_are_reversed_only_if_there_are_four() {
    let levels = |count: usize| {
        model_of((0..count).map(|level| format!("decoder.up.{level}.block.2.norm1.bias")), &[4])
    };
    let sandbox = unconfigured(&levels(4));
    sandbox.ok("rename src out --to diffusers");
    assert_eq!(
        sandbox.load("out")["decoder.up_blocks.3.resnets.2.norm1.bias"],
        levels(4)["decoder.up.0.block.2.norm1.bias"]
    );
    for count in [3, 5] {
        unconfigured(&levels(count)).refuses("rename src out --map sd-vae", &["blocks(decoder.up) == 4"]);
    }
}

#[test]
fn a_unet_with_another_number_of_blocks_in_a_level_is_refused() {
    let native = ["input_blocks.1.0.in_layers.0.bias", "input_blocks.2.0.op.bias"];
    unconfigured(&model_of(native, &[4]))
        .refuses("rename src out --to diffusers", &["input_blocks.2.0.op.bias"]);
    let diffusers = ["down_blocks.0.resnets.0.norm1.bias", "down_blocks.0.downsamplers.0.conv.bias"];
    unconfigured(&model_of(diffusers, &[4])).refuses("rename src out --to native", &["resnets) == 2"]);
}

#[test]
fn t5_is_not_taken_for_umt5() {
    let table =
        |block: usize| format!("encoder.block.{block}.layer.0.SelfAttention.relative_attention_bias.weight");
    let mut model =
        model_of(["shared.weight", "encoder.block.1.layer.0.SelfAttention.q.weight", &table(0)], &[4, 4]);
    assert_eq!(family(&model), Value::Null);
    unconfigured(&model).refuses("rename src out --to native", &["no built-in map"]);
    model.extend(model_of([table(1)], &[4, 4]));
    assert_eq!(family(&model), "umt5");

    model.extend(model_of(["spiece_model"], &[4]));
    assert_eq!(family(&model), "umt5");
    unconfigured(&model).refuses("rename src out --to native", &["no entry for spiece_model"]);
}

#[test]
fn a_quanto_map_follows_umt5_to_transformers_names_and_back() {
    let block = |number: usize| {
        format!(
            "blocks.{number}.attn.q.weight 64 32
            blocks.{number}.ffn.gate.0.weight 96 32
            blocks.{number}.pos_embedding.embedding.weight 8 4"
        )
    };
    let sandbox = unconfigured(&shaped(&format!("token_embedding.weight 10 32\n{}\n{}", block(0), block(1))));
    sandbox.write_json(
        "map.json",
        json!({"blocks.1.ffn.gate.0": {"weights": "qfloat8_e4m3fn", "activations": "none"}}),
    );
    sandbox.ok("quantize src quanto --map map.json");
    sandbox.ok("rename quanto hf --to hf --verify");
    let map = sandbox.list("hf").into_iter().find(|file| file.ends_with("map.json")).unwrap();
    let entry = &sandbox.json(&format!("hf/{map}"))["encoder.block.1.layer.1.DenseReluDense.wi_0"];
    assert_eq!(entry["weights"], "qfloat8_e4m3fn");
    let config = sandbox.json("hf/config.json");
    assert_eq!([&config["d_ff"], &config["num_heads"], &config["d_kv"]], [96, 4, 16]);
    sandbox.ok("rename hf back --to native");
    assert_eq!(sandbox.load("back"), sandbox.load("quanto"));
}

#[test]
fn blocks_that_several_families_have_need_a_config_or_a_map() {
    let model = model_of(["transformer_blocks.0.ff.net.2.weight"], &[4, 4]);
    let sandbox = unconfigured(&model);
    sandbox.refuses("rename src out --to native", &["several built-in maps", "flux, sd3"]);
    for (class, name) in [
        ("FluxTransformer2DModel", "double_blocks.0.img_mlp.2.weight"),
        ("HunyuanVideoTransformer3DModel", "double_blocks.0.img_mlp.fc2.weight"),
        ("SD3Transformer2DModel", "joint_blocks.0.x_block.mlp.fc2.weight"),
    ] {
        sandbox.write_json("src/config.json", json!({"_class_name": class}));
        sandbox.ok(&format!("rename src {class} --to native"));
        assert!(sandbox.load(class).contains_key(name));
    }
}

#[test]
fn a_faulty_formula_or_condition_is_refused() {
    let sandbox = unconfigured(&llama());
    let rule = "rules = [{ a = 'x.{n}', b = 'y.{n}' }]";
    let measured =
        |formula: &str| format!("{rule}\n[[shape-config]]\ndialect = 'b'\nmeasured.key = '{formula}'");
    for (rest, words) in [
        (measured("x[0] + 1"), "is not a formula"),
        (measured("x[0] /"), "is not a formula"),
        (measured(""), "is not a formula"),
        (measured("1 == 1 == 1"), "is not a formula"),
        (measured("x.weight"), "is none of"),
        (measured("rows(x)"), "is none of"),
        (measured("numbers(x)"), "is none of"),
        (measured("x.{n}[0]"), "nothing gives a value to `{n}`"),
        (format!("{rule}\n[[shape-config]]\ndialect = 'c'"), "not a dialect"),
        (format!("{rule}\nwhen.a = 'has(z.{{m}})'"), "nothing gives a value to `{m}`"),
        (format!("{rule}\nwhen.c = 'has(z)'"), "`c` is neither a dialect"),
        (format!("{rule}\nprefix = [{{ a = 'p.' }}, {{ a = 'q.{{m}}.' }}]"), "different placeholders"),
        ("rules = [{ stack = 'n', a = 'x.{3-n}', b = 'y' }]".into(), "counts up from 0"),
    ] {
        sandbox.write("map.toml", format!("[dialect.a]\n[dialect.b]\n[[group]]\n{rest}"));
        sandbox.refuses("rename src out --map map.toml", &["map.toml", words]);
    }
}

#[test]
fn a_formula_that_does_not_come_out_makes_no_config() {
    let sandbox = unconfigured(&shaped("x 6 4"));
    let huge = u64::MAX;
    for formula in
        ["y[0] / 4", "y[0] / 0", "y[2]", "sqrt(y[0])", "absent", "has(y) * 2", &format!("y[0] * {huge}")]
    {
        let map = "[dialect.a]\n[dialect.b]\n[[group]]\nrules = [{ a = 'x', b = 'y' }]\n[[shape-config]]\ndialect = 'b'";
        sandbox.write("map.toml", format!("{map}\nmeasured = {{ root = 'sqrt(y[1])', size = '{formula}' }}"));
        let report = sandbox.ok("rename src out --map map.toml --dry-run");
        assert_says(&report["warnings"], &["the tensors that would give size are"]);
    }
}
