//! One of the `config_groups`, and whether it is true of a weight.

use safetensors::Dtype;
use serde::Deserialize;
use serde_json::json;

use super::args::{Args, Strategy};
use crate::findings::Fault;
use crate::granularity::Granularity;
use crate::subject::Subject;
use crate::weight::{Layout, Weight};

pub(super) const KEYS: [&str; 4] = ["targets", "weights", "input_activations", "format"];

#[derive(Debug, Deserialize)]
pub(super) struct Scheme {
    pub targets: Vec<String>,
    pub weights: Option<Args>,
    pub input_activations: Option<Args>,
    pub format: Option<String>,
}

impl Scheme {
    /// Applies the rules that do not depend on the tensors.
    pub fn validate(&self) -> Result<(), Fault> {
        let of_weights = self.weights.as_ref().map(Args::validate).transpose()?;
        if let Some(weights) = self.weights.as_ref().filter(|weights| weights.is_dynamic()) {
            return Err(Fault::wrong_value("dynamic", &weights.dynamic, "false for stored weights"));
        }
        let Some(inputs) = &self.input_activations else { return Ok(()) };
        let of_inputs = inputs.validate()?;
        if matches!(inputs.strategy()?, Strategy::Channel | Strategy::Block) {
            let expected = "token, tensor or a group strategy for activations";
            return Err(Fault::wrong_value("strategy", json!(inputs.strategy), expected));
        }
        if inputs.is_float() && !inputs.symmetric {
            return Err(Fault::wrong_value("symmetric", false, "true for float activations"));
        }
        // No kernel multiplies float weights by integer activations, or by narrower ones.
        if let Some(weights) = self.weights.as_ref().filter(|weights| weights.is_float()) {
            if !inputs.is_float() {
                return Err(Fault::wrong_value(
                    "type",
                    &inputs.element,
                    "float activations for float weights",
                ));
            }
            if inputs.num_bits < weights.num_bits {
                return Err(Fault::wrong_value(
                    "num_bits",
                    inputs.num_bits,
                    "activations as wide as the weights",
                ));
            }
        }
        // Nor does any multiply integers of more than four bits by anything but INT8.
        if self.weights.as_ref().is_some_and(|weights| !weights.is_float() && weights.num_bits > 4) {
            if inputs.is_float() {
                return Err(Fault::wrong_value(
                    "type",
                    &inputs.element,
                    "integer activations for these weights",
                ));
            }
            if inputs.num_bits != 8 {
                return Err(Fault::wrong_value("num_bits", inputs.num_bits, "8 for integer activations"));
            }
        }
        match (of_weights, of_inputs) {
            (Some(Granularity::Block { columns, .. }), Granularity::Group(size)) if size != columns => {
                Err(Fault::wrong_value("group_size", size, "groups of activations as wide as a block"))
            }
            _ => Ok(()),
        }
    }

    /// `block_format` is the `format` at the top of the block.
    pub fn fits(&self, weight: &Weight, block_format: &str, subject: &Subject) -> Result<(), Fault> {
        let Some(args) = &self.weights else { return Err(Fault::LeftOut(weight.layout.name())) };
        let formats: &[&str] = match weight.layout {
            Layout::Fp8 => &["float-quantized", "naive-quantized"],
            Layout::Int8 => &["int-quantized", "naive-quantized"],
            Layout::PackedInt => &["pack-quantized"],
            Layout::Mxfp8 => &["mxfp8-quantized"],
            Layout::Nvfp4 => &["nvfp4-pack-quantized"],
            Layout::Mxfp4 => &["mxfp4-pack-quantized"],
            _ => return Err(weight.mismatch("quant_method", "compressed-tensors")),
        };
        // transformers goes by the group's format, and older servers by the block's.
        let shared = Some(block_format).filter(|format| *format != "mixed-precision");
        for format in self.format.as_deref().into_iter().chain(shared) {
            weight.require(formats.contains(&format), "format", format)?;
        }
        fits_element(args, weight, subject)?;
        fits_scales(args, weight, subject)?;

        let Some(inputs) = &self.input_activations else { return Ok(()) };
        if inputs.strategy()? == Strategy::TensorGroup && !weight.has("input_global_scale", subject) {
            return Err(Fault::MissingTensor("input_global_scale"));
        }
        if !inputs.is_dynamic() && !weight.has("input_scale", subject) {
            return Err(Fault::MissingTensor("input_scale"));
        }
        Ok(())
    }
}

