use serde_json::json;

use crate::hybrid::mixture;
use crate::support::*;

#[test]
fn overlay_and_apply_give_the_bytes_of_the_direct_run() {
    let sandbox = mixture();
    for (command, is_only_moved) in [
        ("rename --sub self_attn attn --drop lm_head", true),
        ("rename --to stacked", true),
        ("quantize --qtype qint4 --include layers.1 --max-shard-size 100kB", false),
        ("cast --dtype f32 --include gate", false),
        ("hybrid --keep-experts 2", false),
    ] {
        sandbox.ok(&format!("{command} src direct --force"));
        let report = sandbox.ok(&format!("{command} src overlay --overlay --verify --force"));
        assert_eq!(report["output"]["bytes"] == 0, is_only_moved, "{command}");
        assert!(
            sandbox
                .list("overlay")
                .iter()
                .all(|name| name.starts_with("ckptforge") || name.ends_with(".overlay"))
        );
        sandbox.ok("verify overlay --base src");
        sandbox.ok("apply src overlay applied --force --verify");
        assert_eq!(sandbox.contents("applied"), sandbox.contents("direct"), "{command}");
    }
}

#[test]
fn an_overlay_of_df11_still_decompresses() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("compress src direct");
    sandbox.ok("compress src overlay --overlay");
    sandbox.ok("apply src overlay applied");
    assert_eq!(
        (sandbox.load("applied"), sandbox.json("applied/ckptforge.json")),
        (sandbox.load("direct"), sandbox.json("direct/ckptforge.json"))
    );
    sandbox.ok("decompress applied back");
    assert_eq!(sandbox.load("back"), llama());
}

#[test]
fn another_base_is_refused_even_with_the_same_names_and_shapes() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("quantize src overlay --include mlp --overlay");
    for name in ["model.norm.weight", "model.layers.0.mlp.up_proj.weight"] {
        let mut other = llama();
        other.get_mut(name).unwrap().data[0] ^= 1;
        sandbox.save("src/model.safetensors", &other);
        sandbox.refuses("apply src overlay out", &["not the overlay's base", name]);
        sandbox.fails(1, "verify overlay --base src", &["not the overlay's base"]);
    }
    sandbox.save("src/model.safetensors", &llama());
    sandbox.write("src/tokenizer.json", "other tokens");
    sandbox.refuses("apply src overlay out", &["tokenizer.json"]);
}

#[test]
fn an_overlay_is_no_model_and_its_damage_is_found() {
    let sandbox = Sandbox::with(&llama());
    sandbox.refuses("quantize src out.safetensors --overlay", &["an overlay is a folder"]);
    sandbox.ok("quantize src overlay --overlay");
    sandbox.refuses("dequantize overlay out", &["not a model", "ckptforge apply"]);
    sandbox.refuses("apply src overlay overlay --force", &["replace or change the input"]);

    let mut bytes = sandbox.read("overlay/tensors-00001.overlay");
    *bytes.last_mut().unwrap() ^= 1;
    sandbox.write("overlay/tensors-00001.overlay", bytes);
    sandbox.fails(1, "apply src overlay out", &["checksum"]);
    sandbox.fails(1, "verify overlay --base src", &["checksums"]);

    sandbox.edit_json("overlay/ckptforge-overlay.json", |overlay| {
        overlay["texts"]["../escaped"] = json!("text")
    });
    sandbox.refuses("apply src overlay out", &["not a plain file name"]);
}
