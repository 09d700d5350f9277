//! llama.cpp's names for pre-tokenizers, and their definitions in tokenizer.json.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::{Value, json};

/// The table `mappings/gguf/pre_tokenizers.toml`, which explains the fields.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    other_names: Vec<String>,
    adding_bos: Vec<String>,
    definitions: Vec<Definition>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Definition {
    steps: Vec<Step>,
    matches_all_text: bool,
    names: Vec<String>,
    ignoring_merges: Vec<String>,
    by_model_type: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Step {
    /// The regex that is built into the ByteLevel step, which is GPT-2's.
    ByteLevel,
    Digits,
    Regex(String),
}

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../../mappings/gguf/pre_tokenizers.toml"))
        .expect("a valid built-in table")
});

/// Every name that llama.cpp accepts, sorted.
pub fn known_names() -> Vec<&'static str> {
    let defined = TABLE.definitions.iter().flat_map(Definition::all_names);
    let mut names: Vec<&str> = defined.chain(TABLE.other_names.iter().map(String::as_str)).collect();
    names.sort_unstable();
    names
}

/// Whether llama.cpp adds the BOS token under this name, if no key says.
pub fn adds_bos(name: &str) -> bool {
    TABLE.adding_bos.iter().any(|own| own == name)
}

impl Definition {
    pub fn named(name: &str) -> Option<&'static Definition> {
        TABLE.definitions.iter().find(|definition| definition.has_name(name))
    }

    /// The definition that splits text as these steps of a tokenizer.json do.
    pub fn of(steps: &[&Value]) -> Option<&'static Definition> {
        let (last, before) = steps.split_last()?;
        if last["type"] != "ByteLevel" || last["add_prefix_space"] == true {
            return None;
        }
        let splitting = if last["use_regex"] == false { before } else { steps };
        TABLE.definitions.iter().find(|definition| {
            definition.steps.len() == splitting.len()
                && definition.steps.iter().zip(splitting).all(|(own, step)| definition.is_same(own, step))
        })
    }

    fn is_same(&self, own: &Step, step: &Value) -> bool {
        match own {
            Step::ByteLevel => step["type"] == "ByteLevel",
            Step::Digits => step["type"] == "Digits" && step["individual_digits"] == true,
            Step::Regex(regex) => {
                let isolates = step["behavior"] == "Isolated";
                let keeps_matches = step["behavior"] == "Removed" && step["invert"] == true;
                // A file may have a line break itself where the table has its escape.
                let found = step["pattern"]["Regex"].as_str().unwrap_or_default();
                step["type"] == "Split"
                    && (isolates || (keeps_matches && self.matches_all_text))
                    && found.replace('\r', r"\r").replace('\n', r"\n") == *regex
            }
        }
    }

    fn all_names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().chain(&self.ignoring_merges).map(String::as_str)
    }

    pub fn has_name(&self, name: &str) -> bool {
        self.all_names().any(|own| own == name)
    }

    /// Whether llama.cpp, under `name`, takes a word whole if it is a token.
    pub fn ignores_merges(&self, name: &str) -> bool {
        self.ignoring_merges.iter().any(|own| own == name)
    }

    /// The name to write: one that agrees on `ignore_merges` if there is one, and among those the `preferred` one, or
    /// else the family's.
    pub fn name(&self, ignore_merges: bool, preferred: Option<&str>, model_type: &str) -> &str {
        let takes_whole_words = self.names.is_empty() || (ignore_merges && !self.ignoring_merges.is_empty());
        let names = if takes_whole_words { &self.ignoring_merges } else { &self.names };
        let of_family = self.by_model_type.get(model_type).map(String::as_str);
        let mut wishes = preferred.into_iter().chain(of_family);
        wishes.find_map(|wish| names.iter().find(|name| *name == wish)).unwrap_or(&names[0])
    }

    /// The `pre_tokenizer` of a tokenizer.json.
    pub fn to_json(&self) -> Value {
        let mut steps = Vec::new();
        let mut use_regex = false;
        for step in &self.steps {
            match step {
                Step::ByteLevel => use_regex = true,
                Step::Digits => steps.push(json!({"type": "Digits", "individual_digits": true})),
                Step::Regex(regex) => steps.push(
                    json!({"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": false}),
                ),
            }
        }
        steps.push(byte_level_step(use_regex));
        json!({"type": "Sequence", "pretokenizers": steps})
    }
}

/// The step that maps bytes to characters. The same JSON serves as a decoder and as a post-processor.
pub fn byte_level_step(use_regex: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_has_each_name_once_and_refers_to_no_other() {
        let names = known_names();
        assert!(names.windows(2).all(|pair| pair[0] != pair[1]));
        assert!(TABLE.adding_bos.iter().all(|name| names.contains(&name.as_str())));
        for definition in &TABLE.definitions {
            assert!(definition.all_names().next().is_some());
            assert!(definition.by_model_type.values().all(|name| definition.has_name(name)));
        }
    }
}
