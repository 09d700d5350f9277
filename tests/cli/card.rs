//! The model card of a converted model.

use crate::hub_mock::Hub;
use crate::support::*;

const FRONT: &str =
    "---\n# Mine.\nlicense: mit\nbase_model:\n- org/parent\ntags: [chat]\nlanguage: en\n---\n";
const TEXT: &str = "\n# A model\n\nThe author's words.\n";

fn card(sandbox: &Sandbox, folder: &str) -> String {
    String::from_utf8(sandbox.read(&format!("{folder}/README.md"))).unwrap()
}

fn with_card(text: impl AsRef<[u8]>) -> Sandbox {
    let sandbox = Sandbox::with(&llama());
    sandbox.write("src/README.md", text);
    let config = r#"{"model_type": "llama", "tie_word_embeddings": false, "hidden_size": 64, "vocab_size": 100,
        "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}"#;
    sandbox.write("src/config.json", config);
    sandbox
}

#[test]
fn a_lossy_stage_makes_the_card_true_and_keeps_the_authors_text() {
    let sandbox = with_card([FRONT, TEXT].concat());
    Hub::serving(&sandbox, "src").run(&sandbox, "quantize hf://org/model out --format mxfp8 --verify", 0);
    let front =
        "---\n# Mine.\nlicense: mit\nlanguage: en\nbase_model: org/model\nbase_model_relation: quantized\n";
    let out = card(&sandbox, "out");
    assert!(
        out.starts_with(&format!("{front}tags:\n  - chat\n  - mxfp8\n---\n")) && out.ends_with(TEXT),
        "{out}"
    );
    assert_says(
        &out,
        &["Format: mxfp8", "Load it with transformers", r#"{"kind":"quantize","format":"mxfp8"}"#],
    );

    sandbox.ok("dequantize out back");
    let back = card(&sandbox, "back");
    assert!(back.starts_with(front) && back.ends_with(TEXT) && !back.contains("mxfp8"), "{back}");
    assert_eq!(back.matches("## This conversion").count(), 1);

    // The source's parent is not this model's base, and a folder does not say what is.
    sandbox.ok("quantize src local --format mxfp8");
    assert!(!card(&sandbox, "local").contains("base_model"));
    sandbox.ok("quantize src overlay --format mxfp8 --overlay");
    sandbox.ok("apply src overlay applied");
    assert_eq!(sandbox.contents("applied"), sandbox.contents("local"));
    for line in ["rename src same", "compress src same", "cast src same --dtype f32"] {
        sandbox.ok(&format!("{line} --force"));
        assert_eq!(card(&sandbox, "same"), card(&sandbox, "src"));
    }
}

#[test]
fn cards_as_people_save_them_give_the_same_front_matter() {
    let clean = "---\nlicense: mit\ntags:\n- chat\n---\nWords.";
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let old_mac = clean.replace('\n', "\r");
    let others = [
        "---\nlicense: mit\ntags:\n\t- chat\n---\nWords.",
        "\n---\nlicense: mit\ntags: chat\n---  \nWords.",
        "---\n{license: mit, tags: [chat]}\n---\nWords.",
    ];
    for text in [clean, &windows, &old_mac].into_iter().chain(others) {
        let sandbox = with_card(text);
        sandbox.ok("quantize src out --format nvfp4 --strict");
        let out = card(&sandbox, "out");
        assert!(
            out.starts_with("---\nlicense: mit\ntags:\n  - chat\n  - nvfp4\n---\n")
                && out.ends_with("Words."),
            "{out}"
        );
    }
}

#[test]
fn a_card_that_cannot_be_read_loses_nothing() {
    for text in
        [&b"---\nlicense: [mit\n---\nWords."[..], b"---\na: &a [1]\nb: *a\n---\nWords.", b"Caf\xe9 Words."]
    {
        let sandbox = with_card(text);
        assert_says(&sandbox.ok("quantize src out --format nvfp4")["warnings"], &["model card"]);
        let out = sandbox.read("out/README.md");
        assert!(out.starts_with(&text[..text.len() - 6]) && out.ends_with(b"Words."));
    }
}

#[test]
fn an_empty_card_is_copied_without_a_warning() {
    let sandbox = with_card("\n");
    sandbox.ok("quantize src out --format nvfp4 --strict");
    assert_eq!(card(&sandbox, "out"), "\n");
}

#[test]
fn front_matter_may_mention_an_ampersand_but_not_nest_without_end() {
    let sandbox = with_card("---\ntitle: Q &A\n---\n");
    sandbox.ok("quantize src out --format nvfp4 --strict");
    assert!(card(&sandbox, "out").starts_with("---\ntitle: Q &A\ntags:\n  - nvfp4\n---\n"));
    sandbox.write("src/README.md", format!("---\n{}a\n---\n", "- ".repeat(100_000)));
    assert_says(&sandbox.ok("quantize src deep --format nvfp4")["warnings"], &["no plain YAML table"]);
}
