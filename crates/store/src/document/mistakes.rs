//! Names the usual mistakes of a file that was typed by hand, where a parser only says that a token is unexpected.

use std::sync::LazyLock;

use regex::Regex;

use super::numbers::non_finite_literal;

const CURLY_QUOTES: [char; 4] = ['“', '”', '‘', '’'];
const STRAIGHTEN: &str = "; replace the curly quotes with straight ones";

/// What to append to the error for JSON that stops being valid where `rest` begins.
pub(super) fn in_json(rest: &str) -> &'static str {
    const PYTHON: [&str; 7] = ["'", "r'", "r\"", "(", "True", "False", "None"];
    if rest.starts_with(CURLY_QUOTES) {
        STRAIGHTEN
    } else if rest.starts_with('\\') {
        r"; in JSON a backslash is written twice, as in `\\d+`"
    } else if rest.starts_with("```") {
        "; remove the code fence"
    } else if PYTHON.iter().any(|start| rest.starts_with(start)) {
        "; this is Python's syntax, so write the value with `json.dump`"
    } else {
        ""
    }
}

/// What to append to the parser's `message` about a `line` of TOML.
pub(super) fn in_toml(line: &str, message: &str) -> &'static str {
    if line.contains('\\') && (message.contains("escape") || message.contains("unicode")) {
        "; put a path or a regex in single quotes, where a backslash is no escape"
    } else if line.contains(CURLY_QUOTES) {
        STRAIGHTEN
    } else if line.contains(':') && !line.contains('=') && message.contains("expected `=`") {
        "; this must be TOML, with `key = value`, and not YAML"
    } else {
        ""
    }
}

/// serde's message about a value of the wrong type, without Rust's names for types.
pub fn describe_mismatch(error: &serde_json::Error) -> String {
    const TYPES: [(&str, &str); 8] = [
        ("u8", "a whole number from 0 to 255"),
        ("u32", "a whole number below 2^32"),
        ("u64", "a whole number, 0 or more"),
        ("usize", "a whole number, 0 or more"),
        ("a nonzero usize", "a whole number above 0"),
        ("f32", "a number"),
        ("f64", "a number"),
        ("a sequence", "a list"),
    ];
    // serde shows the string that stands for `NaN` or `Infinity` with its mark escaped.
    static STAND_IN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"string "\\0([^"]+)""#).expect("a valid regex"));
    let message = STAND_IN.replace(&error.to_string(), "`$1`").into_owned();
    let reworded = message.rsplit_once(", expected ").and_then(|(found, expected)| {
        let (_, words) = TYPES.iter().find(|(name, _)| *name == expected)?;
        Some(format!("{found}, expected {words}"))
    });
    reworded.unwrap_or(message)
}

/// A value as its file has it, for a message.
pub fn as_written(value: &serde_json::Value) -> String {
    value.as_str().and_then(non_finite_literal).map_or_else(|| value.to_string(), str::to_owned)
}
