//! Number formats and block codecs on slices. No I/O.
//!
//! Internal to ckptforge: this API may change in any release.
//!
//! Byte slices hold little-endian values and need no alignment. Each fast path is written once, compiled
//! for every instruction set, and tested against a plain scalar implementation.
//!
//! Throughout, a *code* is a stored value before scaling, and *amax* is the largest absolute value of the
//! values that share a scale.

pub mod affine;
mod columns;
pub mod compare;
pub mod decode;
pub mod df11;
mod exact_sum;
mod float;
pub mod ggml;
pub mod grouped;
pub mod hadamard;
pub mod integer;
mod isa;
pub mod levels;
mod loss;
mod number;
pub mod packing;
pub mod ruin;
pub mod scaled;
mod strip;
#[cfg(test)]
mod tests;
pub mod transpose;
pub mod unscaled;

pub use float::{Float, NotFinite};
pub use isa::Isa;
pub use loss::{Loss, Losses};
pub use number::{Number, power_of_two};
