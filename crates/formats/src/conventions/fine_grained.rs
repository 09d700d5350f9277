//! Fine-grained FP8, as DeepSeek-V3 introduced it and transformers reads it: `quant_method` `fp8`.

use std::collections::BTreeSet;

use ckptforge_engine::Dtype::{self, BF16, F8_E4M3, F8_E8M0, F16, F32, I8, U8};
use serde_json::json;

use crate::block::{Block, Object, object};
use crate::convention::{Convention, Reading};
use crate::layout::Spelling::Sibling;
use crate::layout::{Layout, Purpose, ScaleUse, Slot};
use crate::model::Model;
use crate::scheme::{Element, Granularity, Scheme};
use crate::unquantized::{self, Matching};

pub const NAME: &str = "fp8";

pub(super) const SCALE_DTYPES: &[Dtype] = &[F32, F8_E8M0, U8, BF16, F16];

pub static FP8_BLOCK: Layout = Layout {
    name: "fp8-block",
    convention: NAME,
    scheme: Scheme::new(Element::Byte, Granularity::Block(Granularity::DEFAULT_BLOCK)),
    scale_use: ScaleUse::Multiply,
    slots: &[
        Slot::codes("", &[F8_E4M3]),
        Slot::scales("_scale_inv", SCALE_DTYPES),
        Slot::optional(Purpose::InputScale, Sibling("activation_scale")),
    ],
};

pub static FP4: Layout = Layout {
    name: "fp4",
    scheme: Scheme::new(Element::Fp4, Granularity::Group(32)),
    slots: &[Slot::codes("", &[U8, I8]), Slot::scales("_scale_inv", SCALE_DTYPES)],
    ..FP8_BLOCK
};

static LAYOUTS: [&Layout; 2] = [&FP8_BLOCK, &FP4];

/// The methods whose weights are FP8 codes times scales, under these names or those of compressed-tensors.
const METHODS: [&str; 3] = [NAME, "fbgemm_fp8", "mxfp8"];
const KEYS: &str = "fmt activation_scheme weight_block_size scale_fmt expert_dtype dequantize modules_to_convert \
    activation_scale_ub kv_cache_scheme kv_cache_dtype is_checkpoint_fp8_serialized";
const SIZE_KEY: &str = "weight_block_size";
const EXCLUSION_KEY: &str = "modules_to_not_convert";

pub(crate) struct FineGrained;

impl Convention for FineGrained {
    fn name(&self) -> &'static str {
        NAME
    }

    fn layouts(&self) -> &'static [&'static Layout] {
        &LAYOUTS
    }

    fn read_block(&self, block: &Block) -> Option<Reading> {
        let object = &block.object;
        if !block.method().map_or(object.contains_key(SIZE_KEY), |method| METHODS.contains(&method)) {
            return None;
        }
        let mut reading = Reading::default();
        reading.allow_keys(object, KEYS);
        reading.allow_values(object, "fmt", "e4m3 e5m2 float8_e4m3fn");
        reading.allow_values(object, "scale_fmt", "ue8m0 float");
        reading.allow_values(object, "expert_dtype", "fp4 fp8");
        let stated = object.get(SIZE_KEY).filter(|size| !size.is_null());
        let size = stated.and_then(|size| reading.block_size(SIZE_KEY, size));
        reading.schemes =
            vec![Scheme::new(Element::Byte, size.map_or(Granularity::Any, Granularity::Block)), FP4.scheme];
        Some(reading)
    }

    fn describe(&self, model: &Model, _: Option<&Object>) -> Option<Object> {
        describe(model, &LAYOUTS)
    }

    fn update(&self, model: &Model, mut block: Object) -> Option<Object> {
        // A source's F32 scales may all be powers of two, but those that were just computed are not.
        let has_new_weights = model.quantized().count() > model.declarations.described.quantized;
        if has_new_weights && !has_only_exponents(model) {
            block.shift_remove("scale_fmt");
        }
        Some(unquantized::relist(block, EXCLUSION_KEY, model, Matching::Partial))
    }
}

/// The block for a model whose quantised weights all have one of `layouts`.
pub(super) fn describe(model: &Model, layouts: &[&Layout]) -> Option<Object> {
    let weights = || model.quantized().map(|(_, weight)| weight);
    let sizes: BTreeSet<_> = weights().filter_map(|weight| weight.scheme.granularity.block()).collect();
    let calibrations: BTreeSet<_> = weights().map(|weight| weight.is_calibrated()).collect();
    if sizes.len() > 1 || calibrations.len() > 1 || !weights().all(|weight| layouts.contains(&weight.layout))
    {
        return None;
    }
    let mut block = object(json!({
        "quant_method": NAME,
        "fmt": "e4m3",
        "activation_scheme": if calibrations.contains(&true) { "static" } else { "dynamic" },
        SIZE_KEY: sizes.first().unwrap_or(&Granularity::DEFAULT_BLOCK),
    }));
    if has_only_exponents(model) {
        block.insert("scale_fmt".into(), "ue8m0".into());
    }
    Some(unquantized::relist(block, EXCLUSION_KEY, model, Matching::Partial))
}

fn has_only_exponents(model: &Model) -> bool {
    model.quantized().all(|(_, weight)| weight.scales().spec.dtype == F8_E8M0)
}
