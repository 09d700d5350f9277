//! How configs, indexes and the files that people write are decoded, repaired and written back.

use crate::support::*;

const NUMBERS: [&str; 7] = [
    r#""model_max_length": 1000000000000000019884624838656"#,
    r#""huge": 1e400"#,
    r#""limit": -Infinity"#,
    r#""unset": NaN"#,
    r#""rms_norm_eps": 1e-05"#,
    r#""factor": 8.00"#,
    r#""zero": -0"#,
];

fn text_of(sandbox: &Sandbox, name: &str) -> String {
    String::from_utf8(sandbox.read(name)).unwrap()
}

#[test]
fn numbers_keep_their_spelling_when_a_config_is_edited() {
    let sandbox = Sandbox::with(&llama());
    sandbox.write("src/config.json", format!(r#"{{"model_type": "llama", {}}}"#, NUMBERS.join(", ")));
    sandbox.ok("quantize src edited --format fp8-channel --verify");
    sandbox.ok("quantize src/model.safetensors named --format fp8-channel --config src/config.json --verify");
    sandbox.extract_recipe("named", "recipe.json");
    sandbox.ok("run src/model.safetensors replayed --recipe recipe.json");
    sandbox.ok("quantize src overlay --format fp8-channel --overlay");
    sandbox.ok("apply src overlay applied");
    for output in ["edited", "named", "replayed", "applied"] {
        let config = text_of(&sandbox, &format!("{output}/config.json"));
        assert_says(&config, &NUMBERS);
        assert_says(&config, &["quantization_config"]);
        assert_eq!(config, text_of(&sandbox, "edited/config.json"));
    }
}

#[test]
fn a_config_with_comments_is_read_and_written_as_strict_json() {
    let sandbox = Sandbox::with(&llama());
    sandbox
        .write("src/config.json", "\u{feff}{\r\n// note\r\n\"model_type\": \"llama\", \"eps\": 1e-05,\r\n}");
    sandbox.ok("rename src out");
    assert_eq!(
        text_of(&sandbox, "out/config.json"),
        "{\n  \"model_type\": \"llama\",\n  \"eps\": 1e-05\n}\n"
    );
}

#[test]
fn pasted_text_is_repaired_only_in_a_file_that_the_user_names() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("quantize src ours --max-shard-size 80kB");
    sandbox.write("pasted.json", "```json\n{\"model_type\": \"llama\"}\n```");
    let report = sandbox.ok("rename src named --config pasted.json");
    assert_says(&report["warnings"], &["pasted.json", "a code fence"]);
    assert_eq!(sandbox.json("named/config.json")["model_type"], "llama");

    for name in ["ours/config.json", "ours/model.safetensors.index.json", "ours/quanto_qmap.json"] {
        let clean = text_of(&sandbox, name);
        sandbox.write(name, format!("```json\n{clean}\n```"));
        sandbox.refuses("rename ours out", &[name, "line 1: not valid JSON", "remove the code fence"]);
        sandbox.write(name, clean);
    }
}

#[test]
fn utf16_needs_its_byte_order_mark() {
    let sandbox = Sandbox::with(&llama());
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>();
    let map = r#"{"lm_head.weight": "tête"}"#;
    sandbox.write("map.json", utf16(map));
    sandbox.refuses("rename src out --map map.json --unmapped keep", &["map.json", "byte order mark"]);
    sandbox.write("map.json", utf16(&format!("\u{feff}{map}")));
    sandbox.ok("rename src out --map map.json --unmapped keep");
    assert!(sandbox.load("out").contains_key("tête"));
}

#[test]
fn a_models_config_may_have_comments_of_every_kind() {
    let sandbox = Sandbox::with(&llama());
    sandbox.write("src/config.json", "{\"a\": \"#1\", # one\n \"b\": 2, // two\n /* three */}");
    sandbox.ok("rename src out");
    assert_eq!(sandbox.json("out/config.json"), serde_json::json!({"a": "#1", "b": 2}));
}

#[test]
fn the_usual_mistakes_of_typing_are_named() {
    let sandbox = Sandbox::with(&llama());
    for (text, cause) in [
        (r#"{"model\.layers\.\d+": []}"#, "a backslash is written twice"),
        ("{“lm_head”: []}", "curly quotes"),
        ("{'lm_head': []}", "Python's syntax"),
        (r#"{r"lm_head": []}"#, "Python's syntax"),
        (r#"{"model": ("a", "b")}"#, "Python's syntax"),
        (r#"{"lm_head": None}"#, "Python's syntax"),
    ] {
        sandbox.write("groups.json", text);
        sandbox.refuses("compress src out --patterns groups.json", &["groups.json: line 1", cause]);
    }
    for (text, cause) in [
        ("[[stage]]\nkind = “rename”", "curly quotes"),
        (r#"config = "C:\models\config.json""#, "single quotes"),
        (r#"config = "C:\Users\config.json""#, "single quotes"),
        ("stage:\n  - kind: rename", "not YAML"),
        ("[stage]\nkind = 'rename'", "two pairs of brackets"),
        ("[[stage]]\nkind = 'quantize'\ngroup-size = 32.0", "`32.0`, expected a whole number"),
    ] {
        sandbox.write("recipe.toml", text);
        sandbox.refuses("run src out --recipe recipe.toml", &["recipe.toml", cause]);
    }
    sandbox.write("recipe.toml", "max-error = 'low'\n[[stage]]\nkind = 'rename'");
    let report = sandbox.run("run src out --recipe recipe.toml", 2);
    assert!(report["errors"][0].as_str().unwrap().ends_with("expected a number"), "{report}");
}

#[test]
fn a_files_syntax_is_found_whatever_an_editor_named_it() {
    let sandbox = Sandbox::with(&model_of(["a.weight"], &[2]));
    let map = "[dialect.a]\n[dialect.b]\n[[group]]\nrules = [{ a = 'a.weight', b = 'b.weight' }]";
    for name in ["map.TOML", "map.toml.txt", "map"] {
        sandbox.write(name, map);
        sandbox.ok(&format!("rename src out --map ./{name} --to b --force"));
        assert_eq!(Vec::from_iter(sandbox.load("out").keys()), ["b.weight"]);
    }
    sandbox.write("map.json", map);
    sandbox.refuses("rename src other --map map.json --to b", &["not valid JSON"]);
    sandbox
        .write("recipe.JSON", "```json\n{\"stage\": [{\"kind\": \"rename\", \"add-prefix\": \"p\"}]}\n```");
    sandbox.ok("run src prefixed --recipe recipe.JSON");
    assert_eq!(Vec::from_iter(sandbox.load("prefixed").keys()), ["p.a.weight"]);
}
