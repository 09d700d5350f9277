//! Keeps the spelling of JSON numbers, which a `serde_json::Value` forgets.
//!
//! The spelling matters to Python: it reads `1000000000000000019884624838656` as an int, and `1e30` as a float.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Number, Value};

/// Begins a string that stands for a number which `f64` cannot hold. Manifests store such strings.
const NON_FINITE_MARK: char = '\0';

/// The stand-in for a literal such as `Infinity`, `NaN` or `1e400`.
pub(super) fn mark_non_finite(literal: &str) -> Value {
    Value::String(format!("{NON_FINITE_MARK}{literal}"))
}

/// The literal that `text` stands for, if [`mark_non_finite`] made it.
pub(super) fn non_finite_literal(text: &str) -> Option<&str> {
    static LITERAL: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^-?(Infinity|NaN|(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?)$").expect("a valid regex")
    });
    let literal = text.strip_prefix(NON_FINITE_MARK)?;
    (LITERAL.is_match(literal) && literal.parse::<Number>().is_err()).then_some(literal)
}

/// Extends a JSON pointer (RFC 6901) by an object's key or an array's index.
pub(super) fn push_segment(pointer: &mut String, segment: &str) {
    pointer.push('/');
    if segment.contains(['~', '/']) {
        pointer.push_str(&segment.replace('~', "~0").replace('/', "~1"));
    } else {
        pointer.push_str(segment);
    }
}

/// The number literals that serde_json would write differently, such as `1e-05`, by JSON pointer.
#[derive(Clone, Debug, Default)]
pub(crate) struct Spellings(BTreeMap<String, String>);

impl Spellings {
    pub(super) fn remember(&mut self, pointer: &str, literal: &str, number: &Number) {
        if number.to_string() != literal {
            self.0.insert(pointer.into(), literal.into());
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn to_value(&self) -> Value {
        self.0.clone().into_iter().collect()
    }

    /// The inverse of [`to_value`](Self::to_value). Anything else gives no spellings.
    pub fn from_value(value: Value) -> Spellings {
        Spellings(serde_json::from_value(value).unwrap_or_default())
    }

    /// `value` as indented JSON. A number keeps its spelling if it still has the same place and value.
    pub fn render(&self, value: &Value) -> String {
        let mut printer = Printer { spellings: self, pointer: String::new(), depth: 0, text: String::new() };
        printer.value(value);
        printer.text + "\n"
    }

    fn find(&self, pointer: &str, number: &Number) -> Option<&String> {
        // The two are compared as text, because -0.0 and 0.0 are equal as numbers.
        let is_same = |literal: &&String| {
            literal.parse::<Number>().is_ok_and(|parsed| parsed.to_string() == number.to_string())
        };
        self.0.get(pointer).filter(is_same)
    }
}

/// serde_json cannot write `Infinity` or a given literal, so this prints the containers in its layout.
struct Printer<'a> {
    spellings: &'a Spellings,
    pointer: String,
    depth: usize,
    text: String,
}

impl Printer<'_> {
    fn value(&mut self, value: &Value) {
        match value {
            Value::Object(members) if !members.is_empty() => {
                self.text.push('{');
                self.children(members.iter().map(|(key, member)| (Some(key.as_str()), member)));
                self.text.push('}');
            }
            Value::Array(elements) if !elements.is_empty() => {
                self.text.push('[');
                self.children(elements.iter().map(|element| (None, element)));
                self.text.push(']');
            }
            leaf => {
                let literal = match leaf {
                    Value::Number(number) => self.spellings.find(&self.pointer, number).cloned(),
                    Value::String(text) => non_finite_literal(text).map(str::to_owned),
                    _ => None,
                };
                self.text += &literal.unwrap_or_else(|| leaf.to_string());
            }
        }
    }

    /// Prints an object's members, which have keys, or an array's elements, which have none.
    fn children<'v>(&mut self, children: impl Iterator<Item = (Option<&'v str>, &'v Value)>) {
        let parent_end = self.pointer.len();
        self.depth += 1;
        for (index, (key, child)) in children.enumerate() {
            if index > 0 {
                self.text.push(',');
            }
            self.new_line();
            if let Some(key) = key {
                self.text += &format!("{}: ", Value::from(key));
            }
            push_segment(&mut self.pointer, key.unwrap_or(&index.to_string()));
            self.value(child);
            self.pointer.truncate(parent_end);
        }
        self.depth -= 1;
        self.new_line();
    }

    fn new_line(&mut self) {
        self.text.push('\n');
        self.text += &"  ".repeat(self.depth);
    }
}
