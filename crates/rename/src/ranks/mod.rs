//! Tensor-parallel ranks: a model is merged from their files on the way in, and split among them on the way out.

mod copies;
mod error;
mod merge;
mod split;

pub use self::merge::open;
pub use self::split::Ranks;
