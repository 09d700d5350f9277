//! A model's config.json.

use std::path::Path;

use serde_json::{Map, Value};

use crate::document::{self, Text, non_finite};
use crate::error::{Fault, Result};

/// A config that keeps its text for as long as its values are unchanged.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub values: Map<String, Value>,
    original: Option<(Map<String, Value>, String)>,
}

impl Config {
    pub const FILE: &str = "config.json";

    pub fn new(values: Map<String, Value>) -> Config {
        Config { values, original: None }
    }

    pub fn read(path: &Path) -> Result<Config> {
        Config::from_text(Text::read(path)?).map_err(|fault| fault.at(path))
    }

    pub fn parse(text: &str) -> Result<Config, Fault> {
        Config::from_text(Text::decode(text.as_bytes())?)
    }

    fn from_text(text: Text) -> Result<Config, Fault> {
        let document = document::parse_json(non_finite::mark(&text))?;
        let Value::Object(values) = document.value else { return Err(Fault::NotAnObject) };
        Ok(Config { original: document.repairs.is_empty().then(|| (values.clone(), text.text)), values })
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    /// The text to write; `None` if there is nothing to say.
    pub fn render(&self) -> Option<String> {
        match &self.original {
            Some((values, text)) if *values == self.values => Some(text.clone()),
            _ if self.values.is_empty() => None,
            _ => Some(non_finite::unmark(&format!("{:#}\n", Value::Object(self.values.clone())))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pythons_infinity_survives_an_edit() {
        let text = r#"{"limit": [0.0, Infinity], "note": "NaN"}"#;
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let mut config = Config::read(file.path()).unwrap();
        assert_eq!(config.render().unwrap(), text);
        config.values.insert("new".into(), 1.into());
        let edited: String = config.render().unwrap().split_whitespace().collect();
        assert_eq!(edited, r#"{"limit":[0.0,Infinity],"note":"NaN","new":1}"#);
    }
}
