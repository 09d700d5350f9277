//! Lazy tensors, checkpoints as they are stored, plans, and the executor that streams them to disk.
//!
//! Nothing here knows what a tensor means; the `formats` crate does.
//!
//! Internal to ckptforge: this API may change in any release.

mod blocks;
mod buffer;
mod checkpoint;
mod checksum;
mod checksum_table;
mod context;
mod diagnostics;
mod error;
mod execute;
mod input;
mod manifest;
pub mod names;
mod overlay;
mod packer;
mod pattern;
mod plan;
mod progress;
pub mod rearrange;
mod sharding;
mod side_file;
mod size;
mod spec;
mod stored;
mod streamed;
mod tensor;

pub use blocks::Units;
pub use buffer::Buffer;
pub use checkpoint::{Checkpoint, Origin, check_tensor_count};
pub use checksum::Checksum;
pub use checksum_table::ChecksumTable;
pub use ckptforge_store::header::{Metadata, is_usable_name};
pub use ckptforge_store::{
    Config, Dtype, ImatrixEntry, ImatrixFile, InputFile, Naming, TensorName, clipped, document, format,
    is_file, is_plain_name, limits, release_freed_memory, some_of,
};
pub use context::{NameMap, PlanContext, Renamed, Tallies, Tally};
pub use diagnostics::RunDiagnostics;
pub use error::{Error, ErrorKind, Result};
pub use execute::{Executor, Part, RunningSums, Written, digest, finish};
pub use input::{HasInputs, Input, ParseError, Recorded, one_or_many, parse_value};
pub use manifest::Manifest;
pub use overlay::{Applied, Base, Unapplied, is_side_json};
pub use packer::{Outcome, Packer, Packing, ScannedOutput, Sink};
pub use pattern::{Pattern, Patterns, RegexBudget, Shortlist, Sketch};
pub use plan::{Contents, Plan, PlannedTensor};
pub use progress::Progress;
pub use sharding::Sharding;
pub use side_file::SideFile;
pub use size::Size;
pub use spec::{Shape, Spec, SpecFields, dtype_of};
pub use stored::{StoredWeight, StoredWeights};
pub use tensor::{Access, Prepared, Scan, Tensor, Transform, Visit};
