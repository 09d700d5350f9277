//! What the YAML at the top of a model card says of the model.

use ckptforge_engine::SideFile;
use ckptforge_store::document::front_matter::{self, FENCE, YamlError};
use ckptforge_store::gguf::{Array, Keys, ValueType};
use yaml_rust2::Yaml;

use super::name::{ModelName, title};

const HUB: &str = "https://huggingface.co/";

/// Each key that holds a text, and the card's fields for it. The first that is there counts.
const TEXTS: [(&str, &[&str]); 15] = [
    ("name", &["name", "model_name"]),
    ("author", &["author", "model_author", "model_creator"]),
    ("version", &["version", "model_version"]),
    ("organization", &["organization", "model_organization"]),
    ("description", &["description", "model_description"]),
    ("finetune", &["finetune", "model_finetune"]),
    ("basename", &["basename", "model_basename", "model_type"]),
    ("size_label", &["size_label", "model_size_label"]),
    ("license", &["license"]),
    ("license.name", &["license_name"]),
    ("license.link", &["license_link"]),
    ("source.url", &["url", "model_url"]),
    ("source.doi", &["doi", "model_doi"]),
    ("source.uuid", &["uuid", "model_uuid"]),
    ("source.repo_url", &["repo_url", "model_repo_url"]),
];

/// Each key that holds a list, and the card's fields that are joined for it.
const LISTS: [(&str, [&str; 2]); 2] =
    [("tags", ["tags", "pipeline_tag"]), ("languages", ["languages", "language"])];

/// What a model is made from, and the card's fields that list it.
const SOURCES: [(&str, [&str; 3]); 2] = [
    ("base_model", ["base_model", "base_models", "base_model_sources"]),
    ("dataset", ["datasets", "dataset", "dataset_sources"]),
];
const SOURCE_FIELDS: [&str; 9] =
    ["name", "author", "version", "organization", "description", "url", "doi", "uuid", "repo_url"];
/// Each source takes several keys, and a file with too many keys could not be read again.
const MOST_SOURCES: usize = 1000;

#[derive(Debug, thiserror::Error)]
pub enum CardError {
    #[error(transparent)]
    Unreadable(#[from] ckptforge_store::Error),
    #[error("the YAML at the top of README.md {0}")]
    Yaml(#[from] YamlError),
    #[error("the YAML at the top of README.md lists over {MOST_SOURCES} sources")]
    TooManySources,
}

/// The card's front matter, which is null if it has none.
pub fn read(file: &SideFile) -> Result<Yaml, CardError> {
    // llama.cpp's converter takes front matter that is never closed to run to the card's end.
    let card = format!("{}\n{FENCE}", file.read_prose()?);
    let card = front_matter::parse(front_matter::split(&card).0)?;
    if SOURCES.iter().flat_map(|(_, fields)| fields).any(|field| items(&card[*field]).len() > MOST_SOURCES) {
        return Err(CardError::TooManySources);
    }
    Ok(card)
}

/// Adds the card's keys, without their prefix.
pub fn add(card: &Yaml, keys: &mut Keys) {
    for (key, fields) in TEXTS {
        if let Some(texts) = fields.iter().map(|field| texts(&card[*field])).find(|texts| !texts.is_empty()) {
            keys.insert(key.into(), texts.join(",").into());
        }
    }
    for (key, fields) in SOURCES {
        let Some(listed) = fields.iter().map(|field| &card[*field]).find(|value| !value.is_badvalue()) else {
            continue;
        };
        keys.insert(format!("{key}.count"), (items(listed).len() as u32).into());
        for (index, source) in items(listed).iter().enumerate() {
            for (field, text) in describe(source).into_iter().filter(|(_, text)| !text.is_empty()) {
                keys.insert(format!("{key}.{index}.{field}"), text.into());
            }
        }
    }
    for (key, fields) in LISTS {
        let list = Array::new(ValueType::String, fields.iter().flat_map(|field| texts(&card[*field])));
        if !list.is_empty() {
            keys.insert(key.into(), list.into());
        }
    }
}

/// The items of a list. A lone value is a list of one.
fn items(value: &Yaml) -> &[Yaml] {
    match value {
        Yaml::Array(items) => items,
        Yaml::Null | Yaml::BadValue => &[],
        lone => std::slice::from_ref(lone),
    }
}

fn texts(value: &Yaml) -> Vec<String> {
    let text = |item: &Yaml| match item {
        Yaml::String(text) | Yaml::Real(text) => Some(text.clone()),
        Yaml::Integer(number) => Some(number.to_string()),
        _ => None,
    };
    items(value).iter().filter_map(text).filter(|text| !text.is_empty()).collect()
}

/// The fields of a base model or a data set, which the card gives as an id on the Hub, an address or a table.
fn describe(source: &Yaml) -> Vec<(&'static str, String)> {
    let Some(text) = source.as_str() else {
        return SOURCE_FIELDS.map(|field| (field, texts(&source[field]).join(","))).into();
    };
    let is_address = text.contains("://");
    let on_hub = text.strip_prefix(HUB).filter(|id| id.matches('/').count() == 1);
    let name = ModelName::parse(if is_address { on_hub.unwrap_or_default() } else { text }, 0);
    let address = match name.organization {
        _ if is_address => text.into(),
        "" => String::new(),
        _ => format!("{HUB}{text}"),
    };
    vec![
        ("name", title(name.full)),
        ("version", name.version),
        ("organization", title(name.organization)),
        ("repo_url", address),
    ]
}
