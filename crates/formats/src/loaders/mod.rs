//! Which loaders open a model, and what must stay plain or be renamed so that they do.
//!
//! `profile` has what a loader takes, `objection` judges one weight, `fit` a selection, and `verdict` a whole model.

mod advice;
mod aliases;
mod block;
mod config;
mod declared;
mod diffusion;
mod fit;
mod naming;
mod objection;
mod profile;
mod ranks;
mod verdict;
mod weights;

pub use fit::{Fit, Weights};
pub use objection::Judge;
pub use profile::{Builds, Loader, Names, Takes};
pub use verdict::{Cause, Obstacle, PLAIN, Status, Storage, Verdict};
