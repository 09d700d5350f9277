//! What decoding a weight gives.

use ckptforge_codec::compare::Budget;
use ckptforge_engine::Tensor;

use super::coded::Coded;
use super::view::View;

/// A weight's values, and what to judge them by.
#[derive(Clone)]
pub struct Decoded {
    pub values: Tensor,
    /// For each value, the largest value that its scale can reach, in F32.
    pub ceilings: Tensor,
    pub budget: Budget,
    /// The error that comes from a scale too small for its dtype.
    pub floor: f32,
    /// Whether a value beyond its ceiling is clipped to it.
    pub clips: bool,
    /// The codes and scales, if they give the values in one step.
    pub coded: Option<Coded>,
    /// The view, if the weight has one, and the values before it. Those are what was rounded.
    pub unviewed: Option<(View, Box<Decoded>)>,
}
