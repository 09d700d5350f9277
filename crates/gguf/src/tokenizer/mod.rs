//! A tokenizer's files as the keys under `tokenizer.`, and back.
//!
//! llama.cpp has two tokenizers that matter here. `gpt2` is byte-level BPE: ranked merges, after a pre-tokenizer that a
//! key names. `llama` is SentencePiece's BPE: it joins whichever neighbours make the token with the highest score.

mod byte_fallback;
mod byte_level;
mod chat;
mod error;
mod export;
mod files;
mod import;
mod json;
mod keys;
mod pre_tokenizers;
mod quirks;
mod rebuild;
mod sentencepiece;
mod special;
mod tokens;

pub use self::export::{NO_VOCABULARY, Vocabulary, export, override_pre};
pub use self::import::import;
