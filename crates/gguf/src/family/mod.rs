//! Language models between Hugging Face's names and config, and llama.cpp's names and keys.
//!
//! What each family has is data in `mappings/gguf/families`, whose README explains the files.

mod definition;
mod dialect;
mod error;
mod export;
mod floats;
mod fp4;
mod import;
mod keys;
mod place;
mod rebuild;
mod repack;
mod rope;
mod scope;

pub use self::export::export;
pub use self::import::import;
