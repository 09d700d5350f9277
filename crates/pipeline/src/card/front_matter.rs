//! Edits the YAML at the top of a model card. Only the keys that change are written anew, so the author's lines stay.

use ckptforge_store::document::front_matter::{self, FENCE};
use yaml_rust2::yaml::Hash;
use yaml_rust2::{Yaml, YamlEmitter};

pub(super) struct FrontMatter<'a> {
    lines: Vec<&'a str>,
    values: Hash,
}

fn parse(text: &str) -> Option<Hash> {
    match front_matter::parse(text).ok()? {
        Yaml::Null => Some(Hash::new()),
        values => values.into_hash(),
    }
}

impl<'a> FrontMatter<'a> {
    /// Returns `None` unless `text` is a YAML table.
    pub fn parse(text: &'a str) -> Option<FrontMatter<'a>> {
        Some(FrontMatter { lines: text.lines().collect(), values: parse(text)? })
    }

    /// The string or the strings under `key`.
    pub fn strings(&self, key: &str) -> Vec<String> {
        let value = self.values.get(&Yaml::String(key.into()));
        let items = value.map(|value| value.as_vec().map_or(std::slice::from_ref(value), Vec::as_slice));
        items.into_iter().flatten().filter_map(|item| item.as_str().map(str::to_owned)).collect()
    }

    /// The text with fences, and with these keys set, or removed where their value is `None`.
    pub fn with(&self, changes: &[(&str, Option<Yaml>)]) -> String {
        let mut wanted = self.values.clone();
        let mut changed = Hash::new();
        for (key, value) in changes {
            let key = Yaml::String((*key).into());
            wanted.remove(&key);
            changed.extend(value.clone().map(|value| (key, value)));
        }
        wanted.extend(changed.clone());

        let mut text = String::new();
        let mut is_changed = false;
        for line in &self.lines {
            if !line.is_empty() && !line.starts_with([' ', '\t', '-', '#']) {
                is_changed = changes.iter().any(|(key, _)| line.split(':').next() == Some(key));
            }
            if !is_changed {
                text += line;
                text += "\n";
            }
        }
        text += &emit(changed);
        // A table in another style than one key a line cannot be edited by lines.
        let text = if parse(&text).as_ref() == Some(&wanted) { text } else { emit(wanted) };
        format!("{FENCE}\n{text}{FENCE}\n")
    }
}

fn emit(values: Hash) -> String {
    if values.is_empty() {
        return String::new();
    }
    let mut text = String::new();
    YamlEmitter::new(&mut text).dump(&Yaml::Hash(values)).expect("writing to memory cannot fail");
    format!("{}\n", text.trim_start_matches(FENCE).trim_start())
}
