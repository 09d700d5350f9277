//! llama.cpp's mixes: which type each tensor gets, and its encoding.

use ckptforge_codec::Float;
use ckptforge_engine::{Input, PlanContext, Result};

use crate::model::Gguf;

/// The user's options on top of a mix.
#[derive(Clone, Copy, Default)]
pub struct Choice<'a> {
    pub include: &'a [String],
    pub exclude: &'a [String],
    pub importance: Option<&'a Input>,
}

pub struct Mix {}

impl Mix {
    /// The mix called `name`, in any letter case.
    pub fn named(_name: &str) -> Option<&'static Mix> {
        None
    }

    /// Encodes the tensors lazily, tallies them in `context`, and sets the file's type and the keys about the imatrix.
    pub fn apply(&self, _gguf: &mut Gguf, _choice: Choice, _context: &mut PlanContext) -> Result<()> {
        todo!()
    }
}

/// Makes a plain file: casts the float matrices to `float`, or leaves them in their types, and sets the file's type.
pub fn cast(
    _gguf: &mut Gguf,
    _float: Option<Float>,
    _choice: Choice,
    _context: &mut PlanContext,
) -> Result<()> {
    Ok(())
}
