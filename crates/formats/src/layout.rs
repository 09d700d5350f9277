//! A layout says which tensors store a quantised weight, and what they are called.

use ckptforge_engine::{Dtype, Tensor, names};

use crate::scheme::Scheme;

/// One way to store a quantised weight.
#[derive(Debug)]
pub struct Layout {
    /// The name in reports and manifests. Layouts with the same tensors share it, and are equal.
    pub name: &'static str,
    /// The name of the convention that owns the layout.
    pub convention: &'static str,
    /// A weight's own scheme may differ in its block size or its bits.
    pub scheme: Scheme,
    pub scale_use: ScaleUse,
    /// The codes, their scales, then any others.
    pub slots: &'static [Slot],
}

impl PartialEq for Layout {
    fn eq(&self, other: &Layout) -> bool {
        self.name == other.name
    }
}

/// How a loader computes a value from its code and its scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScaleUse {
    /// `code * scale * global scale`, in F32.
    Multiply,
    /// `code * (scale / global scale)`, in F32.
    DivideByGlobal,
    /// `code * scale`, with the scale rounded to the output's dtype first.
    RoundFirst,
}

/// What one tensor of a quantised weight is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Codes,
    Scales,
    GlobalScale,
    /// Floats that are added to the scaled codes.
    Shifts,
    /// Integers that are subtracted from the codes.
    ZeroPoints,
    /// The group of each column, where a group's columns are no neighbours.
    ColumnGroups,
    /// A factor for each column. The loader applies it to the module's input.
    ColumnScales,
    /// The calibrated scale of the module's input.
    InputScale,
    InputZeroPoint,
    OutputScale,
    /// A tensor that names the format.
    Marker,
    /// A tensor that only its convention knows. The number tells several apart.
    Other(u8),
}

/// The place of one tensor in a layout.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub purpose: Purpose,
    pub spelling: Spelling,
    /// Empty if any dtype will do.
    pub dtypes: &'static [Dtype],
    pub is_required: bool,
}

/// How a tensor's name follows from its weight's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spelling {
    /// After the weight's name: `P.weight` and `_scale` give `P.weight_scale`.
    Suffix(&'static str),
    /// Beside it: `P.weight` and `scale` give `P.scale`.
    Sibling(&'static str),
    /// As a sibling of `P.weight`, and after an underscore for a stack: `P.up_proj` and `scale` give `P.up_proj_scale`.
    Beside(&'static str),
    /// With an underscore before the weight's last segment: `P.weight` and `_scale` give `P._weight_scale`.
    Private(&'static str),
}

pub(crate) const FLOAT: &[Dtype] = &[Dtype::BF16, Dtype::F16, Dtype::F32];
pub(crate) const FP8: &[Dtype] = &[Dtype::F8_E4M3, Dtype::F8_E5M2];
/// The dtypes of scales that are stored as an exponent alone.
pub(crate) const EXPONENT: &[Dtype] = &[Dtype::U8, Dtype::F8_E8M0];

impl Slot {
    pub(crate) const INPUT_SCALE: Slot = Slot::optional(Purpose::InputScale, Spelling::Beside("input_scale"));
    pub(crate) const PRE_QUANT_SCALE: Slot =
        Slot::optional(Purpose::ColumnScales, Spelling::Sibling("pre_quant_scale"));

    pub(crate) const fn required(purpose: Purpose, spelling: Spelling, dtypes: &'static [Dtype]) -> Slot {
        Slot { purpose, spelling, dtypes, is_required: true }
    }

    pub(crate) const fn optional(purpose: Purpose, spelling: Spelling) -> Slot {
        Slot { purpose, spelling, dtypes: &[], is_required: false }
    }

    /// The codes, under the weight's name and then `suffix`.
    pub(crate) const fn codes(suffix: &'static str, dtypes: &'static [Dtype]) -> Slot {
        Slot::required(Purpose::Codes, Spelling::Suffix(suffix), dtypes)
    }

    /// The scales, under the weight's name and then `suffix`.
    pub(crate) const fn scales(suffix: &'static str, dtypes: &'static [Dtype]) -> Slot {
        Slot::required(Purpose::Scales, Spelling::Suffix(suffix), dtypes)
    }

    pub(crate) fn admits(&self, tensor: &Tensor) -> bool {
        self.dtypes.is_empty() || self.dtypes.contains(&tensor.spec.dtype)
    }
}

impl Layout {
    /// What tells the layout from all others in `mappings/loaders`: its name, unless another convention has that too.
    pub fn key(&self) -> &'static str {
        if self.name == "mxfp8" && self.convention == "modelopt" { "mxfp8/modelopt" } else { self.name }
    }

    pub fn slot(&self, purpose: Purpose) -> Option<&Slot> {
        self.slots.iter().find(|slot| slot.purpose == purpose)
    }

    /// The name of the tensor that serves `purpose` for the weight `weight`, if it can have one.
    pub fn tensor_name(&self, purpose: Purpose, weight: &str) -> Option<String> {
        self.slot(purpose)?.spelling.name_for(weight)
    }
}

impl Spelling {
    /// Returns `None` for a sibling of something that is not called `weight`.
    pub fn name_for(self, weight: &str) -> Option<String> {
        match self {
            Spelling::Suffix(suffix) => Some([weight, suffix].concat()),
            Spelling::Sibling(sibling) => Some([names::module_of_weight(weight)?, ".", sibling].concat()),
            Spelling::Beside(name) => {
                Spelling::Sibling(name).name_for(weight).or_else(|| Some([weight, "_", name].concat()))
            }
            Spelling::Private(suffix) => {
                let (module, last) = names::split_last(weight);
                Some([module, "_", last, suffix].concat())
            }
        }
    }

    /// The weight that a tensor of this name would belong to.
    pub fn weight_for(self, tensor: &str) -> Option<String> {
        match self {
            Spelling::Suffix(suffix) => tensor.strip_suffix(suffix).map(str::to_owned),
            Spelling::Sibling(sibling) => {
                Some(names::weight_of(tensor.strip_suffix(sibling)?.strip_suffix('.')?))
            }
            Spelling::Beside(name) => Spelling::Sibling(name)
                .weight_for(tensor)
                .or_else(|| Some(tensor.strip_suffix(name)?.strip_suffix('_')?.into())),
            Spelling::Private(suffix) => {
                let (module, last) = names::split_last(tensor.strip_suffix(suffix)?);
                Some([module, last.strip_prefix('_')?].concat())
            }
        }
    }
}
