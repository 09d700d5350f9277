//! bitsandbytes: NF4 and FP4 in flat blocks, and INT8 with the largest value of each row.

use ckptforge_codec::Float;
use ckptforge_codec::integer::Storage;
use ckptforge_engine::Dtype::{F32, I8, U8};
use ckptforge_engine::{Result, Shape, Spec, Tensor, limits};
use serde::Deserialize;

use crate::block::Block;
use crate::clues::{Clues, Fit};
use crate::convention::{Convention, Reading};
use crate::decode::{Canonical, Form, Integers, read_scales};
use crate::error::FormatError;
use crate::layout::Spelling::{Sibling, Suffix};
use crate::layout::{FLOAT, Layout, Purpose, ScaleUse, Slot};
use crate::repack;
use crate::scheme::{Element, Granularity, Scheme};
use crate::spans::split_at_spans;
use crate::weight::Quantized;

const NAME: &str = "bitsandbytes";

const LEVELS: Purpose = Purpose::Other(0);
const NESTED_SCALES: Purpose = Purpose::Other(1);
const NESTED_LEVELS: Purpose = Purpose::Other(2);
const STATES: [Purpose; 2] = [Purpose::Other(3), Purpose::Other(4)];
const ORDER: Purpose = Purpose::Other(5);

/// The codes may be stored under any dtype, so that sharded training takes them for floats.
static FOUR_BITS: Layout = Layout {
    name: NAME,
    convention: NAME,
    scheme: Scheme::new(Element::Level, Granularity::Any),
    scale_use: ScaleUse::Multiply,
    slots: &[
        Slot::codes("", &[]),
        Slot::scales(".absmax", &[]),
        Slot::optional(LEVELS, Suffix(".quant_map")),
        Slot::optional(NESTED_SCALES, Suffix(".nested_absmax")),
        Slot::optional(NESTED_LEVELS, Suffix(".nested_quant_map")),
        Slot::optional(STATES[0], Suffix(".quant_state.bitsandbytes__nf4")),
        Slot::optional(STATES[1], Suffix(".quant_state.bitsandbytes__fp4")),
    ],
};

static EIGHT_BITS: Layout = Layout {
    scheme: Scheme::new(Element::Integer { bits: 8, is_symmetric: true }, Granularity::Row),
    slots: &[
        Slot::codes("", &[I8]),
        Slot::required(Purpose::Scales, Sibling("SCB"), FLOAT),
        Slot::optional(ORDER, Suffix("_format")),
    ],
    ..FOUR_BITS
};

static LAYOUTS: [&Layout; 2] = [&FOUR_BITS, &EIGHT_BITS];

const KEYS: &str = "load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype bnb_4bit_quant_storage \
    bnb_4bit_quant_type bnb_4bit_use_double_quant llm_int8_threshold llm_int8_skip_modules llm_int8_has_fp16_weight \
    llm_int8_enable_fp32_cpu_offload";

/// A nested scale is rounded by a share of its neighbours' range, which may be much of a small one. So a group is
/// judged as if its scale were larger by this share of that range.
const NESTED_MARGIN: f32 = 0.05;

/// The JSON object that goes with each weight of four bits.
#[derive(Deserialize)]
struct State {
    blocksize: usize,
    shape: Vec<usize>,
    nested_blocksize: Option<u64>,
    nested_offset: Option<f32>,
}

pub(crate) struct Bitsandbytes;

impl Convention for Bitsandbytes {
    fn name(&self) -> &'static str {
        NAME
    }

    fn layouts(&self) -> &'static [&'static Layout] {
        &LAYOUTS
    }

    fn is_read_only(&self) -> bool {
        true
    }

    fn read_block(&self, block: &Block) -> Option<Reading> {
        if !block.method().map_or(block.object.contains_key("load_in_8bit"), |method| method == NAME) {
            return None;
        }
        let mut reading = Reading::default();
        reading.allow_keys(&block.object, KEYS);
        Some(reading)
    }

    fn recognise(&self, _: &str, weight: &mut Quantized, _: &Clues) -> Result<Fit> {
        if weight.scheme.element != Element::Level {
            return Ok(fit_eight_bits(weight));
        }
        let text = weight.read_small(STATES[0])?.or(weight.read_small(STATES[1])?);
        let state = text.and_then(|text| serde_json::from_slice(&text).ok());
        let fit = state.and_then(|state| fit_four_bits(weight, state));
        Ok(fit.map_or(Fit::unread("their quant_state is missing, or does not fit their tensors"), |()| {
            Fit::Yes
        }))
    }
}

