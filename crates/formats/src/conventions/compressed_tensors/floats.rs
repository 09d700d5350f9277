//! The tensors of compressed-tensors' FP8 and FP4.

use ckptforge_engine::Dtype::{F8_E4M3, F32, U8};

use crate::layout::Spelling::{Sibling, Suffix};
use crate::layout::{EXPONENT, FLOAT, FP8, Layout, Purpose, ScaleUse, Slot};
use crate::scheme::{Element, Granularity, Scheme};

pub const NAME: &str = "compressed-tensors";

pub static MXFP8: Layout = Layout {
    name: "mxfp8",
    convention: NAME,
    scheme: Scheme::new(Element::Byte, Granularity::Group(32)),
    scale_use: ScaleUse::DivideByGlobal,
    slots: &[Slot::codes("", &[F8_E4M3]), Slot::scales("_scale", EXPONENT)],
};

pub static FP8_CHANNEL: Layout = Layout {
    name: "fp8-channel",
    scheme: Scheme::new(Element::Byte, Granularity::Row),
    slots: &[Slot::codes("", FP8), Slot::scales("_scale", FLOAT), Slot::INPUT_SCALE],
    ..MXFP8
};

pub static FP8_BLOCK: Layout = Layout {
    name: "fp8-block/compressed-tensors",
    scheme: Scheme::new(Element::Byte, Granularity::Block(Granularity::DEFAULT_BLOCK)),
    ..FP8_CHANNEL
};

pub static MXFP4: Layout = Layout {
    name: "mxfp4",
    scheme: Scheme::new(Element::Fp4, Granularity::Group(32)),
    slots: &[Slot::codes("_packed", &[U8]), Slot::scales("_scale", EXPONENT)],
    ..MXFP8
};

pub static NVFP4: Layout = Layout {
    name: "nvfp4",
    scheme: Scheme::new(Element::Fp4, Granularity::Group(16)),
    slots: &[
        Slot::codes("_packed", &[U8]),
        Slot::scales("_scale", &[F8_E4M3]),
        Slot::required(Purpose::GlobalScale, Suffix("_global_scale"), &[F32]),
        Slot::optional(Purpose::InputScale, Sibling("input_global_scale")),
    ],
    ..MXFP8
};
