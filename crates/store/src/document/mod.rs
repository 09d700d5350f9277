//! JSON and TOML files, as editors save them and as people paste them off a web page, and the YAML of model cards.
//!
//! Every repair keeps lines where they are, so that an error can name the line in the user's file.

pub mod front_matter;
mod json;
mod mistakes;
mod numbers;
mod pasted;
mod read;
#[cfg(test)]
mod tests;
mod text;
mod toml;

pub use self::mistakes::{as_written, describe_mismatch};
pub(crate) use self::numbers::Spellings;
pub use self::read::{Document, read, read_generated, read_toml, toml_from_str};
pub(crate) use self::read::{parse_model_json, read_pasted_config};
pub use self::text::{read_prose, read_text};
