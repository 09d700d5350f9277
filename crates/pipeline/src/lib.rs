//! The library's front door: recipes, conversion, inspection and the demo.
//!
//! Internal to ckptforge: only what the `ckptforge` crate re-exports is stable.

mod convert;
mod demo;
mod error;
mod inspect;
mod recipe;
mod report;
mod size;
mod step;
mod verify;

pub use ckptforge_df11::{Compress, Decompress};
pub use ckptforge_engine::{ErrorKind, Input, Progress, Tally};
pub use ckptforge_gpu::{GpuCheck, KernelCheck, KernelSpeed};
pub use ckptforge_quant::{Cast, Dequantize, Quantize};
pub use ckptforge_rename::{Family, MapInfo, Rename};
pub use convert::{Options, convert};
pub use demo::{Demo, demo};
pub use error::Error;
pub use inspect::{Folded, Inspection, inspect, maps};
pub use recipe::{Recipe, Settings};
pub use report::{Report, StageReport, TensorInfo, Totals};
pub use size::Size;
pub use step::Step;
pub use verify::{Checks, Device, Measured, Verification, gpu_check, verify};
