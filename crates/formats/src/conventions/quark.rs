//! AMD's Quark. Its FP8, INT8 and MXFP4 are in layouts that other conventions have too, so only the others are here.

use ckptforge_codec::integer::Storage;
use ckptforge_codec::packing::ColumnPacking;
use ckptforge_engine::Dtype::{F8_E4M3, F32, I32, U8};
use ckptforge_engine::{Result, Shape};
use serde_json::Value;

use super::{awq, gptq, modelopt};
use crate::block::{Block, Object};
use crate::clues::{Clues, Fit};
use crate::convention::{Convention, Reading};
use crate::decode::{Canonical, Integers};
use crate::layout::Spelling::{Sibling, Suffix};
use crate::layout::{FLOAT, Layout, Purpose, ScaleUse, Slot};
use crate::repack;
use crate::scheme::{Element, Granularity, Scheme};
use crate::weight::Quantized;

pub(super) const NAME: &str = "quark";

static INT4: Layout = Layout {
    name: "int4/quark",
    convention: NAME,
    scheme: Scheme::new(Element::Integer { bits: 4, is_symmetric: false }, Granularity::Row),
    scale_use: ScaleUse::Multiply,
    slots: &[
        Slot::codes("", &[I32]),
        Slot::scales("_scale", FLOAT),
        Slot::required(Purpose::ZeroPoints, Suffix("_zero_point"), &[I32]),
        Slot::INPUT_SCALE,
        Slot::optional(Purpose::InputZeroPoint, Sibling("input_zero_point")),
    ],
};

/// ModelOpt's NVFP4, with another name for the scale of the inputs.
static NVFP4: Layout = Layout {
    name: "nvfp4/quark",
    convention: NAME,
    slots: &[
        Slot::codes("", &[U8]),
        Slot::scales("_scale", &[F8_E4M3]),
        Slot::required(Purpose::GlobalScale, Suffix("_scale_2"), &[F32]),
        Slot::optional(Purpose::InputScale, Sibling("input_scale_2")),
    ],
    ..modelopt::NVFP4
};

static LAYOUTS: [&Layout; 2] = [&INT4, &NVFP4];

const KEYS: &str = "global_quant_config layer_quant_config layer_type_quant_config kv_cache_quant_config \
    kv_cache_post_rope softmax_quant_spec algo_config exclude export quant_mode version";

/// The methods that leave nothing to undo. A rotation may be applied as the model runs.
const ALGORITHMS: &str = "awq gptq gptaq qronos smooth autosmoothquant";

pub(crate) struct Quark;

impl Convention for Quark {
    fn name(&self) -> &'static str {
        NAME
    }

    fn layouts(&self) -> &'static [&'static Layout] {
        &LAYOUTS
    }

    fn is_read_only(&self) -> bool {
        true
    }

    fn applies(&self, clues: &Clues) -> bool {
        clues.block(NAME).is_some()
    }

    fn read_block(&self, block: &Block) -> Option<Reading> {
        let object = &block.object;
        if block.method() != Some(NAME) {
            return None;
        }
        let mut reading = Reading { has_other_names: true, ..Reading::default() };
        reading.allow_keys(object, KEYS);
        if let Some(export) = object.get("export").and_then(Value::as_object) {
            reading.allow_values(export, "weight_format", "real_quantized");
            reading.allow_values(export, "pack_method", "reorder order");
        }
        for algorithm in object.get("algo_config").into_iter().flat_map(one_or_many) {
            reading.allow_values(algorithm, "name", ALGORITHMS);
        }
        for settings in weight_settings(object) {
            read_weights(settings, &mut reading);
        }
        if has_dtype(object, "int4") && has_dtype(object, "uint4") {
            reading.unknown.push("both int4 and uint4".into());
        }
        Some(reading)
    }

    fn recognise(&self, _: &str, weight: &mut Quantized, clues: &Clues) -> Result<Fit> {
        let Some(block) = clues.block(NAME).filter(|_| *weight.layout == INT4) else {
            return Ok(clues.fit_plain_rows(weight));
        };
        let packing = ColumnPacking {
            bits: 4,
            offset: if has_dtype(block, "int4") { 8 } else { 0 },
            is_interleaved: block.get("export").is_none_or(|export| export["pack_method"] != "order"),
        };
        let group_size = weight_settings(block).find_map(|settings| settings.get("group_size"));
        let fit = fit_rows(weight, packing).or_else(|| awq::fit_transposed(weight, group_size, packing));
        Ok(fit.map_or(Fit::unread(gptq::MISFIT), |()| Fit::Yes))
    }
}

fn one_or_many(value: &Value) -> impl Iterator<Item = &Object> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().filter_map(Value::as_object)
}

/// The settings of weights, for the whole model and for single layers. Scales that are quantised have their own.
fn weight_settings(block: &Object) -> impl Iterator<Item = &Object> {
    let tables = ["layer_quant_config", "layer_type_quant_config"]
        .map(|key| block.get(key).and_then(Value::as_object));
    let layers = tables.into_iter().flatten().flat_map(|table| table.values());
    block.get("global_quant_config").into_iter().chain(layers).flat_map(|layer| one_or_many(&layer["weight"]))
}

fn has_dtype(block: &Object, dtype: &str) -> bool {
    weight_settings(block).any(|settings| settings.get("dtype").is_some_and(|own| own == dtype))
}

fn read_weights(settings: &Object, reading: &mut Reading) {
    reading.allow_values(settings, "dtype", "fp8_e4m3 fp8_e5m2 int8 int4 uint4 fp4");
    let get = |key: &str| settings.get(key).unwrap_or(&Value::Null);
    let axis = get("ch_axis");
    let runs_along_rows = match get("qscheme").as_str() {
        Some("per_channel") => axis == 0,
        Some("per_group") => axis == -1 || axis == 1,
        _ => true,
    };
    if !runs_along_rows {
        reading.reject("ch_axis", axis);
    }
    // The scales' shape does not tell the size of a block, and only the usual one is assumed.
    let size = get("block_size");
    if !size.is_null()
        && reading.block_size("block_size", size).is_some_and(|size| size != Granularity::DEFAULT_BLOCK)
    {
        reading.reject("block_size", size);
    }
}

/// With a scale for each row, the codes are packed along the rows and are not transposed.
fn fit_rows(weight: &mut Quantized, packing: ColumnPacking) -> Option<()> {
    let &[rows, words] = &weight.shape[..] else { return None };
    if weight.scales().spec.shape != [rows]
        || weight.piece(Purpose::ZeroPoints)?.spec.shape != [rows.div_ceil(8)]
    {
        return None;
    }
    let width = words.checked_mul(8)?;
    weight.shape = Shape::new([rows, width]);
    weight.unpack_by(move |_, weight| {
        let codes = repack::map_bytes(weight.codes(), move |bytes| {
            for word in bytes.as_chunks_mut().0 {
                *word = packing.in_order(u32::from_le_bytes(*word)).to_le_bytes();
            }
        });
        let unpack =
            |stored| repack::unpack_columns(&repack::reshaped(stored, [rows.div_ceil(8), 1]), rows, packing);
        let zero_points = weight.piece(Purpose::ZeroPoints).map(unpack);
        let integers = Integers { zero_points, ..Integers::new(Storage::Offset { bits: 4 }, width) };
        Ok(Canonical::of_integers(&weight.shape, codes, weight.scales().clone(), integers))
    });
    Some(())
}
