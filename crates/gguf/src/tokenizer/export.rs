//! From a tokenizer's files to its keys.

use ckptforge_engine::{Config, Error, PlanContext, Result, clipped, limits};
use ckptforge_store::gguf::{Keys, Value};

use super::error::TokenizerError;
use super::files::{self, Files, Source};
use super::json::TokenizerJson;
use super::quirks::QUIRKS;
use super::tokens::{Kind, Tokens};
use super::{byte_fallback, byte_level, chat, keys, pre_tokenizers, sentencepiece, special};

/// The `--pre-tokenizer` for a file without a vocabulary, which is also llama.cpp's name for that tokenizer.
pub const NO_VOCABULARY: &str = "none";

/// What a model's family says of its tokenizer.
pub struct Vocabulary {
    /// The rows of the embedding. A tokenizer with fewer tokens is padded to this.
    pub size: usize,
}

/// `pre_tokenizer` is the user's `--pre-tokenizer`.
pub fn export(
    files: &Files,
    config: &Config,
    vocabulary: &Vocabulary,
    pre_tokenizer: Option<&str>,
    context: &mut PlanContext,
) -> Result<Keys> {
    let chosen = pre_tokenizer.map(known_name).transpose()?;
    if chosen == Some(NO_VOCABULARY) {
        return Ok(Keys::from([(keys::MODEL.into(), NO_VOCABULARY.into())]));
    }
    limits::DOCUMENT_ITEMS.check(vocabulary.size).map_err(|limit| Error::beyond("the vocabulary", limit))?;
    let mut json = files::read_json(files)?;
    let settings = files::read_object(files, files::SETTINGS)?;
    let source = Source { files, config, settings, rows: vocabulary.size, chosen };

    let mut keys = Keys::new();
    let mut tokens = read_tokens(&source, json.as_mut(), &mut keys, context)?;
    let is_sentencepiece = keys[keys::MODEL].as_str() == Some(keys::SENTENCEPIECE);
    tokens.write(is_sentencepiece, &mut keys, context)?;
    let adds_bos = is_sentencepiece || keys[keys::PRE].as_str().is_some_and(pre_tokenizers::adds_bos);
    special::write(&source, json.as_ref(), &tokens, adds_bos, &mut keys, context)?;
    chat::write(&source, &mut keys, context)?;
    if let Some(flag) = source.flag("clean_up_tokenization_spaces") {
        keys.insert(keys::CLEAN_SPACES.into(), flag.into());
    }
    if QUIRKS.llamas.iter().any(|llama| llama == source.model_type()) {
        add_llama_keys(&source, is_sentencepiece, &mut keys);
    }
    Ok(keys)
}

/// Gives the `keys` of an existing GGUF another pre-tokenizer. Early files have none, and so split text wrongly.
pub fn override_pre(keys: &mut Keys, name: &str) -> Result<()> {
    let name = known_name(name)?;
    if name == NO_VOCABULARY || keys.get(keys::MODEL).and_then(Value::as_str) != Some(keys::BYTE_LEVEL) {
        return Err(TokenizerError::NotOverridable.into());
    }
    keys.insert(keys::PRE.into(), name.into());
    Ok(())
}

fn known_name(name: &str) -> Result<&'static str, TokenizerError> {
    let known = pre_tokenizers::known_names();
    let found = known.iter().chain(&[NO_VOCABULARY]).find(|own| own.eq_ignore_ascii_case(name));
    found.copied().ok_or_else(|| TokenizerError::UnknownName { name: clipped(name), known: known.join(", ") })
}

