//! From the options of `quantize` to an encoding: a codec, and the layout that stores its output.

use ckptforge_codec::grouped::{Grouped, Nf3Rule, PowerRule};
use ckptforge_codec::integer::Int4Rule;
use ckptforge_codec::scaled::Rule;
use ckptforge_codec::{Number, hadamard};
use ckptforge_formats::conventions::compressed_tensors::integers;
use ckptforge_formats::conventions::{
    comfy, compressed_tensors, deepseek, fine_grained, gpt_oss, modelopt, quanto,
};
use ckptforge_formats::encode::{Codec, Encoding};
use ckptforge_formats::{Layout, Model};

use crate::error::QuantError;
use crate::format::{Format, spelling};
use crate::options::{LayoutName, Qtype, Quantize, ScaleRule};

fn power_rule(rule: ScaleRule) -> Option<PowerRule> {
    match rule {
        ScaleRule::Ceil => Some(PowerRule::Ceil),
        ScaleRule::CompressedTensors => Some(PowerRule::CompressedTensors),
        ScaleRule::Floor => Some(PowerRule::Floor),
        ScaleRule::Weighted | ScaleRule::Absmax => None,
    }
}

pub fn nvfp4(layout: &'static Layout) -> Encoding {
    Encoding { codec: Codec::Nvfp4, layout, name: "NVFP4" }
}

/// Returns `None` for a rule that is not an MX format's.
pub fn mxfp8(rule: Option<ScaleRule>, layout: &'static Layout) -> Option<Encoding> {
    let rule = power_rule(rule.unwrap_or(ScaleRule::Ceil))?;
    Some(Encoding { codec: Codec::Grouped(Grouped::Mxfp8(rule)), layout, name: "MXFP8" })
}

/// Returns `None` for a rule that is not an MX format's.
pub fn mxfp4(rule: Option<ScaleRule>, layout: &'static Layout) -> Option<Encoding> {
    let rule = power_rule(rule.unwrap_or(ScaleRule::CompressedTensors))?;
    Some(Encoding { codec: Codec::Grouped(Grouped::Mxfp4(rule)), layout, name: "MXFP4" })
}

/// Returns `None` for a rule that is not NF3's.
pub fn nf3(rule: Option<ScaleRule>) -> Option<Encoding> {
    let rule = match rule.unwrap_or(ScaleRule::Weighted) {
        ScaleRule::Weighted => Nf3Rule::Weighted,
        ScaleRule::Absmax => Nf3Rule::Absmax,
        _ => return None,
    };
    Some(Encoding { codec: Codec::Grouped(Grouped::Nf3(rule)), layout: &modelopt::NF3, name: "NF3" })
}

pub(crate) fn quanto(qtype: Qtype) -> Encoding {
    let bytes =
        |number, name| Encoding { codec: Codec::Scaled(Rule::Quanto(number)), layout: &quanto::BYTES, name };
    let packed = |bits, name| Encoding { codec: Codec::Affine { bits }, layout: &quanto::PACKED, name };
    match qtype {
        Qtype::Qfloat8E4m3fn => bytes(Number::E4m3, "quanto qfloat8_e4m3fn"),
        Qtype::Qfloat8E5m2 => bytes(Number::E5m2, "quanto qfloat8_e5m2"),
        Qtype::Qfloat8E4m3fnuz => bytes(Number::E4m3Fnuz, "quanto qfloat8_e4m3fnuz"),
        Qtype::Qint8 => bytes(Number::Int8, "quanto qint8"),
        Qtype::Qint4 => packed(4, "quanto qint4"),
        Qtype::Qint2 => packed(2, "quanto qint2"),
    }
}

