//! From one layout to another of the same numbers, with no rounding.

use ckptforge_codec::integer::Storage;
use ckptforge_codec::scaled::Rule;
use ckptforge_codec::{Float, Number};
use ckptforge_engine::{Dtype, Spec, Tensor};

use super::source::dtype_of_codes;
use super::{Codec, Encoding};
use crate::convention::Made;
use crate::conventions::compressed_tensors::integers;
use crate::conventions::{self, deepseek, quanto};
use crate::decode::{Arithmetic, Canonical, Form, Grid, Integers, View, read_scales};
use crate::error::FormatError;
use crate::layout::{EXPONENT, Layout, Purpose, ScaleUse};
use crate::repack::{self, reshaped};
use crate::roles;
use crate::scheme::{Element, Granularity, Scheme};
use crate::weight::{Piece, Quantized};

/// The matrix `weight` in the layout of `encoding`, or `None` if that layout cannot hold its numbers.
/// Integers keep their own groups and zero points.
pub fn move_codes(name: &str, weight: &Quantized, encoding: Encoding) -> Option<Quantized> {
    if weight.layout.convention == quanto::NAME || weight.shape.len() != 2 {
        return None;
    }
    if *encoding.layout == deepseek::FP4 && roles::expert(name).is_none() {
        return None;
    }
    let parts = weight.canonical(name).ok().filter(|parts| parts.view == View::Plain && parts.is_sound())?;
    let mut moved = match &parts.form {
        Form::Scaled { arithmetic, global } => {
            move_floats(weight, &parts, *arithmetic, global.as_ref(), encoding)?
        }
        Form::Integer(integers) => move_integers(name, weight, &parts, integers, encoding)?,
        Form::Levels { .. } => return None,
    };
    if let Some(factors) = parts.column_scales {
        moved.layout.slot(Purpose::ColumnScales)?;
        moved.push(Purpose::ColumnScales, factors);
    }
    let convention = conventions::of(moved.layout);
    convention.pack(&mut moved);
    convention.complete(&mut moved, Made { float: Float::F32, view: View::Plain });
    // A weight that is read again has its pieces in the order of the slots.
    let slots = moved.layout.slots;
    moved.pieces.sort_by_key(|piece| slots.iter().position(|slot| slot.purpose == piece.purpose));
    Some(moved)
}

fn new(layout: &'static Layout, shape: &[usize], codes: Tensor, scales: Tensor) -> Quantized {
    let pieces = vec![
        Piece { purpose: Purpose::Codes, tensor: codes },
        Piece { purpose: Purpose::Scales, tensor: scales },
    ];
    Quantized::new(layout, shape, pieces)
}

fn move_floats(
    weight: &Quantized,
    parts: &Canonical,
    arithmetic: Arithmetic,
    global: Option<&Tensor>,
    encoding: Encoding,
) -> Option<Quantized> {
    let layout = encoding.layout;
    let &[rows, width] = &parts.shape[..] else { return None };
    let stored = parts.scales.spec.dtype;
    let is_float = parts.scales.spec.float().is_some();
    let (number, scales) = match encoding.codec {
        Codec::Nvfp4 if stored == Dtype::F8_E4M3 => (Number::E2m1, parts.scales.clone()),
        Codec::Grouped(format) if EXPONENT.contains(&stored) => {
            (format.number(), repack::retyped(&parts.scales, Dtype::U8))
        }
        Codec::Scaled(rule @ (Rule::CompressedTensors | Rule::CompressedTensorsInt8)) if is_float => {
            (rule.number(), parts.scales.clone())
        }
        Codec::Scaled(Rule::CompressedTensors | Rule::Transformers | Rule::Comfy) => {
            (Number::E4m3, in_f32(&parts.scales, |scale| scale))
        }
        Codec::Scaled(Rule::PowerOfTwo) if stored == Dtype::F8_E8M0 => (Number::E4m3, parts.scales.clone()),
        _ => return None,
    };
    let (grid, scale_shape) = match layout.scheme.granularity {
        Granularity::Tensor => (Grid::Span((rows * width) as u64), Vec::new()),
        Granularity::Row => (Grid::Span(width as u64), vec![rows, 1]),
        Granularity::Group(size) => (Grid::Span(size as u64), vec![rows, width / size]),
        Granularity::Block(block) => {
            let grid =
                Grid::Blocks { rows: rows as u64, width: width as u64, block: block.map(|side| side as u64) };
            (grid, vec![rows.div_ceil(block[0]), width.div_ceil(block[1])])
        }
        _ => return None,
    };
    // A matrix that is no larger than one block has one scale, whatever its layout calls that.
    let has_one_scale = scales.spec.values() == 1 && scale_shape.iter().all(|size| *size == 1);
    let is_same_grid =
        arithmetic.grid == grid || (has_one_scale && weight.scheme.granularity == layout.scheme.granularity);
    let fits = encoding.objection(&Spec::new(Dtype::F32, [rows, width]), None).is_none();
    if !fits
        || arithmetic.number != number
        || !is_same_grid
        || (global.is_some() && encoding.codec != Codec::Nvfp4)
    {
        return None;
    }
    let codes =
        parts.codes.clone().viewed_as(Spec::new(dtype_of_codes(number), [rows, width * number.bits() / 8]));
    let mut moved = new(layout, &parts.shape, codes, reshaped(&scales, scale_shape));

    // compressed-tensors stores the reciprocals of NVFP4's two scales for the whole tensor.
    let divides =
        |layout: &Layout| encoding.codec == Codec::Nvfp4 && layout.scale_use == ScaleUse::DivideByGlobal;
    let is_inverted = divides(layout) != divides(weight.layout);
    let whole = |scale: &Tensor| {
        let scale = in_f32(scale, move |scale| if is_inverted { 1.0 / scale } else { scale });
        reshaped(&scale, if layout.scale_use == ScaleUse::DivideByGlobal { vec![1] } else { Vec::new() })
    };
    if encoding.codec == Codec::Nvfp4 {
        let one = Tensor::inline(Spec::new(Dtype::F32, []), 1f32.to_le_bytes());
        moved.push(Purpose::GlobalScale, whole(global.unwrap_or(&one)));
    }
    let is_single = |scale: &&Tensor| scale.spec.values() == 1 && scale.spec.float().is_some();
    if let Some(scale) = weight.piece(Purpose::InputScale).filter(is_single)
        && (encoding.codec == Codec::Nvfp4 || layout.scheme.granularity == Granularity::Tensor)
    {
        moved.push(Purpose::InputScale, whole(scale));
    }
    Some(moved)
}

