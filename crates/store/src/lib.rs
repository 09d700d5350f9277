//! Files: safetensors and PyTorch files, model folders, the Hub, documents that users write, and atomic output.
//!
//! Internal to ckptforge: this API may change in any release.

mod boundary;
mod cloning;
mod config;
mod destination;
mod disk;
pub mod document;
mod error;
mod file;
pub mod format;
mod gguf;
mod guard;
pub mod header;
mod header_reader;
mod hub;
mod imatrix;
mod index;
pub mod limits;
mod location;
mod naming;
mod new_header;
mod output;
mod partial;
mod paths;
mod ranks;
mod selection;
mod side_files;
mod source;
mod staging;
mod strided;
mod torch;

pub use boundary::Boundary;
pub use cloning::CLONE_BLOCK;
pub use config::Config;
pub use destination::Destination;
pub use error::{Error, Fault, Result, clipped, some_of};
pub use file::{InputFile, StoredTensor};
pub use guard::{FileKind, Guard, SmallFile};
pub use imatrix::{ImatrixEntry, ImatrixFile};
pub use index::Index;
pub use location::is_file;
pub use naming::{Naming, weights_stem};
pub use new_header::{HeaderEntry, NewHeader};
pub use output::OutputFile;
pub use paths::{is_on_hub, is_plain_name, relative_to, resolve, stays_inside};
pub use ranks::{is_rank_file, rank_file};
pub use safetensors::Dtype;
pub use side_files::OVERLAY_FILE;
pub use source::Source;
pub use staging::{Lock, PreviousRun, Staging, StagingMode};
