//! The rename stage.
//!
//! Internal to ckptforge: this API may change in any release.

mod error;
mod follow;
mod item;
mod literal;
mod options;
mod stage;
mod substitution;

pub use options::Rename;
