//! Names come from files, and must not be able to drive the terminal.

/// Control characters, and those that reorder or break the text around them.
pub fn is_harmful(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// For people: such characters as Rust spells them.
pub fn harmless(text: &str) -> String {
    escape(text, |character| character.escape_default().to_string())
}

/// For one line of JSON, which keeps its meaning. serde_json escapes only the first 32 characters.
pub fn harmless_json(line: &str) -> String {
    escape(line, |character| format!(r"\u{:04x}", u32::from(character)))
}

fn escape(text: &str, spell: impl Fn(char) -> String) -> String {
    let (mut escaped, mut done) = (String::with_capacity(text.len()), 0);
    for (at, harmful) in text.match_indices(is_harmful) {
        escaped += &text[done..at];
        escaped.extend(harmful.chars().map(&spell));
        done = at + harmful.len();
    }
    escaped + &text[done..]
}
