//! From a tokenizer's keys to its files.

use ckptforge_engine::{Config, PlanContext, Result, SideFile, clipped};
use ckptforge_store::gguf::{Array, Keys, Value, ValueType};
use serde_json::json;

use super::byte_level::NAME_SETTING;
use super::export::NO_VOCABULARY;
use super::files::{self, Files};
use super::pre_tokenizers::{self, Definition};
use super::rebuild::{Frame, Pipeline, added_token};
use super::tokens::{ADDED_SCORE, Kind, SPACE_MARK, Token, Tokens, look_up_merges, padding};
use super::{chat, keys, sentencepiece};

/// Each setting of tokenizer_config.json that is a flag, and its key.
const FLAGS: [(&str, &str); 5] = [
    ("add_bos_token", keys::ADD_BOS),
    ("add_eos_token", keys::ADD_EOS),
    ("add_sep_token", keys::ADD_SEP),
    ("add_prefix_space", keys::ADD_SPACE_PREFIX),
    ("clean_up_tokenization_spaces", keys::CLEAN_SPACES),
];

/// Why the keys give no tokenizer.
#[derive(Debug, thiserror::Error)]
enum Unrebuilt {
    #[error("ckptforge rebuilds only the kinds `gpt2` and `llama`, and this one is `{0}`")]
    Kind(String),
    #[error("ckptforge has no definition of its pre-tokenizer, `{0}`")]
    PreTokenizer(String),
    #[error("`{0}` is missing, or has the wrong type, length or values")]
    BadKey(&'static str),
    #[error("{0}")]
    BadMerge(String),
}

/// The files from which transformers builds the same tokenizer. Adds the special tokens' ids to `config` if it lacks them.
pub fn import(keys: &Keys, config: &mut Config, context: &mut PlanContext) -> Result<Files> {
    for (role, key) in keys::ROLES {
        let name = format!("{role}_token_id");
        if let Some(id) = id(keys, key).filter(|_| ["bos", "eos", "pad"].contains(&role))
            && config.get(&name).is_none()
        {
            config.values.insert(name, id.into());
        }
    }
    let Some(kind) = text(keys, keys::MODEL).filter(|kind| ![NO_VOCABULARY, "no_vocab"].contains(kind))
    else {
        return Ok(Files::new());
    };
    Ok(rebuild(keys, kind).unwrap_or_else(|why| {
        context.warn(format!("no tokenizer is written, since {why}; copy its files from the original model"));
        Files::new()
    }))
}

fn text<'a>(keys: &'a Keys, key: &str) -> Option<&'a str> {
    keys.get(key)?.as_str()
}

fn flag(keys: &Keys, key: &str) -> Option<bool> {
    keys.get(key)?.as_bool()
}

/// The id under `key`, if there is such a token. llama.cpp ignores any other.
fn id(keys: &Keys, key: &str) -> Option<usize> {
    let count = keys.get(keys::TOKENS)?.as_array()?.len();
    usize::try_from(keys.get(key)?.as_u64()?).ok().filter(|id| *id < count)
}

fn texts<'a>(keys: &'a Keys, key: &'static str) -> Result<&'a Array, Unrebuilt> {
    let array = keys.get(key).and_then(Value::as_array);
    array.filter(|array| array.kind() == ValueType::String).ok_or(Unrebuilt::BadKey(key))
}

