//! The files of a model's folder that describe its tokenizer.

use std::collections::BTreeMap;

use ckptforge_engine::{Config, Error, InputFile, PlanContext, Result, SideFile, clipped, limits};
use serde::Deserialize;
use serde_json::Value;

use super::error::{TokenizerError, damaged};
use super::json::{AddedToken, TokenizerJson};

pub const JSON: &str = "tokenizer.json";
pub const MODEL: &str = "tokenizer.model";
pub const SETTINGS: &str = "tokenizer_config.json";
pub const ADDED_TOKENS: &str = "added_tokens.json";

pub type Files = BTreeMap<String, SideFile>;

/// What both kinds of tokenizer read.
pub struct Source<'a> {
    pub files: &'a Files,
    /// The model's config.
    pub config: &'a Config,
    /// tokenizer_config.json, which is empty if there is none.
    pub settings: Config,
    /// The rows of the embedding.
    pub rows: usize,
    /// The user's `--pre-tokenizer`.
    pub chosen: Option<&'a str>,
}

pub fn read_model(file: &SideFile) -> Result<Vec<u8>> {
    let path = match file {
        SideFile::Copied(path) => path,
        SideFile::Text(text) => return Ok(text.as_bytes().into()),
        SideFile::Bytes(bytes) => return Ok(bytes.clone()),
    };
    let file = InputFile::open(path)?;
    limits::DOCUMENT_BYTES.check(file.size()).map_err(|limit| Error::beyond(MODEL, limit))?;
    let mut bytes = vec![0; file.size() as usize];
    file.read_at(0, &mut bytes)?;
    Ok(bytes)
}

pub fn read_json(files: &Files) -> Result<Option<TokenizerJson>> {
    let Some(file) = files.get(JSON) else { return Ok(None) };
    Ok(Some(serde_json::from_str(&file.read_text()?).map_err(|error| damaged(JSON, error))?))
}

/// The JSON object in the file `name`, or an empty one if there is no such file.
pub fn read_object(files: &Files, name: &str) -> Result<Config> {
    files.get(name).map_or_else(|| Ok(Config::default()), |file| file.read_object(name))
}

impl Source<'_> {
    pub fn model_type(&self) -> &str {
        self.config.get("model_type").and_then(Value::as_str).unwrap_or_default()
    }

    /// A setting that is true or false.
    pub fn flag(&self, name: &str) -> Option<bool> {
        self.settings.get(name)?.as_bool()
    }

    /// The token that the settings name for a `role`, such as `bos`.
    pub fn token_for(&self, role: &str) -> Option<&str> {
        self.settings.get(&format!("{role}_token")).and_then(content)
    }

    /// Every token that the settings name as special.
    pub fn special_tokens(&self) -> Vec<&str> {
        let mut tokens = Vec::new();
        for (name, value) in &self.settings.values {
            match value {
                _ if name.ends_with("_token") => tokens.extend(content(value)),
                _ if !name.ends_with("_special_tokens") => {}
                Value::Array(list) => tokens.extend(list.iter().filter_map(content)),
                Value::Object(named) => tokens.extend(named.values().filter_map(content)),
                _ => {}
            }
        }
        tokens
    }

    /// The added tokens that the settings list.
    pub fn added_in_settings(&self) -> Result<Vec<AddedToken>> {
        let mut tokens = Vec::new();
        let entries = self.settings.get("added_tokens_decoder").and_then(Value::as_object);
        for (id, entry) in entries.into_iter().flatten() {
            let bad =
                || damaged(SETTINGS, format!("the added token `{}` lacks an id or a text", clipped(id)));
            let mut fields = entry.as_object().ok_or_else(bad)?.clone();
            fields.insert("id".into(), id.parse::<usize>().map_err(|_| bad())?.into());
            tokens.push(AddedToken::deserialize(fields).map_err(|_| bad())?);
        }
        Ok(tokens)
    }

    /// The tokens of added_tokens.json, which does not say whether they are special.
    pub fn added_in_own_file(&self) -> Result<Vec<AddedToken>> {
        let mut tokens = Vec::new();
        for (content, id) in read_object(self.files, ADDED_TOKENS)?.values {
            let bad =
                || damaged(ADDED_TOKENS, format!("`{}` has no id that is a whole number", clipped(&content)));
            let id = usize::deserialize(id).map_err(|_| bad())?;
            tokens.push(AddedToken { id, content, ..AddedToken::default() });
        }
        Ok(tokens)
    }

    /// Refuses `what` llama.cpp would not reproduce, or warns of it if the user has chosen a pre-tokenizer. `name` is
    /// the one to suggest.
    pub fn not_reproduced(
        &self,
        file: &'static str,
        what: String,
        name: &str,
        context: &mut PlanContext,
    ) -> Result<()> {
        if self.chosen.is_none() {
            return Err(TokenizerError::NotReproduced { file, what, name: name.into() }.into());
        }
        context
            .warn(format!("{file}: llama.cpp may give other token ids, since it does not reproduce {what}"));
        Ok(())
    }
}

/// The text of a token that is written as a string or as an added token.
fn content(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}
