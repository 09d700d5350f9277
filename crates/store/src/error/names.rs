//! Shortens the names in a message, so that they do not bury its cause or its hint.

use std::fmt::Display;

const SHOWN_CHARACTERS: usize = 120;
const SHOWN_NAMES: usize = 3;

/// `text`, or its start and `...` if it is too long to show.
pub fn clipped(text: &str) -> String {
    clipped_to(text, SHOWN_CHARACTERS)
}

/// `text`, or its first `characters` and `...` if it has more.
pub fn clipped_to(text: &str, characters: usize) -> String {
    match text.char_indices().nth(characters) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}

/// The first three of `items`, each clipped, and the count of the rest: `a, b, c and 4 more`.
pub fn some_of(items: &[impl Display]) -> String {
    let shown: Vec<String> = items.iter().take(SHOWN_NAMES).map(|item| clipped(&item.to_string())).collect();
    let shown = shown.join(", ");
    match items.len().saturating_sub(SHOWN_NAMES) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
