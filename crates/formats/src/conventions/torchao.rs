//! torchao's safetensors. A weight is the tensors of a subclass, and an entry in the header has its other attributes.

use std::collections::BTreeMap;

use ckptforge_engine::Dtype::{F8_E4M3, F8_E4M3FNUZ, F8_E5M2, I8, I32, U8};
use ckptforge_engine::{Origin, Result, Shape, Tensor, clipped, names};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::block::Block;
use crate::clues::{Clues, Fit};
use crate::convention::{Convention, Reading};
use crate::decode::Canonical;
use crate::layout::Spelling::Private;
use crate::layout::{EXPONENT, Layout, Purpose, ScaleUse, Slot};
use crate::model::Model;
use crate::repack;
use crate::scheme::{Element, Granularity, Scheme, is_grid_of};
use crate::weight::Quantized;

const NAME: &str = "torchao";

static SUBCLASS: Layout = Layout {
    name: NAME,
    convention: NAME,
    scheme: Scheme::new(Element::Byte, Granularity::Any),
    scale_use: ScaleUse::Multiply,
    slots: &[
        Slot::required(Purpose::Codes, Private("_qdata"), &[F8_E4M3, F8_E5M2, F8_E4M3FNUZ, I8, U8, I32]),
        Slot::required(Purpose::Scales, Private("_scale"), &[]),
        Slot::optional(Purpose::ZeroPoints, Private("_zero_point")),
        Slot::optional(Purpose::GlobalScale, Private("_per_tensor_scale")),
        Slot::optional(Purpose::ColumnScales, Private("_act_pre_scale")),
        Slot::optional(Purpose::InputScale, Private("_act_quant_scale")),
        Slot::optional(Purpose::InputZeroPoint, Private("_act_quant_zero_point")),
        Slot::optional(Purpose::Other(0), Private("_act_per_tensor_scale")),
    ],
};

static LAYOUTS: [&Layout; 1] = [&SUBCLASS];

/// The header's list of the model's tensors, each of which has an entry under its own name. It is also the key of
/// the module table that holds the entries of the quantised ones.
const LIST_KEY: &str = "tensor_names";
const PLAIN: &str = "Tensor";

pub(crate) struct TorchAo;

impl Convention for TorchAo {
    fn name(&self) -> &'static str {
        NAME
    }

    fn layouts(&self) -> &'static [&'static Layout] {
        &LAYOUTS
    }

    fn is_read_only(&self) -> bool {
        true
    }

    /// The block only says how the model was quantised. The header says what came of it.
    fn read_block(&self, block: &Block) -> Option<Reading> {
        let mut reading = Reading { has_other_names: true, ..Reading::default() };
        reading.allow_keys(
            &block.object,
            "quant_type quant_type_kwargs include_input_output_embeddings untie_embedding_weights",
        );
        (block.method() == Some(NAME)).then_some(reading)
    }

    fn lift(&self, _: &mut BTreeMap<String, Tensor>, model: &mut Model, _: &Origin) -> Result<()> {
        let quantized = entries(model).filter(|(_, entry)| entry["_type"] != PLAIN);
        let table: BTreeMap<_, _> =
            quantized.map(|(name, entry)| (names::module_of(name).to_owned(), entry)).collect();
        if !table.is_empty() {
            model.declarations.tables.insert(LIST_KEY, table);
        }
        Ok(())
    }

    fn recognise(&self, name: &str, weight: &mut Quantized, clues: &Clues) -> Result<Fit> {
        let table = clues.model.declarations.tables.get(LIST_KEY);
        let entry = table.and_then(|table| table.get(names::module_of(name))).unwrap_or(&Value::Null);
        let class = entry["_type"].as_str();
        let fit = match class {
            None | Some("Float8Tensor" | "Int8Tensor" | "IntxUnpackedToInt8Tensor") => {
                fit_bytes(weight, &entry["_data"])
            }
            Some("MXTensor" | "NVFP4Tensor") => fit_groups(weight, &entry["_data"]),
            Some(other) => {
                return Ok(Fit::unread(format!("ckptforge does not read its class {}", clipped(other))));
            }
        };
        Ok(fit.map_or(Fit::unread("their tensors do not fit what the header says of them"), |()| Fit::Yes))
    }

    fn lower(&self, model: &mut Model, _: Option<&str>, _: &mut BTreeMap<String, String>) {
        let Some(table) = model.declarations.tables.remove(LIST_KEY) else { return };
        let stored: BTreeMap<String, Value> =
            entries(model).map(|(name, entry)| (name.clone(), entry)).collect();
        let entry = |name: &String| {
            let own = table.get(names::module_of(name)).filter(|_| model.tensor(name).is_none());
            (name.clone(), own.cloned().unwrap_or(json!({"_type": PLAIN})))
        };
        let wanted: BTreeMap<String, Value> =
            model.weights.keys().filter(|_| !table.is_empty()).map(entry).collect();
        // Tensors that fit no layout are under no weight's name, so their entries stay as they are.
        if wanted == stored || table.keys().any(|module| !is_there(model, module)) {
            return;
        }
        model.metadata.retain(|key, _| key != LIST_KEY && !stored.contains_key(key));
        if !wanted.is_empty() {
            model.metadata.insert(LIST_KEY.into(), json!(Vec::from_iter(wanted.keys())).to_string());
            model.metadata.extend(wanted.into_iter().map(|(name, entry)| (name, entry.to_string())));
        }
    }
}

