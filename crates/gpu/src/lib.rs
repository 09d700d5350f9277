//! The host code of the CUDA kernels in `kernels/`. The driver is loaded only when a [`Gpu`] is opened.
//!
//! Internal to ckptforge: this API may change in any release.

#![expect(unsafe_code, reason = "every call into CUDA is foreign")]

mod api;
mod check;
mod compare;
mod decode;
mod df11;
mod driver;
mod encode;
mod error;
mod lane;
mod official;
mod types;
mod verify;

pub use check::{GpuCheck, KernelCheck, KernelSpeed};
pub use compare::Mismatches;
pub use decode::{Coded, Global};
pub use df11::Df11Kernel;
pub use types::Tiles;
pub use verify::{Gpu, Operand};
