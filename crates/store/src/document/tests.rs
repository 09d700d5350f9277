use serde_json::json;

use super::json::NonFinite;
use super::read::{Document, parse_model_json, parse_pasted_json, toml_from_str};
use super::text::decode;
use crate::error::Fault;

fn json_of(bytes: &[u8]) -> Result<Document, Fault> {
    parse_pasted_json(&decode(bytes)?, NonFinite::Refuse)
}

fn error_of(text: &str) -> String {
    json_of(text.as_bytes()).unwrap_err().to_string()
}

const CLEAN: &str = "{\n  \"a|#b\": [\n    512\n  ],\n  \"c\": 8,\n  \"d\": true,\n  \"e\": 7\n}";

#[test]
fn wrapped_json_gives_the_same_value_and_lists_its_repairs() {
    let each_line = |wrap: fn(usize, &str) -> String| {
        CLEAN.lines().zip(1..).map(|(line, at)| wrap(at, line)).collect::<String>().into_bytes()
    };
    let utf16 =
        |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<u8>>();
    let cases: [(Vec<u8>, &[&str]); 15] = [
        (CLEAN.into(), &[]),
        (format!("\u{feff}{CLEAN}").into(), &[]),
        (utf16(&format!("\u{feff}{CLEAN}"), u16::to_le_bytes), &[]),
        (utf16(&format!("\u{feff}{CLEAN}"), u16::to_be_bytes), &[]),
        (CLEAN.replace('\n', "\r\n").into(), &[]),
        (format!("// \"top\"\n{}", CLEAN.replace("8,", "8, /* # eight */")).into(), &["comments"]),
        (CLEAN.replace("8,", "8, # eight").into(), &["# comments"]),
        (CLEAN.replace("512", "512,").into(), &["trailing commas"]),
        (CLEAN.replace("  ", "\u{a0} ").into(), &["invisible characters"]),
        (format!("config.json\n\n{CLEAN}").into(), &["a title line"]),
        (format!("```json\n{CLEAN}\n```\n").into(), &["a code fence"]),
        (each_line(|_, line| format!("| {line} | |\n")), &["table bars"]),
        (each_line(|at, line| format!("| {at} | {line} |\n")), &["table bars", "line numbers"]),
        (each_line(|at, line| format!("{at:4}\t{line}\n")), &["line numbers"]),
        (each_line(|at, line| format!("{at}{line}")), &["line numbers"]),
    ];
    for (bytes, repairs) in cases {
        let document = json_of(&bytes).unwrap();
        assert_eq!(document.value, json!({"a|#b": [512], "c": 8, "d": true, "e": 7}), "{repairs:?}");
        assert_eq!(document.repairs, repairs);
    }
}

#[test]
fn what_is_doubtful_is_refused_with_its_line() {
    for (text, expected) in [
        ("title\n{\n\"a\": 1,\n\"a\": 1}", "line 4: duplicate key `a`, first given on line 3"),
        ("{\"x\": [{\"a\": 1,\n\"\\u0061\": 2}]}", "line 2: duplicate key `a`"),
        ("\n\"pattern_dict\":\n{\"a\": []}", "line 2: expected JSON"),
        ("{\"a\": \"b\"}\n{\"c\": \"d\"}", "line 2: not valid JSON"),
        ("{\"a\": \"b\"\n\"c\": \"d\"}", "not valid JSON"),
        ("t\n1{2\"a\": [35124]5}", "line 2: cannot tell line number 3"),
        ("1{2  \"a\": \"b\",4  \"c\": \"d\"5}", "line 1: cannot tell line number 3"),
        ("{\n\"a\": NaN}", "line 2: `NaN` is not a finite number"),
        ("{\0\"\0", "byte order mark"),
        (" \n", "empty"),
    ] {
        assert!(error_of(text).contains(expected), "{text}: {}", error_of(text));
    }
    assert!(json_of(b"{\n\"caf\xe9\": 1}").unwrap_err().to_string().starts_with("line 2: this is not UTF-8"));
}

#[test]
fn wrapped_toml_gives_the_same_value() {
    let text =
        "\u{feff}recipe.toml\r\n// note\r\n[[stage]] # one\r\ndrop =\u{a0}[\"a\",]\r\nmap = {b = \"c\",}\r\n";
    let document = toml_from_str(&decode(text.as_bytes()).unwrap()).unwrap();
    assert_eq!(document.value, json!({"stage": [{"drop": ["a"], "map": {"b": "c"}}]}));
    let repeated = toml_from_str("a = 1\na = 2").unwrap_err().to_string();
    assert!(repeated.starts_with("line 2: duplicate key"), "{repeated}");
}

#[test]
fn a_comma_in_a_comment_is_not_a_trailing_comma() {
    assert_eq!(parse_model_json("[1 /* , */]").unwrap().repairs, ["comments"]);
    assert_eq!(parse_model_json("{\"a\": 1 /* b */,}").unwrap().repairs, ["comments", "trailing commas"]);
}
