//! The YAML at the top of a model card.

use yaml_rust2::parser::Parser;
use yaml_rust2::{Event, ScanError, Yaml, YamlLoader};

use crate::limits::NESTING;

/// The line before and after the YAML.
pub const FENCE: &str = "---";

/// In words that follow a name for the front matter.
#[derive(Debug, thiserror::Error)]
pub enum YamlError {
    #[error("is not valid: {0}")]
    Invalid(#[from] ScanError),
    #[error("has an alias, or is nested too deeply")]
    TooComplex,
}

/// Splits a card into its front matter, if it has any, and the rest.
pub fn split(card: &str) -> (&str, &str) {
    let mut lines = card.trim_start().split_inclusive('\n');
    let Some(first) = lines.next().filter(|line| line.trim_end() == FENCE) else { return ("", card) };
    let start = card.len() - card.trim_start().len() + first.len();
    let mut end = start;
    for line in lines {
        if line.trim_end() == FENCE {
            return (&card[start..end], &card[end + line.len()..]);
        }
        end += line.len();
    }
    ("", card)
}

/// Parses what lies between the fences. Front matter without content is null.
pub fn parse(text: &str) -> Result<Yaml, YamlError> {
    // Authors indent with tabs, which YAML forbids.
    let text = text.replace('\t', "  ");
    check_complexity(&text)?;
    let first = YamlLoader::load_from_str(&text)?.into_iter().next();
    Ok(first.filter(|values| !values.is_badvalue()).unwrap_or(Yaml::Null))
}

/// An alias can stand for a whole tree, and the loader recurses, so either could exhaust memory.
fn check_complexity(text: &str) -> Result<(), YamlError> {
    let mut parser = Parser::new_from_str(text);
    let mut depth = 0;
    loop {
        match parser.next_token()?.0 {
            Event::StreamEnd => return Ok(()),
            Event::SequenceStart(..) | Event::MappingStart(..) => depth += 1,
            Event::SequenceEnd | Event::MappingEnd => depth -= 1,
            Event::Alias(_) => return Err(YamlError::TooComplex),
            _ => {}
        }
        NESTING.check(depth).map_err(|_| YamlError::TooComplex)?;
    }
}