fn in_f32(scales: &Tensor, change: impl Fn(f32) -> f32 + Send + Sync + 'static) -> Tensor {
    repack::computed(
        Spec::new(Dtype::F32, scales.spec.shape.clone()),
        1,
        vec![scales.clone()],
        move |inputs, range, out| {
            out.copy_from_slice(
                &Float::F32.store(&Vec::from_iter(read_scales(&inputs[0], range)?.into_iter().map(&change))),
            );
            Ok(())
        },
    )
}

fn move_integers(
    name: &str,
    weight: &Quantized,
    parts: &Canonical,
    from: &Integers,
    encoding: Encoding,
) -> Option<Quantized> {
    let bits = match encoding.codec {
        Codec::Int4(_) => 4,
        Codec::Scaled(Rule::CompressedTensorsInt8) => 8,
        _ => return None,
    };
    let &[rows, width] = &parts.shape[..] else { return None };
    let group = from.group;
    let is_regular = width.is_multiple_of(group)
        && width.is_multiple_of(8)
        && parts.scales.spec.values() == (rows * (width / group)) as u64;
    let is_signed = matches!(from.storage, Storage::Signed | Storage::Offset { .. }) && from.factor == 1.0;
    if from.bits != bits || !is_regular || !is_signed || *weight.layout == integers::PACKED {
        return None;
    }
    let refusal = |why| {
        let name = name.to_owned();
        move || FormatError::Unmovable { name: name.clone(), why }
    };
    let mut scales = reshaped(&parts.scales, [rows, width / group]);
    if let Some(order) = &from.column_groups {
        let is_in_runs = move |offset: u64, bytes: &[u8]| {
            let mut groups = (offset / 4..).zip(bytes.as_chunks().0);
            groups.all(|(column, word)| u64::from(u32::from_le_bytes(*word)) == column / group as u64)
        };
        let why = "desc_act has put its columns in other groups, which compressed-tensors no longer reads";
        scales = repack::checked(&scales, order, is_in_runs, refusal(why));
    }
    if bits == 4 && weight.codes().spec.dtype == Dtype::I8 {
        let fits = |_, bytes: &[u8]| bytes.iter().all(|byte| (-8..8).contains(&byte.cast_signed()));
        for stored in [&parts.codes].into_iter().chain(&from.zero_points) {
            scales = repack::checked(
                &scales,
                stored,
                fits,
                refusal("its integers need more than the four bits that it declares"),
            );
        }
    }
    let mut zero_points = from.zero_points.as_ref().map(|stored| reshaped(stored, [rows, width / group]));
    if let Some(unused) =
        zero_points.take_if(|_| matches!(weight.scheme.element, Element::Integer { is_symmetric: true, .. }))
    {
        let why = "the config calls it symmetric, and it has zero points";
        scales =
            repack::checked(&scales, &unused, |_, bytes| bytes.iter().all(|byte| *byte == 0), refusal(why));
    }
    let mut moved = new(&integers::PACKED, &parts.shape, parts.codes.clone(), scales);
    let granularity = if weight.scheme.granularity == Granularity::Row {
        Granularity::Row
    } else {
        Granularity::Group(group)
    };
    moved.scheme = Scheme::new(Element::Integer { bits, is_symmetric: zero_points.is_none() }, granularity);
    if let Some(zero_points) = zero_points {
        moved.push(Purpose::ZeroPoints, zero_points);
    }
    Some(moved)
}