/// Chooses the kind of tokenizer, and writes the keys that depend on it.
fn read_tokens(
    source: &Source,
    json: Option<&mut TokenizerJson>,
    keys: &mut Keys,
    context: &mut PlanContext,
) -> Result<Tokens> {
    let unsupported = |kind: &str| TokenizerError::Unsupported { file: files::JSON, kind: clipped(kind) };
    if let Some(kind) = json.as_ref().and_then(|json| json.model.other_kind()) {
        return Err(unsupported(kind).into());
    }
    match (json, source.files.get(files::MODEL)) {
        (Some(json), _) if json.is_byte_level() => byte_level::read(source, json, keys, context),
        (Some(json), Some(file)) => {
            // The tokenizer.model has the tokens too, with their scores.
            json.model = Default::default();
            let model = sentencepiece::read(source, file, Some(json), keys, context)?;
            let adds_space = byte_fallback::adds_space(source, json, &model.tokens, keys, context)?;
            write_sentencepiece(source, model.tokens, adds_space, keys, context)
        }
        (Some(json), None) if json.model.byte_fallback => {
            let tokens = byte_fallback::read(source, json, context)?;
            let adds_space = byte_fallback::adds_space(source, json, &tokens, keys, context)?;
            write_sentencepiece(source, tokens, adds_space, keys, context)
        }
        (Some(_), None) => Err(unsupported("BPE with neither a ByteLevel step nor `byte_fallback`").into()),
        (None, Some(file)) => {
            let model = sentencepiece::read(source, file, None, keys, context)?;
            write_sentencepiece(source, model.tokens, model.adds_space, keys, context)
        }
        (None, None) => {
            let mut others = ["tekken.json", "vocab.json", "tiktoken.model", "spiece.model"].into_iter();
            let other = others.find(|name| source.files.contains_key(*name));
            Err(other.map_or(TokenizerError::Missing, TokenizerError::OnlyIn).into())
        }
    }
}

/// Writes the keys of a SentencePiece vocabulary from either file, and hands its tokens back.
fn write_sentencepiece(
    source: &Source,
    tokens: Tokens,
    adds_space: bool,
    keys: &mut Keys,
    context: &mut PlanContext,
) -> Result<Tokens> {
    if let Some(name) = source.chosen.filter(|name| *name != keys::NO_PRE) {
        return Err(TokenizerError::NameIgnored(name.into()).into());
    }
    keys.insert(keys::MODEL.into(), keys::SENTENCEPIECE.into());
    keys.insert(keys::PRE.into(), keys::NO_PRE.into());
    // Llama's class in transformers follows this setting, whatever the other files say.
    let class = source.settings.get("tokenizer_class").and_then(|class| class.as_str());
    let is_llama = class.is_some_and(|class| class.starts_with("LlamaTokenizer"));
    let stated = source.flag("add_prefix_space");
    let adds_space = stated.filter(|_| is_llama).unwrap_or(adds_space);
    if !adds_space || stated.is_some() {
        keys.insert(keys::ADD_SPACE_PREFIX.into(), adds_space.into());
    }
    if adds_space && keys.get(keys::PREPEND_SCHEME).and_then(Value::as_str) == Some("first") {
        context.warn(
            "llama.cpp puts a space after each special token and before a leading space, where this tokenizer \
             (`prepend_scheme` is `first`) puts none, so the next token's id differs there",
        );
    }
    if tokens.iter().all(|(_, token)| token.kind != Kind::Byte) {
        context
            .warn("the tokenizer has no tokens for bytes, so llama.cpp fails on a character that it lacks");
    }
    Ok(tokens)
}

/// Adds what llama.cpp's converter writes only for a Llama.
fn add_llama_keys(source: &Source, is_sentencepiece: bool, keys: &mut Keys) {
    // With byte-level BPE, this key would only make llama.cpp drop a space in decoding if it were true.
    if !is_sentencepiece && source.flag("add_prefix_space") == Some(false) {
        keys.insert(keys::ADD_SPACE_PREFIX.into(), false.into());
    }
    for defaults in QUIRKS.defaults.iter().filter(|defaults| defaults.size == source.rows) {
        let flags = defaults.flags.iter().map(|(name, flag)| (name, Value::from(*flag)));
        let ids = defaults.ids.iter().map(|(name, id)| (name, Value::from(*id)));
        for (name, value) in flags.chain(ids) {
            keys.entry(format!("{}{name}", keys::PREFIX)).or_insert(value);
        }
    }
}
