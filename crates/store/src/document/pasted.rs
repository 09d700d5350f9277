//! Takes off what a web page puts around a file: fences, table bars, line numbers, a title.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::Text;
use crate::error::Fault;

/// A quoted string. One that is never closed matches too, since searching again from each later quote
/// would take quadratic time.
pub(super) const STRING: &str = r#""(?:[^"\\\n]|\\.)*"?"#;

/// A space that neither format knows.
const SPACE: &str = r"(?<space>[\u{a0}\u{200b}\u{feff}])";

/// These match strings and comments, to be left alone, and in groups what may be blanked outside them.
static IN_JSON: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(&format!(r"{STRING}|//.*|/\*(?s:.*?)(?:\*/|\z)|(?<hash>#.*)|{SPACE}")).expect("a valid regex")
});
static IN_TOML: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!(r"{STRING}|'[^'\n]*'?|#.*|{SPACE}")).expect("a valid regex"));

static LINE_NUMBER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^\s*([0-9]{1,9})(?:\s*[|:.])?").expect("a valid regex"));

/// Removes the wrapping that any kind of file can get.
fn unwrap_page(text: &mut Text, syntax: &LazyLock<Regex>) {
    blank_out(text, syntax, "invisible characters", "space", &['\u{a0}', '\u{200b}', '\u{feff}']);
    if text.text.contains("```") {
        text.change_lines(
            "a code fence",
            |_, line| if line.trim_start().starts_with("```") { "" } else { line },
        );
    }
    if text.text.lines().any(is_table_row) {
        text.change_lines("table bars", |_, line| if is_table_row(line) { table_cell(line) } else { line });
    }
    if let Some(first) = first_numbered_line(&text.text) {
        text.change_lines("line numbers", |at, line| match LINE_NUMBER.find(line) {
            Some(number) if at >= first => &line[number.end()..],
            _ => line,
        });
    }
}

fn is_table_row(line: &str) -> bool {
    line.trim_start().starts_with('|') && line.trim_end().ends_with('|')
}

/// A row without its outer bars and empty cells. Bars further in may belong to a regex.
fn table_cell(line: &str) -> &str {
    let cell = line.trim_matches(|character: char| character == '|' || character.is_whitespace());
    let is_rule = cell.chars().all(|character| "-:| ".contains(character));
    if is_rule { "" } else { cell }
}

/// The line from which on every line begins with the next number, counting from 1.
fn first_numbered_line(text: &str) -> Option<usize> {
    let number = |line: &str| LINE_NUMBER.captures(line)?[1].parse::<usize>().ok();
    let first = text.lines().take(10).position(|line| number(line) == Some(1))?;
    let numbers: Vec<_> =
        text.lines().skip(first).filter(|line| !line.trim().is_empty()).map(number).collect();
    (numbers.len() > 1 && numbers.iter().zip(1..).all(|(found, expected)| *found == Some(expected)))
        .then_some(first)
}

pub(super) fn unwrap_toml(text: &mut Text) {
    unwrap_page(text, &IN_TOML);
    text.change_lines("// comments", |_, line| if line.trim_start().starts_with("//") { "" } else { line });
    // A title is one word, such as a file's name, that TOML would reject.
    let first = text.text.lines().enumerate().find(|(_, line)| !line.trim().is_empty());
    let is_title = |line: &str| line.trim().ends_with(".toml") && !line.contains(['=', '[', '#']);
    if let Some((title, _)) = first.filter(|(_, line)| is_title(line)) {
        text.change_lines("a title line", |at, line| if at == title { "" } else { line });
    }
}

/// Puts a plain space in place of each match of one group of `syntax`.
fn blank_out(text: &mut Text, syntax: &LazyLock<Regex>, liberty: &str, group: &str, marks: &[char]) {
    if text.text.contains(marks) {
        let blank =
            |found: &Captures| if found.name(group).is_some() { " ".into() } else { found[0].to_owned() };
        text.change(liberty, syntax.replace_all(&text.text, blank).into_owned());
    }
}

pub(super) fn unwrap_json(text: &mut Text) -> Result<(), Fault> {
    unwrap_page(text, &IN_JSON);
    blank_out(text, &IN_JSON, "# comments", "hash", &['#']);
    remove_title(text)?;
    if text.text.trim_start().starts_with("1{") {
        text.change("line numbers", remove_inline_numbers(&text.text)?);
    }
    Ok(())
}

/// Blanks the lines before the JSON, unless they could be a part of it.
fn remove_title(text: &mut Text) -> Result<(), Fault> {
    let begins_json =
        |line: &str| ["{", "[", "1{", "/*"].iter().any(|start| line.trim_start().starts_with(start));
    let start = text.text.lines().position(begins_json).unwrap_or(usize::MAX);
    let is_title =
        |at: usize, line: &str| at < start && !line.trim().is_empty() && !line.trim_start().starts_with("//");
    let doubtful = |line: &str| start == usize::MAX || line.contains(['{', '}', '"']);
    if let Some((at, _)) =
        text.text.lines().enumerate().take(start).find(|(at, line)| is_title(*at, line) && doubtful(line))
    {
        let problem =
            "expected JSON that begins with `{` on a line of its own; is a part missing, or is this a title?";
        return Err(Fault::Syntax { line: at + 1, problem: problem.into() });
    }
    if start > 0 {
        text.change_lines("a title line", |at, line| if is_title(at, line) { "" } else { line });
    }
    Ok(())
}

/// Undoes a paste in which each line break became the next line's number: `1{2  "a": "b"3}`.
fn remove_inline_numbers(text: &str) -> Result<String, Fault> {
    static TOKEN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(&format!(r"{STRING}|(?<digits>[0-9]+)|\s+|.")).expect("a valid regex"));
    let (mut cleaned, mut next, mut expects_value) = (String::new(), 1, false);
    for token in TOKEN.captures_iter(text) {
        let Some(digits) = token.name("digits") else {
            cleaned.push_str(&token[0]);
            if !token[0].trim().is_empty() {
                expects_value = [":", ".", "-", "+", "e", "E"].contains(&&token[0])
                    && !cleaned.ends_with("ue")
                    && !cleaned.ends_with("se");
            }
            continue;
        };
        let ends_line = text[digits.end()..].trim_start().starts_with([']', '}'])
            && !(expects_value && digits.len() == 1);
        let number = next.to_string();
        let value = match digits.as_str().strip_suffix(&number) {
            Some("") if !expects_value => Some(""),
            Some(value) if expects_value && ends_line && !value.is_empty() => Some(value),
            _ => None,
        };
        if value.is_none() && !expects_value {
            let problem = format!(
                "cannot tell line number {number} from the value `{}`; copy the raw file",
                digits.as_str()
            );
            return Err(Fault::Syntax { line: super::line_at(text, digits.start()), problem });
        }
        cleaned.push_str(value.unwrap_or(digits.as_str()));
        next += usize::from(value.is_some());
        // In an array, the line's own content follows its number.
        expects_value = value == Some("") && text[digits.end()..].starts_with(' ');
    }
    Ok(cleaned)
}
