//! A codec and a layout: what one weight is quantised to.

use ckptforge_codec::Number;
use ckptforge_codec::grouped::{Grouped, Nf3Rule, PowerRule};
use ckptforge_codec::scaled::Rule;
use ckptforge_engine::layout::{self, Layout};

use crate::error::QuantError;
use crate::options::{Flavour, Format, Qtype, Quantize, ScaleRule, spelt};

#[derive(Clone, Copy, Debug)]
pub struct Scheme {
    pub(crate) codec: Codec,
    pub layout: &'static Layout,
    /// For the summary.
    pub name: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Codec {
    /// Over the layout's tile.
    Scaled(Rule),
    Affine {
        bits: u32,
    },
    Grouped(Grouped),
    /// Whose global scale comes from a scan.
    Nvfp4,
}

impl ScaleRule {
    fn power(self) -> Option<PowerRule> {
        match self {
            ScaleRule::Ceil => Some(PowerRule::Ceil),
            ScaleRule::CompressedTensors => Some(PowerRule::CompressedTensors),
            ScaleRule::Floor => Some(PowerRule::Floor),
            ScaleRule::Weighted | ScaleRule::Absmax => None,
        }
    }
}

impl Scheme {
    pub const NVFP4_MODELOPT: Scheme =
        Scheme { codec: Codec::Nvfp4, layout: &layout::NVFP4_MODELOPT, name: "NVFP4" };

    /// `None` for a rule that is not MX's.
    pub fn mxfp8(rule: Option<ScaleRule>) -> Option<Scheme> {
        let codec = Codec::Grouped(Grouped::Mxfp8(rule.unwrap_or(ScaleRule::Ceil).power()?));
        Some(Scheme { codec, layout: &layout::MXFP8, name: "MXFP8" })
    }

    /// In ModelOpt's layout.
    pub fn mxfp4(rule: Option<ScaleRule>) -> Option<Scheme> {
        let codec = Codec::Grouped(Grouped::Mxfp4(rule.unwrap_or(ScaleRule::CompressedTensors).power()?));
        Some(Scheme { codec, layout: &layout::MXFP4_MODELOPT, name: "MXFP4" })
    }

    /// `None` for a rule that is not NF3's.
    pub fn nf3(rule: Option<ScaleRule>) -> Option<Scheme> {
        let rule = match rule.unwrap_or(ScaleRule::Weighted) {
            ScaleRule::Weighted => Nf3Rule::Weighted,
            ScaleRule::Absmax => Nf3Rule::Absmax,
            _ => return None,
        };
        Some(Scheme { codec: Codec::Grouped(Grouped::Nf3(rule)), layout: &layout::NF3, name: "NF3" })
    }

    pub(crate) fn quanto(qtype: Qtype) -> Scheme {
        let rows = |number, name| Scheme {
            codec: Codec::Scaled(Rule::Quanto(number)),
            layout: &layout::QUANTO,
            name,
        };
        let packed =
            |bits, name| Scheme { codec: Codec::Affine { bits }, layout: &layout::QUANTO_PACKED, name };
        match qtype {
            Qtype::Qfloat8E4m3fn => rows(Number::E4m3, "quanto qfloat8_e4m3fn"),
            Qtype::Qfloat8E5m2 => rows(Number::E5m2, "quanto qfloat8_e5m2"),
            Qtype::Qfloat8E4m3fnuz => rows(Number::E4m3Fnuz, "quanto qfloat8_e4m3fnuz"),
            Qtype::Qint8 => rows(Number::Int8, "quanto qint8"),
            Qtype::Qint4 => packed(4, "quanto qint4"),
            Qtype::Qint2 => packed(2, "quanto qint2"),
        }
    }

    pub(crate) fn from_options(options: &Quantize) -> Result<Scheme, QuantError> {
        use Flavour::*;
        let (format, rule) = (options.format.unwrap_or_default(), options.scale_rule);
        let unwanted = |option, value: Option<String>| QuantError::NotForFormat {
            format: spelt(&format),
            option,
            value: value.unwrap_or_default(),
        };
        let scaled = |rule_of_format, layout, name| {
            rule.is_none().then_some(Scheme { codec: Codec::Scaled(rule_of_format), layout, name })
        };
        if options.qtype.is_some() && format != Format::Quanto {
            return Err(unwanted("--qtype", options.qtype.as_ref().map(spelt)));
        }
        let scheme = match (format, options.layout) {
            (Format::Quanto, None) => {
                rule.is_none().then(|| Scheme::quanto(options.qtype.unwrap_or_default()))
            }
            (Format::Fp8Channel, None | Some(CompressedTensors)) => {
                scaled(Rule::CompressedTensors, &layout::FP8_CHANNEL, "FP8 by row")
            }
            (Format::Fp8Block, None | Some(Deepseek)) => {
                scaled(Rule::Transformers, &layout::FP8_BLOCK, "FP8 by block")
            }
            (Format::Fp8Block, Some(CompressedTensors)) => {
                scaled(Rule::CompressedTensors, &layout::FP8_BLOCK_CT, "FP8 by block")
            }
            (Format::Fp8Block, Some(DeepseekV4)) => {
                scaled(Rule::PowerOfTwo, &layout::FP8_BLOCK_DEEPSEEK, "FP8 by block")
            }
            (Format::Fp8Comfy, None | Some(Current)) => {
                scaled(Rule::Comfy, &layout::FP8_COMFY, "FP8 by tensor")
            }
            (Format::Fp8Comfy, Some(Legacy)) => {
                scaled(Rule::Comfy, &layout::FP8_COMFY_LEGACY, "FP8 by tensor")
            }
            (Format::Mxfp8, None | Some(CompressedTensors | Modelopt)) => Scheme::mxfp8(rule),
            (Format::Mxfp4, None | Some(CompressedTensors)) => {
                Scheme::mxfp4(rule).map(|scheme| Scheme { layout: &layout::MXFP4, ..scheme })
            }
            (Format::Mxfp4, Some(Modelopt)) => Scheme::mxfp4(rule),
            (Format::Nvfp4, None | Some(CompressedTensors)) => {
                rule.is_none().then_some(Scheme { layout: &layout::NVFP4, ..Scheme::NVFP4_MODELOPT })
            }
            (Format::Nvfp4, Some(Modelopt)) => rule.is_none().then_some(Scheme::NVFP4_MODELOPT),
            (Format::Nf3, None) => Scheme::nf3(rule),
            (_, layout) => return Err(unwanted("--layout", layout.as_ref().map(spelt))),
        };
        scheme.ok_or_else(|| unwanted("--scale-rule", rule.as_ref().map(spelt)))
    }
}
