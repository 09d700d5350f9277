//! GPTQ, as auto-gptq and GPTQModel pack it. Every matrix is stored transposed.
//!
//! `qweight` is [in * bits / 32, out], `qzeros` is [groups, out * bits / 32], and `scales` is [groups, out].

use ckptforge_codec::integer::Storage;
use ckptforge_codec::packing::ColumnPacking;
use ckptforge_engine::Dtype::I32;
use ckptforge_engine::rearrange::transpose;
use ckptforge_engine::{Result, Shape, Tensor};
use serde_json::Value;

use crate::block::{Block, Object};
use crate::clues::{Clues, Fit};
use crate::convention::{Convention, Reading};
use crate::decode::{Canonical, Integers};
use crate::layout::Spelling::Sibling;
use crate::layout::{FLOAT, Layout, Purpose, ScaleUse, Slot};
use crate::repack;
use crate::scheme::{Element, Granularity, Scheme};
use crate::weight::Quantized;

const NAME: &str = "gptq";

/// AWQ has the same names.
pub(super) static PACKED: Layout = Layout {
    name: "gptq-or-awq",
    convention: NAME,
    scheme: Scheme::new(Element::Integer { bits: 4, is_symmetric: false }, Granularity::Any),
    scale_use: ScaleUse::Multiply,
    slots: &[
        Slot::required(Purpose::Codes, Sibling("qweight"), &[I32]),
        Slot::required(Purpose::Scales, Sibling("scales"), FLOAT),
        Slot::optional(Purpose::ZeroPoints, Sibling("qzeros")),
        Slot::optional(Purpose::ColumnGroups, Sibling("g_idx")),
    ],
};

static LAYOUTS: [&Layout; 1] = [&PACKED];

/// Only the first line says how weights are stored. The rest is how the method ran, and which kernel to load.
const KEYS: &str = "bits group_size sym desc_act checkpoint_format format pack_dtype dynamic lm_head meta \
    static_groups true_sequential damp_percent damp_auto_increment act_group_aware mse method tokenizer dataset \
    model_name_or_path model_file_base_name model_seqlen batch_size pad_token_id cache_block_outputs \
    block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize \
    backend use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length \
    autoround_version provider data_type scale_dtype amp iters lr minmax_lr nsamples seqlen low_gpu_mem_usage \
    enable_minmax_tuning enable_quanted_input enable_norm_bias_tuning gradient_accumulate_steps to_quant_block_names";
const FORMAT_KEYS: [&str; 2] = ["checkpoint_format", "format"];

/// The keys by which an early `quantize_config.json`, which names no method, is known.
pub(super) const TELLTALE_KEYS: [&str; 3] = ["desc_act", "sym", "damp_percent"];

pub(super) const MISFIT: &str = "the shapes of their tensors do not fit each other";

/// How `qzeros` holds a zero point.
#[derive(Clone, Copy, PartialEq)]
enum Zeros {
    /// As it is: `gptq_v2`.
    Plain,
    /// Less one, each on its own.
    LessOne,
    /// Less one, by one subtraction for each word, so that a zero borrows from its neighbour. GPTQModel does that.
    LessOneInWords,
}

pub(crate) struct Gptq;

impl Convention for Gptq {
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
        let object = &block.object;
        let has_telltale = TELLTALE_KEYS.iter().any(|key| object.contains_key(*key));
        if !block.method().map_or(has_telltale, |method| method == NAME) {
            return None;
        }
        let mut reading = Reading { has_other_names: true, ..Reading::default() };
        reading.allow_keys(object, KEYS);
        reading.allow_values(object, "pack_dtype", "int32");
        reading.allow_values(object, "method", NAME);
        reading.allow_values(object, "data_type", "int");
        for key in FORMAT_KEYS {
            reading.allow_values(object, key, "gptq gptq_v2");
        }
        Some(reading)
    }

    fn recognise(&self, _: &str, weight: &mut Quantized, clues: &Clues) -> Result<Fit> {
        let Some(block) = clues.block(NAME) else {
            return Ok(Fit::unread("no config says which of the two, nor how the zero points are stored"));
        };
        let Some(Sizes { bits, rows, width, group }) = Sizes::of(weight, block) else {
            return Ok(Fit::unread(MISFIT));
        };
        let zeros = Zeros::of(clues);
        if zeros == Zeros::LessOneInWords && bits == 3 {
            return Ok(Fit::unread("ckptforge does not read GPTQModel's zero points of three bits"));
        }
        if block.get("desc_act") == Some(&Value::Bool(true)) && weight.piece(Purpose::ColumnGroups).is_none()
        {
            return Ok(Fit::unread("the config has desc_act, and they have no g_idx"));
        }
        let is_symmetric = block.get("sym").is_none_or(|sym| sym == true);
        weight.scheme = Scheme::new(
            Element::Integer { bits, is_symmetric },
            granularity(block.get("group_size"), group, width),
        );
        weight.shape = Shape::new([rows, width]);
        weight.unpack_by(move |_, weight| {
            let integers = Integers {
                zero_points: weight.piece(Purpose::ZeroPoints).map(|stored| zeros.unpack(stored, rows, bits)),
                column_groups: weight.piece(Purpose::ColumnGroups).cloned(),
                ..Integers::new(Storage::Offset { bits }, group)
            };
            Ok(Canonical::of_integers(
                &weight.shape,
                transpose(weight.codes()),
                transpose(weight.scales()),
                integers,
            ))
        });
        Ok(Fit::Yes)
    }
}

