//! Files: safetensors headers, model folders, documents that users write, and atomic output.
//!
//! Internal to ckptforge: this API may change in any release.

mod config;
mod destination;
pub mod document;
mod error;
mod file;
pub mod header;
mod index;
mod naming;
mod side_files;
mod source;
mod staging;

pub use config::Config;
pub use destination::{Destination, check_replaceable};
pub use error::{Error, Fault, Result, some_of};
pub use file::{InputFile, OutputFile, write_whole};
pub use index::render_index;
pub use naming::Naming;
pub use safetensors::Dtype;
pub use source::{Source, StoredTensor};
pub use staging::Staging;
