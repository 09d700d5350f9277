//! Escapes control characters, because tensor and file names could otherwise send commands to a terminal or a CI runner.

/// CI runners take what follows this for a command, anywhere in a line.
const OLD_COMMAND: &str = "##[";

/// Whether `character` is a control character, a line separator, a mark of text direction, or none of XML's.
pub fn needs_escape(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

/// `text` with those characters spelled as in Rust, such as `\u{1b}`.
pub fn for_terminal(text: &str) -> String {
    let text =
        escape(text, |character| character.escape_default().to_string()).replace(OLD_COMMAND, r"#\u{23}[");
    // GitHub Actions takes a line for a command if it starts with `::`, even after spaces.
    if text.trim_start().starts_with("::") { text.replacen("::", r":\u{3a}", 1) } else { text }
}

/// One line of JSON with those characters as JSON escapes. serde_json escapes only those below U+0020.
pub fn json_for_terminal(line: &str) -> String {
    escape(line, |character| format!(r"\u{:04x}", u32::from(character))).replace(OLD_COMMAND, r"#\u0023[")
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

/// Escapes `text`, because names come from files and must not be read as Markdown or HTML.
pub fn for_markdown(text: &str) -> String {
    let mut escaped = String::new();
    for character in for_terminal(text).chars() {
        if r"\`*_[]<>|&~$".contains(character) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}
