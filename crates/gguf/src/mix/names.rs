//! A list of names in one of the tables.

use regex::Regex;
use serde::Deserialize;

/// Parts of tensors' names, in which `*` is any text, `^` the name's start and `$` its end.
#[derive(Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub(crate) struct Names(Option<Regex>);

impl TryFrom<Vec<String>> for Names {
    type Error = regex::Error;

    fn try_from(parts: Vec<String>) -> Result<Names, regex::Error> {
        if parts.is_empty() {
            return Ok(Names(None));
        }
        Ok(Names(Some(Regex::new(&parts.join("|").replace('.', r"\.").replace('*', ".*"))?)))
    }
}

impl Names {
    pub fn has(&self, name: &str) -> bool {
        self.0.as_ref().is_some_and(|regex| regex.is_match(name))
    }
}
