//! The rename stage.
//!
//! Internal to ckptforge: this API may change in any release.

mod account;
mod catalogue;
mod choose;
mod error;
mod finish;
pub mod infer;
mod item;
mod keymap;
mod literal;
mod obstacle;
mod operation;
mod options;
pub mod ranks;
mod reshape;
mod restructure;
mod stage;
mod substitution;

pub use catalogue::{MapInfo, maps};
pub use choose::{Family, identify};
pub use options::Rename;
pub use stage::RENAMED;
