//! A tokenizer's files and a model card, as they become a GGUF's keys, and the files that come back from those.

use std::collections::BTreeMap;

use ckptforge_engine::{Config, PlanContext, SideFile};
use ckptforge_gguf::tokenizer::{self, Vocabulary};
use ckptforge_gguf::{Gguf, general};
use walkdir::WalkDir;

use crate::bundle::{self, file};
use crate::runs::Outcome;

const CONFIG: &str =
    r#"{"model_type": "llama", "eos_token_id": [1], "_name_or_path": "org/tiny-1b7-chat-v0.1"}"#;

const SETTINGS: &str = r#"{"bos_token": {"content": "<s>"}, "add_bos_token": true, "add_prefix_space": false,
"added_tokens_decoder": {"6": {"content": "<|end|>", "special": true}}, "extra_special_tokens": ["b"],
"chat_template": [{"name": "default", "template": "a"}, {"name": "tool use", "template": "b"}]}"#;

const BYTE_LEVEL: &str = r#"{"added_tokens": [{"id": 0, "content": "<s>", "special": true, "lstrip": true}],
"normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
{"type": "Digits", "individual_digits": true}, {"type": "ByteLevel", "use_regex": true}]},
"post_processor": {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {}}],
"pair": [{"Sequence": {}}, {"SpecialToken": {"id": "<s>"}}, {"Sequence": {}}]},
"model": {"type": "BPE", "vocab": {"a": 1, "b": 2, "ab": 3, "aab": 4}, "merges": ["a b", ["a", "ab"]]}}"#;

const BYTE_FALLBACK: &str = r#"{"added_tokens": [{"id": 4, "content": "▁▁"}],
"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
"model": {"byte_fallback": true, "vocab": {"<s>": 0, "<0x0A>": 1, "▁": 2, "b": 3, "▁▁": 4}, "merges": ["▁ ▁"]}}"#;

/// Three pieces, the model type BPE, and a normalizer that keeps spaces.
const SENTENCEPIECE: &[u8] =
    b"\x0a\x07\x0a\x03<u>\x18\x02\x0a\x03\x0a\x01a\x0a\x09\x0a\x02aa\x15\0\0\x80\xbf\x12\x02\x18\x02\x1a\x02\x20\0";

const CARD: &str = "---\nlicense: mit\ntags: [a, 1]\nbase_model: org/base-v2\ndatasets:\n- name: text\n---\n";

pub fn seeds() -> Vec<Vec<u8>> {
    let common = [
        file("config.json", CONFIG),
        file("tokenizer_config.json", SETTINGS),
        file("added_tokens.json", r#"{"<x>": 7}"#),
        file("generation_config.json", r#"{"top_k": 20, "temperature": 0.6}"#),
        file("README.md", CARD),
    ]
    .concat();
    let tokenizers = [
        file("tokenizer.json", BYTE_LEVEL),
        [file("tokenizer.json", BYTE_FALLBACK), file("chat_template.jinja", "a\r\n")].concat(),
        file("tokenizer.model", SENTENCEPIECE),
        [file("tokenizer.json", BYTE_FALLBACK), file("tokenizer.model", SENTENCEPIECE)].concat(),
    ];
    tokenizers.map(|tokenizer| [common.clone(), tokenizer].concat()).into()
}

pub fn run(input: &[u8]) -> Outcome {
    bundle::unpack(input);
    let mut files = BTreeMap::new();
    for entry in WalkDir::new(".").into_iter().flatten().filter(|entry| entry.file_type().is_file()) {
        let name = entry.path().strip_prefix(".")?.to_string_lossy().into_owned();
        files.insert(name, SideFile::Copied(entry.into_path()));
    }
    let mut config = Config::read(Config::FILE.as_ref())?;
    let context = &mut PlanContext::default();
    general::export("tiny", &files, &config, &Gguf::default(), context).expect("a bad card only warns");

    let vocabulary = Vocabulary { size: 16 };
    let keys = tokenizer::export(&files, &config, &vocabulary, None, context)?;
    let rebuilt = tokenizer::import(&keys, &mut config, context).expect("our own keys are read");
    tokenizer::export(&rebuilt, &config, &vocabulary, None, context)?;
    Ok(())
}
