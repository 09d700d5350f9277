//! Chat templates, between their files and their keys.

use std::collections::BTreeMap;

use ckptforge_engine::{PlanContext, Result, SideFile, some_of};
use ckptforge_store::gguf::{Array, Keys, ValueType};
use serde_json::Value;

use super::error::damaged;
use super::files::{Files, SETTINGS, Source, read_object};

const KEY: &str = "tokenizer.chat_template";
const NAMES_KEY: &str = "tokenizer.chat_templates";
const JINJA_FILE: &str = "chat_template.jinja";
const JSON_FILE: &str = "chat_template.json";
const FOLDER: &str = "additional_chat_templates/";
const DEFAULT: &str = "default";
/// Each template takes a key, and a file with too many keys could not be read again.
const MOST_NAMED: usize = 1000;

pub fn write(source: &Source, keys: &mut Keys, context: &mut PlanContext) -> Result<()> {
    let mut names = BTreeMap::new();
    let mut left_out = Vec::new();
    for (name, template) in templates(source)? {
        if template.is_empty() {
            continue;
        }
        let plain = plain_name(&name);
        if name == DEFAULT {
            keys.insert(KEY.into(), template.into());
        } else if plain.is_empty() || names.contains_key(&plain) || names.len() == MOST_NAMED {
            left_out.push(name);
        } else {
            names.insert(plain, template);
        }
    }
    if !left_out.is_empty() {
        context.warn(format!(
            "a GGUF takes up to {MOST_NAMED} chat templates, whose names must differ in ASCII letters or digits, so \
             these are left out: {}",
            some_of(&left_out)
        ));
    }
    if !names.is_empty() {
        keys.insert(NAMES_KEY.into(), Array::new(ValueType::String, names.keys().cloned()).into());
    }
    keys.extend(names.into_iter().map(|(name, template)| (format!("{KEY}.{name}"), template.into())));
    Ok(())
}

/// A name that can be part of a key and of a file's name.
fn plain_name(name: &str) -> String {
    const MOST_CHARACTERS: usize = 200;
    let characters = name.chars().take(MOST_CHARACTERS);
    characters.map(|character| if character.is_ascii_alphanumeric() { character } else { '_' }).collect()
}

/// The templates with their names. Files of their own come before chat_template.json, and that before the settings.
fn templates(source: &Source) -> Result<Vec<(String, String)>> {
    let mut templates = Vec::new();
    for (path, file) in source.files {
        let additional = path.strip_prefix(FOLDER).and_then(|rest| rest.strip_suffix(".jinja"));
        if let Some(name) = if path == JINJA_FILE { Some(DEFAULT) } else { additional } {
            // Python reads these files as text, so transformers sees no carriage returns.
            templates.push((name.into(), file.read_prose()?));
        }
    }
    if !templates.is_empty() {
        return Ok(templates);
    }
    let own_file = read_object(source.files, JSON_FILE)?;
    let (file, value) = match own_file.get("chat_template") {
        Some(value) => (JSON_FILE, Some(value)),
        None => (SETTINGS, source.settings.get("chat_template")),
    };
    let named = |name: &str, template: &Value| Some((name.to_owned(), template.as_str()?.to_owned()));
    let templates = match value {
        None => Some(Vec::new()),
        Some(Value::Array(list)) => {
            list.iter().map(|item| named(item["name"].as_str()?, &item["template"])).collect()
        }
        Some(Value::Object(by_name)) => {
            by_name.iter().map(|(name, template)| named(name, template)).collect()
        }
        Some(template) => named(DEFAULT, template).map(|default| vec![default]),
    };
    Ok(templates
        .ok_or_else(|| damaged(file, "`chat_template` is neither a text nor a list of named ones"))?)
}

/// The file of each template among `keys`.
pub fn files(keys: &Keys) -> Files {
    let mut files = Files::new();
    for (key, value) in keys {
        let Some(template) = value.as_str().filter(|template| !template.trim().is_empty()) else { continue };
        let path = match key.strip_prefix(KEY).and_then(|rest| rest.strip_prefix('.')) {
            _ if key == KEY => JINJA_FILE.into(),
            Some(name) if !name.is_empty() => format!("{FOLDER}{}.jinja", plain_name(name)),
            _ => continue,
        };
        files.insert(path, SideFile::Text(template.into()));
    }
    files
}
