//! NVIDIA's ModelOpt, and the hybrids that build on its config block.

mod exports;
pub mod hybrid;
mod layouts;
pub mod tier;

use std::collections::BTreeMap;

use ckptforge_engine::{Result, names};
use serde_json::{Value, json};

pub use self::layouts::{MXFP4, MXFP8, NAME, NF3, NVFP4};
use super::compressed_tensors;
use super::foreign::FP8_TENSOR;
use crate::block::{Block, Home, METHOD_KEY, Object, object};
use crate::clues::{Clues, Fit};
use crate::convention::{Convention, Reading};
use crate::layout::{Layout, Purpose};
use crate::model::Model;
use crate::moves::Moves;
use crate::scheme::{Element, Granularity, Scheme};
use crate::unquantized::{self, Matching};
use crate::weight::Quantized;

static LAYOUTS: [&Layout; 9] = [
    &MXFP4,
    &NVFP4,
    &NF3,
    &exports::BLOCKS,
    &exports::INT4,
    &exports::FP8_STACK,
    &exports::NVFP4_STACK,
    &exports::MXFP4_STACK,
    &exports::MXFP8_STACK,
];

const KEYS: &str = "quant_algo group_size quantized_layers config_groups producer quant_library kv_cache_quant_algo \
    kv_cache_scheme kv_cache_type hybrid_bit_map kept_format pre_quant_scale";
const ALGORITHM_KEY: &str = "quant_algo";
const MIXED: &str = "MIXED_PRECISION";

pub(crate) struct ModelOpt;

impl Convention for ModelOpt {
    fn name(&self) -> &'static str {
        NAME
    }

    fn layouts(&self) -> &'static [&'static Layout] {
        &LAYOUTS
    }

    fn recognise(&self, _: &str, weight: &mut Quantized, clues: &Clues) -> Result<Fit> {
        Ok(exports::fit(weight, clues))
    }

    fn refine(&self, model: &mut Model) {
        set_mxfp8_layout(model, mxfp8_layout(model));
    }

    fn read_block(&self, block: &Block) -> Option<Reading> {
        if !is_ours(block) {
            return None;
        }
        let mut reading = Reading::default();
        reading.allow_keys(&block.object, KEYS);
        reading.allow_values(&block.object, "kept_format", hybrid::KEPT_MXFP4);
        read_algorithm(&block.object, &mut reading);
        let layers = block.object.get("quantized_layers").and_then(Value::as_object);
        for layer in layers.into_iter().flat_map(|layers| layers.values()).filter_map(Value::as_object) {
            reading.allow_keys(layer, "quant_algo group_size pre_quant_scale");
            read_algorithm(layer, &mut reading);
        }
        if hybrid::is_hybrid(&block.object) {
            reading.schemes.extend([NF3.scheme, MXFP4.scheme, Scheme::new(Element::Byte, Granularity::Any)]);
        }
        Some(reading)
    }

    fn describe(&self, model: &Model, earlier: Option<&Object>) -> Option<Object> {
        if let Some(block) = earlier.and_then(|earlier| hybrid::update(model, earlier.clone())) {
            return Some(block);
        }
        let mut groups: BTreeMap<Algorithm, Vec<&str>> = BTreeMap::new();
        for (name, weight) in model.quantized() {
            groups.entry(Algorithm::of(weight)?).or_default().push(names::module_of(name));
        }
        let mut block = match Vec::from_iter(groups.keys())[..] {
            [only] => only.describe(),
            _ => {
                let layers = groups.iter().flat_map(|(algorithm, modules)| {
                    modules.iter().map(|module| (module.to_string(), Value::Object(algorithm.describe())))
                });
                object(json!({ALGORITHM_KEY: MIXED, "quantized_layers": layers.collect::<Object>()}))
            }
        };
        block.insert(METHOD_KEY.into(), NAME.into());
        Some(unquantized::relist(block, "ignore", model, Matching::Partial))
    }

    fn update(&self, model: &Model, mut block: Object) -> Option<Object> {
        if hybrid::is_hybrid(&block) {
            return hybrid::update(model, block);
        }
        if block.get(ALGORITHM_KEY).is_none_or(|algorithm| algorithm == MIXED) {
            return None;
        }
        if block.contains_key("config_groups") {
            compressed_tensors::retarget(&mut block, model)?;
        }
        // A block from ModelOpt's own file names no method, and config.json must.
        block.entry(METHOD_KEY).or_insert(NAME.into());
        Some(unquantized::relist(block, "ignore", model, Matching::Partial))
    }

    fn follow(&self, model: &Model, block: &mut Object, moves: &Moves) -> &'static [&'static str] {
        match hybrid::follow(model, block, moves) {
            Some(()) => &[hybrid::BIT_MAP_KEY],
            None => &[],
        }
    }

    fn tidy(&self, model: &mut Model) {
        tier::tidy(model);
    }

    fn lower(&self, model: &mut Model, _: Option<&str>, _: &mut BTreeMap<String, String>) {
        tier::lower(model);
    }
}

