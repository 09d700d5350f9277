//! Checkpoints as values, the layout table, plans, and the executor that streams them to disk.
//!
//! Internal to ckptforge: this API may change in any release.

mod buffer;
mod checkpoint;
mod describe;
mod df11_group;
mod diagnostics;
mod error;
mod execute;
mod input;
pub mod layout;
mod loaders;
mod manifest;
pub mod names;
mod overlay;
mod packer;
mod pattern;
mod plan;
mod progress;
pub mod quanto_map;
pub mod roles;
pub mod shapes;
mod size;
mod stage;
mod tensor;
pub mod tier;
mod transform;

pub use buffer::Buffer;
pub use checkpoint::{Checkpoint, Origin};
pub use ckptforge_store::header::is_usable_name;
pub use ckptforge_store::{Config, Dtype, Naming, clipped, document, format, is_plain_name, limits, some_of};
pub use df11_group::Df11Group;
pub use diagnostics::{RunDiagnostics, TierPlan, TierReport};
pub use error::{Error, ErrorKind, Result};
pub use execute::{Executor, Part, Written, digest, finish};
pub use input::{Input, Recorded, one_or_many, parse_value};
pub use manifest::{Checksum, Manifest};
pub use overlay::{Applied, Base};
pub use packer::{Outcome, Packer, Packing, Sink};
pub use pattern::{Pattern, Patterns, RegexBudget};
pub use plan::Plan;
pub use progress::Progress;
pub use size::Size;
pub use stage::{PlanContext, Stage, Tally};
pub use tensor::{Spec, Tensor, dtype_of};
pub use transform::{Scan, Transform, Units};
