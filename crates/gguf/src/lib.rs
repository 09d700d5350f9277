//! Models under GGUF's names and keys, and llama.cpp's mixes.
//!
//! Exporting does what llama.cpp's converter does, and a [`mix::Mix`] what llama-quantize does. Both are lazy, so no file
//! lies between them. Importing is the inverse of exporting.
//!
//! Internal to ckptforge: this API may change in any release.

mod decode;
pub mod diffusion;
pub mod family;
mod files;
pub mod general;
pub mod mix;
mod model;
pub mod tokenizer;

pub use files::{Opened, STALE_RECORD, open};
pub use model::{ARCHITECTURE, Entry, Gguf};
