//! The error of the grouped encoders.

use crate::NotFinite;

/// Why a tensor cannot be encoded. The message follows the name of the tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unencodable {
    #[error(transparent)]
    NotFinite(#[from] NotFinite),
    #[error("holds a value of 32 or more, which is beyond NF3's largest scale")]
    TooLarge,
}
