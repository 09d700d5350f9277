//! Which tensors make a quantised weight, told from names and dtypes alone.

use safetensors::Dtype;

use crate::findings::{Fault, clipped};
use crate::subject::{Subject, TensorInfo};

/// How a quantised weight is stored. The comments give the codes first, then the scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    /// FP8 `weight`, float `weight_scale`.
    Fp8,
    /// FP8 `weight`, E8M0 `weight_scale`.
    Mxfp8,
    /// I8 `weight`, float `weight_scale`.
    Int8,
    /// I32 `weight_packed`, float `weight_scale`.
    PackedInt,
    /// U8 `weight_packed`, FP8 `weight_scale` with `weight_global_scale`.
    Nvfp4,
    /// U8 `weight_packed`, E8M0 `weight_scale`.
    Mxfp4,
    /// U8 `weight_packed`, FP8 `weight_scale`, 12 bytes of codes for each scale.
    Nf3,
    /// U8 `weight`, FP8 `weight_scale` with `weight_scale_2`.
    ModelOptNvfp4,
    /// U8 `weight`, E8M0 `weight_scale`.
    ModelOptMxfp4,
    /// FP8 `weight`, `weight_scale_inv` or `scale`.
    FineGrainedFp8,
    /// I8 or U8 `weight`, `weight_scale_inv` or `scale`.
    FineGrainedFp4,
    /// FP8 `weight`, `weight_scale_fp8`: the dense tier of the earliest hybrids.
    EarlyHybrid,
    /// FP8 `weight`, `scale_weight`.
    ComfyLegacy,
    /// `weight._data`, `weight._scale`.
    Quanto,
    /// `weight._data._data`, `weight._scale`.
    QuantoPacked,
    /// `qweight`, `scales`.
    GptqOrAwq,
    /// `weight`, `SCB` or `weight.absmax`.
    Bitsandbytes,
    /// `X_blocks`, `X_scales`.
    GptOss,
}

impl Layout {
    pub fn name(self) -> &'static str {
        match self {
            Layout::Fp8 => "FP8 with `weight_scale`",
            Layout::Mxfp8 => "mxfp8",
            Layout::Int8 => "int8",
            Layout::PackedInt => "packed integers",
            Layout::Nvfp4 => "nvfp4",
            Layout::Mxfp4 => "mxfp4",
            Layout::Nf3 => "nf3",
            Layout::ModelOptNvfp4 => "nvfp4/modelopt",
            Layout::ModelOptMxfp4 => "mxfp4/modelopt",
            Layout::FineGrainedFp8 => "fine-grained FP8",
            Layout::FineGrainedFp4 => "fine-grained FP4",
            Layout::EarlyHybrid => "FP8 with `weight_scale_fp8`",
            Layout::ComfyLegacy => "fp8-comfy/legacy",
            Layout::Quanto => "quanto",
            Layout::QuantoPacked => "quanto-packed",
            Layout::GptqOrAwq => "GPTQ or AWQ",
            Layout::Bitsandbytes => "bitsandbytes",
            Layout::GptOss => "gpt-oss MXFP4",
        }
    }

    pub fn is_quanto(self) -> bool {
        matches!(self, Layout::Quanto | Layout::QuantoPacked)
    }
}

/// A quantised weight.
#[derive(Clone, Debug)]
pub(crate) struct Weight<'a> {
    /// `P` for the weight `P.weight`. A stack of experts without `.weight` is its own module.
    pub module: &'a str,
    pub layout: Layout,
    pub codes: TensorInfo<'a>,
    pub scales: TensorInfo<'a>,
    pub scales_name: &'a str,
}

