//! `quant_method` `mxfp4`, as gpt-oss is released: stacks of experts in MXFP4, and nothing else quantised.
//!
//! A plain stack is [expert, in, out]. Its codes are [expert, out, in / 32, 16], so each matrix is transposed.

use ckptforge_engine::Dtype::U8;
use ckptforge_engine::Result;
use serde_json::json;

use crate::block::{Block, METHOD_KEY, Object, object};
use crate::clues::{Clues, Fit};
use crate::convention::{Convention, Made, Reading};
use crate::decode::{Canonical, Undecodable, View};
use crate::layout::{Layout, ScaleUse, Slot};
use crate::model::Model;
use crate::scheme::{Element, Granularity, Scheme};
use crate::unquantized::{self, Matching};
use crate::weight::Quantized;

pub const NAME: &str = "mxfp4";

pub static MXFP4: Layout = Layout {
    name: "mxfp4/gpt-oss",
    convention: NAME,
    scheme: Scheme::new(Element::Fp4Transposed, Granularity::ColumnGroup(32)),
    scale_use: ScaleUse::Multiply,
    slots: &[Slot::codes("_blocks", &[U8]), Slot::scales("_scales", &[U8])],
};

static LAYOUTS: [&Layout; 1] = [&MXFP4];

pub(crate) struct GptOss;

impl Convention for GptOss {
    fn name(&self) -> &'static str {
        NAME
    }

    fn layouts(&self) -> &'static [&'static Layout] {
        &LAYOUTS
    }

    fn recognise(&self, _: &str, weight: &mut Quantized, clues: &Clues) -> Result<Fit> {
        weight.unpack_by(unpack);
        Ok(clues.fit_plain_rows(weight))
    }

    fn complete(&self, weight: &mut Quantized, _: Made) {
        weight.unpack_by(unpack);
    }

    fn read_block(&self, block: &Block) -> Option<Reading> {
        if block.method() != Some(NAME) {
            return None;
        }
        let mut reading = Reading { schemes: vec![MXFP4.scheme], ..Reading::default() };
        reading.allow_keys(&block.object, "dequantize");
        Some(reading)
    }

    fn describe(&self, model: &Model, _: Option<&Object>) -> Option<Object> {
        let block = object(json!({METHOD_KEY: NAME}));
        let is_uniform = model.quantized().all(|(_, weight)| *weight.layout == MXFP4);
        is_uniform.then(|| unquantized::relist(block, "modules_to_not_convert", model, Matching::Partial))
    }
}

fn unpack(_: &str, weight: &Quantized) -> Result<Canonical, Undecodable> {
    let shape = [weight.shape[0], weight.shape[2], weight.shape[1]];
    Ok(Canonical::of_rows(weight, &shape, weight.codes().clone(), weight.scales().clone())?
        .seen(View::Transposed))
}
