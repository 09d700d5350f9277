//! The options of `merge`, as flags and as recipe keys.

use std::ffi::OsString;
use std::path::PathBuf;

use ckptforge_engine::{HasInputs, Input};
use clap::builder::{OsStringValueParser, TypedValueParser};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Value, json};

use crate::error::BadStrength;

const STRENGTH_KEY: &str = "strength";
const COMPONENT_KEY: &str = "component";

#[derive(Clone, Debug, clap::Args, Serialize, Deserialize)]
#[group(skip)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Merge {
    /// An adapter: a PEFT folder, or a kohya, diffusers or ComfyUI file. Repeat it to add several, in order [default strength: 1]
    #[arg(long, required = true, value_name = "FILE[:STRENGTH]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(Lora::parse))]
    #[serde(deserialize_with = "at_least_one")]
    pub lora: Vec<Lora>,
}

impl HasInputs for Merge {
    fn inputs(&mut self) -> Vec<(&'static str, &mut Input)> {
        self.lora.iter_mut().map(|lora| ("lora", &mut lora.file)).collect()
    }
}

/// One adapter and its strength. Once the adapter has been read, this serialises as its checksum.
#[derive(Clone, Debug)]
pub struct Lora {
    pub file: Input,
    /// `None` if the user gave none.
    pub strength: Option<f64>,
    /// In a pipeline, the component whose tensors this merge takes. The merges of other components take the rest.
    pub component: Option<String>,
}

impl Lora {
    fn whole(file: Input, strength: Option<f64>) -> Lora {
        Lora { file, strength, component: None }
    }

    /// Reads `FILE[:STRENGTH]`. What follows the last colon is a strength only if it is a number, so `hf://a/b` and
    /// `C:\a` are files.
    pub fn parse(argument: OsString) -> Result<Lora, BadStrength> {
        let split = argument.to_str().and_then(|text| text.rsplit_once(':'));
        let Some((file, text)) = split else {
            return Ok(Lora::whole(Input::named(argument), None));
        };
        match text.parse::<f64>() {
            Ok(strength) if (strength as f32).is_finite() => {
                Ok(Lora::whole(Input::named(file), Some(strength)))
            }
            Ok(_) => Err(BadStrength(text.into())),
            Err(_) if text.replace(',', ".").parse::<f64>().is_ok() => Err(BadStrength(text.into())),
            Err(_) => Ok(Lora::whole(Input::named(argument), None)),
        }
    }

    pub fn strength(&self) -> f64 {
        self.strength.unwrap_or(1.0)
    }

    /// The `FILE[:STRENGTH]` that [`Lora::parse`] reads as this, if it names a file.
    pub fn argument(&self) -> Option<PathBuf> {
        let mut argument = self.file.path()?.into_os_string();
        if let Some(strength) = self.strength {
            argument.push(format!(":{strength}"));
        }
        Some(argument.into())
    }
}

impl Serialize for Lora {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.file.known_contents().and_then(Value::as_object) {
            Some(record) => {
                let mut record = record.clone();
                record.insert(STRENGTH_KEY.into(), json!(self.strength()));
                if let Some(component) = &self.component {
                    record.insert(COMPONENT_KEY.into(), json!(component));
                }
                record.serialize(serializer)
            }
            None => self.argument().unwrap_or_default().to_string_lossy().serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Lora {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Lora, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(argument) => Lora::parse(argument.into()).map_err(D::Error::custom),
            Value::Object(mut record) if record.contains_key("crc32") => {
                let strength = record.shift_remove(STRENGTH_KEY).map(f64::deserialize).transpose();
                let component = record.shift_remove(COMPONENT_KEY).map(String::deserialize).transpose();
                Ok(Lora {
                    file: Value::Object(record).into(),
                    strength: strength.map_err(D::Error::custom)?,
                    component: component.map_err(D::Error::custom)?,
                })
            }
            other => Err(D::Error::custom(format!("expected \"FILE\" or \"FILE:STRENGTH\", found {other}"))),
        }
    }
}

/// One adapter, or a list of them.
fn at_least_one<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Lora>, D::Error> {
    let values = match Value::deserialize(deserializer)? {
        Value::Array(values) => values,
        one => vec![one],
    };
    if values.is_empty() {
        return Err(D::Error::custom("expected at least one adapter"));
    }
    values.into_iter().map(|value| Lora::deserialize(value).map_err(D::Error::custom)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_number_after_the_last_colon_is_a_strength() {
        for (argument, file, strength) in [
            ("a.safetensors", "a.safetensors", None),
            ("a:0.8", "a", Some(0.8)),
            ("a:b:-1", "a:b", Some(-1.0)),
            ("hf://org/lora", "hf://org/lora", None),
            ("hf://org/lora:.5", "hf://org/lora", Some(0.5)),
            (r"C:\loras\a", r"C:\loras\a", None),
        ] {
            let lora = Lora::parse(argument.into()).unwrap();
            assert_eq!((lora.file.name(), lora.strength), (Some(file), strength));
        }
        for argument in ["a:nan", "a:inf", "a:1e60", "a:0,8"] {
            assert!(Lora::parse(argument.into()).is_err(), "{argument}");
        }
    }
}
