//! Tier files, expert scores, and the hybrid stage.
//!
//! Internal to ckptforge: this API may change in any release.

mod config;
mod dense;
mod donor;
mod error;
mod experts;
mod hybrid;
mod keep;
mod normalise;
mod options;
mod score;

pub use dense::TierOptions;
pub use normalise::normalise;
pub use options::Hybrid;
pub use score::{HEURISTIC, Scores, score};
