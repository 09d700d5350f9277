//! A model's config.json, or another JSON object in its folder.

use std::path::Path;

use serde_json::{Map, Value};

use crate::document::{self, Document, Spellings};
use crate::error::{Fault, Result};

/// The key under which a record lists the spellings of its numbers.
const SPELLINGS_KEY: &str = "ckptforge.spellings";

/// A config that is written back as it was read: the same text if nothing was edited, and otherwise
/// the same spelling for each number that was not edited.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// A number that `f64` cannot hold, such as `Infinity` or `1e400`, is a string here that begins with NUL.
    pub values: Map<String, Value>,
    spellings: Spellings,
    /// Absent if the text had comments or trailing commas, which loaders reject.
    original: Option<Original>,
}

#[derive(Clone, Debug)]
struct Original {
    values: Map<String, Value>,
    text: String,
}

impl Config {
    pub const FILE: &str = "config.json";

    pub fn new(values: Map<String, Value>) -> Config {
        Config { values, ..Config::default() }
    }

    /// Reads a file that was found in a model's folder. Pasted text is not repaired.
    pub fn read(path: &Path) -> Result<Config> {
        Config::parse(&document::read_text(path)?).map_err(|fault| fault.at(path))
    }

    pub fn parse(text: &str) -> Result<Config, Fault> {
        let document = document::parse_model_json(text)?;
        let Value::Object(values) = document.value else { return Err(Fault::NotAnObject) };
        let is_strict = document.repairs.is_empty();
        let original = is_strict.then(|| Original { values: values.clone(), text: text.to_owned() });
        Ok(Config { values, spellings: document.spellings, original })
    }

    /// Reads a config that the user named, and repairs pasted text.
    ///
    /// The value is a record: plain JSON that a recipe can hold, with one extra key if some numbers have
    /// a spelling to keep. [`from_record`](Self::from_record) makes the config from it.
    pub fn read_record(path: &Path) -> Result<Document> {
        let mut document = document::read_pasted_config(path)?;
        let Value::Object(values) = &mut document.value else { return Err(Fault::NotAnObject.at(path)) };
        if !document.spellings.is_empty() {
            values.insert(SPELLINGS_KEY.into(), document.spellings.to_value());
        }
        Ok(document)
    }

    pub fn from_record(mut values: Map<String, Value>) -> Config {
        let spellings = values.shift_remove(SPELLINGS_KEY).map(Spellings::from_value).unwrap_or_default();
        Config { values, spellings, original: None }
    }

    /// The value of `key`, unless it is absent or null.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    /// The text to write, or `None` if the config is empty and no file is needed.
    pub fn render(&self) -> Option<String> {
        match &self.original {
            Some(original) if original.values == self.values => Some(original.text.clone()),
            _ if self.values.is_empty() => None,
            _ => Some(self.spellings.render(&Value::Object(self.values.clone()))),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn compact(config: &Config) -> String {
        config.render().unwrap().split_whitespace().collect()
    }

    #[test]
    fn only_an_edited_number_is_spelled_anew() {
        let text = r#"{"limit": [0.50, Infinity], "note": "NaN", "a/b": 1e-05, "a": {"b": 1E-5}, "n": 8}"#;
        let mut config = Config::parse(text).unwrap();
        assert_eq!(config.render().unwrap(), text);
        assert_eq!(config.values["a/b"], json!(0.00001));
        assert_eq!(config.values["n"].as_u64(), Some(8));
        config.values["limit"][0] = json!(0.25);
        assert_eq!(
            compact(&config),
            r#"{"limit":[0.25,Infinity],"note":"NaN","a/b":1e-05,"a":{"b":1E-5},"n":8}"#
        );
    }

    #[test]
    fn a_new_config_is_indented_as_serde_json_does_it() {
        let value = json!({"a": [], "b": {}, "c\n": [1, {"d": null, "e": "\0 1"}], "f": 0.5});
        assert_eq!(Config::new(value.as_object().unwrap().clone()).render().unwrap(), format!("{value:#}\n"));
    }

    #[test]
    fn a_recorded_spelling_cannot_change_a_value() {
        let record = json!({"a": 1.5, "b": 2.5, SPELLINGS_KEY: {"/a": "7", "/b": "2.5, \"c\": 1"}});
        assert_eq!(
            compact(&Config::from_record(record.as_object().unwrap().clone())),
            r#"{"a":1.5,"b":2.5}"#
        );
    }
}
