//! Many conversions from one file, of which only those that changed are run.

mod conflicts;
mod error;
mod file;
mod job;
mod pending;
mod receipt;
mod report;
mod run;
mod selection;
mod sources;

pub use self::report::{Batch, JobReport, Status};
pub use self::run::Jobs;
pub use self::selection::Selection;
