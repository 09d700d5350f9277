//! The quantize stage.
//!
//! Internal to ckptforge: this API may change in any release.

mod error;
mod largest;
mod mxfp8;
mod options;
mod quanto;
mod scheme;
mod select;
mod stage;

pub use options::Quantize;
