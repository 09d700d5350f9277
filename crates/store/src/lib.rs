//! Files: safetensors and PyTorch files, model folders, the Hub, documents that users write, and atomic output.
//!
//! Internal to ckptforge: this API may change in any release.

mod boundary;
mod config;
mod destination;
pub mod document;
mod error;
mod file;
pub mod format;
pub mod header;
mod hub;
mod index;
pub mod limits;
mod location;
mod naming;
mod new_header;
mod output;
mod selection;
mod side_files;
mod source;
mod staging;
mod torch;

pub use boundary::{Boundary, is_plain_name, stays_inside};
pub use config::Config;
pub use destination::{Destination, check_replaceable};
pub use error::{Error, Fault, Result, clipped, some_of};
pub use file::{InputFile, write_whole};
pub use index::Index;
pub use location::{is_file, is_on_hub, relative_to};
pub use naming::{Naming, weights_stem};
pub use new_header::{HeaderEntry, NewHeader};
pub use output::OutputFile;
pub use safetensors::Dtype;
pub use source::{Source, StoredTensor};
pub use staging::{Lock, PreviousRun, Role, Staging};
