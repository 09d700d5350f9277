//! The encoders and decoders in plain scalar code, which the vectorised ones must equal.

mod decode;
mod encode;
mod k_types;
mod output;
mod search;

pub use decode::decode;
pub use encode::encode;
