//! Removes what a web page puts around a file: fences, table bars, line numbers, a title.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::text::{line_at, with_newlines};
use crate::error::Fault;

/// A quoted string. One that is never closed matches too, since searching again from each later quote
/// would take quadratic time.
const STRING: &str = r#""(?:[^"\\\n]|\\.)*"?"#;

/// Invisible characters that web pages use as spaces, and that JSON and TOML reject.
const SPACE: &str = r"(?<space>[\u{a0}\u{200b}\u{feff}])";

/// These match strings and comments first, so that their named groups match only outside those.
static IN_JSON: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(&format!(r"{STRING}|//.*|/\*(?s:.*?)(?:\*/|\z)|(?<hash>#.*)|{SPACE}")).expect("a valid regex")
});
static IN_TOML: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!(r"{STRING}|'[^'\n]*'?|#.*|{SPACE}")).expect("a valid regex"));

static LINE_NUMBER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^\s*([0-9]{1,9})(?:\s*[|:.])?").expect("a valid regex"));

/// Text with `\n` line ends, and the repairs that were made to get it.
pub(super) struct Pasted {
    pub text: String,
    pub repairs: Vec<String>,
}

impl Pasted {
    pub fn repair_json(text: &str) -> Result<Pasted, Fault> {
        let mut pasted = Pasted::new(text);
        unwrap_json(&mut pasted)?;
        Ok(pasted)
    }

    /// Removes only Python's kind of comment, which the JSON parser does not know.
    pub fn without_hash_comments(text: &str) -> Pasted {
        let mut pasted = Pasted::new(text);
        blank_out(&mut pasted, &IN_JSON, "# comments", "hash", &['#']);
        pasted
    }

    pub fn repair_toml(text: &str) -> Pasted {
        let mut pasted = Pasted::new(text);
        unwrap_toml(&mut pasted);
        pasted
    }

    fn new(text: &str) -> Pasted {
        Pasted { text: with_newlines(text), repairs: Vec::new() }
    }

    /// Takes `changed` as the text, and records `repair` if that differs.
    fn change(&mut self, repair: &str, changed: String) {
        if changed != self.text {
            self.text = changed;
            self.repairs.push(repair.into());
        }
    }

    /// Replaces each line by what `change` returns for its index and its text.
    fn change_lines(&mut self, repair: &str, change: impl Fn(usize, &str) -> &str) {
        let lines: Vec<&str> = self.text.split('\n').enumerate().map(|(at, line)| change(at, line)).collect();
        self.change(repair, lines.join("\n"));
    }
}

/// Removes the wrapping that JSON and TOML can both get.
fn unwrap_page(pasted: &mut Pasted, syntax: &LazyLock<Regex>) {
    blank_out(pasted, syntax, "invisible characters", "space", &['\u{a0}', '\u{200b}', '\u{feff}']);
    if pasted.text.contains("```") {
        pasted.change_lines(
            "a code fence",
            |_, line| if line.trim_start().starts_with("```") { "" } else { line },
        );
    }
    if pasted.text.lines().any(is_table_row) {
        pasted.change_lines("table bars", |_, line| if is_table_row(line) { table_cell(line) } else { line });
    }
    if let Some(first) = first_numbered_line(&pasted.text) {
        pasted.change_lines("line numbers", |at, line| match LINE_NUMBER.find(line) {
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

fn unwrap_toml(pasted: &mut Pasted) {
    unwrap_page(pasted, &IN_TOML);
    pasted.change_lines("// comments", |_, line| if line.trim_start().starts_with("//") { "" } else { line });
    // A title is one word, such as a file's name, that TOML would reject.
    let first = pasted.text.lines().enumerate().find(|(_, line)| !line.trim().is_empty());
    let is_title = |line: &str| line.trim().ends_with(".toml") && !line.contains(['=', '[', '#']);
    if let Some((title, _)) = first.filter(|(_, line)| is_title(line)) {
        pasted.change_lines("a title line", |at, line| if at == title { "" } else { line });
    }
}

/// Puts a plain space in place of each match of one group of `syntax`.
fn blank_out(pasted: &mut Pasted, syntax: &LazyLock<Regex>, repair: &str, group: &str, marks: &[char]) {
    if pasted.text.contains(marks) {
        let blank =
            |found: &Captures| if found.name(group).is_some() { " ".into() } else { found[0].to_owned() };
        pasted.change(repair, syntax.replace_all(&pasted.text, blank).into_owned());
    }
}

fn unwrap_json(pasted: &mut Pasted) -> Result<(), Fault> {
    unwrap_page(pasted, &IN_JSON);
    blank_out(pasted, &IN_JSON, "# comments", "hash", &['#']);
    remove_title(pasted)?;
    if pasted.text.trim_start().starts_with("1{") {
        pasted.change("line numbers", remove_inline_numbers(&pasted.text)?);
    }
    Ok(())
}

/// Blanks the lines before the JSON, unless they could belong to it.
fn remove_title(pasted: &mut Pasted) -> Result<(), Fault> {
    let begins_json =
        |line: &str| ["{", "[", "1{", "/*"].iter().any(|start| line.trim_start().starts_with(start));
    let start = pasted.text.lines().position(begins_json).unwrap_or(usize::MAX);
    let is_title =
        |at: usize, line: &str| at < start && !line.trim().is_empty() && !line.trim_start().starts_with("//");
    let doubtful = |line: &str| start == usize::MAX || line.contains(['{', '}', '"']);
    if let Some((at, _)) =
        pasted.text.lines().enumerate().take(start).find(|(at, line)| is_title(*at, line) && doubtful(line))
    {
        let problem = "expected JSON that begins with `{` on a line of its own; restore the missing start, or remove what stands before it";
        return Err(Fault::Syntax { line: at + 1, problem: problem.into() });
    }
    if start > 0 {
        pasted.change_lines("a title line", |at, line| if is_title(at, line) { "" } else { line });
    }
    Ok(())
}

/// Undoes a paste in which each line break became the next line's number: `1{2  "a": "b"3}`.
fn remove_inline_numbers(text: &str) -> Result<String, Fault> {
    static TOKEN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(&format!(r"{STRING}|(?<digits>[0-9]+)|\s+|.")).expect("a valid regex"));
    let mut cleaned = String::new();
    let mut next = 1;
    let mut expects_value = false;
    for token in TOKEN.captures_iter(text) {
        let Some(digits) = token.name("digits") else {
            cleaned.push_str(&token[0]);
            if !token[0].trim().is_empty() {
                // An `e` continues a number, unless it ends `true` or `false`.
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
            return Err(Fault::Syntax { line: line_at(text, digits.start()), problem });
        }
        cleaned.push_str(value.unwrap_or(digits.as_str()));
        next += usize::from(value.is_some());
        // In an array, the line's own content follows its number.
        expects_value = value == Some("") && text[digits.end()..].starts_with(' ');
    }
    Ok(cleaned)
}
