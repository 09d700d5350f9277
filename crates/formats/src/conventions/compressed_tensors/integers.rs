//! compressed-tensors' integers: `pack-quantized`, and `int-quantized`, whose layout other tools write too.

use ckptforge_codec::Isa;
use ckptforge_codec::integer::Storage;
use ckptforge_codec::packing::{self, ColumnPacking};
use ckptforge_engine::Dtype::{I8, I32, I64};
use ckptforge_engine::rearrange::by_units;
use ckptforge_engine::{Result, Shape, Spec, Tensor};
use serde_json::Value;

use super::NAME;
use crate::clues::{Clues, Fit};
use crate::decode::{Canonical, Integers, Undecodable};
use crate::error::FormatError;
use crate::layout::Spelling::{Sibling, Suffix};
use crate::layout::{FLOAT, Layout, Purpose, ScaleUse, Slot};
use crate::repack::{self, words_for};
use crate::scheme::{Element, Granularity, Scheme};
use crate::weight::Quantized;

const SHAPE: Purpose = Purpose::Other(0);

pub static PACKED: Layout = Layout {
    name: "int-packed",
    convention: NAME,
    scheme: Scheme::new(Element::Integer { bits: 4, is_symmetric: true }, Granularity::Group(128)),
    scale_use: ScaleUse::Multiply,
    slots: &[
        Slot::codes("_packed", &[I32]),
        Slot::scales("_scale", FLOAT),
        Slot::optional(Purpose::ZeroPoints, Suffix("_zero_point")),
        Slot::optional(SHAPE, Suffix("_shape")),
        Slot::optional(Purpose::ColumnGroups, Suffix("_g_idx")),
        Slot::INPUT_SCALE,
    ],
};

/// The same layout, for a writer of zero points.
pub static PACKED_ASYMMETRIC: Layout = Layout {
    scheme: Scheme { element: Element::Integer { bits: 4, is_symmetric: false }, ..PACKED.scheme },
    ..PACKED
};

pub static INT8: Layout = Layout {
    name: "int8",
    scheme: Scheme::new(Element::Byte, Granularity::Row),
    slots: &[
        Slot::codes("", &[I8]),
        Slot::scales("_scale", FLOAT),
        Slot::optional(Purpose::ZeroPoints, Suffix("_zero_point")),
        Slot::INPUT_SCALE,
        Slot::optional(Purpose::InputZeroPoint, Sibling("input_zero_point")),
        Slot::PRE_QUANT_SCALE,
    ],
    ..PACKED
};

/// The declared schemes of integers.
fn declared<'a>(clues: &'a Clues) -> impl Iterator<Item = (Scheme, u32)> + 'a {
    clues.schemes().iter().filter_map(|scheme| match scheme.element {
        Element::Integer { bits, .. } => Some((*scheme, bits)),
        _ => None,
    })
}

/// Fits integers that are stored one in each byte. They may be of fewer bits than that.
pub(super) fn fit_bytes(weight: &mut Quantized, clues: &Clues) -> Fit {
    let scales = &weight.scales().spec.shape;
    let Some(width) = weight.shape.last() else { return Fit::No };
    let group = scales.last().and_then(|groups| width.checked_div(*groups)).map(Granularity::Group);
    let mut simple = [Granularity::Tensor, Granularity::Row].into_iter().chain(group);
    let found = simple.find(|granularity| granularity.admits(&weight.shape, scales));
    let widest = declared(clues)
        .filter(|(scheme, _)| scheme.granularity.admits(&weight.shape, scales))
        .max_by_key(|(_, bits)| *bits);
    if let Some((scheme, 1..8)) = widest {
        weight.scheme.element = scheme.element;
    }
    weight.scheme.granularity = found.unwrap_or(Granularity::Block(Granularity::DEFAULT_BLOCK));
    clues.fit_plain_rows(weight)
}

pub(super) fn fit_packed(weight: &mut Quantized, clues: &Clues) -> Result<Fit> {
    let (Some((&words, rows)), Some(&groups)) =
        (weight.shape.split_last(), weight.scales().spec.shape.last())
    else {
        return Ok(Fit::No);
    };
    if rows.is_empty() {
        return Ok(Fit::No);
    }
    let has_zero_points = weight.piece(Purpose::ZeroPoints).is_some();
    let fits = |(scheme, bits): (Scheme, u32), width: usize| {
        let has_groups = match scheme.granularity {
            Granularity::Group(size) => size > 0 && width.div_ceil(size) == groups,
            Granularity::Row | Granularity::Tensor => groups == 1,
            _ => false,
        };
        let is_symmetric = matches!(scheme.element, Element::Integer { is_symmetric: true, .. });
        has_groups && words_for(width, bits) == words && is_symmetric != has_zero_points
    };
    // Where the config leaves one choice, `weight_shape` need not be read until the weight is.
    let by_config: Vec<(Scheme, usize)> = declared(clues)
        .filter_map(|(scheme, bits)| {
            let Granularity::Group(size) = scheme.granularity else { return None };
            groups.checked_mul(size).filter(|width| fits((scheme, bits), *width)).map(|width| (scheme, width))
        })
        .collect();
    let found = match by_config[..] {
        [only] if groups > 1 => Some(only),
        _ => stored_width(weight)?.and_then(|width| {
            let group = width
                .checked_div(groups)
                .filter(|size| size * groups == width)
                .map_or(Granularity::Any, Granularity::Group);
            let by_shapes = (1..=8).map(|bits| {
                (Scheme::new(Element::Integer { bits, is_symmetric: !has_zero_points }, group), bits)
            });
            let by_shapes = by_shapes.filter(|_| width.is_multiple_of(32));
            declared(clues)
                .chain(by_shapes)
                .find(|scheme| fits(*scheme, width))
                .map(|(scheme, _)| (scheme, width))
        }),
    };
    let Some((scheme, width)) = found else {
        return Ok(Fit::unread("their tensors fit neither each other nor the config"));
    };
    if weight.piece(Purpose::ColumnGroups).is_none() && clues.blocks(NAME).any(has_only_reordered_groups) {
        return Ok(Fit::unread("the config has an actorder by group, and they have no weight_g_idx"));
    }
    weight.shape = Shape::new([rows, &[width]].concat());
    weight.scheme = scheme;
    weight.unpack_by(unpack);
    Ok(Fit::Yes)
}

