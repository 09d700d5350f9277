//! The library's front door: recipes, conversion, inspection and the demo.
//!
//! Internal to ckptforge: only what the `ckptforge` crate re-exports is stable.

mod apply;
mod arrange;
mod batch;
mod card;
mod convert;
mod demo;
mod diff;
mod error;
pub mod escape;
mod files;
mod gates;
mod infer;
mod inspect;
mod loaders;
mod maps;
mod name_map;
mod options;
mod overlays;
mod parts;
mod recipe;
mod report;
mod sides;
mod stages;
mod step;
mod survey;
mod verify;

pub use apply::{ApplySettings, apply};
pub use batch::{Batch, JobReport, Jobs, Selection, Status};
pub use ckptforge_df11::{Compress, Decompress};
pub use ckptforge_engine::{ErrorKind, Input, Part, Progress, Renamed, Size, Tally};
pub use ckptforge_formats::loaders::{Loader, Status as LoaderStatus};
pub use ckptforge_gpu::{GpuCheck, KernelCheck, KernelSpeed};
pub use ckptforge_hybrid::{Hybrid, TierOptions, TierReport};
pub use ckptforge_merge::Merge;
pub use ckptforge_quant::{Cast, Dequantize, Quantize};
pub use ckptforge_rename::{Family, MapInfo, RENAMED, Rename};
pub use convert::convert;
pub use demo::{Demo, demo};
pub use diff::{ConfigDifference, Diff, DiffOptions, StorageDifference, ValueDifference, diff};
pub use error::Error;
pub use gates::Gates;
pub use infer::{Inference, infer_map};
pub use inspect::{Folded, Inspection, OverlayInfo, inspect};
pub use loaders::Compatibility;
pub use maps::maps;
pub use options::Options;
pub use parts::finish;
pub use recipe::{Recipe, Settings};
pub use report::{NotChecked, Report, Share, StageReport, TensorInfo, Totals};
pub use step::Step;
pub use survey::{Survey, score, tier};
pub use verify::{Checks, Device, Measured, Verification, gpu_check, verify};
