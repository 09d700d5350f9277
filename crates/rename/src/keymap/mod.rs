//! Key maps as tables: a column for each dialect, and a rule for each kind of tensor.
//!
//! A rule stands for one or more parts, such as an expert's gate and up. Each cell says how its dialect
//! stores the parts. A translation undoes the source's cell to get the parts, and applies the target's.

mod apply;
pub mod builtin;
mod builtin_texts;
mod compile;
mod config;
mod definition;
pub mod detect;
mod error;
mod experts;
mod formula;
pub mod index;
mod outline;
mod own_config;
mod params;
mod shape_config;
mod sharing;
mod table;
mod template;

pub use self::apply::Translation;
pub use self::params::Facts;
pub use self::sharing::{Share, Sharing};
pub use self::table::KeyMap;
