//! `quant_method: fp8`, as transformers and vLLM read it.

use safetensors::Dtype;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::block::{Block, Declared, SkipList, parse, skip_unknown_keys};
use crate::findings::{Fault, Findings, Reason};
use crate::granularity::Granularity;
use crate::matcher::Rule;
use crate::model::{Model, Module};
use crate::roles::{self, Role};
use crate::subject::Subject;
use crate::weight::{Layout, Weight, is_e8m0};

const KEYS: [&str; 8] = [
    "quant_method",
    "fmt",
    "activation_scheme",
    "weight_block_size",
    "scale_fmt",
    "expert_dtype",
    "modules_to_not_convert",
    "ignored_layers",
];

#[derive(Deserialize)]
struct Config<'a> {
    fmt: Option<&'a str>,
    activation_scheme: &'a str,
    weight_block_size: Option<[usize; 2]>,
    scale_fmt: Option<&'a str>,
    expert_dtype: Option<&'a str>,
    #[serde(borrow)]
    modules_to_not_convert: Option<Vec<&'a str>>,
    #[serde(borrow)]
    ignored_layers: Option<Vec<&'a str>>,
}

pub(super) fn check(block: &Block, model: &Model) -> Result<Findings, Fault> {
    let mut config: Config = parse(&block.value)?;
    // DeepSeek-V4 keeps this key at the top of config.json, and transformers moves it into the block.
    let outer_expert_dtype = model.subject.config_value("expert_dtype").and_then(Value::as_str);
    config.expert_dtype = config.expert_dtype.or(outer_expert_dtype);
    config.validate(model)?;

    let entries = config.modules_to_not_convert.as_ref().or(config.ignored_layers.as_ref());
    let skipped = SkipList::new(entries.map_or(&[], Vec::as_slice), rules_of);
    let declared = |module: &Module| match entries {
        Some(_) => skipped.declared(module, model).unwrap_or(Declared::IfLinear(())),
        None => declared_by_default(module),
    };
    let compared = block.compare(model, declared, |(), weight| config.fits(weight, model.subject));
    let mut findings = block.unless_given_up(skipped.has_given_up(), compared);
    skip_unknown_keys(&block.value, &KEYS, &block.place, &mut findings);
    Ok(findings)
}

/// transformers takes an entry as a regex for whole segments at the start of a name, or as the name's end.
fn rules_of(entry: &str) -> Vec<Rule> {
    if !entry.contains(['*', '\\', '(', '[', '|', '+', '$', '^']) {
        return vec![Rule::prefix(&format!("{}.", entry.trim_end_matches('.'))), Rule::suffix(entry)];
    }
    // An entry such as `*.gate` is no regex, and is meant for a server that reads wildcards.
    let regex = Rule::regex_at_start(&format!(r"(?:{entry})(?:(?<=\.)|(?=\.|$))"));
    vec![regex.ok().filter(|_| !entry.starts_with('*')).unwrap_or_else(|| Rule::fnmatch(entry))]
}

/// Without a list, loaders leave the head plain, and DeepSeek's model classes a few modules more.
fn declared_by_default(module: &Module) -> Declared<()> {
    let may_stay_plain =
        roles::has_segment(module.name, &["compressor", "indexer"]) || roles::is_in_tower(module.name);
    match (&module.weight, module.role) {
        (None, Role::Head) => Declared::Plain,
        (None, Role::Linear) if may_stay_plain => Declared::NotChecked(Reason::DependsOnModelCode),
        _ => Declared::IfLinear(()),
    }
}

