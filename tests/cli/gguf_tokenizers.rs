//! Tokenizers and model cards on the way into a GGUF: what is refused, what is warned of, and odd or damaged files.

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::{ATTENTION, MLP, Sandbox, Tensor, assert_says, model_of};

const CAST: &str = "cast src out.gguf --dtype f16 --force";
const TOKENIZER: &str = "src/tokenizer.json";
const SETTINGS: &str = "src/tokenizer_config.json";

/// A one-layer Llama with so many `rows` in its embedding, and a byte-level tokenizer of five tokens.
fn sandbox(rows: usize) -> Sandbox {
    let in_layer = |name: &&str| format!("model.layers.0.{name}.weight");
    let mut model = model_of(ATTENTION.iter().chain(&MLP).map(in_layer), &[8, 8]);
    model.extend(model_of(["input_layernorm", "post_attention_layernorm"].iter().map(in_layer), &[8]));
    model.extend(model_of(["model.norm.weight"], &[8]));
    model.insert(
        "model.embed_tokens.weight".into(),
        Tensor::new(Dtype::BF16, &[rows, 8], &vec![0.5; rows * 8]),
    );
    let sandbox = Sandbox::new();
    sandbox.save("src/model.safetensors", &model);
    let config = json!({
        "model_type": "llama", "vocab_size": rows, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1,
        "num_attention_heads": 1, "tie_word_embeddings": true, "eos_token_id": [4, 0],
    });
    sandbox.write_json("src/config.json", config);
    let tokenizer = json!({
        "added_tokens": [{"id": 4, "content": "</s>", "special": true}],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2, "Ġ": 3}, "merges": [["a", "b"]]},
    });
    sandbox.write_json(TOKENIZER, tokenizer);
    sandbox
}

/// A sandbox whose tokenizer.json has `value` at the dotted `path`.
fn edited(path: &str, value: Value) -> Sandbox {
    let sandbox = sandbox(8);
    sandbox.edit_json(TOKENIZER, |json| *path.split('.').fold(json, |json, key| &mut json[key]) = value);
    sandbox
}

/// Converts with these `options` and back into the folder `back`, and returns the warnings of the two runs.
fn there_and_back(sandbox: &Sandbox, options: &str) -> [Value; 2] {
    [format!("{CAST}{options}"), "dequantize out.gguf back --force".into()]
        .map(|line| sandbox.ok(&line)["warnings"].take())
}

#[test]
fn a_source_without_a_tokenizer_is_told_what_to_add() {
    let sandbox = sandbox(8);
    std::fs::remove_file(sandbox.path(TOKENIZER)).unwrap();
    sandbox.refuses(CAST, &["no tokenizer", "tokenizer.json or tokenizer.model", "--pre-tokenizer none"]);
    sandbox.write("src/tekken.json", "{}");
    sandbox.refuses(CAST, &["only in tekken.json", "save_pretrained"]);

    assert_eq!(there_and_back(&sandbox, " --pre-tokenizer none"), [json!([]), json!([])]);
    assert!(!sandbox.path("back/tokenizer.json").exists());
}

#[test]
fn an_unknown_pre_tokenizer_is_shown_and_can_be_named() {
    let split = json!({"type": "Split", "pattern": {"Regex": "[xyz]+"}, "behavior": "Isolated"});
    let steps =
        json!({"type": "Sequence", "pretokenizers": [split, {"type": "ByteLevel", "use_regex": false}]});
    let sandbox = edited("pre_tokenizer", steps);
    sandbox.refuses(CAST, &["[xyz]+", "--pre-tokenizer NAME"]);
    sandbox.refuses(&format!("{CAST} --pre-tokenizer qwen"), &["none called `qwen`", "qwen2"]);

    let [there, back] = there_and_back(&sandbox, " --pre-tokenizer Falcon");
    assert_eq!(there, json!([]));
    assert_says(&back, &["no tokenizer is written", "`falcon`"]);
    assert!(!sandbox.path("back/tokenizer.json").exists());
    assert_eq!(sandbox.json("back/config.json")["eos_token_id"], 4);

    // The name can be mended in the GGUF itself.
    sandbox.refuses("cast out.gguf mended.gguf --dtype f16 --pre-tokenizer none", &["only renames"]);
    sandbox.ok("cast out.gguf mended.gguf --dtype f16 --pre-tokenizer llama3");
    sandbox.ok("dequantize mended.gguf mended");
    assert_eq!(sandbox.json("mended/tokenizer.json")["model"]["ignore_merges"], true);
}

