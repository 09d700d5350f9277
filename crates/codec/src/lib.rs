//! Number formats and block codecs on slices. No I/O.
//!
//! Internal to ckptforge: this API may change in any release.
//!
//! Slices of bytes hold little-endian values and need no alignment. The fast paths are plain loops,
//! compiled once for each instruction set; each is tested against a plain twin.

pub mod df11;
pub mod e4m3;
mod float;
mod isa;
pub mod mxfp8;
pub mod quanto;
mod tile;

pub use float::{Float, NotFinite};
pub use isa::Isa;