/// What the shapes tell. The config's `dynamic` may give any module other bits and groups than the rest.
struct Sizes {
    bits: u32,
    rows: usize,
    width: usize,
    group: usize,
}

impl Sizes {
    fn of(weight: &Quantized, block: &Object) -> Option<Sizes> {
        let zeros = &weight.piece(Purpose::ZeroPoints)?.spec;
        let (&[words, rows], &[groups, scale_rows]) = (&weight.shape[..], &weight.scales().spec.shape[..])
        else {
            return None;
        };
        let has_zeros = |bits: &u32| zeros.shape == [groups, repack::words_for(rows, *bits)];
        let stated = block.get("bits").and_then(Value::as_u64);
        let mut candidates = [2, 3, 4, 8].into_iter().filter(has_zeros);
        let bits = candidates.clone().find(|bits| stated == Some(u64::from(*bits))).or(candidates.next())?;
        let width = words.checked_mul(32)? / bits as usize;
        let has_order = weight.piece(Purpose::ColumnGroups).is_none_or(|order| order.spec.shape == [width]);
        let group = group_size(block.get("group_size"), width, groups)?;
        (rows == scale_rows && zeros.dtype == I32 && has_order).then_some(Sizes { bits, rows, width, group })
    }
}

/// The size of `groups` groups in a row of `width` values. Only the `stated` size can tell of a last one that is short.
pub(super) fn group_size(stated: Option<&Value>, width: usize, groups: usize) -> Option<usize> {
    let stated = stated.and_then(Value::as_u64).map(|size| size as usize);
    let even = width.checked_div(groups).filter(|size| size * groups == width);
    stated.into_iter().chain(even).find(|size| *size > 0 && width.div_ceil(*size) == groups)
}

/// A `stated` size of -1 stands for whole rows.
pub(super) fn granularity(stated: Option<&Value>, group: usize, width: usize) -> Granularity {
    if group == width && stated.is_some_and(|size| size == -1) {
        Granularity::Row
    } else {
        Granularity::Group(group)
    }
}

impl Zeros {
    fn of(clues: &Clues) -> Zeros {
        let is_second =
            |block: &Object| FORMAT_KEYS.iter().any(|key| block.get(*key).is_some_and(|is| is == "gptq_v2"));
        let is_gptqmodel = |block: &Object| {
            block.get("meta").is_some_and(|meta| meta["quantizer"].to_string().contains("gptqmodel"))
        };
        if clues.blocks(NAME).any(is_second) {
            Zeros::Plain
        } else if clues.blocks(NAME).any(is_gptqmodel) {
            Zeros::LessOneInWords
        } else {
            Zeros::LessOne
        }
    }

    /// One I8 for each group of each row.
    fn unpack(self, stored: &Tensor, rows: usize, bits: u32) -> Tensor {
        let mut words = transpose(stored);
        if self == Zeros::LessOneInWords {
            let ones = u32::MAX / ((1 << bits) - 1);
            words = repack::map_bytes(&words, move |bytes| {
                for word in bytes.as_chunks_mut().0 {
                    *word = u32::from_le_bytes(*word).wrapping_add(ones).to_le_bytes();
                }
            });
        }
        let packing =
            ColumnPacking { offset: u8::from(self == Zeros::LessOne), ..ColumnPacking::plain(bits) };
        repack::unpack_columns(&words, rows, packing)
    }
}
