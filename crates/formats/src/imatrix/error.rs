//! Why an imatrix is refused.

use std::path::{Path, PathBuf};

use ckptforge_engine::{Checksum, Error};

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
struct Unfit {
    path: PathBuf,
    problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Problem {
    #[error(
        "it belongs to another model: `{entry}` has the shape {found:?}, where this model needs {expected:?} for `{weight}`"
    )]
    Shape { entry: String, found: Vec<usize>, expected: [usize; 2], weight: String },
    #[error(
        "it has statistics for none of the model's weights; its entries have names such as `{0}`. Is it another \
         model's, or did a stage give the weights names of your own?"
    )]
    NoWeight(String),
    #[error("it has no entries")]
    Empty,
    #[error("`{0}` does not have one count for each expert")]
    Counts(String),
    #[error("`{0}` has a number that is negative or not finite")]
    Value(String),
}

impl Problem {
    pub fn at(self, path: &Path) -> Error {
        Error::rejected(Unfit { path: path.into(), problem: self })
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "this recipe was made with an imatrix (CRC-32 {0}), and records only its checksum; name that file in the stage's `importance`"
)]
pub(super) struct NotHeld(pub Checksum);
