//! The quantize, dequantize and cast stages.
//!
//! Internal to ckptforge: this API may change in any release.

mod cast;
mod defaults;
mod dequantize;
pub mod encodings;
mod error;
mod for_gguf;
mod format;
mod moves;
mod options;
mod quantize;
mod select;
mod stacks;
mod target;
mod weights;

pub use cast::{Cast, as_floats, precision_of};
pub use dequantize::Dequantize;
pub use options::{Quantize, ScaleRule};
pub use stacks::mirror;
pub use weights::{Choice, quantize_weights};
