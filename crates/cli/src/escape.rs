//! Escapes control characters, because tensor and file names could otherwise send commands to the terminal.

/// Whether `character` is a control character, a line separator or a mark of text direction.
pub fn needs_escape(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` with those characters spelled as in Rust, such as `\u{1b}`.
pub fn for_terminal(text: &str) -> String {
    escape(text, |character| character.escape_default().to_string())
}

/// One line of JSON with those characters as JSON escapes. serde_json escapes only those below U+0020.
pub fn json_for_terminal(line: &str) -> String {
    escape(line, |character| format!(r"\u{:04x}", u32::from(character)))
}

fn escape(text: &str, spell: impl Fn(char) -> String) -> String {
    let mut escaped = String::with_capacity(text.len());
    let mut done = 0;
    for (at, found) in text.match_indices(needs_escape) {
        escaped += &text[done..at];
        escaped.extend(found.chars().map(&spell));
        done = at + found.len();
    }
    escaped + &text[done..]
}
