//! A quantisation block: the JSON object in which a model tells its loader how it is quantised.

use std::fmt;

use serde_json::{Map, Value};

pub(crate) type Object = Map<String, Value>;

/// The usual key of a block.
pub(crate) const KEY: &str = "quantization_config";
/// A config tells of FP4 experts only under this key, outside the block.
pub(crate) const EXPERT_KEY: &str = "expert_dtype";
pub(crate) const METHOD_KEY: &str = "quant_method";

/// The keys under which blocks list the modules that are not quantised.
pub(crate) const EXCLUSION_KEYS: [&str; 4] =
    ["ignore", "modules_to_not_convert", "ignored_layers", "exclude_modules"];

#[derive(Clone, PartialEq)]
pub(crate) struct Block {
    pub home: Home,
    /// Empty if the home is there but cannot be read.
    pub object: Object,
}

/// A place where some loader looks for a block.
#[derive(Clone, PartialEq)]
pub(crate) enum Home {
    /// In config.json, at this path of keys.
    Config(Vec<String>),
    /// Under a key of a side file that says other things too.
    InFile { file: &'static str, key: &'static str },
    /// A side file that is there for the block alone. It may wrap the block in a key.
    OwnFile { file: &'static str, key: Option<&'static str> },
    /// In the header's metadata, as JSON text.
    Header,
}

impl Home {
    /// The home that every loader of folders knows.
    pub fn usual() -> Home {
        Home::Config(vec![KEY.into()])
    }
}

impl fmt::Display for Home {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Home::Config(path) => write!(formatter, "`{}` in config.json", path.join(".")),
            Home::InFile { file, key } => write!(formatter, "`{key}` in {file}"),
            Home::OwnFile { file, .. } => formatter.write_str(file),
            Home::Header => write!(formatter, "`{KEY}` in the header"),
        }
    }
}

impl Block {
    pub fn method(&self) -> Option<&str> {
        self.object.get(METHOD_KEY)?.as_str()
    }
}

/// The object that `json!({..})` made.
pub(crate) fn object(value: Value) -> Object {
    match value {
        Value::Object(object) => object,
        _ => Object::new(),
    }
}

/// Whether a value asks for nothing, so that even an unknown key with this value is harmless.
pub(crate) fn is_unset(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
        _ => false,
    }
}

/// Whether a key of a block is about the KV cache.
pub(crate) fn is_kv_cache_key(key: &str) -> bool {
    key.starts_with("kv_cache")
}
