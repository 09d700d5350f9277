//! JSON with comments and trailing commas, and without repeated keys.

use std::collections::HashMap;

use jsonc_parser::ast;
use jsonc_parser::errors::{ParseError, ParseErrorKind};
use jsonc_parser::{CollectOptions, ParseOptions, parse_to_ast};
use serde_json::Value;

use super::{Text, line_at};
use crate::error::Fault;
use crate::limits::{Exceeded, NESTING};

fn options(allow_comments: bool, allow_trailing_commas: bool) -> ParseOptions {
    ParseOptions {
        allow_comments,
        allow_trailing_commas,
        allow_loose_object_property_names: false,
        allow_missing_commas: false,
        allow_single_quoted_strings: false,
        allow_hexadecimal_numbers: false,
        allow_unary_plus_numbers: false,
        allow_bare_decimal_point_numbers: false,
        allow_non_finite_numbers: false,
        allow_extended_string_escapes: false,
    }
}

pub(super) fn parse(text: &mut Text) -> Result<Value, Fault> {
    let parse =
        |comments, commas| parse_to_ast(&text.text, &CollectOptions::default(), &options(comments, commas));
    let parsed = parse(false, false).or_else(|_| {
        let needed =
            [("comments", parse(false, true).is_err()), ("trailing commas", parse(true, false).is_err())];
        text.repairs
            .extend(needed.iter().filter(|(_, needed)| *needed).map(|(liberty, _)| liberty.to_string()));
        parse(true, true)
    });
    let syntax = |error: ParseError| match error.kind() {
        ParseErrorKind::NestingDepthExceeded => Exceeded(NESTING).into(),
        kind => Fault::Syntax {
            line: error.line_display(),
            problem: format!("not valid JSON at column {}: {kind}", error.column_display()),
        },
    };
    let value = parsed.map_err(syntax)?.value.ok_or(Fault::Empty)?;
    check(&value, &text.text, 0)?;
    Ok(value.into())
}

/// Keys are unique, and nothing lies too deep.
fn check(value: &ast::Value, text: &str, depth: usize) -> Result<(), Fault> {
    NESTING.check(depth)?;
    match value {
        ast::Value::Array(array) => {
            array.elements.iter().try_for_each(|element| check(element, text, depth + 1))
        }
        ast::Value::Object(object) => {
            let mut seen = HashMap::with_capacity(object.properties.len());
            object.properties.iter().try_for_each(|property| {
                let (key, at) = (property.name.as_str(), property.range.start);
                if let Some(first) = seen.insert(key, at) {
                    let problem = format!(
                        "duplicate key `{key}`, first given on line {}; keep one",
                        line_at(text, first)
                    );
                    return Err(Fault::Syntax { line: line_at(text, at), problem });
                }
                check(&property.value, text, depth + 1)
            })
        }
        _ => Ok(()),
    }
}