/// The encoding that `options` ask for. Without `--layout`, MXFP8 joins the convention that `model` has.
pub(crate) fn from_options(options: &Quantize, model: &Model) -> Result<Encoding, QuantError> {
    use LayoutName::*;
    let format = options.safetensors_format()?;
    let rule = options.scale_rule;
    let unwanted = |option, value: Option<String>| QuantError::NotForFormat {
        format: spelling(&format),
        option,
        value: value.unwrap_or_default(),
    };
    if options.qtype.is_some() && format != Format::Quanto {
        return Err(unwanted("--qtype", options.qtype.as_ref().map(spelling)));
    }
    if options.asymmetric && format != Format::Int4 {
        return Err(unwanted("--asymmetric", None));
    }
    let sizes: &[usize] = match format {
        Format::Int4 => &Int4Rule::GROUPS,
        Format::Int8Convrot => &hadamard::SIZES,
        _ => &[],
    };
    match options.group_size {
        Some(size) if sizes.is_empty() => return Err(unwanted("--group-size", Some(size.to_string()))),
        Some(size) if !sizes.contains(&size) => {
            return Err(QuantError::GroupSize { format: spelling(&format), size, sizes });
        }
        _ => {}
    }
    let without_rule = |encoding| rule.is_none().then_some(encoding);
    let scaled = |rule, layout, name| without_rule(Encoding { codec: Codec::Scaled(rule), layout, name });
    let encoding = match (format, options.layout) {
        (Format::Quanto, None) => without_rule(quanto(options.qtype.unwrap_or_default())),
        (Format::Fp8Channel, None | Some(CompressedTensors)) => {
            scaled(Rule::CompressedTensors, &compressed_tensors::FP8_CHANNEL, "FP8 by row")
        }
        (Format::Fp8Block, None | Some(Deepseek)) => {
            scaled(Rule::Transformers, &fine_grained::FP8_BLOCK, "FP8 by block")
        }
        (Format::Fp8Block, Some(CompressedTensors)) => {
            scaled(Rule::CompressedTensors, &compressed_tensors::FP8_BLOCK, "FP8 by block")
        }
        (Format::Fp8Block, Some(DeepseekV4)) => {
            scaled(Rule::PowerOfTwo, &deepseek::FP8_BLOCK, "FP8 by block")
        }
        (Format::Fp8Comfy, None | Some(Current | Comfy)) => {
            scaled(Rule::Comfy, &comfy::FP8_CURRENT, "FP8 by tensor")
        }
        (Format::Fp8Comfy, Some(Legacy)) => scaled(Rule::Comfy, &comfy::FP8_LEGACY, "FP8 by tensor"),
        (Format::Mxfp8, None) => mxfp8(rule, modelopt::mxfp8_layout(model)),
        (Format::Mxfp8, Some(CompressedTensors)) => mxfp8(rule, &compressed_tensors::MXFP8),
        (Format::Mxfp8, Some(Modelopt)) => mxfp8(rule, &modelopt::MXFP8),
        (Format::Mxfp4, None | Some(CompressedTensors)) => mxfp4(rule, &compressed_tensors::MXFP4),
        (Format::Mxfp4, Some(Modelopt)) => mxfp4(rule, &modelopt::MXFP4),
        (Format::Mxfp4, Some(DeepseekV4)) => mxfp4(rule.or(Some(ScaleRule::Ceil)), &deepseek::FP4),
        (Format::Mxfp4, Some(GptOss)) => mxfp4(rule, &gpt_oss::MXFP4),
        (Format::Nvfp4, None | Some(CompressedTensors)) => without_rule(nvfp4(&compressed_tensors::NVFP4)),
        (Format::Nvfp4, Some(Modelopt)) => without_rule(nvfp4(&modelopt::NVFP4)),
        (Format::Mxfp8, Some(Comfy)) => mxfp8(rule, &comfy::MXFP8),
        (Format::Nvfp4, Some(Comfy)) => without_rule(nvfp4(&comfy::NVFP4)),
        (Format::Nf3, None) => nf3(rule),
        (Format::Int4, None | Some(CompressedTensors)) => {
            let rule =
                Int4Rule { group: options.group_size.unwrap_or(128), is_symmetric: !options.asymmetric };
            let layout = if rule.is_symmetric { &integers::PACKED } else { &integers::PACKED_ASYMMETRIC };
            without_rule(Encoding { codec: Codec::Int4(rule), layout, name: "INT4" })
        }
        (Format::Int8, None | Some(CompressedTensors)) => {
            scaled(Rule::CompressedTensorsInt8, &integers::INT8, "INT8")
        }
        (Format::Int8Convrot, None | Some(Comfy)) => {
            let codec = Codec::RotatedInt8(options.group_size.unwrap_or(256));
            without_rule(Encoding { codec, layout: &comfy::INT8_CONVROT, name: "INT8 ConvRot" })
        }
        (_, layout) => return Err(unwanted("--layout", layout.as_ref().map(spelling))),
    };
    encoding.ok_or_else(|| unwanted("--scale-rule", rule.as_ref().map(spelling)))
}
