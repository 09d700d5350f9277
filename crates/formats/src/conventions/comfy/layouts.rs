//! The tensors of ComfyUI's formats. Its NVFP4 and MXFP8 have ModelOpt's names and shapes, in another order.

use ckptforge_codec::hadamard;
use ckptforge_codec::integer::Storage;
use ckptforge_engine::Dtype::{F8_E4M3, F32, I8, U8};
use ckptforge_engine::{Shape, Spec, Tensor, names, rearrange};

use super::marker::Marker;
use crate::clues::Clues;
use crate::decode::{Canonical, Integers, Undecodable, View};
use crate::layout::Spelling::{Sibling, Suffix};
use crate::layout::{EXPONENT, FLOAT, FP8, Layout, Purpose, ScaleUse, Slot};
use crate::repack;
use crate::scheme::{Element, Granularity, Scheme};
use crate::weight::Quantized;

pub const NAME: &str = "comfy";

pub(super) const MARKER: &str = "comfy_quant";

/// A weight needs no marker of its own if the header has one for it.
const MARKER_SLOT: Slot = Slot::optional(Purpose::Marker, Sibling(MARKER));

pub static FP8_CURRENT: Layout = Layout {
    name: "fp8-comfy",
    convention: NAME,
    scheme: Scheme::new(Element::Byte, Granularity::Tensor),
    scale_use: ScaleUse::RoundFirst,
    slots: &[
        Slot::codes("", FP8),
        Slot::scales("_scale", FLOAT),
        Slot::required(Purpose::Marker, Sibling(MARKER), &[U8]),
        Slot::INPUT_SCALE,
    ],
};

pub static FP8_LEGACY: Layout = Layout {
    name: "fp8-comfy/legacy",
    slots: &[
        Slot::codes("", FP8),
        Slot::required(Purpose::Scales, Sibling("scale_weight"), FLOAT),
        Slot::optional(Purpose::InputScale, Sibling("scale_input")),
    ],
    ..FP8_CURRENT
};

/// The scales are in tiles.
pub static MXFP8: Layout = Layout {
    name: "mxfp8/comfy",
    convention: NAME,
    scheme: Scheme::new(Element::Byte, Granularity::Group(32)),
    scale_use: ScaleUse::Multiply,
    slots: &[Slot::codes("", &[F8_E4M3]), Slot::scales("_scale", EXPONENT), MARKER_SLOT, Slot::INPUT_SCALE],
};

/// The scales are in tiles, and the even column is in the high half of each byte.
pub static NVFP4: Layout = Layout {
    name: "nvfp4/comfy",
    scheme: Scheme::new(Element::Fp4, Granularity::Group(16)),
    slots: &[
        Slot::codes("", &[U8]),
        Slot::scales("_scale", &[F8_E4M3, U8]),
        Slot::required(Purpose::GlobalScale, Suffix("_scale_2"), &[F32]),
        MARKER_SLOT,
        Slot::INPUT_SCALE,
        Slot::PRE_QUANT_SCALE,
    ],
    ..MXFP8
};

static INT8: Layout = Layout {
    name: "int8/comfy",
    scheme: Scheme::new(Element::Byte, Granularity::Row),
    slots: &[Slot::codes("", &[I8]), Slot::scales("_scale", FLOAT), MARKER_SLOT, Slot::INPUT_SCALE],
    ..MXFP8
};

pub static INT8_CONVROT: Layout = Layout { name: "int8-convrot", ..INT8 };

static INT4_CONVROT: Layout = Layout {
    name: "int4-convrot",
    scheme: Scheme::new(Element::Integer { bits: 4, is_symmetric: true }, Granularity::Row),
    ..INT8
};

pub(super) static ALL: [&Layout; 7] =
    [&FP8_CURRENT, &FP8_LEGACY, &MXFP8, &NVFP4, &INT8, &INT8_CONVROT, &INT4_CONVROT];

/// What a marker calls the layout.
pub(super) fn format_of(layout: &Layout) -> &'static str {
    match layout {
        _ if *layout == MXFP8 => "mxfp8",
        _ if *layout == NVFP4 => "nvfp4",
        _ if *layout == INT8 || *layout == INT8_CONVROT => "int8_tensorwise",
        _ if *layout == INT4_CONVROT => "convrot_w4a4",
        _ => "float8_e4m3fn",
    }
}

