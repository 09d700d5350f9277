//! Option types that read alike from a flag and from a recipe.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use ckptforge_store::{document, relative_to};
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use crate::context::PlanContext;
use crate::error::{Error, Result};

/// An option such as a map: a file's name, or in a recipe the contents themselves.
///
/// Once read, it serialises as its contents, so a recorded recipe holds no paths and runs anywhere.
#[derive(Clone, Debug, Default)]
pub struct Input {
    name: Option<PathBuf>,
    folder: PathBuf,
    contents: OnceLock<Value>,
}

/// A stage's options, some of which may name files.
pub trait HasInputs {
    /// The options that name files, by their keys.
    fn inputs(&mut self) -> Vec<(&'static str, &mut Input)>;
}

#[derive(Debug, thiserror::Error)]
#[error("{origin}: {problem}; expected {expected}")]
struct WrongContents {
    origin: String,
    problem: String,
    expected: &'static str,
}

impl Input {
    pub fn named(name: impl Into<PathBuf>) -> Input {
        Input { name: Some(name.into()), ..Input::default() }
    }

    /// Keeps the options that the user gave, each with its key.
    pub fn given<'a, const N: usize>(
        options: [(&'static str, &'a mut Option<Input>); N],
    ) -> Vec<(&'static str, &'a mut Input)> {
        options.into_iter().filter_map(|(key, input)| Some((key, input.as_mut()?))).collect()
    }

    /// The name as the user gave it, if that is UTF-8.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()?.to_str()
    }

    pub fn path(&self) -> Option<PathBuf> {
        self.name.as_ref().map(|name| relative_to(&self.folder, name))
    }

    /// Sets the folder against which a relative name is resolved.
    pub fn set_folder(&mut self, folder: &Path) {
        self.folder = folder.to_owned();
    }

    /// The contents, if they have been read or came with a recipe.
    pub fn known_contents(&self) -> Option<&Value> {
        self.contents.get()
    }

    /// Returns the contents. `read` is called only if they are not loaded yet.
    pub fn contents_or(&self, read: impl FnOnce(&Path) -> Result<Value>) -> Result<&Value> {
        if let Some(contents) = self.contents.get() {
            return Ok(contents);
        }
        let contents = read(&self.path().unwrap_or_default())?;
        Ok(self.contents.get_or_init(|| contents))
    }

    pub fn contents(&self, context: &mut PlanContext) -> Result<&Value> {
        self.contents_or(|path| {
            let document = document::read(path)?;
            context.warn_repaired(path, &document.repairs);
            Ok(document.value)
        })
    }

    /// Reads `value`, which is the contents or a value within them, as a `T`.
    pub fn parse<T: DeserializeOwned>(&self, value: &Value, expected: &'static str) -> Result<T> {
        parse_value(value).map_err(|problem| self.wrong(problem, expected))
    }

    /// Refuses `contents`, of one of our own formats, if they name a later version of it.
    pub fn check_version(&self, contents: &Value) -> Result<()> {
        Ok(ckptforge_store::format::check(contents, &self.path().unwrap_or("the recipe".into()))?)
    }

    /// The error for contents that are not what was expected.
    pub fn wrong(&self, problem: impl Display, expected: &'static str) -> Error {
        let origin = self.path().map_or("the recipe".into(), |path| path.display().to_string());
        Error::rejected(WrongContents { origin, problem: problem.to_string(), expected })
    }
}

/// A value that a stage chose because an option was not given. The recorded recipe keeps it.
#[derive(Clone, Debug, Default)]
pub struct Recorded(OnceLock<Value>);

impl Recorded {
    pub fn set(&self, value: Value) {
        self.0.get_or_init(|| value);
    }

    pub fn get(&self) -> Option<&Value> {
        self.0.get()
    }

    pub fn is_unset(&self) -> bool {
        self.0.get().is_none()
    }
}

impl Serialize for Recorded {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.get().serialize(serializer)
    }
}

/// Why a value does not have the expected type.
#[derive(Debug, thiserror::Error)]
pub enum ParseError {
    #[error("{}", document::describe_mismatch(.0))]
    AtTop(serde_json::Error),
    #[error("at `{key}`: {}", document::describe_mismatch(problem))]
    AtKey { key: String, problem: serde_json::Error },
}

impl ParseError {
    /// serde tells an unknown key from a bad value only by its message.
    pub fn is_unknown_key(&self) -> bool {
        let (ParseError::AtTop(problem) | ParseError::AtKey { problem, .. }) = self;
        problem.to_string().starts_with("unknown field")
    }
}

/// Reads `value` as a `T`. The error names the key at which that fails.
pub fn parse_value<T: DeserializeOwned>(value: &Value) -> Result<T, ParseError> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let key = error.path().to_string();
        let problem = error.into_inner();
        if key == "." { ParseError::AtTop(problem) } else { ParseError::AtKey { key, problem } }
    })
}

impl From<Value> for Input {
    fn from(contents: Value) -> Input {
        Input { contents: contents.into(), ..Input::default() }
    }
}

/// A flag's value is always a name.
impl From<OsString> for Input {
    fn from(name: OsString) -> Input {
        Input::named(name)
    }
}

impl Serialize for Input {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.contents.get() {
            Some(contents) => contents.serialize(serializer),
            None => self.name.as_deref().map(Path::to_string_lossy).serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Input {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Input, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(name) => Ok(Input::named(name)),
            contents @ (Value::Object(_) | Value::Array(_)) => Ok(contents.into()),
            other => Err(D::Error::custom(format!("expected a file's name or its contents, found {other}"))),
        }
    }
}

/// Reads an option that can be repeated, which a recipe gives as one string or as a list.
pub fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::String(one) => Ok(vec![one]),
        many => Vec::deserialize(many).map_err(D::Error::custom),
    }
}
