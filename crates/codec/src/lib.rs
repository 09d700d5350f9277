//! Number formats and block codecs on slices. No I/O.
//!
//! Internal to ckptforge: this API may change in any release.
//!
//! Slices of bytes hold little-endian values and need no alignment. The fast paths are written once and
//! compiled once for each instruction set; each is tested against a plain twin.

pub mod affine;
mod columns;
pub mod compare;
pub mod decode;
pub mod df11;
mod float;
pub mod grouped;
mod isa;
mod number;
pub mod scaled;
#[cfg(test)]
mod tests;
mod tile;

pub use float::{Float, NotFinite};
pub use isa::Isa;
pub use number::{Number, power_of_two};
