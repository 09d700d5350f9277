//! MLX: rows of codes in U32 words, with a scale for each group, and in the mode `affine` a bias too.

use ckptforge_codec::integer::Storage;
use ckptforge_engine::Dtype::{F8_E4M3, U8, U32};
use ckptforge_engine::{Result, Shape, names};
use serde_json::Value;

use super::gptq;
use crate::block::{Block, Object};
use crate::clues::{Clues, Fit};
use crate::convention::{Convention, Reading};
use crate::decode::{Canonical, Integers};
use crate::layout::Spelling::Sibling;
use crate::layout::{Layout, Purpose, ScaleUse, Slot};
use crate::model::Model;
use crate::moves::Moves;
use crate::repack::retyped;
use crate::scheme::{Element, Granularity, Scheme};
use crate::weight::Quantized;

const NAME: &str = "mlx";

static PACKED: Layout = Layout {
    name: NAME,
    convention: NAME,
    scheme: Scheme::new(Element::Integer { bits: 4, is_symmetric: false }, Granularity::Any),
    scale_use: ScaleUse::Multiply,
    slots: &[
        Slot::codes("", &[U32]),
        Slot::required(Purpose::Scales, Sibling("scales"), &[]),
        Slot::optional(Purpose::Shifts, Sibling("biases")),
    ],
};

static LAYOUTS: [&Layout; 1] = [&PACKED];

/// Any other key of a block is a module, with these settings of its own or with a boolean.
const KEYS: [&str; 3] = ["bits", "group_size", "mode"];
const MODES: &str = "affine mxfp4 mxfp8 nvfp4";

pub(crate) struct Mlx;

impl Convention for Mlx {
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
        let has = |key: &&str| object.contains_key(*key);
        if block.method().is_some() || !KEYS[..2].iter().all(has) || gptq::TELLTALE_KEYS.iter().any(has) {
            return None;
        }
        let mut reading = Reading::default();
        reading.allow_values(object, "mode", MODES);
        for (key, value) in object.iter().filter(|(key, _)| !KEYS.contains(&key.as_str())) {
            match value {
                Value::Object(own) => {
                    reading.allow_keys(own, &KEYS.join(" "));
                    reading.allow_values(own, "mode", MODES);
                }
                Value::Bool(_) | Value::Null => {}
                _ => reading.reject(key, value),
            }
        }
        Some(reading)
    }

    fn recognise(&self, name: &str, weight: &mut Quantized, clues: &Clues) -> Result<Fit> {
        let settings = clues
            .block(NAME)
            .map(|block| block.get(names::module_of(name)).and_then(Value::as_object).unwrap_or(block));
        let fit = settings.and_then(|settings| fit(weight, settings));
        Ok(fit.map_or(Fit::unread("their tensors do not fit the config's bits, group_size and mode"), |()| {
            Fit::Yes
        }))
    }

    fn follow(&self, _: &Model, block: &mut Object, moves: &Moves) -> &'static [&'static str] {
        for (key, value) in std::mem::take(block) {
            let mut moved = moves.of(&key).filter(|_| !KEYS.contains(&key.as_str())).peekable();
            if moved.peek().is_none() {
                block.insert(key.clone(), value.clone());
            }
            block.extend(moved.map(|new| (new.clone(), value.clone())));
        }
        &[]
    }
}

fn fit(weight: &mut Quantized, settings: &Object) -> Option<()> {
    let bits = settings.get("bits")?.as_u64().filter(|bits| (1..=8).contains(bits))? as u32;
    let group = settings.get("group_size")?.as_u64()? as usize;
    let mode = settings.get("mode").and_then(Value::as_str).unwrap_or("affine");
    let scales = &weight.scales().spec;
    let (words, rows) = weight.shape.split_last()?;
    let (groups, scale_rows) = scales.shape.split_last()?;
    let width = groups.checked_mul(group)?;
    if rows != scale_rows || width.checked_mul(bits as usize)? != words.checked_mul(32)? {
        return None;
    }
    let biases = weight.piece(Purpose::Shifts).map(|biases| &biases.spec);
    let is_micro = scales.dtype == U8 && biases.is_none();
    let (element, codes_dtype, scales_dtype) = match (mode, bits) {
        ("affine", _) if scales.float().is_some() && biases == Some(scales) => {
            (Element::Integer { bits, is_symmetric: false }, U8, scales.dtype)
        }
        ("mxfp4", 4) if is_micro => (Element::Fp4, U8, U8),
        ("nvfp4", 4) if is_micro => (Element::Fp4, U8, F8_E4M3),
        ("mxfp8", 8) if is_micro => (Element::Byte, F8_E4M3, U8),
        _ => return None,
    };
    weight.shape = Shape::new([rows, &[width]].concat());
    weight.scheme = Scheme::new(element, Granularity::Group(group));
    weight.unpack_by(move |_, weight| {
        let codes = retyped(weight.codes(), codes_dtype);
        let scales = retyped(weight.scales(), scales_dtype);
        let Some(biases) = weight.piece(Purpose::Shifts) else {
            return Canonical::of_rows(weight, &weight.shape, codes, scales);
        };
        let integers =
            Integers { biases: Some(biases.clone()), ..Integers::new(Storage::Unsigned { bits }, group) };
        Ok(Canonical::of_integers(&weight.shape, codes, scales, integers))
    });
    Some(())
}
