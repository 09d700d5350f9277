//! JSON with comments and trailing commas, and without repeated keys.

use std::collections::HashMap;

use jsonc_parser::ast;
use jsonc_parser::{CollectOptions, ParseOptions, parse_to_ast};
use serde_json::Value;

use super::{Text, line_at};
use crate::error::Fault;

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
        text.liberties
            .extend(needed.iter().filter(|(_, needed)| *needed).map(|(liberty, _)| liberty.to_string()));
        parse(true, true)
    });
    let syntax = |error: jsonc_parser::errors::ParseError| Fault::Syntax {
        line: error.line_display(),
        problem: format!("not valid JSON at column {}: {}", error.column_display(), error.kind()),
    };
    let value = parsed.map_err(syntax)?.value.ok_or(Fault::Empty)?;
    check_keys_are_unique(&value, &text.text)?;
    Ok(value.into())
}

fn check_keys_are_unique(value: &ast::Value, text: &str) -> Result<(), Fault> {
    match value {
        ast::Value::Array(array) => {
            array.elements.iter().try_for_each(|element| check_keys_are_unique(element, text))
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
                check_keys_are_unique(&property.value, text)
            })
        }
        _ => Ok(()),
    }
}
