//! The quantize, dequantize and cast stages.
//!
//! Internal to ckptforge: this API may change in any release.

mod cast;
mod decode;
mod dequantize;
mod encode;
mod error;
mod options;

mod quantize;
mod scheme;
mod select;
mod stacks;
mod target;

pub use cast::{Cast, as_floats};
pub use decode::{Decoded, Decoder, Grid, Parts};
pub use dequantize::Dequantize;
pub use encode::{Choice, quantise, refuse_to_encode};
pub use options::{Quantize, ScaleRule};

pub use scheme::Scheme;
pub use stacks::mirror;
