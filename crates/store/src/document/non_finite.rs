//! Python writes `Infinity` and `NaN` into configs, though they are not JSON. They pass through as marked strings.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::Text;
use super::pasted::STRING;

static BARE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!("{STRING}|(-?Infinity|NaN)")).expect("a valid regex"));
static MARKED: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""\\u0000(-?Infinity|NaN)""#).expect("a valid regex"));

pub(crate) fn mark(text: &Text) -> Text {
    let mark = |found: &Captures| {
        found.get(1).map_or(found[0].to_owned(), |word| format!(r#""\u0000{}""#, word.as_str()))
    };
    Text { text: BARE.replace_all(&text.text, mark).into_owned(), repairs: text.repairs.clone() }
}

pub(crate) fn unmark(json: &str) -> String {
    MARKED.replace_all(json, "$1").into_owned()
}
