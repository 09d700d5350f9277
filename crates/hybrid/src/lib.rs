//! Tier files, expert scores, and the hybrid stage.
//!
//! Internal to ckptforge: this API may change in any release.

mod dense;
mod donor;
mod energy;
mod error;
mod experts;
mod keep;
mod normalize;
mod options;
mod report;
mod score;
mod stage;
mod stored;

pub use dense::TierOptions;
pub use energy::score_by_energy;
pub use normalize::normalize;
pub use options::Hybrid;
pub use report::{TierPlan, TierReport, tiers};
pub use score::{HEURISTIC, Scores, score};
