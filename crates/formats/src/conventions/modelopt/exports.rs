//! The layouts of ModelOpt's own exports that ckptforge only reads: stacks of experts, blocks, and INT4.

use ckptforge_codec::integer::Storage;
use ckptforge_codec::packing::ColumnPacking;
use ckptforge_engine::Dtype::{F8_E4M3, F32, I8, U8};
use ckptforge_engine::Shape;
use ckptforge_engine::rearrange::transpose_each;
use serde_json::Value;

use super::layouts::{MXFP4, MXFP8, NAME, NVFP4};
use crate::clues::{Clues, Fit};
use crate::conventions::gptq;
use crate::decode::{Canonical, Integers, View};
use crate::layout::Spelling::Suffix;
use crate::layout::{EXPONENT, FLOAT, FP8, Layout, Purpose, Slot};
use crate::repack;
use crate::scheme::{Element, Granularity, Scheme, is_grid_of};
use crate::weight::Quantized;

/// The scales have an axis of length 1 after each of their two.
pub(super) static BLOCKS: Layout = Layout {
    name: "fp8-block/modelopt",
    scheme: Scheme::new(Element::Byte, Granularity::Block(Granularity::DEFAULT_BLOCK)),
    slots: &[Slot::codes("", &[F8_E4M3, I8]), Slot::scales("_scale", FLOAT), Slot::INPUT_SCALE],
    ..NVFP4
};

/// Two rows share each byte, in two's complement. W4A8 has a second scale, which only its kernel uses.
pub(super) static INT4: Layout = Layout {
    name: "int4/modelopt",
    scheme: Scheme::new(Element::Integer { bits: 4, is_symmetric: true }, Granularity::Group(128)),
    slots: &[
        Slot::codes("", &[U8]),
        Slot::scales("_scale", FLOAT),
        Slot::optional(Purpose::Other(0), Suffix("_scale_2")),
        Slot::INPUT_SCALE,
        Slot::PRE_QUANT_SCALE,
    ],
    ..NVFP4
};

/// A stack is not called `weight`, and the names of its scales go on from its own.
pub(super) static FP8_STACK: Layout = Layout {
    name: "fp8-stack/modelopt",
    scheme: Scheme::new(Element::Byte, Granularity::Tensor),
    slots: &[Slot::codes("", FP8), Slot::scales("_weight_scale", FLOAT), Slot::INPUT_SCALE],
    ..NVFP4
};

pub(super) static NVFP4_STACK: Layout = Layout {
    name: "nvfp4-stack/modelopt",
    slots: &[
        Slot::codes("", &[U8]),
        Slot::scales("_weight_scale", &[F8_E4M3]),
        Slot::required(Purpose::GlobalScale, Suffix("_weight_scale_2"), &[F32]),
        Slot::INPUT_SCALE,
    ],
    ..NVFP4
};

pub(super) static MXFP4_STACK: Layout = Layout {
    name: "mxfp4-stack/modelopt",
    slots: &[Slot::codes("", &[U8]), Slot::scales("_weight_scale", EXPONENT), Slot::INPUT_SCALE],
    ..MXFP4
};

pub(super) static MXFP8_STACK: Layout = Layout {
    name: "mxfp8-stack/modelopt",
    slots: &[Slot::codes("", &[F8_E4M3]), Slot::scales("_weight_scale", EXPONENT)],
    ..MXFP8
};

pub(super) fn fit(weight: &mut Quantized, clues: &Clues) -> Fit {
    let stated = clues.block(NAME).and_then(|block| block.get("group_size"));
    match weight.layout {
        layout if *layout == BLOCKS => fit_blocks(weight, stated),
        layout if *layout == INT4 => {
            Fit::when(clues.block(NAME).is_some() && fit_int4(weight, stated).is_some())
        }
        layout if *layout == FP8_STACK => fit_fp8_stack(weight, clues),
        layout if *layout == NVFP4_STACK => fit_nvfp4_stack(weight, clues),
        _ => clues.fit_plain_rows(weight),
    }
}

