//! Why a tokenizer's files are refused.

use ckptforge_store::clipped_to;

#[derive(Debug, thiserror::Error)]
pub enum TokenizerError {
    #[error(
        "the source has no tokenizer; put the model's tokenizer.json or tokenizer.model, and its \
         tokenizer_config.json, in a folder with the weights, or pass `--pre-tokenizer none` for a GGUF without a \
         vocabulary"
    )]
    Missing,
    #[error(
        "the source's tokenizer is only in {0}, which ckptforge does not read; add a tokenizer.json, which \
         transformers writes with `AutoTokenizer.from_pretrained(SRC).save_pretrained(SRC)`"
    )]
    OnlyIn(&'static str),
    #[error("{file}: {problem}; the file may be damaged, so download or save it again")]
    Damaged { file: &'static str, problem: String },
    #[error(
        "{file}: its model is {kind}, and ckptforge converts only byte-level BPE and SentencePiece's BPE; \
         `--pre-tokenizer none` writes a GGUF without a vocabulary"
    )]
    Unsupported { file: &'static str, kind: String },
    #[error(
        "tokenizer.json: ckptforge knows no pre-tokenizer of llama.cpp's that splits text as this one does; if there \
         is one, name it with `--pre-tokenizer NAME`. The definition is {0}"
    )]
    UnknownPreTokenizer(String),
    #[error(
        "{file}: llama.cpp would give other token ids, since it does not reproduce {what}; to convert it all the \
         same, pass `--pre-tokenizer {name}`"
    )]
    NotReproduced { file: &'static str, what: String, name: String },
    #[error("--pre-tokenizer: llama.cpp has none called `{name}`; the names are none, {known}")]
    UnknownName { name: String, known: String },
    #[error(
        "--pre-tokenizer: this is a SentencePiece vocabulary, for which llama.cpp would ignore `{0}`; leave the \
         option out"
    )]
    NameIgnored(String),
    #[error(
        "--pre-tokenizer: with a GGUF as SRC, it only renames the pre-tokenizer of a byte-level BPE vocabulary; leave \
         the option out"
    )]
    NotOverridable,
    #[error(
        "{file}: the token `{token}` has the id {id}, but the embedding has only {rows} rows; check that the \
         tokenizer belongs to this model"
    )]
    TooManyTokens { file: &'static str, token: String, id: usize, rows: usize },
    #[error(
        "the tokenizer has `{token}` under the ids {first} and {second}, and llama.cpp loads no vocabulary that \
         repeats a token; rename one of them"
    )]
    Repeated { token: String, first: usize, second: usize },
}

impl From<TokenizerError> for ckptforge_engine::Error {
    fn from(error: TokenizerError) -> Self {
        Self::rejected(error)
    }
}

pub fn damaged(file: &'static str, problem: impl ToString) -> TokenizerError {
    TokenizerError::Damaged { file, problem: shortened(&problem.to_string()) }
}

/// The start of `text`, long enough to show any real pre-tokenizer whole.
pub fn shortened(text: &str) -> String {
    clipped_to(text, 2000)
}