fn rebuild(keys: &Keys, kind: &str) -> Result<Files, Unrebuilt> {
    let is_sentencepiece = match kind {
        keys::SENTENCEPIECE => true,
        keys::BYTE_LEVEL => false,
        other => return Err(Unrebuilt::Kind(clipped(other))),
    };
    let tokens = read_tokens(keys, is_sentencepiece)?;
    let name = text(keys, keys::PRE).unwrap_or(keys::NO_PRE);
    let mut files = chat::files(keys);
    let mut settings = settings(keys, &tokens);

    let pipeline = if is_sentencepiece {
        let adds_space = flag(keys, keys::ADD_SPACE_PREFIX).unwrap_or(true);
        let of_type = tokens.iter().find(|(_, token)| token.kind == Kind::Unknown).map(|(id, _)| id);
        let unknown = of_type.or(id(keys, keys::UNKNOWN_ID)).unwrap_or(0);
        // transformers reads the tokenizer.json, but only a tokenizer.model can hold the scores.
        files.insert(
            files::MODEL.into(),
            SideFile::Bytes(sentencepiece::encode(&tokens, unknown, adds_space)),
        );
        // llama.cpp's converter gives this score to the tokens that the settings list, so they are listed again.
        let listed = tokens.iter().filter(|(_, token)| token.kind.is_added() && token.score == ADDED_SCORE);
        settings["added_tokens_decoder"] =
            listed.map(|(id, token)| (id.to_string(), added_token(token))).collect();
        Pipeline::byte_fallback(&tokens, unknown, adds_space, text(keys, keys::PREPEND_SCHEME))
    } else {
        let definition = Definition::named(name).ok_or_else(|| Unrebuilt::PreTokenizer(clipped(name)))?;
        let merges =
            look_up_merges(texts(keys, keys::MERGES)?, &tokens.ids()).map_err(Unrebuilt::BadMerge)?;
        settings[NAME_SETTING] = name.into();
        Pipeline::byte_level(definition, name, flag(keys, keys::NFC) == Some(true), merges)
    };

    let adds_bos = flag(keys, keys::ADD_BOS).unwrap_or(is_sentencepiece || pre_tokenizers::adds_bos(name));
    let adds_eos = flag(keys, keys::ADD_EOS) == Some(true);
    let id_or = |key, usual| id(keys, key).or(is_sentencepiece.then_some(usual));
    let frame = Frame {
        first: id_or(keys::BOS_ID, keys::USUAL_BOS).filter(|id| adds_bos && tokens.get(*id).is_some()),
        last: id_or(keys::EOS_ID, keys::USUAL_EOS).filter(|id| adds_eos && tokens.get(*id).is_some()),
        separates: flag(keys, keys::ADD_SEP) == Some(true),
    };
    files.insert(files::JSON.into(), SideFile::Text(pipeline.render(&tokens, &frame)));
    files.insert(files::SETTINGS.into(), SideFile::Text(format!("{settings:#}\n")));
    Ok(files)
}

/// The tokens, without those that only fill a row.
fn read_tokens(keys: &Keys, is_sentencepiece: bool) -> Result<Tokens, Unrebuilt> {
    let texts = texts(keys, keys::TOKENS)?;
    let values = |key| keys.get(key).and_then(Value::as_array).map(Array::iter);
    let mut kinds = values(keys::TOKEN_TYPE);
    let mut scores = values(keys::SCORES).filter(|_| is_sentencepiece);
    let mut slots = Vec::with_capacity(texts.len());
    for (id, text) in texts.iter().enumerate() {
        let kind =
            kinds.as_mut().map_or(Some(Kind::Normal), |kinds| Kind::of_number(kinds.next()?.as_u64()?));
        let kind = kind.ok_or(Unrebuilt::BadKey(keys::TOKEN_TYPE))?;
        let score = scores.as_mut().map_or(Some(0.0), |scores| scores.next()?.as_f64());
        let score = score.ok_or(Unrebuilt::BadKey(keys::SCORES))? as f32;
        let mut text: Box<str> = text.as_str().unwrap_or_default().into();
        if is_sentencepiece && kind == Kind::UserDefined && text.trim_start_matches(' ').is_empty() {
            text = text.replace(' ', SPACE_MARK).into();
        }
        let is_padding = text.is_empty() || (kind == Kind::Unused && text == padding(id).text);
        slots.push(if is_padding { None } else { Some(Token { text, score, kind }) });
    }
    let tokens = Tokens::new(slots);
    let count = tokens.iter().count();
    if count == 0 || tokens.ids().len() < count {
        return Err(Unrebuilt::BadKey(keys::TOKENS));
    }
    Ok(tokens)
}

/// The tokenizer_config.json. It names the class that takes a tokenizer.json as it is.
fn settings(keys: &Keys, tokens: &Tokens) -> serde_json::Value {
    let mut settings = json!({"tokenizer_class": "PreTrainedTokenizerFast"});
    for (role, key) in keys::ROLES {
        // transformers would add an ordinary token that is named here, and so cut it out of every text.
        let token = id(keys, key).and_then(|id| tokens.get(id)).filter(|token| token.kind.is_added());
        settings[format!("{role}_token")] = json!(token.map(|token| &token.text));
    }
    for (setting, key) in FLAGS {
        if let Some(flag) = flag(keys, key) {
            settings[setting] = flag.into();
        }
    }
    settings
}
