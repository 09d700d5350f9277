//! A tokenizer for the sample language models, whose 256 tokens are the bytes.

use serde_json::{Map, json};

pub const FILE: &str = "tokenizer.json";

/// A byte-level BPE with no merges. It spells a byte that is not printable as a letter from U+0100 on.
pub fn of_bytes() -> String {
    let mut substitutes = '\u{100}'..;
    let spell = |byte: u8| match byte {
        b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF => char::from(byte),
        _ => substitutes.next().expect("an endless range"),
    };
    let vocab: Map<_, _> =
        (0..=u8::MAX).map(spell).zip(0..).map(|(token, id)| (token.into(), json!(id))).collect();
    let byte_level =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "post_processor": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    });
    tokenizer.to_string()
}
