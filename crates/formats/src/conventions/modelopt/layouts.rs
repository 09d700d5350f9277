//! The tensors of ModelOpt's formats, and of the hybrid's NF3.

use ckptforge_engine::Dtype::{F8_E4M3, F32, U8};

use crate::conventions::compressed_tensors;
use crate::layout::Spelling::Suffix;
use crate::layout::{EXPONENT, Layout, Purpose, ScaleUse, Slot};
use crate::scheme::{Element, Granularity, Scheme};

pub const NAME: &str = "modelopt";

pub static NVFP4: Layout = Layout {
    name: "nvfp4/modelopt",
    convention: NAME,
    scheme: Scheme::new(Element::Fp4, Granularity::Group(16)),
    scale_use: ScaleUse::Multiply,
    slots: &[
        Slot::codes("", &[U8]),
        Slot::scales("_scale", &[F8_E4M3]),
        Slot::required(Purpose::GlobalScale, Suffix("_scale_2"), &[F32]),
        Slot::INPUT_SCALE,
        Slot::PRE_QUANT_SCALE,
    ],
};

pub static MXFP4: Layout = Layout {
    name: "mxfp4/modelopt",
    scheme: Scheme::new(Element::Fp4, Granularity::Group(32)),
    slots: &[Slot::codes("", &[U8]), Slot::scales("_scale", EXPONENT), Slot::INPUT_SCALE],
    ..NVFP4
};

/// It has the tensors of compressed-tensors' MXFP8, so only the config block tells the two apart.
pub static MXFP8: Layout = Layout { convention: NAME, ..compressed_tensors::MXFP8 };

pub static NF3: Layout = Layout {
    name: "nf3",
    scheme: Scheme::new(Element::Nf3, Granularity::Group(32)),
    slots: &[Slot::codes("_packed", &[U8]), Slot::scales("_scale", &[F8_E4M3])],
    ..NVFP4
};
