//! Globs over dotted names. The glob crates know only `/` as a separator, and no ranges of numbers.

use ckptforge_store::limits::{Exceeded, REGEX_BYTES};

use crate::names;

#[derive(Debug, thiserror::Error)]
pub(super) enum GlobError {
    #[error("it is empty")]
    Empty,
    #[error("`{0}` is never closed")]
    Unclosed(char),
    #[error(r"a glob has no `\`; begin a regex with `re:`")]
    Backslash,
    #[error("a range is two rising numbers less than 10000 apart, as in {{0..7}}")]
    Range,
    #[error(transparent)]
    Limit(#[from] Exceeded),
}

/// The regex for a glob. Braces list choices and ranges, as the summary prints them.
pub(super) fn translate(glob: &str) -> Result<String, GlobError> {
    if glob.is_empty() {
        return Err(GlobError::Empty);
    }
    let mut regex = String::new();
    let mut rest = glob;
    while let Some(next) = rest.chars().next() {
        let (fragment, len) = match next {
            '*' if rest.starts_with("**.") && (regex.is_empty() || regex.ends_with('.')) => {
                (r"(?:.*\.)?".into(), 3)
            }
            '*' if rest.starts_with("**") => (".*".into(), 2),
            '*' => ("[^.]*".into(), 1),
            '?' => ("[^.]".into(), 1),
            '[' => {
                let end = rest.find(']').ok_or(GlobError::Unclosed('['))?;
                (rest[..=end].replacen("[!", "[^.", 1), end + 1)
            }
            '{' => {
                let end = rest.find('}').ok_or(GlobError::Unclosed('{'))?;
                (translate_choices(&rest[1..end])?, end + 1)
            }
            '\\' => return Err(GlobError::Backslash),
            _ => (fancy_regex::escape(&rest[..next.len_utf8()]).into_owned(), next.len_utf8()),
        };
        regex.push_str(&fragment);
        REGEX_BYTES.check(regex.len())?;
        rest = &rest[len..];
    }
    Ok(regex)
}

fn translate_choices(choices: &str) -> Result<String, GlobError> {
    let mut regex = String::new();
    for choice in choices.split(',') {
        regex += if regex.is_empty() { "(?:" } else { "|" };
        regex += &translate_choice(choice)?;
        REGEX_BYTES.check(regex.len())?;
    }
    Ok(regex + ")")
}

fn translate_choice(choice: &str) -> Result<String, GlobError> {
    match choice.split_once("..").map(|(first, last)| (names::number(first), names::number(last))) {
        None => translate(choice.trim()),
        Some((Some(first), Some(last))) if first <= last && last - first < 10_000 => {
            Ok((first..=last).map(|number| number.to_string()).collect::<Vec<_>>().join("|"))
        }
        Some(_) => Err(GlobError::Range),
    }
}