pub(crate) fn is_tiled(layout: &Layout) -> bool {
    *layout == MXFP8 || *layout == NVFP4
}

/// Trainers write `scale_weight` for each row too, or as [rows, groups, 1].
pub(super) fn fit_legacy(weight: &mut Quantized) -> Option<()> {
    let scales = &weight.scales().spec.shape;
    if let (&[rows, width], &[scale_rows, groups @ (2..), 1]) = (&weight.shape[..], &scales[..]) {
        weight.scheme.granularity = Granularity::Group(width / groups);
        weight.unpack_by(|_, weight| Canonical::as_stored(weight));
        return (rows == scale_rows && width.is_multiple_of(groups)).then_some(());
    }
    weight.scheme.granularity = by_tensor_or_row(weight)?;
    Some(())
}

fn by_tensor_or_row(weight: &Quantized) -> Option<Granularity> {
    let admits = |granularity: &Granularity| granularity.admits(&weight.shape, &weight.scales().spec.shape);
    [Granularity::Tensor, Granularity::Row].into_iter().filter(|_| !weight.shape.is_empty()).find(admits)
}

/// Fits a weight to its layout, if that is the one which `marker` names.
pub(super) fn fit_marked(name: &str, weight: &mut Quantized, marker: &Marker, clues: &Clues) -> Option<()> {
    let layout = weight.layout;
    let is_rotated = *layout == INT8_CONVROT || *layout == INT4_CONVROT;
    let &[rows, stored_width] = &weight.shape[..] else { return None };
    if marker.format != format_of(layout) || marker.rotation.is_some() != is_rotated {
        return None;
    }
    let width = stored_width.checked_mul(if *layout == NVFP4 || *layout == INT4_CONVROT { 2 } else { 1 })?;
    weight.shape = Shape::new([rows, width]);
    if let Granularity::Group(group) = layout.scheme.granularity {
        // Rows are padded to whole groups, and only a bias tells how many there were.
        let bias = clues.tensors.get(&format!("{}.bias", names::module_of(name)));
        let length = bias.map(|bias| bias.spec.values() as usize);
        let unpadded = length.filter(|length| length.next_multiple_of(group) == rows).unwrap_or(rows);
        weight.shape = Shape::new([unpadded, width]);
        weight.unpack_by(untile);
        return (width.is_multiple_of(group)
            && repack::is_tiled(&weight.scales().spec, [rows, width / group]))
        .then_some(());
    }
    weight.scheme.granularity = by_tensor_or_row(weight)?;
    if let Some(size) = marker.rotation {
        unrotate_by(weight, size);
        return (hadamard::SIZES.contains(&size) && width.is_multiple_of(size)).then_some(());
    }
    Some(())
}

fn grid(weight: &Quantized) -> [usize; 2] {
    [weight.shape[0], weight.shape[1] / if *weight.layout == NVFP4 { 16 } else { 32 }]
}

pub(super) fn untile(_: &str, weight: &Quantized) -> Result<Canonical, Undecodable> {
    let mut codes = rearrange::slice(weight.codes(), 0, 0..weight.shape[0]);
    let mut scales = repack::untile(weight.scales(), grid(weight));
    if *weight.layout == NVFP4 {
        codes = repack::swap_nibbles(&codes);
        scales = repack::retyped(&scales, F8_E4M3);
    }
    Canonical::of_rows(weight, &weight.shape, codes, scales)
}

/// The inverse of [`untile`].
pub(super) fn tile(weight: &mut Quantized) {
    weight.pieces[1].tensor = repack::tile(weight.scales(), grid(weight));
    if *weight.layout == NVFP4 {
        weight.pieces[0].tensor = repack::swap_nibbles(weight.codes());
    }
}

pub(super) fn unrotate_by(weight: &mut Quantized, size: usize) {
    weight.unpack_by(move |_, weight| {
        let rotated = if *weight.layout == INT4_CONVROT {
            let integers = Integers::new(Storage::Offset { bits: 4 }, weight.shape[1]);
            Canonical::of_integers(
                &weight.shape,
                repack::flip_signs(weight.codes()),
                weight.scales().clone(),
                integers,
            )
        } else {
            Canonical::as_stored(weight)?
        };
        Ok(rotated.seen(View::Rotated(size)))
    });
}

pub(super) fn marker_tensor(text: String) -> Tensor {
    Tensor::inline(Spec::new(U8, [text.len()]), text.into_bytes())
}