impl Config<'_> {
    fn is_static(&self) -> bool {
        self.activation_scheme.eq_ignore_ascii_case("static")
    }

    fn validate(&self, model: &Model) -> Result<(), Fault> {
        if !self.is_static() && !self.activation_scheme.eq_ignore_ascii_case("dynamic") {
            return Err(Fault::wrong_value("activation_scheme", self.activation_scheme, "dynamic or static"));
        }
        if let Some(other) = self.expert_dtype.filter(|dtype| !["fp8", "fp4"].contains(dtype)) {
            return Err(Fault::wrong_value("expert_dtype", other, "fp8 or fp4"));
        }
        let has_weights = model.weights().next().is_some();
        let has_only_exponents = has_weights && model.weights().all(|weight| is_e8m0(weight.scales.dtype));
        match self.scale_fmt {
            Some("ue8m0") => Ok(()),
            other if has_only_exponents => {
                Err(Fault::wrong_value("scale_fmt", json!(other), "ue8m0 for E8M0 scales"))
            }
            None | Some("float") => Ok(()),
            Some(other) => Err(Fault::wrong_value("scale_fmt", other, "float or ue8m0")),
        }
    }

    fn fits(&self, weight: &Weight, subject: &Subject) -> Result<(), Fault> {
        // With no block size, vLLM reads one `weight_scale` for each tensor.
        let is_per_tensor = weight.layout == Layout::Fp8 && self.weight_block_size.is_none();
        let is_fp4 = weight.layout == Layout::FineGrainedFp4;
        weight.require(
            is_per_tensor || is_fp4 || weight.layout == Layout::FineGrainedFp8,
            "quant_method",
            "fp8",
        )?;
        if is_fp4 || roles::has_segment(weight.module, &["experts"]) {
            let expert_dtype = self.expert_dtype.unwrap_or("fp8");
            weight.require(is_fp4 == (expert_dtype == "fp4"), "expert_dtype", expert_dtype)?;
        }
        if let Some(fmt) = self.fmt.filter(|_| !is_fp4) {
            let stored = if weight.codes.dtype == Dtype::F8_E5M2 { "e5m2" } else { "e4m3" };
            weight.require(fmt.trim_start_matches("float8_").trim_end_matches("fn") == stored, "fmt", fmt)?;
        }
        let granularity = match self.weight_block_size {
            _ if is_fp4 => Granularity::Group(32),
            Some([rows, columns]) => Granularity::Block { rows, columns },
            None => Granularity::Tensor,
        };
        if !granularity.fits(weight) && !restarts_in_each_rank(granularity, weight, subject) {
            return Err(weight.mismatch("weight_block_size", json!(self.weight_block_size)));
        }
        if self.is_static() && !weight.has("activation_scale", subject) && !weight.has("input_scale", subject)
        {
            return Err(Fault::MissingTensor("activation_scale"));
        }
        if self.scale_fmt == Some("ue8m0") {
            weight.require(has_only_powers_of_two(weight, subject), "scale_fmt", "ue8m0")?;
        }
        Ok(())
    }
}

/// A fused attention projection may have a grid of blocks for each of its key and value heads.
fn restarts_in_each_rank(granularity: Granularity, weight: &Weight, subject: &Subject) -> bool {
    let heads =
        subject.config_value("num_key_value_heads").and_then(Value::as_u64).filter(|heads| *heads > 1);
    let (Granularity::Block { rows: down, columns: across }, &[rows, width], Some(heads)) =
        (granularity, weight.codes.shape, heads)
    else {
        return false;
    };
    let heads = heads as usize;
    let is_sized = down > 0 && across > 0 && rows.is_multiple_of(heads);
    is_sized
        && roles::has_segment(weight.module, &["qkv_proj"])
        && weight.scales.shape == [heads * (rows / heads).div_ceil(down), width.div_ceil(across)]
}

/// Under `ue8m0`, loaders keep only the exponent of each scale, so a mantissa would be lost.
fn has_only_powers_of_two(weight: &Weight, subject: &Subject) -> bool {
    let mantissa: &[u8] = match weight.scales.dtype {
        Dtype::F32 => &[0xff, 0xff, 0x7f, 0],
        Dtype::BF16 => &[0x7f, 0],
        _ => return true,
    };
    let bytes = subject.bytes(weight.scales_name).unwrap_or_default();
    bytes.iter().zip(mantissa.iter().cycle()).all(|(byte, mask)| byte & mask == 0)
}