#[test]
fn what_llama_cpp_would_not_reproduce_is_refused_unless_the_user_insists() {
    let two_tokens =
        json!([{"SpecialToken": {"id": "a"}}, {"SpecialToken": {"id": "b"}}, {"Sequence": {"id": "A"}}]);
    for (path, value, word) in [
        ("normalizer", json!({"type": "Sequence", "normalizers": [{"type": "Lowercase"}]}), "Lowercase"),
        ("post_processor", json!({"type": "TemplateProcessing", "single": two_tokens}), "post-processor"),
    ] {
        let sandbox = edited(path, value);
        sandbox.refuses(CAST, &[word, "--pre-tokenizer gpt-2"]);
        assert_says(&sandbox.ok(&format!("{CAST} --pre-tokenizer gpt-2"))["warnings"], &[word]);
    }
}

#[test]
fn a_tokenizer_of_another_kind_or_with_a_fault_is_refused() {
    for (path, value, word) in [
        ("model", json!({"type": "Unigram", "vocab": [["a", -1.0]]}), "its model is Unigram"),
        ("model.end_of_word_suffix", json!("</w>"), "marks the parts of a word"),
        ("pre_tokenizer", json!({"type": "Whitespace"}), "neither a ByteLevel step"),
        ("pre_tokenizer.add_prefix_space", json!(true), "knows no pre-tokenizer"),
        ("model.vocab", json!({}), "no tokens"),
        ("model.vocab.c", json!(1), "two tokens have the id 1"),
        ("model.vocab.c", json!(-1), "invalid value"),
        ("model.vocab.c", json!(u64::MAX), "only 8 rows"),
        ("model.vocab.[PAD7]", json!(5), "`[PAD7]` under the ids 5 and 7"),
        ("model.merges", json!(["b a"]), "the merge `b a`"),
        ("model.merges", json!(["a b ab"]), "a merge of two tokens"),
        ("model.merges", json!([["a"]]), "invalid length"),
        ("model.merges", json!([["a", "b", "ab"]]), "damaged"),
        ("added_tokens", json!([{"content": "<x>"}]), "`id`"),
    ] {
        edited(path, value).refuses(CAST, &[word]);
    }
}

