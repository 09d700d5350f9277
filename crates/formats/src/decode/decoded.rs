//! What decoding a weight gives, or why it cannot be done.

use ckptforge_codec::compare::Budget;
use ckptforge_engine::limits::Exceeded;
use ckptforge_engine::{Dtype, Tensor};

use super::coded::Coded;

/// A weight's values, and what to judge them by.
pub struct Decoded {
    pub values: Tensor,
    /// For each value, the largest value that its scale can reach, in F32.
    pub ceilings: Tensor,
    pub budget: Budget,
    /// The error that comes from a scale too small for its dtype.
    pub floor: f32,
    /// Whether a value beyond its ceiling is clipped to it.
    pub clips: bool,
    /// The codes and scales, unless the weight has shifts too.
    pub coded: Option<Coded>,
}

#[derive(Debug, thiserror::Error)]
pub enum Undecodable {
    #[error("it is empty")]
    Empty,
    #[error("ckptforge does not read {0}")]
    Dtype(Dtype),
    #[error("its global scale is not one number")]
    GlobalScale,
    #[error("its scales do not fit blocks of {0:?}, and no config gives another size")]
    BlockSize([usize; 2]),
    #[error("it has {0}")]
    TooWide(Exceeded),
    #[error("its shifts are not floats like its scales")]
    Shifts,
    #[error("its codes and its scales do not fit each other")]
    Mismatch,
    #[error("quanto does not store the shape of a packed weight; give the original model by --shapes")]
    UnknownShape,
}
