//! TOML, read as JSON's values.

use serde_json::Value;
use toml_parser::Source;
use toml_parser::lexer::TokenKind;

use super::mistakes;
use super::text::line_at;
use crate::error::Fault;
use crate::limits::{DOCUMENT_ITEMS, Exceeded, NESTING};

pub(super) fn parse(text: &str) -> Result<Value, Fault> {
    check_limits(text)?;
    ::toml::from_str(text).map_err(|error: ::toml::de::Error| {
        let line = line_at(text, error.span().map_or(0, |span| span.start));
        let source = text.lines().nth(line - 1).unwrap_or_default().trim();
        let shown: String = source.chars().take(60).collect();
        let advice = mistakes::in_toml(source, error.message());
        Fault::Syntax { line, problem: format!("{} in `{shown}`{advice}", error.message()) }
    })
}

/// Bounds the tokens and the nesting before parsing. The toml crate holds every token in memory, and it
/// limits brackets and dotted keys separately, although their depths multiply.
fn check_limits(text: &str) -> Result<(), Exceeded> {
    let mut opened = Vec::new();
    let mut depth = 0;
    for (count, token) in Source::new(text).lex().enumerate() {
        match token.kind() {
            TokenKind::Dot => depth += 1,
            TokenKind::LeftSquareBracket | TokenKind::LeftCurlyBracket => {
                depth += 1;
                opened.push(depth);
            }
            TokenKind::RightSquareBracket | TokenKind::RightCurlyBracket => {
                opened.pop();
            }
            TokenKind::Comma | TokenKind::Newline => depth = opened.last().copied().unwrap_or(0),
            _ => {}
        }
        NESTING.check(depth)?;
        DOCUMENT_ITEMS.check(count)?;
    }
    Ok(())
}
