//! The compress and decompress stages, for DFloat11.
//!
//! Internal to ckptforge: this API may change in any release.

mod audience;
mod check;
mod compress;
mod decompress;
mod device;
mod error;
mod foreign;
mod group;
mod grouping;
mod infer;
mod lowered;
mod packer;
mod patterns;
mod plain;
mod presets;
mod reader;
mod respell;
mod storage;
mod tied;

pub use audience::{Audience, members};
pub use check::group_fault;
pub use compress::Compress;
pub use decompress::Decompress;
pub use device::group_for_device;
