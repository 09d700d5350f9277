//! A GGUF as a recipe's source or output. Stages know only Hugging Face's names, so a GGUF is imported before them and
//! exported after them.

mod claim;
mod ending;
mod error;
mod inspect;
mod read;
mod write;

pub(crate) use self::error::GgufError;
pub(crate) use self::inspect::inspect;
pub(crate) use self::read::{Source, as_stored, imported, totals};
pub(crate) use self::write::{convert, unencoded};
