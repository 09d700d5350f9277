//! Patterns made of literal text and wildcards, which need no regex engine.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    Byte(u8),
    /// Any one byte.
    One,
    /// Any run of bytes, also an empty one.
    Many,
}

pub(crate) fn literal(text: &str) -> impl Iterator<Item = Token> {
    text.bytes().map(Token::Byte)
}

/// The tokens of a pattern for Python's `fnmatch`, in which `*` crosses dots.
pub(crate) fn from_fnmatch(pattern: &str) -> Vec<Token> {
    let token = |byte| match byte {
        b'*' => Token::Many,
        b'?' => Token::One,
        other => Token::Byte(other),
    };
    pattern.bytes().map(token).collect()
}

/// Whether `tokens` match the whole of `name`.
pub(crate) fn matches(tokens: &[Token], name: &[u8]) -> bool {
    let mut token = 0;
    let mut byte = 0;
    // Only the latest `Many` ever needs to take more, so one place to resume from is enough.
    let mut resume = None;
    while byte < name.len() {
        match tokens.get(token) {
            Some(Token::Many) => {
                token += 1;
                resume = Some((token, byte));
            }
            Some(next) if *next == Token::One || *next == Token::Byte(name[byte]) => {
                token += 1;
                byte += 1;
            }
            _ => {
                let Some((after_many, taken)) = resume else { return false };
                token = after_many;
                byte = taken + 1;
                resume = Some((token, byte));
            }
        }
    }
    tokens[token..].iter().all(|rest| *rest == Token::Many)
}

/// The longest text that every match contains, spelt as [`normalized`] spells names.
///
/// A `One` between two letters or digits counts as a separator, since people write `layers.3` in a
/// regex and mean a dot. Without that, thousands of such patterns would share the text `layers`.
pub(crate) fn required_text(tokens: &[Token]) -> Vec<u8> {
    let is_word =
        |index: usize| matches!(tokens.get(index), Some(Token::Byte(byte)) if byte.is_ascii_alphanumeric());
    let byte_at = |(index, token): (usize, &Token)| match token {
        Token::Byte(byte) => Some(normalized(*byte)),
        Token::One if index > 0 && is_word(index - 1) && is_word(index + 1) => Some(b'.'),
        _ => None,
    };
    let bytes: Vec<Option<u8>> = tokens.iter().enumerate().map(byte_at).collect();
    let longest = bytes.split(Option::is_none).max_by_key(|run| run.len()).unwrap_or_default();
    longest.iter().flatten().copied().collect()
}

/// Spells both separators of a name as a dot.
pub(crate) fn normalized(byte: u8) -> u8 {
    if byte == b'_' { b'.' } else { byte }
}