fn fit_blocks(weight: &mut Quantized, stated: Option<&Value>) -> Fit {
    let (&[down, 1, across, 1], 2) = (&weight.scales().spec.shape[..], weight.shape.len()) else {
        return Fit::No;
    };
    let side = stated.and_then(Value::as_u64).filter(|side| *side > 0);
    let block = side.map_or(Granularity::DEFAULT_BLOCK, |side| [side as usize; 2]);
    if !is_grid_of(block, &weight.shape, &[down, across]) {
        return Fit::unread(format!("their scales do not fit blocks of {block:?}"));
    }
    weight.scheme.granularity = Granularity::Block(block);
    weight.unpack_by(move |_, weight| {
        Canonical::of_rows(
            weight,
            &weight.shape,
            weight.codes().clone(),
            repack::reshaped(weight.scales(), [down, across]),
        )
    });
    Fit::Yes
}

fn fit_int4(weight: &mut Quantized, stated: Option<&Value>) -> Option<()> {
    let (stack, &[pairs, width]) = weight.shape.split_last_chunk()?;
    let (scale_stack, &[rows, groups]) = weight.scales().spec.shape.split_last_chunk()?;
    if stack != scale_stack || pairs.checked_mul(2)? != rows {
        return None;
    }
    let group = gptq::group_size(stated, width, groups)?;
    weight.shape = Shape::new([stack, &[rows, width]].concat());
    weight.scheme.granularity = Granularity::Group(group);
    weight.unpack_by(move |_, weight| {
        repack::check_stack(&weight.shape)?;
        let codes = repack::unpack_columns(
            weight.codes(),
            rows,
            ColumnPacking { offset: 8, ..ColumnPacking::plain(4) },
        );
        let integers = Integers { bits: 4, ..Integers::new(Storage::Signed, group) };
        Ok(Canonical::of_integers(&weight.shape, codes, weight.scales().clone(), integers))
    });
    Some(())
}

/// Scales for each channel are [expert, out]. The stack may be [expert, out, in], or [expert, in, out] as Llama 4's is.
fn fit_fp8_stack(weight: &mut Quantized, clues: &Clues) -> Fit {
    let (&[experts, rows, columns], &[count, channels]) =
        (&weight.shape[..], &weight.scales().spec.shape[..])
    else {
        return clues.fit_plain_rows(weight);
    };
    if channels == 1 || count != experts {
        return clues.fit_plain_rows(weight);
    }
    weight.scheme.granularity = Granularity::Row;
    if channels == rows && channels == columns {
        return Fit::unread(
            "their matrices are square, so their scales may be for the rows or for the columns",
        );
    }
    if channels == columns {
        weight.unpack_by(move |_, weight| {
            repack::check_stack(&weight.shape)?;
            let codes = transpose_each(weight.codes());
            Ok(Canonical::of_rows(weight, &[experts, columns, rows], codes, weight.scales().clone())?
                .seen(View::Transposed))
        });
    }
    Fit::when(channels == rows || channels == columns)
}

/// A stack that is [expert, in, out] was quantised upright, and its codes and scales were then transposed.
fn fit_nvfp4_stack(weight: &mut Quantized, clues: &Clues) -> Fit {
    let (&[experts, pairs, rows], &[count, groups, scale_rows]) =
        (&weight.shape[..], &weight.scales().spec.shape[..])
    else {
        return clues.fit_plain_rows(weight);
    };
    let width = groups.saturating_mul(16);
    if count != experts || scale_rows != rows || pairs != width / 2 {
        return clues.fit_plain_rows(weight);
    }
    weight.shape = Shape::new([experts, width, rows]);
    weight.unpack_by(move |_, weight| {
        repack::check_stack(&weight.shape)?;
        let [codes, scales] = [weight.codes(), weight.scales()].map(transpose_each);
        Ok(Canonical::of_rows(weight, &[experts, rows, width], codes, scales)?.seen(View::Transposed))
    });
    Fit::Yes
}
