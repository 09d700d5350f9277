//! Mistral's own FP8, which `params.json` declares.

use crate::block::Block;
use crate::convention::{Convention, Reading};
use crate::layout::Spelling::Sibling;
use crate::layout::{FLOAT, FP8, Layout, Purpose, ScaleUse, Slot};
use crate::scheme::{Element, Granularity, Scheme};

const NAME: &str = "mistral";
const FORMAT_KEY: &str = "qformat_weight";

static FP8_TENSOR: Layout = Layout {
    name: "fp8-tensor/mistral",
    convention: NAME,
    scheme: Scheme::new(Element::Byte, Granularity::Tensor),
    scale_use: ScaleUse::Multiply,
    slots: &[
        Slot::codes("", FP8),
        Slot::required(Purpose::Scales, Sibling("qscale_weight"), FLOAT),
        Slot::optional(Purpose::InputScale, Sibling("qscale_act")),
    ],
};

static LAYOUTS: [&Layout; 1] = [&FP8_TENSOR];

pub(crate) struct Mistral;

impl Convention for Mistral {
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
        if block.method().is_some() || !block.object.contains_key(FORMAT_KEY) {
            return None;
        }
        let mut reading = Reading::default();
        reading.allow_keys(&block.object, "qformat_weight qscheme_act");
        reading.allow_values(&block.object, FORMAT_KEY, "fp8_e4m3");
        Some(reading)
    }
}