fn is_there(model: &Model, module: &str) -> bool {
    model.weights.contains_key(module) || model.weights.contains_key(&names::weight_of(module))
}

/// The header's entry for each tensor.
fn entries(model: &Model) -> impl Iterator<Item = (&String, Value)> {
    let metadata = model.metadata.iter().filter(|_| model.metadata.contains_key(LIST_KEY));
    let parsed = metadata.filter_map(|(name, text)| Some((name, text.parse::<Value>().ok()?)));
    parsed.filter(|(_, entry)| entry["_type"].is_string())
}

/// FP8 or integers, one in each byte. Without an entry, only the scales of whole rows can be told by their shape.
fn fit_bytes(weight: &mut Quantized, attributes: &Value) -> Option<()> {
    let scales = &weight.scales().spec;
    let &[_, width] = weight.shape.last_chunk()?;
    let block = Vec::<usize>::deserialize(&attributes["block_size"]).ok();
    let block = block.and_then(|block| block.last_chunk().copied()).filter(|block| !block.contains(&0));
    let candidates = [Granularity::Tensor, Granularity::Row]
        .into_iter()
        .chain(block.map(|[_, size]| Granularity::Group(size)));
    let simple = candidates.into_iter().find(|granularity| granularity.admits(&weight.shape, &scales.shape));
    let blocks =
        block.filter(|block| is_grid_of(*block, &weight.shape, &scales.shape)).map(Granularity::Block);
    let is_coded = weight.codes().spec.is_fp8() || weight.codes().spec.dtype == I8;
    if !is_coded || scales.float().is_none() || width == 0 || weight.piece(Purpose::GlobalScale).is_some() {
        return None;
    }
    weight.scheme.granularity = simple.or(blocks)?;
    let bits = attributes["target_dtype"]["_data"]
        .as_str()
        .and_then(|dtype| dtype.strip_prefix("int")?.parse().ok());
    if let Some(bits) = bits.filter(|bits| (1..8).contains(bits)) {
        weight.scheme.element =
            Element::Integer { bits, is_symmetric: weight.piece(Purpose::ZeroPoints).is_none() };
    }
    weight.unpack_by(|_, weight| Canonical::as_stored(weight));
    Some(())
}

/// MXFP8, MXFP4 and NVFP4.
fn fit_groups(weight: &mut Quantized, attributes: &Value) -> Option<()> {
    let group = attributes["block_size"].as_u64().filter(|size| [16, 32].contains(size))? as usize;
    let element = match attributes["elem_dtype"]["_data"].as_str() {
        _ if weight.codes().spec.is_fp8() => Element::Byte,
        None | Some("float4_e2m1fn_x2")
            if weight.codes().spec.dtype == U8 && !attributes["elem_dtype"].is_string() =>
        {
            Element::Fp4
        }
        _ => return None,
    };
    let shape = element.weight_shape(&weight.shape)?;
    let scales = &weight.scales().spec;
    let &[rows, width] = shape.last_chunk()?;
    let grid = [rows, width / group];
    let is_tiled = attributes["is_swizzled_scales"] == true;
    let has_scales = if is_tiled {
        shape.len() == 2 && width.is_multiple_of(group) && repack::is_tiled(scales, grid)
    } else {
        Granularity::Group(group).admits(&shape, &scales.shape)
    };
    let is_scale = EXPONENT.contains(&scales.dtype) || scales.dtype == F8_E4M3;
    if !has_scales || !is_scale || weight.piece(Purpose::ZeroPoints).is_some() {
        return None;
    }
    weight.shape = Shape::new(shape);
    weight.scheme = Scheme::new(element, Granularity::Group(group));
    weight.unpack_by(move |_, weight| {
        let scales = if is_tiled { repack::untile(weight.scales(), grid) } else { weight.scales().clone() };
        Canonical::of_rows(weight, &weight.shape, weight.codes().clone(), scales)
    });
    Some(())
}
