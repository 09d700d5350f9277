//! Maps and recipes as people have them: saved by any editor, or pasted off a web page.
//!
//! Every step keeps lines where they are, so an error can name the line in the user's file.

mod json;
pub(crate) mod non_finite;
mod pasted;
#[cfg(test)]
mod tests;
mod text;
mod toml;

use std::path::Path;

use serde_json::Value;

pub(crate) use self::text::Text;
use crate::error::{Fault, Result};

/// A parsed file.
#[derive(Debug)]
pub struct Document {
    pub value: Value,
    /// What had to be read past, such as "a byte order mark".
    pub repairs: Vec<String>,
}

/// Reads a file's text, in whichever encoding it has.
pub fn read_text(path: &Path) -> Result<String> {
    Ok(Text::read(path)?.text)
}

/// Reads JSON, or TOML if the file is named so.
pub fn read(path: &Path) -> Result<Document> {
    let is_toml = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"));
    let mut text = Text::read(path)?;
    // A model's config can stand for the pattern_dict or the bit map in it.
    if path.to_string_lossy().ends_with("config.json") {
        text = non_finite::mark(&text);
    }
    if is_toml { parse_toml(text) } else { parse_json(text) }.map_err(|fault| fault.at(path))
}

/// Reads TOML, or JSON if the file is named so or begins as JSON does.
pub fn read_toml(path: &Path) -> Result<Document> {
    let text = Text::read(path)?;
    let is_json = path.extension().is_some_and(|extension| extension == "json")
        || text.text.trim_start().starts_with('{');
    if is_json { parse_json(text) } else { parse_toml(text) }.map_err(|fault| fault.at(path))
}

/// Parses TOML that comes from no file.
pub fn toml_from_str(text: &str) -> Result<Document, Fault> {
    parse_toml(Text::decode(text.as_bytes())?)
}

pub(crate) fn parse_json(mut text: Text) -> Result<Document, Fault> {
    pasted::unwrap_json(&mut text)?;
    let value = json::parse(&mut text)?;
    Ok(Document { value, repairs: text.repairs })
}

fn parse_toml(mut text: Text) -> Result<Document, Fault> {
    pasted::unwrap_toml(&mut text);
    Ok(Document { value: toml::parse(&text.text)?, repairs: text.repairs })
}

/// The number of the line that holds byte `at`.
fn line_at(text: &str, at: usize) -> usize {
    1 + text.bytes().take(at).filter(|byte| *byte == b'\n').count()
}