fn fits_element(args: &Args, weight: &Weight, subject: &Subject) -> Result<(), Fault> {
    let is_float = !matches!(weight.layout, Layout::Int8 | Layout::PackedInt);
    weight.require(args.is_float() == is_float, "type", &args.element)?;
    let has_bits = match weight.layout {
        Layout::Nvfp4 | Layout::Mxfp4 => args.num_bits == 4,
        Layout::Int8 | Layout::PackedInt => (1..=8).contains(&args.num_bits),
        _ => args.num_bits == 8,
    };
    weight.require(has_bits, "num_bits", args.num_bits)?;
    // Early releases stored zero points of 0 for symmetric weights, but never packed ones.
    let has_zero_point = || weight.has("weight_zero_point", subject);
    let has_symmetry = if args.symmetric {
        weight.layout != Layout::PackedInt || !has_zero_point()
    } else {
        has_zero_point()
    };
    weight.require(has_symmetry, "symmetric", args.symmetric)
}

fn fits_scales(args: &Args, weight: &Weight, subject: &Subject) -> Result<(), Fault> {
    let strategy = args.strategy()?;
    let stated_strategy = args.strategy.as_deref().unwrap_or("null");
    let has_global_scale = weight.layout == Layout::Nvfp4;
    let has_strategy = strategy != Strategy::Token && (strategy == Strategy::TensorGroup) == has_global_scale;
    weight.require(has_strategy, "strategy", stated_strategy)?;

    let granularity = args.validate()?;
    let columns = if weight.layout == Layout::PackedInt {
        packed_columns(args, weight, subject)?
    } else {
        weight.columns()
    };
    if !granularity.fits_columns(weight, columns) {
        return Err(match granularity {
            Granularity::Group(size) => weight.mismatch("group_size", size),
            Granularity::Block { .. } => weight.mismatch("block_structure", &args.block_structure),
            _ => weight.mismatch("strategy", stated_strategy),
        });
    }
    let stored = match weight.scales.dtype {
        Dtype::U8 | Dtype::F8_E8M0 => Some("uint8"),
        Dtype::F8_E4M3 => Some("float8_e4m3fn"),
        _ => None,
    };
    let stated = args.scale_dtype.as_deref().map(|name| name.trim_start_matches("torch."));
    let has_dtype = match (stated, stored) {
        // vLLM tells MXFP8 from FP8 in groups by this key alone.
        (None, _) => weight.layout != Layout::Mxfp8,
        (Some(stated), Some(stored)) => stated == stored,
        (Some(stated), None) => ["float32", "float16", "bfloat16"].contains(&stated),
    };
    weight.require(has_dtype, "scale_dtype", stated.unwrap_or("null"))
}

/// The row length of packed integers, which are `num_bits` wide in words of 32 bits.
fn packed_columns(args: &Args, weight: &Weight, subject: &Subject) -> Result<usize, Fault> {
    let words = weight.columns();
    // With several groups in a row, their number already tests the width, so no tensor is read.
    let has_one_group = weight.scales.shape.last() == Some(&1);
    let stated = if has_one_group { stated_columns(weight, subject) } else { None };
    let Some(columns) = stated else { return Ok(words.saturating_mul(32) / args.num_bits) };
    weight.require(columns.saturating_mul(args.num_bits).div_ceil(32) == words, "num_bits", args.num_bits)?;
    Ok(columns)
}

/// The last entry of `weight_shape`, which is I32 or I64.
fn stated_columns(weight: &Weight, subject: &Subject) -> Option<usize> {
    let name = format!("{}.weight_shape", weight.module);
    let entry_bytes = subject.tensors.get(name.as_str())?.dtype.bitsize().div_ceil(8);
    let bytes = subject.bytes(&name)?;
    let last = bytes.rchunks_exact(entry_bytes).next()?;
    usize::try_from(u32::from_le_bytes(*last.first_chunk()?)).ok()
}
