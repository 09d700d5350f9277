//! Streams a plan to disk, in blocks, on every thread.
//!
//! Files, the jobs in a file and the blocks of a job are all parallel loops. Idle threads steal from the
//! outermost loop first, so they work on different files while there are several. That matters,
//! because writes to one file take turns.

mod cloning;
mod executor;
mod fingerprint;
mod jobs;
mod ledger;
mod listing;
mod output;
mod packing;
mod parts;
mod records;
mod running_sums;
mod shard;
mod side_files;
mod slot;
mod table;
#[cfg(test)]
mod tests;
mod tiles;

pub use self::executor::Executor;
pub use self::fingerprint::digest;
pub use self::ledger::Written;
pub use self::parts::{Part, finish};
pub use self::running_sums::RunningSums;
