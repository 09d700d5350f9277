//! What a convention has to go by when it recognises a weight, and what it answers.

use std::collections::BTreeMap;

use ckptforge_engine::{Shape, Tensor};

use crate::block::Object;
use crate::model::Model;
use crate::scheme::{Granularity, Scheme, is_grid_of};
use crate::weight::{Cause, Quantized};

/// The blocks of MX formats, which some files have under the names of other blocks.
pub(crate) const MX_BLOCK: [usize; 2] = [1, 32];

pub(crate) type Tensors = BTreeMap<String, Tensor>;

/// What a convention makes of tensors that have the names and dtypes of one of its layouts.
pub(crate) enum Fit {
    Yes,
    /// They may be another layout's.
    No,
    /// They are this layout's, and cannot be decoded.
    Opaque(Cause),
}

impl Fit {
    pub fn when(fits: bool) -> Fit {
        if fits { Fit::Yes } else { Fit::No }
    }

    pub fn unread(why: impl Into<String>) -> Fit {
        Fit::Opaque(Cause::Unread(why.into()))
    }
}

/// What a model offers to tell a weight's format by.
pub(crate) struct Clues<'a> {
    pub model: &'a Model,
    /// The tensors that no weight has taken yet.
    pub tensors: &'a Tensors,
    pub declared: &'a Declared<'a>,
}

/// What the model's blocks say, read once for all weights.
#[derive(Default)]
pub(crate) struct Declared<'a> {
    /// Each with the name of its convention.
    pub blocks: Vec<(&'static str, &'a Object)>,
    pub schemes: Vec<Scheme>,
    /// The sizes that scale blocks may have, the likeliest first. The scales' shape alone does not tell: 192 rows
    /// have two blocks of 128, or two of 96.
    pub block_sizes: Vec<[usize; 2]>,
}

impl Clues<'_> {
    /// The model's first block of this convention.
    pub fn block(&self, convention: &'static str) -> Option<&Object> {
        self.blocks(convention).next()
    }

    pub fn blocks(&self, convention: &'static str) -> impl Iterator<Item = &Object> {
        self.declared.blocks.iter().filter(move |(name, _)| *name == convention).map(|(_, block)| *block)
    }

    /// The schemes that the model's blocks declare.
    pub fn schemes(&self) -> &[Scheme] {
        &self.declared.schemes
    }

    /// Fits a weight whose pieces are plain rows of codes and scales, in its scheme.
    pub fn fit_plain_rows(&self, weight: &mut Quantized) -> Fit {
        let Some(shape) = weight.scheme.element.weight_shape(&weight.codes().spec.shape) else {
            return Fit::No;
        };
        let scales = &weight.pieces[1].tensor.spec.shape;
        if !weight.scheme.granularity.admits(&shape, scales) {
            return Fit::No;
        }
        if let Granularity::Block(size) = &mut weight.scheme.granularity {
            let sizes = &self.declared.block_sizes;
            *size = *sizes.iter().find(|size| is_grid_of(**size, &shape, scales)).unwrap_or(&sizes[0]);
        }
        weight.shape = Shape::new(shape);
        Fit::Yes
    }
}