#[test]
fn a_damaged_file_is_refused_by_its_name() {
    let pointer = "version https://git-lfs.github.com/spec/v1\n";
    for (file, contents, word) in [
        ("tokenizer.json", r#"{"model": {"vocab": {"a"#, "line 1"),
        ("tokenizer.json", pointer, "LFS"),
        ("tokenizer.model", pointer, "LFS"),
        ("tokenizer.model", "", "no SentencePiece model"),
        ("tokenizer.model", "IQ== 0\nIg== 1\n", "no SentencePiece model"),
        ("tokenizer.model", "\n\x03\n\x01a\n\x7f", "no SentencePiece model"),
        ("tokenizer_config.json", r#"{"chat_template": 7}"#, "chat_template"),
        ("tokenizer_config.json", r#"{"added_tokens_decoder": {"x": {"content": "a"}}}"#, "lacks an id"),
        ("added_tokens.json", r#"{"<x>": "5"}"#, "has no id"),
    ] {
        let sandbox = sandbox(8);
        if file == "tokenizer.model" {
            std::fs::remove_file(sandbox.path(TOKENIZER)).unwrap();
        }
        sandbox.write(&format!("src/{file}"), contents);
        sandbox.refuses(CAST, &[file, word]);
    }
}

#[test]
fn what_a_gguf_cannot_hold_is_warned_of() {
    for (path, value, word) in [
        ("added_tokens", json!([{"id": 8, "content": "<image>"}]), "left out: <image>"),
        ("added_tokens", json!([{"id": 1, "content": "<x>"}]), "its id 1 is another token's"),
        ("added_tokens", json!([{"id": 4, "content": "<x>", "rstrip": true}]), "`rstrip`"),
        ("model.ignore_merges", json!(true), "`ignore_merges` is true"),
    ] {
        assert_says(&edited(path, value).ok(CAST)["warnings"], &[word]);
    }
}

#[test]
fn a_fault_that_changes_no_id_only_warns() {
    let nested = format!("---\ntags:\n{}a\n---\n", "- ".repeat(100_000));
    for (file, contents, word) in [
        ("README.md", "---\ntags: [a\n---\n", "not valid"),
        ("README.md", "---\na: &a [b, b]\ntags: [*a, *a]\n---\n", "alias"),
        ("README.md", &nested, "nested too deeply"),
        ("generation_config.json", "{", "sampling defaults"),
        ("generation_config.json", r#"{"top_k": 2.5}"#, "`top_k` has the wrong type"),
        ("tokenizer_config.json", r#"{"eos_token": "<end>"}"#, "`<end>` is not in the vocabulary"),
        ("chat_template.json", r#"{"chat_template": {"a b": "1", "a-b": "2"}}"#, "left out: a-b"),
    ] {
        let sandbox = sandbox(8);
        sandbox.write(&format!("src/{file}"), contents);
        assert_says(&sandbox.ok(CAST)["warnings"], &[word]);
    }
}

#[test]
fn files_saved_on_windows_give_the_same_tokenizer() {
    let sandbox = sandbox(8);
    sandbox.write(SETTINGS, "{\n\"eos_token\": \"</s>\"\n}\n");
    sandbox.write("src/chat_template.jinja", "one\ntwo\n");
    sandbox.write("src/README.md", "---\nlicense: tiny-licence\n---\n");
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "README.md"] {
        let path = format!("src/{name}");
        let text = String::from_utf8(sandbox.read(&path)).unwrap();
        sandbox.write(&path, format!("\u{feff}{}", text.replace('\n', "\r\n")));
    }
    assert_eq!(there_and_back(&sandbox, ""), [json!([]), json!([])]);
    assert_eq!(sandbox.read("back/chat_template.jinja"), b"one\ntwo\n");
    assert_eq!(sandbox.json("back/tokenizer_config.json")["eos_token"], "</s>");
    let model = &sandbox.json("back/tokenizer.json")["model"];
    assert_eq!(model["vocab"], json!({"a": 0, "b": 1, "ab": 2, "Ġ": 3, "</s>": 4}));
    assert_eq!(model["merges"], json!([["a", "b"]]));
    assert_says(&String::from_utf8_lossy(&sandbox.read("out.gguf")), &["tiny-licence"]);
}

/// Gemma 3's tokenizer.json has 262144 tokens and half a million merges, in 33 MB.
#[cfg(target_os = "linux")]
#[test]
fn a_tokenizer_as_large_as_gemmas_converts_in_128_mib() {
    const LETTERS: u32 = 64;
    let letter = |number: u32| char::from_u32(0x4e00 + number % LETTERS).unwrap();
    let mut tokens = Vec::new();
    let mut merges = Vec::new();
    for length in 1..=3 {
        for number in 0..LETTERS.pow(length) {
            let token: String = (0..length).map(|place| letter(number / LETTERS.pow(place))).collect();
            merges.extend(token.char_indices().skip(1).map(|(at, _)| json!(token.split_at(at))));
            tokens.push(token);
        }
    }
    let sandbox = sandbox(tokens.len());
    let vocab: Value = tokens.into_iter().zip(0..).collect();
    let count = merges.len();
    let tokenizer = json!({
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "model": {"type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": merges},
    });
    sandbox.write(TOKENIZER, format!("{tokenizer:#}"));
    assert!(sandbox.read(TOKENIZER).len() > 30_000_000);

    // The limit is on what the child may allocate, in KiB.
    sandbox.write("limited.sh", "ulimit -d 131072 && exec \"$@\"");
    for line in [CAST, "dequantize out.gguf back"] {
        let mut command = sandbox.program("sh", "limited.sh");
        command.arg(env!("CARGO_BIN_EXE_ckptforge")).args(line.split(' ')).args(["--threads", "2"]);
        crate::support::report_of(command, 0);
    }
    assert_eq!(sandbox.json("back/tokenizer.json")["model"]["merges"].as_array().unwrap().len(), count);
}

#[test]
fn an_empty_chat_template_is_no_template() {
    let sandbox = sandbox(8);
    sandbox.ok(CAST);
    let without = sandbox.read("out.gguf");
    sandbox.write("src/chat_template.jinja", "");
    sandbox.ok(CAST);
    assert!(sandbox.read("out.gguf") == without);
}

#[test]
fn a_config_that_was_edited_wrongly_is_told_what_it_says() {
    let sandbox = sandbox(8);
    let config = String::from_utf8(sandbox.read("src/config.json")).unwrap();
    sandbox.write("src/config.json", config.replacen('{', r#"{"rope_theta": NaN, "#, 1));
    sandbox.refuses(CAST, &["`rope_theta` is NaN"]);
    sandbox.write("src/config.json", config.replace(r#""model_type":"llama","#, ""));
    sandbox.refuses(CAST, &["the config has no model_type"]);
}