fn has_only_reordered_groups(block: &serde_json::Map<String, Value>) -> bool {
    let is_reordered = |group: &Value| {
        let order = &group["weights"]["actorder"];
        order == "group" || order == "dynamic" || order == true
    };
    block
        .get("config_groups")
        .and_then(Value::as_object)
        .is_some_and(|groups| groups.values().all(is_reordered))
}

/// The last number in `weight_shape`, which is I64 or I32.
fn last_size(bytes: &[u8], shape: &Spec) -> Option<usize> {
    match shape.dtype {
        I64 => usize::try_from(i64::from_le_bytes(*bytes.last_chunk()?)).ok(),
        I32 => usize::try_from(i32::from_le_bytes(*bytes.last_chunk()?)).ok(),
        _ => None,
    }
}

fn stored_width(weight: &Quantized) -> Result<Option<usize>> {
    Ok(weight
        .read_small(SHAPE)?
        .zip(weight.piece(SHAPE))
        .and_then(|(bytes, shape)| last_size(&bytes, &shape.spec)))
}

fn unpack(name: &str, weight: &Quantized) -> Result<Canonical, Undecodable> {
    let (Element::Integer { bits, .. }, Some(&[rows, width])) =
        (weight.scheme.element, weight.shape.last_chunk())
    else {
        return Err(Undecodable::Mismatch);
    };
    let mut scales = weight.scales().clone();
    let is_by_row = scales.spec.shape.split_last().is_some_and(|(_, own)| weight.shape.starts_with(own));
    if !is_by_row {
        return Err(Undecodable::Mismatch);
    }
    let zero_points = match weight.piece(Purpose::ZeroPoints) {
        // Early releases did not pack them, and none packs the zero point of a whole tensor.
        Some(stored) if stored.spec.dtype == I32 => {
            let mut packed_shape = scales.spec.shape.clone();
            let axis = packed_shape.len().checked_sub(2).ok_or(Undecodable::Mismatch)?;
            packed_shape[axis] = words_for(rows, bits);
            if stored.spec.shape != packed_shape || packed_shape.len() != weight.shape.len() {
                return Err(Undecodable::Mismatch);
            }
            repack::check_stack(&weight.shape)?;
            Some(repack::unpack_columns(stored, rows, ColumnPacking::plain(bits)))
        }
        other => other.cloned(),
    };
    if let Some(shape) = weight.piece(SHAPE) {
        let name = name.to_owned();
        let spec = shape.spec.clone();
        let refusal = move || FormatError::Damaged {
            name: name.clone(),
            why: "its weight_shape is not what its codes and the config give",
        };
        scales =
            repack::checked(&scales, shape, move |_, bytes| last_size(bytes, &spec) == Some(width), refusal);
    }
    let group = match weight.scheme.granularity {
        Granularity::Group(size) => size,
        _ => width,
    };
    let column_groups = weight.piece(Purpose::ColumnGroups).cloned();
    let integers = Integers { zero_points, column_groups, ..Integers::new(Storage::Offset { bits }, group) };
    Ok(Canonical::of_integers(&weight.shape, weight.codes().clone(), scales, integers))
}

/// Packs the codes and zero points of a matrix that are I8. They have four bits or eight, and fill whole words.
pub(super) fn pack(weight: &mut Quantized) {
    let (Element::Integer { bits, .. }, &[rows, width]) = (weight.scheme.element, &weight.shape[..]) else {
        return;
    };
    let per_word = 32 / bits as usize;
    for piece in &mut weight.pieces {
        let tensor = &piece.tensor;
        let words = Spec::new(I32, [rows, width / per_word]);
        piece.tensor = match piece.purpose {
            Purpose::Codes if tensor.spec.dtype == I8 => {
                by_units(tensor, words, [per_word as u64, 4], move |from, to| {
                    packing::pack_rows(Isa::current(), from, bits, to)
                })
            }
            Purpose::Codes => tensor.clone().viewed_as(words),
            Purpose::ZeroPoints => {
                let groups = tensor.spec.shape[1];
                let spec = Spec::new(I32, [words_for(rows, bits), groups]);
                let band = [per_word, 4].map(|bytes| (bytes * groups) as u64);
                by_units(tensor, spec, band, move |from, to| packing::pack_columns(from, groups, bits, to))
            }
            _ => continue,
        };
    }
}

pub(super) fn complete(weight: &mut Quantized) {
    let sizes: Vec<u8> = weight.shape.iter().flat_map(|size| (*size as i64).to_le_bytes()).collect();
    weight.push(SHAPE, Tensor::inline(Spec::new(I64, [weight.shape.len()]), sizes));
    weight.unpack_by(unpack);
}
