//! The compress and decompress stages, for DFloat11.
//!
//! Internal to ckptforge: this API may change in any release.

mod compress;
mod decompress;
mod error;
mod group;
mod packer;
mod patterns;
mod reader;

pub use compress::Compress;
pub use decompress::Decompress;