impl<'a> Weight<'a> {
    /// The weight whose codes are the tensor `name`, if it has scales under a known name.
    pub fn with_codes(name: &'a str, codes: TensorInfo<'a>, subject: &Subject<'a>) -> Option<Weight<'a>> {
        let find = |stem: &'a str, suffix: &str, layout: Layout| {
            let (scales_name, scales) = subject.tensors.get_key_value([stem, suffix].concat().as_str())?;
            let module = stem.strip_suffix(".weight").unwrap_or(stem);
            Some(Weight { module, layout, codes, scales: *scales, scales_name })
        };
        if let Some(stem) = name.strip_suffix("._data._data") {
            return find(stem, "._scale", Layout::QuantoPacked);
        }
        if let Some(stem) = name.strip_suffix("._data") {
            return find(stem, "._scale", Layout::Quanto);
        }
        if let Some(module) = name.strip_suffix(".qweight") {
            return find(module, ".scales", Layout::GptqOrAwq);
        }
        if let Some(stem) = name.strip_suffix("_blocks") {
            return find(stem, "_scales", Layout::GptOss);
        }
        if let Some(stem) = name.strip_suffix("_packed") {
            let scales = subject.tensor(stem, "_scale")?;
            return find(stem, "_scale", packed_layout(codes, scales)?);
        }
        if codes.dtype.bitsize() != 8 || codes.shape.len() < 2 || name.ends_with("scale") {
            return None;
        }
        if let Some(scales) = subject.tensor(name, "_scale") {
            return find(name, "_scale", unpacked_layout(codes, scales)?);
        }
        // ModelOpt's stacks are not called `weight`, so the names of their scales say it.
        if let Some(scales) = subject.tensor(name, "_weight_scale") {
            return find(name, "_weight_scale", unpacked_layout(codes, scales)?);
        }
        let fine_grained = if is_fp8(codes.dtype) { Layout::FineGrainedFp8 } else { Layout::FineGrainedFp4 };
        let module = name.strip_suffix(".weight");
        find(name, "_scale_inv", fine_grained)
            .or_else(|| find(module?, ".scale", fine_grained))
            .or_else(|| find(module?, ".scale_weight", Layout::ComfyLegacy))
            .or_else(|| find(name, "_scale_fp8", Layout::EarlyHybrid))
            .or_else(|| find(name, ".absmax", Layout::Bitsandbytes))
            .or_else(|| find(module?, ".SCB", Layout::Bitsandbytes))
    }

    /// The number of values in a row, for the layouts that pack along rows at a fixed rate.
    pub fn columns(&self) -> usize {
        let stored = self.codes.shape.last().copied().unwrap_or(1);
        match self.layout {
            Layout::Nvfp4 | Layout::Mxfp4 => stored.saturating_mul(2),
            Layout::ModelOptNvfp4 | Layout::ModelOptMxfp4 | Layout::FineGrainedFp4 => {
                stored.saturating_mul(2)
            }
            Layout::Nf3 => stored.saturating_mul(8) / 3,
            _ => stored,
        }
    }

    /// Whether the module has the tensor `leaf`, such as `input_scale`. A stack joins the two with `_`.
    pub fn has(&self, leaf: &str, subject: &Subject) -> bool {
        let joined = |separator: &str| [self.module, separator, leaf].concat();
        subject.tensors.contains_key(joined(".").as_str())
            || subject.tensors.contains_key(joined("_").as_str())
    }

    /// The fault of a declaration whose `key` has a value that is untrue of this weight.
    pub fn mismatch(&self, key: &'static str, found: impl ToString) -> Fault {
        Fault::OtherFormat { key, found: clipped(found), stored: self.layout.name() }
    }

    /// Fails with [`Weight::mismatch`] unless the value `found` under `key` is true of this weight.
    pub fn require(&self, is_true: bool, key: &'static str, found: impl ToString) -> Result<(), Fault> {
        if is_true { Ok(()) } else { Err(self.mismatch(key, found)) }
    }
}

pub(crate) fn is_fp8(dtype: Dtype) -> bool {
    matches!(dtype, Dtype::F8_E4M3 | Dtype::F8_E5M2 | Dtype::F8_E4M3FNUZ)
}

/// Whether a scale of this dtype is a bare exponent. Most writers label E8M0 as U8.
pub(crate) fn is_e8m0(dtype: Dtype) -> bool {
    matches!(dtype, Dtype::U8 | Dtype::F8_E8M0)
}

fn packed_layout(codes: TensorInfo, scales: TensorInfo) -> Option<Layout> {
    let has_nf3_width = scales.shape.last()?.checked_mul(12) == codes.shape.last().copied();
    match codes.dtype {
        Dtype::I32 => Some(Layout::PackedInt),
        Dtype::U8 if is_e8m0(scales.dtype) => Some(Layout::Mxfp4),
        Dtype::U8 if scales.dtype == Dtype::F8_E4M3 && has_nf3_width => Some(Layout::Nf3),
        Dtype::U8 if scales.dtype == Dtype::F8_E4M3 => Some(Layout::Nvfp4),
        _ => None,
    }
}

fn unpacked_layout(codes: TensorInfo, scales: TensorInfo) -> Option<Layout> {
    match codes.dtype {
        dtype if is_fp8(dtype) && is_e8m0(scales.dtype) => Some(Layout::Mxfp8),
        dtype if is_fp8(dtype) && scales.is_wide_float() => Some(Layout::Fp8),
        Dtype::I8 if scales.is_wide_float() => Some(Layout::Int8),
        Dtype::U8 if is_e8m0(scales.dtype) => Some(Layout::ModelOptMxfp4),
        Dtype::U8 if scales.dtype == Dtype::F8_E4M3 => Some(Layout::ModelOptNvfp4),
        _ => None,
    }
}
