//! The names and fixed values of the keys under `tokenizer.ggml.`.

pub const PREFIX: &str = "tokenizer.ggml.";

pub const MODEL: &str = "tokenizer.ggml.model";
pub const PRE: &str = "tokenizer.ggml.pre";
pub const TOKENS: &str = "tokenizer.ggml.tokens";
pub const SCORES: &str = "tokenizer.ggml.scores";
pub const TOKEN_TYPE: &str = "tokenizer.ggml.token_type";
pub const MERGES: &str = "tokenizer.ggml.merges";
pub const ADD_BOS: &str = "tokenizer.ggml.add_bos_token";
pub const ADD_EOS: &str = "tokenizer.ggml.add_eos_token";
pub const ADD_SEP: &str = "tokenizer.ggml.add_sep_token";
pub const ADD_SPACE_PREFIX: &str = "tokenizer.ggml.add_space_prefix";
pub const CLEAN_SPACES: &str = "tokenizer.ggml.clean_spaces";
pub const NFC: &str = "tokenizer.ggml.normalizer.nfc";
pub const PREPEND_SCHEME: &str = "tokenizer.ggml.metaspace.prepend_scheme";
pub const BOS_ID: &str = "tokenizer.ggml.bos_token_id";
pub const EOS_ID: &str = "tokenizer.ggml.eos_token_id";
pub const EOT_ID: &str = "tokenizer.ggml.eot_token_id";
pub const UNKNOWN_ID: &str = "tokenizer.ggml.unknown_token_id";

/// Each role of a special token as transformers calls it, and the key for its id. The misspelling is llama.cpp's.
pub const ROLES: [(&str, &str); 6] = [
    ("bos", BOS_ID),
    ("eos", EOS_ID),
    ("unk", UNKNOWN_ID),
    ("sep", "tokenizer.ggml.seperator_token_id"),
    ("pad", "tokenizer.ggml.padding_token_id"),
    ("mask", "tokenizer.ggml.mask_token_id"),
];

/// The [`MODEL`] of byte-level BPE.
pub const BYTE_LEVEL: &str = "gpt2";
/// The [`MODEL`] of SentencePiece.
pub const SENTENCEPIECE: &str = "llama";
/// The [`PRE`] of SentencePiece, which has no pre-tokenizer.
pub const NO_PRE: &str = "default";
/// The ids that llama.cpp assumes for SentencePiece if no key gives them.
pub const USUAL_BOS: usize = 1;
pub const USUAL_EOS: usize = 2;
