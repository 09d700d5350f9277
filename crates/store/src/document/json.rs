//! JSON with comments and trailing commas, and without repeated keys.

use jsonc_parser::common::Ranged;
use jsonc_parser::errors::{ParseError, ParseErrorKind};
use jsonc_parser::tokens::Token;
use jsonc_parser::{
    CollectOptions, CommentCollectionStrategy, ParseOptions, Scanner, ScannerOptions, ast, parse_to_ast,
};
use serde_json::{Map, Number, Value};

use super::mistakes;
use super::numbers::{Spellings, mark_non_finite, push_segment};
use super::text::line_at;
use crate::error::{Fault, clipped};
use crate::limits::{Exceeded, NESTING};

const SYNTAX: ParseOptions = ParseOptions {
    allow_comments: true,
    allow_trailing_commas: true,
    allow_non_finite_numbers: true,
    allow_loose_object_property_names: false,
    allow_missing_commas: false,
    allow_single_quoted_strings: false,
    allow_hexadecimal_numbers: false,
    allow_unary_plus_numbers: false,
    allow_bare_decimal_point_numbers: false,
    allow_extended_string_escapes: false,
};

/// What to do with `Infinity`, `NaN`, and numbers beyond `f64`.
#[derive(Clone, Copy)]
pub(super) enum NonFinite {
    /// Python writes them into configs, and they must survive an edit.
    Keep,
    /// In a map they are a mistake, and their stand-in string could pass for a tensor's name.
    Refuse,
}

#[derive(Default)]
pub(super) struct Parsed {
    pub value: Value,
    pub spellings: Spellings,
    pub has_comments: bool,
    pub has_trailing_commas: bool,
}

pub(super) fn parse(text: &str, non_finite: NonFinite) -> Result<Parsed, Fault> {
    let collect = CollectOptions { comments: CommentCollectionStrategy::Separate, tokens: false };
    let tree = parse_to_ast(text, &collect, &SYNTAX).map_err(|error| syntax_fault(text, &error))?;
    let mut converter = Converter { text, non_finite, pointer: String::new(), parsed: Parsed::default() };
    let value = converter.value(tree.value.ok_or(Fault::Empty)?, 0)?;
    let has_comments = tree.comments.is_some_and(|comments| !comments.is_empty());
    Ok(Parsed { value, has_comments, ..converter.parsed })
}

fn syntax_fault(text: &str, error: &ParseError) -> Fault {
    let advice = mistakes::in_json(text.get(error.range().start..).unwrap_or_default());
    match error.kind() {
        ParseErrorKind::NestingDepthExceeded => Exceeded(NESTING).into(),
        kind => Fault::Syntax {
            line: error.line_display(),
            problem: format!("not valid JSON at column {}: {kind}{advice}", error.column_display()),
        },
    }
}

/// Turns the syntax tree into a value, and checks its keys and its depth on the way.
struct Converter<'a> {
    text: &'a str,
    non_finite: NonFinite,
    /// The JSON pointer of the value that is being converted.
    pointer: String,
    parsed: Parsed,
}

impl Converter<'_> {
    fn value(&mut self, value: ast::Value, depth: usize) -> Result<Value, Fault> {
        NESTING.check(depth)?;
        match value {
            ast::Value::Array(array) => self.array(array, depth),
            ast::Value::Object(object) => self.object(object, depth),
            ast::Value::NumberLit(literal) => self.number(&literal),
            other => Ok(other.into()),
        }
    }

    fn child(&mut self, segment: &str, value: ast::Value, depth: usize) -> Result<Value, Fault> {
        let parent_end = self.pointer.len();
        push_segment(&mut self.pointer, segment);
        let converted = self.value(value, depth + 1);
        self.pointer.truncate(parent_end);
        converted
    }

    fn array(&mut self, array: ast::Array, depth: usize) -> Result<Value, Fault> {
        if let Some(last) = array.elements.last() {
            self.look_for_trailing_comma(last.end(), array.end());
        }
        let elements = array.elements.into_iter().enumerate();
        elements.map(|(index, element)| self.child(&index.to_string(), element, depth)).collect()
    }

    fn object(&mut self, object: ast::Object, depth: usize) -> Result<Value, Fault> {
        if let Some(last) = object.properties.last() {
            self.look_for_trailing_comma(last.end(), object.end());
        }
        let starts: Vec<usize> = object.properties.iter().map(Ranged::start).collect();
        let mut members = Map::with_capacity(starts.len());
        for (property, start) in object.properties.into_iter().zip(&starts) {
            let key = property.name.into_string();
            if members.contains_key(&key) {
                let first = members.keys().position(|earlier| *earlier == key).unwrap_or(0);
                let first_line = line_at(self.text, starts[first]);
                let problem =
                    format!("duplicate key `{}`, first given on line {first_line}; keep one", clipped(&key));
                return Err(Fault::Syntax { line: line_at(self.text, *start), problem });
            }
            let value = self.child(&key, property.value, depth)?;
            members.insert(key, value);
        }
        Ok(Value::Object(members))
    }

    fn number(&mut self, literal: &ast::NumberLit) -> Result<Value, Fault> {
        match (literal.value.parse::<Number>(), self.non_finite) {
            (Ok(number), NonFinite::Keep) => {
                self.parsed.spellings.remember(&self.pointer, literal.value, &number);
                Ok(number.into())
            }
            (Ok(number), NonFinite::Refuse) => Ok(number.into()),
            (Err(_), NonFinite::Keep) => Ok(mark_non_finite(literal.value)),
            (Err(_), NonFinite::Refuse) => Err(Fault::Syntax {
                line: line_at(self.text, literal.start()),
                problem: format!("`{}` is not a finite number", clipped(literal.value)),
            }),
        }
    }

    /// Scans the text between a container's last item and its end. A comma in a comment does not count.
    fn look_for_trailing_comma(&mut self, last_item_end: usize, container_end: usize) {
        let mut scanner = Scanner::new(&self.text[last_item_end..container_end], &ScannerOptions::default());
        while let Ok(Some(token)) = scanner.scan() {
            self.parsed.has_trailing_commas |= token == Token::Comma;
        }
    }
}
