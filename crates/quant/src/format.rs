//! What `--format` can name: a format of safetensors files, or one of GGUF's mixes.

use std::sync::LazyLock;

use clap::ValueEnum;
use clap::builder::PossibleValue;
use serde::de::{self, Deserializer};
use serde::{Deserialize, Serialize, Serializer};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub(crate) enum Format {
    /// optimum-quanto's types, by --qtype or the map
    #[default]
    Quanto,
    /// FP8 with a scale for each row: compressed-tensors' FP8_DYNAMIC
    Fp8Channel,
    /// FP8 with a scale for each block of 128 by 128
    Fp8Block,
    /// FP8 with one scale for each tensor, for ComfyUI
    Fp8Comfy,
    /// FP8 with a power-of-two scale for every 32 values
    Mxfp8,
    /// FP4 with a power-of-two scale for every 32 values
    Mxfp4,
    /// FP4 with an FP8 scale for every 16 values, and one for the tensor
    Nvfp4,
    /// Three bits with an FP8 scale for every 32 values
    Nf3,
    /// INT4 with a scale for each group: compressed-tensors' W4A16
    Int4,
    /// INT8 with a scale for each row: compressed-tensors' W8A8
    Int8,
    /// INT8 with a scale for each row, after a rotation, for ComfyUI
    Int8Convrot,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum FormatName {
    Safetensors(Format),
    /// The `gguf` crate carries it out, once the model has GGUF's names.
    Mix(&'static MixName),
}

/// What the command line needs of a table in `mixes.toml`.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct MixName {
    /// In small letters.
    pub name: String,
    aliases: Vec<String>,
    about: String,
}

static MIXES: LazyLock<Vec<MixName>> = LazyLock::new(|| {
    #[derive(Deserialize)]
    struct Table {
        mix: indexmap::IndexMap<String, MixName>,
    }
    let table: Table =
        toml::from_str(include_str!("../../../mappings/gguf/mixes.toml")).expect("a valid built-in table");
    table.mix.into_iter().map(|(name, mix)| MixName { name: name.to_lowercase(), ..mix }).collect()
});

impl ValueEnum for FormatName {
    fn value_variants<'a>() -> &'a [FormatName] {
        static ALL: LazyLock<Vec<FormatName>> = LazyLock::new(|| {
            let formats = Format::value_variants().iter().copied().map(FormatName::Safetensors);
            formats.chain(MIXES.iter().map(FormatName::Mix)).collect()
        });
        &ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        match *self {
            FormatName::Safetensors(format) => format.to_possible_value(),
            FormatName::Mix(MixName { name, aliases, about }) => {
                let value = PossibleValue::new(name.as_str()).aliases(aliases.iter().map(String::as_str));
                Some(value.help(format!("GGUF: {about}")))
            }
        }
    }
}

impl Serialize for FormatName {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&spelling(self))
    }
}

impl<'de> Deserialize<'de> for FormatName {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<FormatName, D::Error> {
        let name = String::deserialize(deserializer)?;
        FormatName::from_str(&name, true).map_err(|_| {
            let known = Vec::from_iter(FormatName::value_variants().iter().map(spelling)).join("`, `");
            de::Error::custom(format!("unknown variant `{name}`, expected one of `{known}`"))
        })
    }
}

/// A value as the command line spells it.
pub(crate) fn spelling(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}
