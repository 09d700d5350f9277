//! Activation statistics from a llama.cpp imatrix: for each weight and each expert, how large each column's input is.

mod columns;
mod entry;
mod error;
mod file;
mod fit;
mod means;
mod names;

pub use self::columns::Columns;
pub use self::file::{Imatrix, Record};
pub use self::fit::{Lacking, Statistics};
pub use self::means::Means;
