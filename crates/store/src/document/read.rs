//! Chooses a file's syntax, and whether pasted text is repaired.

use std::path::Path;

use serde_json::Value;

use super::json::{self, NonFinite};
use super::numbers::Spellings;
use super::pasted::Pasted;
use super::text::{check_text, read_text};
use super::toml;
use crate::error::{Fault, Result};

/// A parsed file.
#[derive(Debug)]
pub struct Document {
    pub value: Value,
    /// What had to be removed to parse it, such as "a code fence".
    pub repairs: Vec<String>,
    pub(crate) spellings: Spellings,
}

/// Reads a file that the user wrote or named: JSON or TOML, as its name says, and else whichever it is. Pasted text is repaired.
pub fn read(path: &Path) -> Result<Document> {
    let text = read_text(path)?;
    let document = if has_extension(path, "toml") {
        parse_pasted_toml(&text)
    } else if path.to_string_lossy().ends_with("config.json") {
        // A model's config can be given in place of the pattern_dict or the bit map that it holds.
        parse_pasted_json(&text, NonFinite::Keep)
    } else if has_extension(path, "json") {
        parse_pasted_json(&text, NonFinite::Refuse)
    } else {
        // Notepad saves `map.toml.txt`, and a pipe has no extension.
        let has_keys = |document: &Document| document.value.as_object().is_some_and(|keys| !keys.is_empty());
        parse_pasted_json(&text, NonFinite::Refuse)
            .or_else(|fault| parse_pasted_toml(&text).ok().filter(has_keys).ok_or(fault))
    };
    document.map_err(|fault| fault.at(path))
}

/// As [`read`], but the file is TOML unless its name or its first character says JSON.
pub fn read_toml(path: &Path) -> Result<Document> {
    let text = read_text(path)?;
    let is_json = has_extension(path, "json") || text.trim_start().starts_with('{');
    let document =
        if is_json { parse_pasted_json(&text, NonFinite::Refuse) } else { parse_pasted_toml(&text) };
    document.map_err(|fault| fault.at(path))
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

/// Reads JSON that was found in a model's folder, such as its quanto map. Pasted text is not repaired.
pub fn read_generated(path: &Path) -> Result<Document> {
    parse_generated(&read_text(path)?, NonFinite::Refuse).map_err(|fault| fault.at(path))
}

/// Parses TOML that comes from no file.
pub fn toml_from_str(text: &str) -> Result<Document, Fault> {
    check_text(text)?;
    parse_pasted_toml(text)
}

/// Reads a model's config that the user named, whatever the file is called.
pub(crate) fn read_pasted_config(path: &Path) -> Result<Document> {
    parse_pasted_json(&read_text(path)?, NonFinite::Keep).map_err(|fault| fault.at(path))
}

/// Parses a config or an index from a model's folder. A program wrote it, so stray text there is damage.
pub(crate) fn parse_model_json(text: &str) -> Result<Document, Fault> {
    check_text(text)?;
    parse_generated(text, NonFinite::Keep)
}

fn parse_generated(text: &str, non_finite: NonFinite) -> Result<Document, Fault> {
    let uncommented = Pasted::without_hash_comments(text);
    parse_json(&uncommented.text, non_finite, uncommented.repairs)
}

pub(super) fn parse_pasted_json(text: &str, non_finite: NonFinite) -> Result<Document, Fault> {
    let pasted = Pasted::repair_json(text)?;
    parse_json(&pasted.text, non_finite, pasted.repairs)
}

fn parse_json(text: &str, non_finite: NonFinite, mut repairs: Vec<String>) -> Result<Document, Fault> {
    let parsed = json::parse(text, non_finite)?;
    if parsed.has_comments {
        repairs.push("comments".into());
    }
    if parsed.has_trailing_commas {
        repairs.push("trailing commas".into());
    }
    Ok(Document { value: parsed.value, repairs, spellings: parsed.spellings })
}

fn parse_pasted_toml(text: &str) -> Result<Document, Fault> {
    let pasted = Pasted::repair_toml(text);
    Ok(Document {
        value: toml::parse(&pasted.text)?,
        repairs: pasted.repairs,
        spellings: Spellings::default(),
    })
}
