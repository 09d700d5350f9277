//! A quantised weight apart from any convention: its codes and scales in plain order, and how they combine.

use ckptforge_codec::integer::Storage;
use ckptforge_engine::Tensor;

use super::coded::Arithmetic;
use super::view::View;

#[derive(Clone)]
pub struct Canonical {
    /// The shape of the values that the codes hold, before the view.
    pub shape: Vec<usize>,
    /// Row after row.
    pub codes: Tensor,
    pub scales: Tensor,
    pub form: Form,
    pub view: View,
    /// A factor for each column of the weight.
    pub column_scales: Option<Tensor>,
}

/// How a code and its scale give a value.
#[derive(Clone)]
pub enum Form {
    Scaled {
        arithmetic: Arithmetic,
        global: Option<Tensor>,
    },
    Integer(Box<Integers>),
    /// `levels[code] * scale`, with one scale for each `group` values.
    Levels {
        levels: Tensor,
        group: usize,
        /// For each group, the largest value that it may have held.
        ceilings: Tensor,
    },
}

/// `(integer - zero point) * scale * factor`, or `integer * scale + bias`.
#[derive(Clone)]
pub struct Integers {
    pub storage: Storage,
    /// The integers' own width, which may be less than their storage's.
    pub bits: u32,
    /// How many neighbours in a row share a scale.
    pub group: usize,
    /// One I8 for each scale.
    pub zero_points: Option<Tensor>,
    pub biases: Option<Tensor>,
    /// For each matrix, the group of each column, in I32.
    pub column_groups: Option<Tensor>,
    pub factor: f32,
}

impl Integers {
    pub fn new(storage: Storage, group: usize) -> Integers {
        let bits = storage.bits();
        Integers { storage, bits, group, zero_points: None, biases: None, column_groups: None, factor: 1.0 }
    }
}

impl Canonical {
    pub(crate) fn new(shape: &[usize], codes: Tensor, scales: Tensor, form: Form) -> Canonical {
        Canonical { shape: shape.to_vec(), codes, scales, form, view: View::Plain, column_scales: None }
    }

    pub(crate) fn of_integers(
        shape: &[usize],
        codes: Tensor,
        scales: Tensor,
        integers: Integers,
    ) -> Canonical {
        Canonical::new(shape, codes, scales, Form::Integer(integers.into()))
    }

    pub(crate) fn seen(self, view: View) -> Canonical {
        Canonical { view, ..self }
    }
}
