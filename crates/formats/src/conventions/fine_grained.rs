//! Fine-grained FP8, as DeepSeek-V3 introduced it and transformers reads it: `quant_method` `fp8`.

use std::collections::BTreeSet;

use ckptforge_engine::Dtype::{self, BF16, F8_E4M3, F8_E8M0, F16, F32, I8, U8};
use ckptforge_engine::Result;
use serde_json::json;

use crate::block::{Block, Object, object};
use crate::clues::{Clues, Fit};
use crate::convention::{Convention, Reading};
use crate::decode::Canonical;
use crate::layout::Spelling::Beside;
use crate::layout::{Layout, Purpose, ScaleUse, Slot};
use crate::model::Model;
use crate::scheme::{Element, Granularity, Scheme, is_grid_of};
use crate::unquantized::{self, Matching};
use crate::weight::Quantized;
use crate::{repack, roles};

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
        Slot::optional(Purpose::InputScale, Beside("activation_scale")),
    ],
};

pub static FP4: Layout = Layout {
    name: "fp4",
    scheme: Scheme::new(Element::Fp4, Granularity::Group(32)),
    slots: &[Slot::codes("", &[U8, I8]), Slot::scales("_scale_inv", SCALE_DTYPES)],
    ..FP8_BLOCK
};

/// With no `weight_block_size`, one scale serves a whole matrix.
static FP8_TENSOR: Layout = Layout {
    name: "fp8-tensor/scale_inv",
    scheme: Scheme::new(Element::Byte, Granularity::Tensor),
    ..FP8_BLOCK
};

static LAYOUTS: [&Layout; 3] = [&FP8_BLOCK, &FP4, &FP8_TENSOR];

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

    fn recognise(&self, name: &str, weight: &mut Quantized, clues: &Clues) -> Result<Fit> {
        let fit = clues.fit_plain_rows(weight);
        Ok(match (&fit, roles::slabs(name, &clues.model.config)) {
            (Fit::Yes, Some(count)) => fit_slabs(weight, count),
            _ => fit,
        })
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
        describe(model, &[&FP8_BLOCK, &FP4])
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

/// Fits a weight that may be `count` runs of rows, each with a grid of blocks of its own.
fn fit_slabs(weight: &mut Quantized, count: usize) -> Fit {
    let (Some(block), &[rows, width]) = (weight.scheme.granularity.block(), &weight.shape[..]) else {
        return Fit::Yes;
    };
    let scales = weight.scales().spec.shape.clone();
    let slabs = [count, rows / count, width];
    let grids = [count, scales[0] / count, scales[1]];
    let divides = rows.is_multiple_of(count) && scales[0].is_multiple_of(count);
    if !divides || slabs[1].is_multiple_of(block[0]) || !is_grid_of(block, &slabs, &grids) {
        return Fit::Yes;
    }
    if is_grid_of(block, &weight.shape, &scales) {
        return Fit::unread("their scales fit both one grid of blocks, and one for each rank");
    }
    weight.unpack_by(move |_, weight| {
        let scales = repack::reshaped(weight.scales(), grids);
        let canonical = Canonical::of_rows(weight, &slabs, weight.codes().clone(), scales)?;
        Ok(Canonical { shape: weight.shape.to_vec(), ..canonical })
    });
    Fit::Yes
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
