//! Layouts of plain FP8 that belong to no one convention, and that ckptforge does not write.

use crate::convention::Convention;
use crate::layout::{FLOAT, FP8, Layout, ScaleUse, Slot};
use crate::scheme::{Element, Granularity, Scheme};

const NAME: &str = "foreign";

/// Several conventions have this layout, and only a config block tells them apart.
pub static FP8_TENSOR: Layout = Layout {
    name: "fp8-tensor",
    convention: NAME,
    scheme: Scheme::new(Element::Byte, Granularity::Tensor),
    scale_use: ScaleUse::Multiply,
    slots: &[Slot::codes("", FP8), Slot::scales("_scale", FLOAT), Slot::INPUT_SCALE],
};

/// The dense tier of the earliest published hybrids.
pub static FP8_EARLY_HYBRID: Layout = Layout {
    name: "fp8-channel/early-hybrid",
    scheme: Scheme::new(Element::Byte, Granularity::Row),
    slots: &[Slot::codes("", FP8), Slot::scales("_scale_fp8", FLOAT)],
    ..FP8_TENSOR
};

static LAYOUTS: [&Layout; 2] = [&FP8_TENSOR, &FP8_EARLY_HYBRID];

pub(crate) struct Foreign;

impl Convention for Foreign {
    fn name(&self) -> &'static str {
        NAME
    }

    fn layouts(&self) -> &'static [&'static Layout] {
        &LAYOUTS
    }
}