fn fit_four_bits(weight: &mut Quantized, state: State) -> Option<()> {
    let State { blocksize: group, shape, nested_blocksize, nested_offset } = state;
    let values = shape.iter().try_fold(1u64, |values, size| values.checked_mul(*size as u64))?;
    let is_group = group >= 16 && group.is_multiple_of(16) && limits::ROW_VALUES.check(group).is_ok();
    let groups = is_group.then(|| values.div_ceil(group as u64))?;
    let has = |purpose, dtype, count| {
        weight.piece(purpose).is_some_and(|piece| piece.spec.dtype == dtype && piece.spec.values() == count)
    };
    let nesting = nested_blocksize.filter(|span| *span > 0).zip(nested_offset);
    let has_scales = match nesting {
        Some((span, _)) => {
            has(Purpose::Scales, U8, groups)
                && has(NESTED_SCALES, F32, groups.div_ceil(span))
                && has(NESTED_LEVELS, F32, 256)
        }
        None => has(Purpose::Scales, F32, groups),
    };
    if !has_scales
        || !has(LEVELS, F32, 16)
        || weight.codes().spec.bytes() != values.div_ceil(2)
        || shape.is_empty()
    {
        return None;
    }
    weight.shape = Shape::new(shape);
    weight.unpack_by(move |_, weight| {
        let piece = |purpose| weight.piece(purpose).expect("checked above").clone();
        let scales = |margin| match nesting {
            Some((span, offset)) => {
                unnest([Purpose::Scales, NESTED_SCALES, NESTED_LEVELS].map(piece), span, offset, margin)
            }
            None => piece(Purpose::Scales),
        };
        let form = Form::Levels { levels: piece(LEVELS), group, ceilings: scales(NESTED_MARGIN) };
        Ok(Canonical::new(&weight.shape, weight.codes().clone(), scales(0.0), form))
    });
    Some(())
}

/// Decodes scales that are themselves quantised, from their codes, one scale for each `span` of those, and their levels.
/// `margin` is added to each level.
fn unnest(inputs: [Tensor; 3], span: u64, offset: f32, margin: f32) -> Tensor {
    let spec = Spec::new(F32, inputs[0].spec.shape.clone());
    repack::computed(spec, 1, inputs.into(), move |inputs, range, out| {
        let codes = inputs[0].read(range.clone())?;
        let first = range.start / span;
        let scales = read_scales(&inputs[1], first..range.end.div_ceil(span))?;
        let levels = read_scales(&inputs[2], 0..256)?;
        let mut values = Vec::with_capacity(codes.len());
        for ((_, part), scale) in split_at_spans(range, span).zip(scales) {
            values.extend(
                codes[part].iter().map(|code| (levels[usize::from(*code)] + margin) * scale + offset),
            );
        }
        out.copy_from_slice(&Float::F32.store(&values));
        Ok(())
    })
}

fn fit_eight_bits(weight: &mut Quantized) -> Fit {
    let &[rows, width] = &weight.shape[..] else { return Fit::No };
    if weight.scales().spec.shape != [rows] {
        return Fit::No;
    }
    weight.unpack_by(move |name, weight| {
        let name = name.to_owned();
        let refusal = move || FormatError::Damaged {
            name: name.clone(),
            why: "its weight_format is a GPU's tiles, and not rows",
        };
        let scales = match weight.piece(ORDER) {
            Some(order) => repack::checked(
                weight.scales(),
                order,
                |_, bytes| bytes.iter().all(|byte| *byte == 0),
                refusal,
            ),
            None => weight.scales().clone(),
        };
        let integers = Integers { factor: 1.0 / 127.0, ..Integers::new(Storage::Signed, width) };
        Ok(Canonical::of_integers(&weight.shape, weight.codes().clone(), scales, integers))
    });
    Fit::Yes
}
