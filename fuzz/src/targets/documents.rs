//! JSON and TOML as people save and paste them, and configs.

use std::fs;

use ckptforge_engine::{Config, document};
use serde_json::Value;

use crate::runs::Outcome;

const JSON: &str =
    "{\n  \"a|#b\": [\n    512,\n    -1.5e3\n  ],\n  \"c\": \"\\u00e9\\\"\",\n  \"d\": true\n}";
const TOML: &str =
    "top = 1\n[[stage]] # one\ndrop = ['a', \"b\",]\nmap = { b.c = 1.5 }\n[stage.x]\ny = 'z'\n";

pub fn seeds() -> Vec<Vec<u8>> {
    let wrapped = [(JSON, "config.json"), (TOML, "recipe.toml")].into_iter().flat_map(|(text, title)| {
        let each_line = |wrap: fn(usize, &str) -> String| {
            text.lines().zip(1..).map(|(line, at)| wrap(at, line)).collect::<String>().into_bytes()
        };
        [
            text.into(),
            format!("\u{feff}{title}\n// note\n{}", text.replace('\n', "\u{a0}\r\n")).into(),
            format!("```\n{text}\n```").into(),
            format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            each_line(|at, line| format!("| {at} | {line} |\n")),
        ]
    });
    let others =
        ["1{2  \"a\": [3    5124  ],5  \"c\": 76}", "{\"a\": [NaN, -Infinity,], /* b */ \"c\": 1 # d\n}"];
    wrapped.chain(others.map(Vec::from)).collect()
}

pub fn run(input: &[u8]) -> Outcome {
    fs::write("/document", input).unwrap();
    let json = document::read("/document".as_ref());
    if let (Ok(ours), Ok(strict)) = (&json, serde_json::from_slice::<Value>(input)) {
        assert_eq!(ours.value, strict, "valid JSON was misread");
    }
    let config = Config::read("/document".as_ref()).map(|mut config| {
        config.values.insert("edited".into(), true.into());
        let again = Config::parse(&config.render().unwrap()).expect("our own config can be read");
        assert_eq!(again.values, config.values);
    });
    let toml = document::read_toml("/document".as_ref());
    if json.is_ok() || toml.is_ok() { Ok(()) } else { Ok(config?) }
}
