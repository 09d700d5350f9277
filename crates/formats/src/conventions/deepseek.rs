//! DeepSeek-V4's release: fine-grained FP8 and FP4, with the scales called `scale`.

use ckptforge_engine::Dtype::{F8_E4M3, F8_E8M0, F32, I8, U8};
use ckptforge_engine::SideFile;
use serde_json::{Value, json};

use super::fine_grained::{self, SCALE_DTYPES};
use crate::architecture::Architecture;
pub(crate) use crate::block::EXPERT_KEY;
use crate::block::Object;
use crate::convention::{Convention, Made};
use crate::layout::Spelling::Sibling;
use crate::layout::{Layout, Purpose, Slot};
use crate::model::Model;
use crate::roles;
use crate::weight::Quantized;

pub const NAME: &str = "deepseek-v4";

const SCALES: Slot = Slot::required(Purpose::Scales, Sibling("scale"), SCALE_DTYPES);

/// The config of DeepSeek's own code, which says there how the weights are stored.
const INFERENCE_CONFIG: &str = "inference/config.json";

pub static FP8_BLOCK: Layout = Layout {
    name: "fp8-block/deepseek",
    convention: NAME,
    slots: &[Slot::codes("", &[F8_E4M3]), SCALES],
    ..fine_grained::FP8_BLOCK
};

/// The same layout, for a writer: its powers of two are stored as F32. See [`assumes_fp4_experts`].
pub static FP8_BLOCK_F32: Layout =
    Layout { slots: &[Slot::codes("", &[F8_E4M3]), Slot { dtypes: &[F32], ..SCALES }], ..FP8_BLOCK };

pub static FP4: Layout = Layout {
    name: "fp4/deepseek",
    convention: NAME,
    slots: &[Slot::codes("", &[U8, I8]), SCALES],
    ..fine_grained::FP4
};

static LAYOUTS: [&Layout; 2] = [&FP8_BLOCK, &FP4];

/// Two layouts that differ only in the name of their scales.
pub struct Twins {
    pub weight_scale_inv: &'static Layout,
    pub scale: &'static Layout,
}

/// The pair that `layout` is one of.
pub fn twins_of(layout: &Layout) -> Option<Twins> {
    let pairs = [
        Twins { weight_scale_inv: &fine_grained::FP8_BLOCK, scale: &FP8_BLOCK },
        Twins { weight_scale_inv: &fine_grained::FP4, scale: &FP4 },
    ];
    pairs.into_iter().find(|twins| twins.weight_scale_inv == layout || twins.scale == layout)
}

pub(crate) fn has_fp4(model: &Model) -> bool {
    model.quantized().any(|(_, weight)| [&FP4, &fine_grained::FP4].contains(&weight.layout))
}

/// Whether vLLM takes the model's experts for FP4, and all scales for E8M0, unless the config says that the
/// experts are FP8. It then reads all scales as F32.
pub fn assumes_fp4_experts(model: &Model) -> bool {
    Architecture::of(&model.config).is_some_and(|architecture| architecture.entry.vllm.assumes_fp4_experts)
}

/// Whether vLLM would misread the model without being told that the experts are FP8.
pub(crate) fn needs_fp8_key(model: &Model) -> bool {
    let is_assumed = |(name, weight): (&String, &Quantized)| {
        weight.scales().spec.dtype != F32 && roles::expert(name).is_none()
    };
    assumes_fp4_experts(model)
        && model.quant_method() == Some(fine_grained::NAME)
        && !has_fp4(model)
        && !model.quantized().all(is_assumed)
}

/// Makes the config of DeepSeek's own code, if the model has one, say how the weights are stored now.
pub fn update_inference_config(model: &mut Model) {
    let stored =
        model.side_files.get(INFERENCE_CONFIG).and_then(|file| file.read_object(INFERENCE_CONFIG).ok());
    // Only V4's code has this key, and the code of other models rejects those that are written here.
    let Some(mut config) = stored.filter(|config| config.get("n_hash_layers").is_some()) else { return };
    let before = config.values.clone();
    let weights = || model.quantized().map(|(_, weight)| weight);
    let has_fp8 = weights().any(|weight| weight.codes().spec.is_fp8());
    let has_exponents = weights().all(|weight| weight.scales().spec.dtype == F8_E8M0);
    let values = &mut config.values;
    values.insert("dtype".into(), json!(if has_fp8 { "fp8" } else { "bf16" }));
    values.insert("scale_fmt".into(), if has_exponents { json!("ue8m0") } else { Value::Null });
    values.insert(EXPERT_KEY.into(), if has_fp4(model) { json!("fp4") } else { Value::Null });
    if !has_exponents || values.contains_key("scale_dtype") {
        values.insert("scale_dtype".into(), json!(if has_exponents { "fp8" } else { "fp32" }));
    }
    if config.values != before {
        model.side_files.insert(INFERENCE_CONFIG.into(), SideFile::Text(config.render().unwrap_or_default()));
    }
}

pub(crate) struct DeepSeek;

impl Convention for DeepSeek {
    fn name(&self) -> &'static str {
        NAME
    }

    fn layouts(&self) -> &'static [&'static Layout] {
        &LAYOUTS
    }

    /// The release calls its FP4 codes I8, and gives their scales the dtype that they have.
    fn complete(&self, weight: &mut Quantized, _: Made) {
        if *weight.layout == FP4 {
            weight.pieces[0].tensor.spec.dtype = I8;
            weight.pieces[1].tensor.spec.dtype = F8_E8M0;
        }
    }

    fn describe(&self, model: &Model, _: Option<&Object>) -> Option<Object> {
        fine_grained::describe(model, &[&FP8_BLOCK, &FP4, &fine_grained::FP8_BLOCK, &fine_grained::FP4])
    }

    fn tidy(&self, model: &mut Model) {
        let has_fp4 = has_fp4(model);
        let says_fp4 = model.config.get(EXPERT_KEY).is_some_and(|dtype| dtype == "fp4");
        if (says_fp4 && !has_fp4) || model.quantized().next().is_none() {
            model.config.values.shift_remove(EXPERT_KEY);
        }
        if needs_fp8_key(model) {
            model.config.values.insert(EXPERT_KEY.into(), "fp8".into());
        }
        if has_fp4 && model.quant_method() == Some(fine_grained::NAME) {
            model.config.values.insert(EXPERT_KEY.into(), "fp4".into());
        }
        update_inference_config(model);
        if !has_fp4 {
            for block in &mut model.declarations.blocks {
                block.object.retain(|key, value| key != EXPERT_KEY || value != "fp4");
            }
        }
    }
}