fn is_ours(block: &Block) -> bool {
    match block.method() {
        Some(method) => {
            [NAME, "modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed"].contains(&method)
        }
        None => {
            let is_in_own_file = matches!(block.home, Home::OwnFile { key: Some(_), .. });
            is_in_own_file || block.object.contains_key(ALGORITHM_KEY) || hybrid::is_hybrid(&block.object)
        }
    }
}

/// The layout of MXFP8 that the model's block goes with.
pub fn mxfp8_layout(model: &Model) -> &'static Layout {
    if model.declarations.blocks.first().is_some_and(is_ours) { &MXFP8 } else { &compressed_tensors::MXFP8 }
}

/// Moves every MXFP8 weight to one of its two conventions, which changes no tensor.
pub fn set_mxfp8_layout(model: &mut Model, layout: &'static Layout) {
    for (_, weight) in model.quantized_mut().filter(|(_, weight)| *weight.layout == MXFP8) {
        weight.layout = layout;
    }
}

pub fn is_hybrid(model: &Model) -> bool {
    block(model).is_some_and(hybrid::is_hybrid)
}

/// The model's block, if that is ModelOpt's.
pub fn block(model: &Model) -> Option<&serde_json::Map<String, Value>> {
    model.declarations.blocks.first().filter(|block| is_ours(block)).map(|block| &block.object)
}

/// Notes the scheme that the `quant_algo` and `group_size` of `settings` stand for.
fn read_algorithm(settings: &Object, reading: &mut Reading) {
    let Some(name) = settings.get(ALGORITHM_KEY).filter(|name| !name.is_null() && *name != MIXED) else {
        return;
    };
    let mut scheme = match name.as_str().unwrap_or_default() {
        "FP8"
        | "FP8_PER_CHANNEL_PER_TOKEN"
        | "FP8_PB_WO"
        | "INT8_PB_WO"
        | "W8A16"
        | "W8A8_SQ_PER_CHANNEL" => Scheme::new(Element::Byte, Granularity::Any),
        "MXFP8" => MXFP8.scheme,
        "NVFP4" | "W4A16_NVFP4" | "W4A8_NVFP4_FP8" | "NVFP4_AWQ" => NVFP4.scheme,
        "W4A16_AWQ" | "W4A8_AWQ" => exports::INT4.scheme,
        "MXFP4" | "W4A16_MXFP4" | "W4A8_MXFP4_FP8" => MXFP4.scheme,
        _ => return reading.reject(ALGORITHM_KEY, name),
    };
    if let (Granularity::Group(size), Some(stated)) =
        (&mut scheme.granularity, settings.get("group_size").and_then(Value::as_u64))
    {
        *size = stated as usize;
    }
    if !reading.schemes.contains(&scheme) {
        reading.schemes.push(scheme);
    }
}

/// What a block calls a weight's format.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Algorithm {
    name: &'static str,
    group_size: Option<usize>,
}

impl Algorithm {
    fn of(weight: &Quantized) -> Option<Algorithm> {
        let name = match weight.layout {
            _ if weight.piece(Purpose::ColumnScales).is_some() => return None,
            layout if *layout == MXFP8 => "MXFP8",
            layout if *layout == MXFP4 => "MXFP4",
            layout if *layout == NVFP4 && weight.is_calibrated() => "NVFP4",
            layout if *layout == NVFP4 => "W4A16_NVFP4",
            layout if *layout == FP8_TENSOR && weight.is_calibrated() => "FP8",
            _ => return None,
        };
        let group_size = match weight.scheme.granularity {
            Granularity::Group(size) => Some(size),
            _ => None,
        };
        Some(Algorithm { name, group_size })
    }

    fn describe(&self) -> Object {
        let mut settings = object(json!({ALGORITHM_KEY: self.name}));
        if let Some(size) = self.group_size {
            settings.insert("group_size".into(), size.into());
        }
        settings
    }
}
