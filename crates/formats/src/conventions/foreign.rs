//! Layouts that ckptforge does not write. They are recognised so that a weight moves whole, and is never
//! quantised again or cast. Only the two of plain FP8 can be decoded.

use ckptforge_engine::Dtype::{I8, I32, U8};

use crate::convention::Convention;
use crate::layout::Spelling::{Sibling, Suffix};
use crate::layout::{FLOAT, FP8, Layout, Purpose, ScaleUse, Slot, Spelling};
use crate::scheme::{Element, Granularity, Scheme};

const NAME: &str = "foreign";

/// The `quant_method`s whose weights have the layouts here.
pub(crate) const METHODS: [&str; 3] = ["gptq", "awq", "bitsandbytes"];

const fn other(spelling: Spelling) -> Slot {
    Slot::optional(Purpose::Other, spelling)
}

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

static GPTQ_OR_AWQ: Layout = Layout {
    name: "gptq-or-awq",
    scheme: Scheme::new(Element::Foreign, Granularity::Any),
    slots: &[
        Slot::required(Purpose::Codes, Sibling("qweight"), &[I32]),
        Slot::required(Purpose::Scales, Sibling("scales"), FLOAT),
        other(Sibling("qzeros")),
        other(Sibling("g_idx")),
    ],
    ..FP8_TENSOR
};

static PACKED_INTEGERS: Layout = Layout {
    name: "int-packed",
    slots: &[
        Slot::codes("_packed", &[I32]),
        Slot::scales("_scale", FLOAT),
        other(Suffix("_shape")),
        other(Suffix("_zero_point")),
        other(Suffix("_g_idx")),
    ],
    ..GPTQ_OR_AWQ
};

static INT8: Layout = Layout {
    name: "int8",
    slots: &[
        Slot::codes("", &[I8]),
        Slot::scales("_scale", FLOAT),
        other(Suffix("_zero_point")),
        Slot::INPUT_SCALE,
    ],
    ..GPTQ_OR_AWQ
};

static BITSANDBYTES_4BIT: Layout = Layout {
    name: "bitsandbytes",
    slots: &[
        Slot::codes("", &[U8]),
        Slot::scales(".absmax", &[]),
        other(Suffix(".quant_map")),
        other(Suffix(".nested_absmax")),
        other(Suffix(".nested_quant_map")),
        other(Suffix(".quant_state.bitsandbytes__nf4")),
        other(Suffix(".quant_state.bitsandbytes__fp4")),
    ],
    ..GPTQ_OR_AWQ
};

static BITSANDBYTES_8BIT: Layout = Layout {
    name: "bitsandbytes",
    slots: &[
        Slot::codes("", &[I8]),
        Slot::required(Purpose::Scales, Sibling("SCB"), FLOAT),
        other(Suffix("_format")),
    ],
    ..GPTQ_OR_AWQ
};

static LAYOUTS: [&Layout; 7] = [
    &FP8_TENSOR,
    &FP8_EARLY_HYBRID,
    &GPTQ_OR_AWQ,
    &PACKED_INTEGERS,
    &INT8,
    &BITSANDBYTES_4BIT,
    &BITSANDBYTES_8BIT,
];

pub(crate) struct Foreign;

impl Convention for Foreign {
    fn name(&self) -> &'static str {
        NAME
    }

    fn layouts(&self) -> &'static [&'static Layout] {
        &LAYOUTS
    }
}
